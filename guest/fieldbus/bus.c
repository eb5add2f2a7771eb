/* Code shared by the field device and the controller: frames, timestamps and samples. */
#include "fieldbus/bus.h"

#include <linux/if_ether.h>
#include <string.h>

static_assert(offsetof(struct bus_payload, timestamp) == TIMESTAMP_OFFSET,
              "the XDP program writes at TIMESTAMP_OFFSET");
static_assert(ETH_HLEN + 4 + sizeof(struct bus_payload) == BUS_MIN_FRAME_BYTES,
              "the minimum frame fits a VLAN tag and the payload");

static const uint8_t broadcast_address[ETH_ALEN] = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff};

void bus_add_count(_Atomic uint64_t *total, _Atomic uint64_t *window, uint64_t amount)
{
    *total += amount;
    if (window)
        *window += amount;
}

struct bus_slot *bus_find_slot(struct bus *bus, uint64_t sequence)
{
    struct bus_slot *slot = &bus->slots[sequence % BUS_SLOT_COUNT];
    return sequence && slot->sequence == sequence && slot->epoch == bus->epoch ? slot : nullptr;
}

static uint8_t *write_be16(uint8_t *cursor, uint64_t number)
{
    cursor[0] = (uint8_t)(number >> 8);
    cursor[1] = (uint8_t)number;
    return cursor + 2;
}

bool bus_send_frame(struct bus *bus, struct bus_payload *payload, uint64_t launch_ns)
{
    const struct bus_config *config = &bus->config;
    struct frame *frame = &bus->frame;
    /* A device broadcasts until a controller answers, and again after that controller has timed out. */
    bool is_peer_known = payload->kind == ANSWER ||
                         (bus->last_receive_ns &&
                          clock_read_monotonic() - bus->last_receive_ns < BUS_ANSWER_TIMEOUT_NS + bus->period_ns);
    frame->size = config->frame_bytes;
    memset(frame->bytes, 0, frame->size);
    memcpy(frame->bytes,
           config->has_peer ? config->peer
           : is_peer_known  ? bus->peer_address
                            : broadcast_address,
           ETH_ALEN);
    memcpy(frame->bytes + ETH_ALEN, bus->port.address, ETH_ALEN);
    uint8_t *cursor = frame->bytes + 2 * ETH_ALEN;
    if (config->vlan != UNSET)
        cursor = write_be16(write_be16(cursor, ETH_P_8021Q), config->priority << 13 | config->vlan);
    payload->magic = BUS_MAGIC;
    payload->session = bus->session;
    memcpy(write_be16(cursor, BUS_ETHERTYPE), payload, sizeof *payload);
    bool sent = bus->port.send_frame(&bus->port, frame, launch_ns);
    BUS_ADD(bus, bus->window_open, unsent, !sent);
    return sent;
}

[[nodiscard]] static bool parse_payload(const struct frame *frame, struct bus_payload *payload)
{
    size_t offset = port_find_payload(frame);
    if (!offset || frame->size < offset + sizeof *payload)
        return false;
    memcpy(payload, frame->bytes + offset, sizeof *payload);
    return payload->magic == BUS_MAGIC && payload->sequence && payload->sequence < UINT64_C(1) << 48;
}

bool bus_receive_frame(struct bus *bus, enum bus_kind kind, struct bus_payload *payload, int *budget)
{
    struct frame *frame = &bus->frame;
    while ((*budget)-- > 0 && bus->port.receive_frame(&bus->port, frame)) {
        if (!parse_payload(frame, payload) || payload->kind != kind)
            continue;
        if (memcmp(frame->bytes, bus->port.address, ETH_ALEN) && memcmp(frame->bytes, broadcast_address, ETH_ALEN))
            continue;
        if (bus->config.has_peer && memcmp(frame->bytes + ETH_ALEN, bus->config.peer, ETH_ALEN))
            continue;
        /* The kernel enables timestamping asynchronously, and a clock step can put a timestamp in the future. */
        uint64_t now_ns = clock_read_monotonic();
        if (!frame->timestamp.software_ns || frame->timestamp.software_ns > now_ns)
            frame->timestamp.software_ns = now_ns;
        return true;
    }
    return false;
}

