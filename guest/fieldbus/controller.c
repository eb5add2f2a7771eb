/* The controller. It counts sensor frames by sequence number, and by elapsed time while none arrives. */
#include <string.h>

#include "fieldbus/bus.h"

constexpr int MAX_FRAMES_PER_CYCLE = 256;
#define ADD(field, amount) BUS_ADD(bus, bus->window_open, field, amount)

/* Returns the number of frames overdue at `time_ns`. A frame is overdue one period after its expected arrival. */
static uint64_t count_overdue_frames(const struct bus *bus, uint64_t time_ns)
{
    uint64_t periods = time_ns > bus->last_receive_ns ? (time_ns - bus->last_receive_ns) / bus->period_ns : 0;
    return periods ? periods - 1 : 0;
}

/* Records turnaround times in sequence order. An answer sent before `limit_ns` no longer waits for its transmit
 * timestamp, which some ports never provide. */
static void settle_frames(struct bus *bus, uint64_t limit_ns)
{
    bus_collect_tx_timestamps(bus);
    if (bus->newest - bus->settled > BUS_SLOT_COUNT)
        bus->settled = bus->newest - BUS_SLOT_COUNT;
    for (; bus->settled < bus->newest; bus->settled++) {
        const struct bus_slot *slot = bus_find_slot(bus, bus->settled + 1);
        if (!slot || !slot->answered || slot->dropped)
            continue;
        if (!slot->confirmed && bus->port.read_tx_timestamp && slot->end.software_ns >= limit_ns)
            return;
        bool late = bus_record_slot_latency(bus, bus->window_open, TURNAROUND, slot);
        ADD(sensor.late, late);
    }
}

/* Sequence numbers are not comparable across sessions, so the frames overdue at `time_ns` count as lost. */
static void reset_session(struct bus *bus, uint64_t time_ns)
{
    /* Do not record an answer that still waits for its gate: its turnaround time would be too short. */
    settle_frames(bus, bus->has_tx_timestamps ? 0 : UINT64_MAX);
    uint64_t missing = count_overdue_frames(bus, time_ns);
    bus->overdue = 0;
    ADD(sensor.sent, missing);
    bus->session = bus->pending_mask = 0;
    bus->epoch++;
    bus->has_report = false;
}

static uint32_t clamp_count(uint32_t value, uint32_t maximum)
{
    return value < maximum ? value : maximum;
}

/* The device's counts apply from the first frame that this controller could have answered. */
static void apply_device_report(struct bus *bus, const struct bus_payload *sensor)
{
    const struct bus_report *current = &sensor->report, *previous = &bus->last_report;
    if (bus->has_report) {
        uint32_t sent = current->settled - previous->settled,
                 received = clamp_count(current->received - previous->received, sent);
        ADD(exchanges.sent, sent);
        ADD(exchanges.received, received);
        ADD(exchanges.late, clamp_count(current->late - previous->late, received));
        ADD(exchanges.duplicate, current->duplicate - previous->duplicate);
    }
    bus->has_report |= (int32_t)(current->settled - (uint32_t)(bus->first - 1)) >= 0;
    bus->last_report = *current;
    if (sensor->round_trip_ns && sensor->round_trip_ns < 3600 * SECOND)
        bus_record_sample(bus, bus->window_open, ROUND_TRIP, sensor->round_trip_ns);
}

static void handle_sensor_frame(struct bus *bus, const struct bus_payload *sensor)
{
    struct timestamp arrival = bus->frame.timestamp;
    uint64_t sequence = sensor->sequence;
    if (sensor->session != bus->session) {
        bus->period_ns = sensor->period_ns;
        reset_session(bus, arrival.software_ns);
        bus->session = sensor->session;
        bus->first = sequence;
        bus->newest = bus->settled = sequence - 1;
    }
    bool duplicate = bus_find_slot(bus, sequence) && sequence <= bus->newest;
    ADD(sensor.duplicate, duplicate);
    if (duplicate || sequence < bus->first || sequence + BUS_SLOT_COUNT <= bus->newest)
        return;
    memcpy(bus->peer_address, bus->frame.bytes + sizeof bus->peer_address, sizeof bus->peer_address);
    bus->slots[sequence % BUS_SLOT_COUNT] =
        (struct bus_slot){.epoch = bus->epoch, .sequence = sequence, .start = arrival};
    if (sequence > bus->newest) {
        uint64_t sequence_gap = sequence - bus->newest;
        ADD(sensor.sent, sequence_gap);
        bus->pending_mask = sequence_gap < 64 ? bus->pending_mask << sequence_gap : 0;
        bus->newest = sequence;
        bus->period_ns = sensor->period_ns;
        bus->last_receive_ns = arrival.software_ns;
        apply_device_report(bus, sensor);
    }
    ADD(sensor.received, 1);
    if (bus->newest - sequence < 64)
        bus->pending_mask |= UINT64_C(1) << (bus->newest - sequence);
}

uint64_t controller_receive_frames(struct bus *bus)
{
    struct bus_payload sensor;
    for (int budget = MAX_FRAMES_PER_CYCLE; bus_receive_frame(bus, SENSOR, &sensor, &budget);) {
        if (sensor.session && sensor.period_ns >= 10 * US && sensor.period_ns <= 10 * SECOND)
            handle_sensor_frame(bus, &sensor);
    }
    return bus->pending_mask
               ? bus_find_slot(bus, bus->newest - (uint64_t)__builtin_ctzll(bus->pending_mask))->start.software_ns
               : 0;
}

/* One frame answers all frames of this cycle, because the gate's window fits only one. */
void controller_send_answer(struct bus *bus, uint64_t launch_ns)
{
    uint64_t now_ns = clock_read_monotonic();
    if (bus->pending_mask) {
        struct bus_payload answer = {.kind = ANSWER, .sequence = bus->newest, .answered_mask = bus->pending_mask};
        bool sent = bus_send_frame(bus, &answer, launch_ns);
        for (uint64_t sequence = bus->newest; bus->pending_mask; bus->pending_mask >>= 1, sequence--) {
            if (bus->pending_mask & 1) {
                struct bus_slot *slot = bus_find_slot(bus, sequence);
                slot->answered = sent;
                slot->end.software_ns = now_ns;
            }
        }
    }
    settle_frames(bus, now_ns > 16 * bus->period_ns ? now_ns - 16 * bus->period_ns : 0);
    bus->overdue = count_overdue_frames(bus, now_ns);
}

void controller_end_session(struct bus *bus)
{
    reset_session(bus, clock_read_monotonic());
}
