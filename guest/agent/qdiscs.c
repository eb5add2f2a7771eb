#include "agent/qdiscs.h"

#include <inttypes.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int MAX_QDISCS = 256; /* partitioner/agent/messages.py has the same bound */

/* From linux/pkt_sched.h of 6.4. Older headers do not define them. */
enum { TAPRIO_TC_ENTRY = 12 };
enum { TC_ENTRY_INDEX = 1, TC_ENTRY_MAX_SDU, TC_ENTRY_FP };
enum { FP_PREEMPTIBLE = 2 };

/* The payload of a netlink attribute. `bytes` is null for an absent attribute. */
struct payload {
    const char *bytes;
    size_t size;
};

/* Returns the first attribute of `type` in `attributes`, and advances `attributes` past it. */
static struct payload pop_attribute(struct payload *attributes, int type)
{
    struct nlattr header;
    while (attributes->bytes && attributes->size >= sizeof header) {
        memcpy(&header, attributes->bytes, sizeof header);
        size_t length = header.nla_len, padded_length = (length + 3) & ~(size_t)3;
        if (length < sizeof header || length > attributes->size)
            break;
        struct payload payload = {attributes->bytes + sizeof header, length - sizeof header};
        padded_length = padded_length < attributes->size ? padded_length : attributes->size;
        *attributes = (struct payload){attributes->bytes + padded_length, attributes->size - padded_length};
        if ((header.nla_type & NLA_TYPE_MASK) == type)
            return payload;
    }
    return (struct payload){0};
}

static struct payload find_attribute(struct payload attributes, int type)
{
    return pop_attribute(&attributes, type);
}

static bool copy_payload(struct payload payload, void *destination, size_t size)
{
    if (!payload.bytes || payload.size < size)
        return false;
    memcpy(destination, payload.bytes, size);
    return true;
}

/* Reads a 32-bit attribute as unsigned and a 64-bit one as signed. Returns 0 for an absent attribute. */
static int64_t read_integer(struct payload attributes, int type)
{
    struct payload payload = find_attribute(attributes, type);
    int64_t wide;
    uint32_t narrow;
    if (copy_payload(payload, &wide, sizeof wide))
        return wide;
    return copy_payload(payload, &narrow, sizeof narrow) ? narrow : 0;
}

static void add_integer(struct tx_buffer *tx_buffer, const char *key, struct payload attributes, int type)
{
    if (find_attribute(attributes, type).bytes)
        wire_append_format(tx_buffer, "\"%s\":%" PRId64 ",", key, read_integer(attributes, type));
}

static void add_priority_map(struct tx_buffer *tx_buffer, struct payload payload)
{
    struct tc_mqprio_qopt options;
    if (!copy_payload(payload, &options, sizeof options))
        return;
    wire_append_format(tx_buffer, "\"map\":[");
    for (size_t i = 0; i < sizeof options.prio_tc_map; i++)
        wire_append_format(tx_buffer, "%s%u", i ? "," : "", options.prio_tc_map[i]);
    wire_append_format(tx_buffer, "],\"queues\":[");
    for (size_t i = 0; i < options.num_tc && i < TC_QOPT_MAX_QUEUE; i++)
        wire_append_format(tx_buffer, "%s[%u,%u]", i ? "," : "", options.count[i], options.offset[i]);
    wire_append_format(tx_buffer, "],\"hw\":%u,", options.hw);
}

static void add_traffic_classes(struct tx_buffer *tx_buffer, struct payload options)
{
    struct payload remaining = options, entry;
    wire_append_format(tx_buffer, "\"max_sdu\":[");
    for (int count = 0; (entry = pop_attribute(&remaining, TAPRIO_TC_ENTRY)).bytes;) {
        if (read_integer(entry, TC_ENTRY_MAX_SDU))
            wire_append_format(tx_buffer, "%s[%" PRId64 ",%" PRId64 "]", count++ ? "," : "",
                               read_integer(entry, TC_ENTRY_INDEX), read_integer(entry, TC_ENTRY_MAX_SDU));
    }
    wire_append_format(tx_buffer, "],\"preemptible\":[");
    for (int count = 0; (entry = pop_attribute(&options, TAPRIO_TC_ENTRY)).bytes;) {
        if (read_integer(entry, TC_ENTRY_FP) == FP_PREEMPTIBLE)
            wire_append_format(tx_buffer, "%s%" PRId64, count++ ? "," : "", read_integer(entry, TC_ENTRY_INDEX));
    }
    wire_append_format(tx_buffer, "],");
}

/* An admin schedule that has not started is reported instead of the operational one, and marked "pending". */
static void add_taprio(struct tx_buffer *tx_buffer, struct payload options)
{
    struct payload pending = find_attribute(options, TCA_TAPRIO_ATTR_ADMIN_SCHED);
    struct payload schedule = pending.bytes ? pending : options;
    struct payload entries = find_attribute(schedule, TCA_TAPRIO_ATTR_SCHED_ENTRY_LIST), entry;
    add_priority_map(tx_buffer, find_attribute(options, TCA_TAPRIO_ATTR_PRIOMAP));
    wire_append_format(tx_buffer, "\"gates\":[");
    for (int count = 0; (entry = pop_attribute(&entries, TCA_TAPRIO_SCHED_ENTRY)).bytes; count++)
        wire_append_format(tx_buffer, "%s[%" PRId64 ",%" PRId64 "]", count ? "," : "",
                           read_integer(entry, TCA_TAPRIO_SCHED_ENTRY_GATE_MASK),
                           read_integer(entry, TCA_TAPRIO_SCHED_ENTRY_INTERVAL));
    wire_append_format(tx_buffer, "],\"pending\":%s,", pending.bytes ? "true" : "false");
    add_integer(tx_buffer, "base_ns", schedule, TCA_TAPRIO_ATTR_SCHED_BASE_TIME);
    add_integer(tx_buffer, "cycle_ns", schedule, TCA_TAPRIO_ATTR_SCHED_CYCLE_TIME);
    add_integer(tx_buffer, "clockid", options, TCA_TAPRIO_ATTR_SCHED_CLOCKID);
    add_integer(tx_buffer, "flags", options, TCA_TAPRIO_ATTR_FLAGS);
    add_integer(tx_buffer, "txtime_delay", options, TCA_TAPRIO_ATTR_TXTIME_DELAY);
    add_traffic_classes(tx_buffer, options);
}