static void record_tx_timestamp(struct bus *bus, struct bus_slot *slot, struct timestamp *timestamp)
{
    const struct frame *frame = &bus->frame;
    bus->has_tx_timestamps = true;
    slot->dropped |= frame->dropped;
    /* A clock step can put a timestamp in the future, and the end of a run would wait for that time. */
    if (frame->timestamp.software_ns && frame->timestamp.software_ns <= clock_read_monotonic() && !frame->dropped)
        timestamp->software_ns = frame->timestamp.software_ns;
    if (frame->timestamp.hardware_ns)
        timestamp->hardware_ns = frame->timestamp.hardware_ns;
    slot->confirmed |= frame->dropped || frame->timestamp.hardware_ns || !bus->port.has_hardware_timestamps;
}

void bus_collect_tx_timestamps(struct bus *bus)
{
    struct bus_payload payload;
    while (bus->port.read_tx_timestamp && bus->port.read_tx_timestamp(&bus->port, &bus->frame)) {
        if (!parse_payload(&bus->frame, &payload) || payload.session != bus->session)
            continue;
        BUS_ADD(bus, bus->window_open, unsent, bus->frame.dropped);
        uint64_t answered_mask = payload.kind == ANSWER ? payload.answered_mask : 1;
        for (uint64_t sequence = payload.sequence; answered_mask; answered_mask >>= 1, sequence--) {
            struct bus_slot *slot = bus_find_slot(bus, sequence);
            if (slot && answered_mask & 1)
                record_tx_timestamp(bus, slot, payload.kind == ANSWER ? &slot->end : &slot->start);
        }
    }
}

static bool has_hardware_latency(const struct bus_slot *slot)
{
    return slot->start.hardware_ns && slot->end.hardware_ns > slot->start.hardware_ns;
}

uint64_t bus_compute_latency(const struct bus_slot *slot)
{
    if (has_hardware_latency(slot))
        return slot->end.hardware_ns - slot->start.hardware_ns;
    return slot->end.software_ns > slot->start.software_ns ? slot->end.software_ns - slot->start.software_ns : 1;
}

static void update_statistics(struct bus_statistics *statistics, uint64_t value_ns)
{
    if (!statistics->count || value_ns < statistics->min)
        statistics->min = value_ns;
    if (value_ns > statistics->max)
        statistics->max = value_ns;
    statistics->sum += value_ns;
    statistics->count++;
}

void bus_record_sample(struct bus *bus, bool in_window, enum bus_metric metric, uint64_t value_ns)
{
    update_statistics(&bus->total.statistics[metric], value_ns);
    if (!in_window)
        return;
    update_statistics(&bus->window.statistics[metric], value_ns);
    if (bus->head - bus->tail < BUS_RING_CAPACITY) {
        bus->ring[bus->head % BUS_RING_CAPACITY] = (struct bus_sample){metric, value_ns};
        bus->head++;
    }
}

bool bus_record_slot_latency(struct bus *bus, bool in_window, enum bus_metric metric, const struct bus_slot *slot)
{
    bus_record_sample(bus, in_window, metric, bus_compute_latency(slot));
    BUS_ADD(bus, in_window, hardware_stamped, has_hardware_latency(slot));
    return bus_compute_latency(slot) > bus->period_ns;
}

void bus_start_task(struct bus *bus, uint64_t period_ns, bool in_window)
{
    bus->period_ns = period_ns;
    bus->window_open = in_window;
    bus->window_first_sequence = in_window ? bus->newest + 1 : UINT64_MAX;
    if (bus->config.role == BUS_DEVICE) {
        if (!bus->session)
            bus->session = clock_read_time(CLOCK_REALTIME) | 1;
        return;
    }
    /* Discard the frames that were queued before this run. */
    for (unsigned stale_count = 0; bus->config.when == BUS_IN_RUNS && stale_count < BUS_RING_CAPACITY; stale_count++) {
        if (!bus->port.receive_frame(&bus->port, &bus->frame))
            break;
    }
    bus->last_receive_ns = clock_read_monotonic();
}

void bus_finish_task(struct bus *bus)
{
    if (bus->config.role == BUS_CONTROLLER)
        controller_end_session(bus);
    else if (bus->window_open)
        device_settle_all_frames(bus);
    bus->window_open = false;
}
