/* The field device. It classifies its frames in order as received or lost, so sent = received + lost always holds. */
#include <string.h>

#include "fieldbus/bus.h"

constexpr int MAX_FRAMES_PER_CYCLE = 256;

static void receive_answers(struct bus *bus)
{
    struct bus_payload answer;
    for (int budget = MAX_FRAMES_PER_CYCLE; bus_receive_frame(bus, ANSWER, &answer, &budget);) {
        if (answer.session != bus->session)
            continue;
        memcpy(bus->peer_address, bus->frame.bytes + sizeof bus->peer_address, sizeof bus->peer_address);
        bus->last_receive_ns = bus->frame.timestamp.software_ns;
        for (uint64_t sequence = answer.sequence, answered_mask = answer.answered_mask; answered_mask;
             answered_mask >>= 1, sequence--) {
            struct bus_slot *slot = bus_find_slot(bus, sequence);
            if (!slot || !(answered_mask & 1))
                continue;
            BUS_ADD(bus, sequence >= bus->window_first_sequence, exchanges.duplicate, slot->answered);
            if (!slot->answered && sequence > bus->settled) {
                slot->answered = true;
                slot->end = bus->frame.timestamp;
                bus->last_answered = sequence > bus->last_answered ? sequence : bus->last_answered;
            }
        }
    }
}

/* Counts frames in sequence order. An unanswered frame that was sent before `limit_ns` counts as lost. */
static void settle_frames(struct bus *bus, uint64_t limit_ns)
{
    bus_collect_tx_timestamps(bus);
    receive_answers(bus);
    while (bus->settled < bus->newest) {
        const struct bus_slot *slot = bus_find_slot(bus, bus->settled + 1);
        bool is_full = bus->newest - bus->settled >= BUS_SLOT_COUNT - 1,
             in_window = slot->sequence >= bus->window_first_sequence;
        if (!slot->answered && !slot->dropped && slot->start.software_ns >= limit_ns && !is_full)
            return;
        BUS_ADD(bus, in_window, exchanges.sent, 1);
        if (slot->answered) {
            bool late = bus_record_slot_latency(bus, in_window, ROUND_TRIP, slot);
            BUS_ADD(bus, in_window, exchanges.received, 1);
            BUS_ADD(bus, in_window, exchanges.late, late);
        }
        bus->settled++;
    }
}

static uint64_t compute_timeout_cutoff(const struct bus *bus)
{
    uint64_t now_ns = clock_read_monotonic(), timeout_ns = BUS_ANSWER_TIMEOUT_NS + bus->period_ns;
    return now_ns > timeout_ns ? now_ns - timeout_ns : 0;
}

/* Returns the next unreported round-trip time in nanoseconds, or 0. `last_reported` may pass `settled`; otherwise one
 * lost frame would permanently delay all later reports. */
static uint64_t pop_round_trip(struct bus *bus)
{
    if (bus->last_answered - bus->last_reported > BUS_SLOT_COUNT)
        bus->last_reported = bus->last_answered - BUS_SLOT_COUNT;
    while (bus->last_reported < bus->last_answered) {
        const struct bus_slot *slot = bus_find_slot(bus, ++bus->last_reported);
        if (slot && slot->answered)
            return bus_compute_latency(slot);
    }
    return 0;
}

void device_run_cycle(struct bus *bus, uint64_t launch_ns)
{
    const struct bus_counts *counts = &bus->total.exchanges;
    struct bus_payload sensor = {
        .kind = SENSOR,
        .sequence = bus->newest + 1,
        .period_ns = bus->period_ns,
        .round_trip_ns = bus->pending_round_trip_ns,
        .report = {(uint32_t)bus->settled, (uint32_t)counts->received, (uint32_t)counts->late,
                   (uint32_t)counts->duplicate},
    };
    struct bus_slot *slot = &bus->slots[++bus->newest % BUS_SLOT_COUNT];
    *slot =
        (struct bus_slot){.epoch = bus->epoch, .sequence = bus->newest, .start.software_ns = clock_read_monotonic()};
    slot->dropped = !bus_send_frame(bus, &sensor, launch_ns);
    settle_frames(bus, compute_timeout_cutoff(bus));
    bus->pending_round_trip_ns = pop_round_trip(bus);
}

void device_settle_all_frames(struct bus *bus)
{
    for (settle_frames(bus, compute_timeout_cutoff(bus)); bus->settled < bus->newest;
         settle_frames(bus, compute_timeout_cutoff(bus)))
        clock_sleep_until(clock_read_monotonic() + MS);
}