static void add_etf(struct tx_buffer *tx_buffer, struct payload options)
{
    struct tc_etf_qopt etf;
    if (copy_payload(find_attribute(options, TCA_ETF_PARMS), &etf, sizeof etf))
        wire_append_format(tx_buffer, "\"delta\":%d,\"clockid\":%d,\"flags\":%u,", etf.delta, etf.clockid, etf.flags);
}

static void add_cbs(struct tx_buffer *tx_buffer, struct payload options)
{
    struct tc_cbs_qopt cbs;
    if (copy_payload(find_attribute(options, TCA_CBS_PARMS), &cbs, sizeof cbs))
        wire_append_format(tx_buffer,
                           "\"offload\":%u,\"hicredit\":%d,\"locredit\":%d,\"idleslope\":%d,\"sendslope\":%d,",
                           cbs.offload, cbs.hicredit, cbs.locredit, cbs.idleslope, cbs.sendslope);
}

void qdiscs_write_message(struct tx_buffer *tx_buffer, const struct nlmsghdr *message, const char *device)
{
    const struct tcmsg *qdisc = NLMSG_DATA(message);
    struct payload attributes = {(const char *)(qdisc + 1), message->nlmsg_len - NLMSG_LENGTH(sizeof *qdisc)};
    struct payload name = find_attribute(attributes, TCA_KIND), options = find_attribute(attributes, TCA_OPTIONS);
    char kind[IF_NAMESIZE] = "";
    copy_payload(name, kind, name.size < sizeof kind ? name.size : sizeof kind - 1);
    wire_append_format(tx_buffer, "{");
    wire_append_string_member(tx_buffer, "device", device);
    wire_append_string_member(tx_buffer, "kind", kind);
    if (strcmp(kind, "taprio") == 0)
        add_taprio(tx_buffer, options);
    else if (strcmp(kind, "mqprio") == 0)
        add_priority_map(tx_buffer, options);
    else if (strcmp(kind, "etf") == 0)
        add_etf(tx_buffer, options);
    else if (strcmp(kind, "cbs") == 0)
        add_cbs(tx_buffer, options);
    wire_append_format(tx_buffer, "\"handle\":%u,\"parent\":%u}", qdisc->tcm_handle, qdisc->tcm_parent);
}

/* Returns false unless the complete dump was received. */
[[nodiscard]] static bool add_dump(struct tx_buffer *tx_buffer, int netlink_socket)
{
    /* The kernel fills at most 32 KiB for each read of a dump. */
    static struct nlmsghdr buffer[(32 << 10) / sizeof(struct nlmsghdr)];
    struct {
        struct nlmsghdr header;
        struct tcmsg body;
    } request = {.header = {sizeof request, RTM_GETQDISC, NLM_F_REQUEST | NLM_F_DUMP, 0, 0}};
    if (send(netlink_socket, &request, sizeof request, 0) < 0)
        return false;
    for (int count = 0;;) {
        ssize_t size = recv(netlink_socket, buffer, sizeof buffer, MSG_DONTWAIT | MSG_TRUNC);
        if (size <= 0 || (size_t)size > sizeof buffer)
            return false;
        for (const struct nlmsghdr *message = buffer; NLMSG_OK(message, size); message = NLMSG_NEXT(message, size)) {
            if (message->nlmsg_type == NLMSG_DONE)
                return true;
            if (message->nlmsg_type != RTM_NEWQDISC || message->nlmsg_len < NLMSG_LENGTH(sizeof(struct tcmsg)))
                return false;
            const struct tcmsg *qdisc = NLMSG_DATA(message);
            struct ifreq interface = {.ifr_ifindex = qdisc->tcm_ifindex};
            if (!qdisc->tcm_handle || ioctl(netlink_socket, SIOCGIFNAME, &interface) != 0)
                continue;
            if (count == MAX_QDISCS)
                return false;
            if (count++)
                wire_append_format(tx_buffer, ",");
            qdiscs_write_message(tx_buffer, message, interface.ifr_name);
        }
    }
}

void qdiscs_write_all(struct tx_buffer *tx_buffer)
{
    static int netlink_socket = -1;
    if (netlink_socket < 0 && (netlink_socket = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE)) < 0)
        return;
    size_t start = tx_buffer->length;
    wire_append_format(tx_buffer, "\"qdiscs\":[");
    if (add_dump(tx_buffer, netlink_socket)) {
        wire_append_format(tx_buffer, "],");
        return;
    }
    /* Closing the socket discards the unread part of the dump. */
    tx_buffer->length = start;
    close(netlink_socket);
    netlink_socket = -1;
}
