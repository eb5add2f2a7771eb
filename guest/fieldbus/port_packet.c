/* AF_PACKET: frames pass through the qdiscs, and the kernel or the NIC timestamps them in both directions. */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_packet.h>
#include <linux/net_tstamp.h>
#include <linux/sockios.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>

#include <linux/errqueue.h> /* needs time.h */

#include "common/clock.h"
#include "fieldbus/port.h"

constexpr int BACKLOG_BYTES = 4 << 20;

static uint64_t convert_to_ns(struct timespec time)
{
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

[[nodiscard]] static bool receive_message(struct port *port, struct frame *frame, int flags)
{
    alignas(struct cmsghdr) char control[256];
    struct iovec data = {frame->bytes, sizeof frame->bytes};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t size = recvmsg(port->socket, &message, flags);
    if (size < 0)
        return false;
    frame->size = (size_t)size;
    frame->timestamp = (struct timestamp){0};
    frame->dropped = false;
    for (struct cmsghdr *control_message = CMSG_FIRSTHDR(&message); control_message;
         control_message = CMSG_NXTHDR(&message, control_message)) {
        if (control_message->cmsg_level == SOL_SOCKET && control_message->cmsg_type == SCM_TIMESTAMPING) {
            struct scm_timestamping times;
            memcpy(&times, CMSG_DATA(control_message), sizeof times);
            clock_offset_update_bounds(&port->realtime, CLOCK_REALTIME);
            if (times.ts[0].tv_sec)
                frame->timestamp.software_ns =
                    convert_to_ns(times.ts[0]) - (uint64_t)clock_offset_get_estimate(&port->realtime);
            frame->timestamp.hardware_ns = convert_to_ns(times.ts[2]);
        } else if (control_message->cmsg_level == SOL_PACKET && control_message->cmsg_type == PACKET_TX_TIMESTAMP) {
            struct sock_extended_err error;
            memcpy(&error, CMSG_DATA(control_message), sizeof error);
            frame->dropped = error.ee_origin == SO_EE_ORIGIN_TXTIME;
        }
    }
    return true;
}

static bool receive_frame(struct port *port, struct frame *frame)
{
    return receive_message(port, frame, 0);
}

static bool read_tx_timestamp(struct port *port, struct frame *frame)
{
    return receive_message(port, frame, MSG_ERRQUEUE);
}

static bool send_frame(struct port *port, const struct frame *frame, uint64_t launch_ns)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof launch_ns)] = {0};
    struct sockaddr_ll destination = {.sll_family = AF_PACKET, .sll_ifindex = port->index};
    /* The outer EtherType, which tc filters match. */
    memcpy(&destination.sll_protocol, frame->bytes + 12, sizeof destination.sll_protocol);
    struct iovec data = {(void *)frame->bytes, frame->size};
    struct msghdr message = {
        .msg_name = &destination, .msg_namelen = sizeof destination, .msg_iov = &data, .msg_iovlen = 1};
    if (launch_ns) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *control_message = CMSG_FIRSTHDR(&message);
        *control_message =
            (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof launch_ns), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_TXTIME};
        memcpy(CMSG_DATA(control_message), &launch_ns, sizeof launch_ns);
    }
    return sendmsg(port->socket, &message, 0) >= 0;
}

/* Does not enable timestamping: the setting applies to the entire port, and ptp4l depends on it. */
static bool has_hardware_timestamps(const struct port *port)
{
    struct hwtstamp_config state = {0};
    struct ifreq request = {.ifr_data = (void *)&state};
    memcpy(request.ifr_name, port->name, sizeof port->name);
    return ioctl(port->socket, SIOCGHWTSTAMP, &request) == 0 && state.tx_type != HWTSTAMP_TX_OFF &&
           state.rx_filter == HWTSTAMP_FILTER_ALL;
}

static bool set_socket_option(const struct port *port, int option, int value)
{
    return setsockopt(port->socket, SOL_SOCKET, option, &value, sizeof value) == 0;
}

const char *port_packet_open_socket(struct port *port, const struct bus_config *config)
{
    port->socket = port->packet_socket;
    port->receive_frame = receive_frame;
    port->send_frame = send_frame;
    port->read_tx_timestamp = read_tx_timestamp;
    port->has_hardware_timestamps = has_hardware_timestamps(port);
    int timestamp_flags = SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_TX_SOFTWARE;
    if (port->has_hardware_timestamps)
        timestamp_flags |= SOF_TIMESTAMPING_RAW_HARDWARE | SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_TX_HARDWARE |
                           SOF_TIMESTAMPING_OPT_TX_SWHW;
    if (!set_socket_option(port, SO_TIMESTAMPING, timestamp_flags))
        return "enable SO_TIMESTAMPING on";
    if (!set_socket_option(port, SO_PRIORITY, (int)config->socket_priority))
        return "set SO_PRIORITY on";
    if (!set_socket_option(port, SO_RCVBUFFORCE, BACKLOG_BYTES))
        set_socket_option(port, SO_RCVBUF, BACKLOG_BYTES);
    port->has_launch_times = config->launch_ns != UNSET;
    struct sock_txtime txtime = {.clockid = CLOCK_TAI, .flags = SOF_TXTIME_REPORT_ERRORS};
    if (port->has_launch_times && setsockopt(port->socket, SOL_SOCKET, SO_TXTIME, &txtime, sizeof txtime) != 0)
        return "enable launch times (SO_TXTIME) on";
    struct sockaddr_ll address = {
        .sll_family = AF_PACKET, .sll_protocol = htons(BUS_ETHERTYPE), .sll_ifindex = port->index};
    return bind(port->socket, (struct sockaddr *)&address, sizeof address) == 0 ? nullptr : "bind to";
}
