/* The fieldbus: a field device sends a sensor frame each cycle, and a controller answers. See docs/fieldbus.md.
 * The real-time thread owns the state. The serving thread opens the port and reads the atomic fields. */
#pragma once

#include <stdatomic.h>

#include "common/clock.h"
#include "fieldbus/port.h"
#include "protocol/wire.h"

constexpr uint32_t BUS_MAGIC = 0x31425452; /* "RTB1" */
constexpr unsigned BUS_SLOT_COUNT = 4096;
constexpr unsigned BUS_RING_CAPACITY = 32768;
constexpr uint64_t BUS_ANSWER_TIMEOUT_NS = SECOND; /* a later answer counts as lost */

/* Both are measured from `open_time_ns`. */
constexpr uint64_t BUS_CARRIER_TIMEOUT_NS = 10 * SECOND;
constexpr uint64_t BUS_LOCK_TIMEOUT_NS = 30 * SECOND;

enum bus_kind { SENSOR = 1, ANSWER = 2 };
enum bus_metric { TURNAROUND, ROUND_TRIP };

/* The device's counts, modulo 2^32, for its frames up to sequence number `settled`. */
struct bus_report {
    uint32_t settled, received, late, duplicate;
};

struct bus_payload {
    uint32_t magic, kind;
    uint64_t session, sequence, timestamp;
    union {
        uint64_t period_ns; /* SENSOR: the device's period */
        uint64_t answered_mask; /* ANSWER: bit N answers frame `sequence` - N */
    };
    uint64_t round_trip_ns; /* of an earlier frame, each reported once; or 0 */
    struct bus_report report;
};

struct bus_counts {
    _Atomic uint64_t sent, received, late, duplicate;
};

/* Latency statistics, in nanoseconds. */
struct bus_statistics {
    _Atomic uint64_t count, min, max, sum;
};

struct bus_counters {
    struct bus_counts sensor, exchanges;
    struct bus_statistics statistics[2]; /* indexed by enum bus_metric */
    _Atomic uint64_t unsent, hardware_stamped;
};

/* One sensor frame. On the device, `start` is its transmission and `end` the reception of its answer.
 * On the controller, `start` is its reception and `end` the transmission of its answer. */
struct bus_slot {
    uint64_t epoch, sequence;
    struct timestamp start, end;
    bool answered, confirmed, dropped;
};

/* Sent to the host in this layout. */
struct bus_sample {
    uint64_t metric, value_ns;
};

struct bus {
    struct bus_config config;
    struct port port;
    atomic_bool ready; /* the real-time thread may use the port */
    bool is_open, needs_ptp_lock, has_lost_carrier;
    uint64_t open_time_ns;
    char error_message[ERROR_MESSAGE_SIZE];

    uint64_t period_ns, session;
    uint64_t epoch; /* number of ended sessions; invalidates old slots if a session resumes and repeats a sequence */
    uint64_t first, settled, newest; /* sequence numbers; frames up to `settled` have their final result */
    struct bus_slot slots[BUS_SLOT_COUNT];
    uint8_t peer_address[6];
    uint64_t last_receive_ns; /* arrival of the peer's latest frame */
    struct frame frame;
    bool has_tx_timestamps;

    /* Device only. */
    uint64_t window_first_sequence, last_answered, last_reported, pending_round_trip_ns;
    /* Controller only. */
    uint64_t pending_mask; /* bit N: frame `newest` - N is not yet answered */
    struct bus_report last_report;
    bool has_report;

    struct bus_counters total, window;
    bool window_open;
    _Atomic uint64_t overdue; /* sensor frames that were due since `last_receive_ns` */
    _Atomic uint64_t head, tail;
    struct bus_sample ring[BUS_RING_CAPACITY];
};

/* For the real-time thread, in call order. `launch_ns` is a time on CLOCK_TAI, or 0 to send immediately. */

/* If `in_window` is true, frames also count in `bus->window` and produce samples. */
void bus_start_task(struct bus *bus, uint64_t period_ns, bool in_window);
/* Sends one sensor frame and processes the answers that have arrived. */
void device_run_cycle(struct bus *bus, uint64_t launch_ns);
/* Returns the arrival time of the newest unanswered frame on CLOCK_MONOTONIC, or 0 if there is none. */
uint64_t controller_receive_frames(struct bus *bus);
/* Answers all pending sensor frames with one frame. */
void controller_send_answer(struct bus *bus, uint64_t launch_ns);
/* In a window, a device blocks until each of its frames is answered or has timed out. */
void bus_finish_task(struct bus *bus);

/* For the serving thread. */

/* Opens the port if necessary and updates `bus->ready`. Never blocks, and does nothing once the bus is ready.
 * Fills `bus->error_message` on failure. */
void bus_connect_port(struct bus *bus);
/* Sets `bus->ready` once the port has a carrier and, after a loss of carrier, a PTP lock; or after their timeouts. */
void bus_update_readiness(struct bus *bus, bool has_carrier, bool is_locked);
/* Moves the samples from `bus->ring` into BUS_SAMPLES frames. */
void bus_write_samples(struct bus *bus, struct tx_buffer *tx_buffer);
/* These append "fieldbus":{...} and a comma, or nothing for BUS_OFF. `for_run` selects `window` instead of `total`. */
void bus_write_port_status(const struct bus *bus, struct tx_buffer *tx_buffer);
void bus_write_counters(const struct bus *bus, struct tx_buffer *tx_buffer, bool for_run);

/* Internal to bus.c, controller.c and device.c. */

#define BUS_ADD(bus, in_window, field, amount)                                                                         \
    bus_add_count(&(bus)->total.field, (in_window) ? &(bus)->window.field : nullptr, amount)

/* `window` may be nullptr. */
void bus_add_count(_Atomic uint64_t *total, _Atomic uint64_t *window, uint64_t amount);
/* Returns nullptr if no slot contains frame `sequence` of the current epoch. */
[[nodiscard]] struct bus_slot *bus_find_slot(struct bus *bus, uint64_t sequence);
/* Sets the magic and session of `payload` and sends it. Returns false, and counts it as unsent, on failure. */
[[nodiscard]] bool bus_send_frame(struct bus *bus, struct bus_payload *payload, uint64_t launch_ns);
/* Receives the next frame of `kind` for this port into `bus->frame` and `payload`. Returns false if there is none.
 * Each read decrements `*budget`, so that a flood of frames cannot block the loop. */
[[nodiscard]] bool bus_receive_frame(struct bus *bus, enum bus_kind kind, struct bus_payload *payload, int *budget);
/* Copies the available transmit timestamps into their slots. */
void bus_collect_tx_timestamps(struct bus *bus);
/* Returns `end` - `start` in nanoseconds, at least 1. Uses hardware timestamps if both have one. */
uint64_t bus_compute_latency(const struct bus_slot *slot);
void bus_record_sample(struct bus *bus, bool in_window, enum bus_metric metric, uint64_t value_ns);
/* Records the latency of `slot` under `metric`. Returns true if it exceeds `bus->period_ns`. */
bool bus_record_slot_latency(struct bus *bus, bool in_window, enum bus_metric metric, const struct bus_slot *slot);
void device_settle_all_frames(struct bus *bus);
void controller_end_session(struct bus *bus);
