#include "fieldbus/port.h"

#include <errno.h>
#include <linux/ethtool.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/sockios.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"

/* Also accepts a MAC address, because the host does not know the guest's interface names. */
[[nodiscard]] static bool find_interface(struct port *port, const char *name_or_address)
{
    uint8_t address[ETH_ALEN];
    bool by_address = config_parse_address(name_or_address, address);
    struct if_nameindex *interfaces = if_nameindex();
    for (const struct if_nameindex *interface = interfaces; interface && interface->if_index && !port->index;
         interface++) {
        struct ifreq request = {0};
        snprintf(request.ifr_name, sizeof request.ifr_name, "%s", interface->if_name);
        if (ioctl(port->packet_socket, SIOCGIFHWADDR, &request) != 0)
            continue;
        if (by_address ? memcmp(request.ifr_hwaddr.sa_data, address, ETH_ALEN)
                       : strcmp(interface->if_name, name_or_address))
            continue;
        port->index = (int)interface->if_index;
        memcpy(port->name, request.ifr_name, sizeof port->name);
        memcpy(port->address, request.ifr_hwaddr.sa_data, ETH_ALEN);
    }
    if (interfaces)
        if_freenameindex(interfaces);
    return port->index;
}

[[nodiscard]] static const char *configure_port(struct port *port, const struct bus_config *config)
{
    if (port->packet_socket < 0)
        return "open a raw socket for";
    errno = ENODEV;
    if (!find_interface(port, config->port))
        return "find";
    struct ifreq request = {0};
    memcpy(request.ifr_name, port->name, sizeof port->name);
    errno = ENETDOWN;
    if (ioctl(port->packet_socket, SIOCGIFFLAGS, &request) != 0 || !(request.ifr_flags & IFF_UP))
        return "use";
    /* A port that filters VLANs drops tags that have no VLAN device. Promiscuous mode ends when the socket closes. */
    struct packet_mreq membership = {.mr_ifindex = port->index, .mr_type = PACKET_MR_PROMISC};
    if (config->vlan != UNSET &&
        setsockopt(port->packet_socket, SOL_PACKET, PACKET_ADD_MEMBERSHIP, &membership, sizeof membership))
        return "receive tagged frames on";
    return config->socket == BUS_XDP ? port_xdp_open_socket(port, config) : port_packet_open_socket(port, config);
}

bool port_open_socket(struct port *port, const struct bus_config *config, char error_message[ERROR_MESSAGE_SIZE])
{
    *port = (struct port){.socket = -1, .xdp = {.map = -1, .program = -1, .link = -1}};
    /* With protocol 0, the socket receives nothing until it is bound. */
    port->packet_socket = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const char *failed_action = configure_port(port, config);
    error_message[0] = '\0';
    if (failed_action) {
        snprintf(error_message, ERROR_MESSAGE_SIZE, "cannot %s port %s: %s", failed_action, config->port,
                 strerror(errno));
        if (config->socket == BUS_XDP)
            port_xdp_close_socket(port);
        close(port->packet_socket);
    }
    return !failed_action;
}

bool port_has_carrier(const struct port *port)
{
    /* IFF_RUNNING follows the carrier with a delay of up to a second, so it can miss a reset that has just begun. */
    struct ethtool_value link = {.cmd = ETHTOOL_GLINK};
    struct ifreq request = {.ifr_data = (void *)&link};
    memcpy(request.ifr_name, port->name, sizeof port->name);
    return ioctl(port->packet_socket, SIOCETHTOOL, &request) != 0 || link.data;
}

void port_wait_for_frame(struct port *port, uint64_t timeout_ns)
{
    struct timespec timeout = {.tv_sec = (time_t)(timeout_ns / SECOND), .tv_nsec = (long)(timeout_ns % SECOND)};
    ppoll(&(struct pollfd){port->socket, POLLIN, 0}, 1, &timeout, nullptr);
}

size_t port_find_payload(const struct frame *frame)
{
    for (size_t offset = 2 * ETH_ALEN; offset <= 2 * ETH_ALEN + 4 && offset + 2 <= frame->size; offset += 4) {
        int type = frame->bytes[offset] << 8 | frame->bytes[offset + 1];
        if (type != ETH_P_8021Q)
            return type == BUS_ETHERTYPE ? offset + 2 : 0;
    }
    return 0;
}
