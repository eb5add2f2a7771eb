/* A periodic task marks the start and end of each cycle in a probe, and one other thread reads the results.
 * The task never waits for the reader: a full ring drops the sample, and the counters still include that cycle.
 * A probe contains no pointers, so it also works in shared memory. Initialise it to zero. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "probe/sample.h"

constexpr unsigned PROBE_RING_CAPACITY = 32768;
/* Upper bounds of 1, 2, 3, 5 and 7 times each power of ten from 1 us to 100 ms, and one overflow bin. */
constexpr unsigned PROBE_BIN_COUNT = 27;

struct statistics {
    uint64_t min, max, sum;
};

struct counters {
    uint64_t cycles, missed, skipped, lost, first_release_ns; /* `lost` counts samples that a full ring dropped */
    struct statistics wakeup_ns, execution_ns;
};

struct schedule {
    uint64_t period_ns, deadline_ns;
    uint64_t last_release_ns; /* later releases do not count as skipped; UINT64_MAX for an endless task */
};

/* `version` is odd during a write. */
struct counters_seqlock {
    _Atomic uint64_t version, words[sizeof(struct counters) / sizeof(uint64_t)];
};

struct probe {
    struct sample current;
    struct counters total, window;
    bool window_open;
    struct counters_seqlock published_total, published_window;
    _Atomic uint64_t wakeup_bins[PROBE_BIN_COUNT], execution_bins[PROBE_BIN_COUNT]; /* of all cycles, like `total` */
    _Atomic uint64_t counted, cache_misses; /* the number of cycles with SAMPLE_COUNTED, and their sum of misses */
    _Atomic uint64_t head;
    /* Prevents false sharing of `tail`, which the reader writes. alignas would change the layout of struct shared. */
    char padding_before_tail[64];
    _Atomic uint64_t tail;
    char padding_after_tail[64];
    struct sample ring[PROBE_RING_CAPACITY];
};

/* For the task. Samples are stored only while a window is open; the totals count every cycle. */

/* Also resets the window's counters. */
void probe_open_window(struct probe *probe);
void probe_close_window(struct probe *probe);
/* `release_ns` is the cycle's scheduled start on CLOCK_MONOTONIC. `flags` is 0 or SAMPLE_INJECTED. */
void probe_start_cycle(struct probe *probe, uint64_t release_ns, uint32_t flags);
/* Returns the time of the next release that has not passed. */
uint64_t probe_end_cycle(struct probe *probe, const struct schedule *schedule);
/* The three steps of probe_end_cycle, for a caller that computes `skipped` itself. The first fills `probe->current`. */
uint64_t probe_measure_cycle(struct probe *probe, const struct schedule *schedule);
void probe_add_to_total(struct probe *probe, const struct sample *sample);
void probe_add_to_window(struct probe *probe, const struct sample *sample);

/* For the reader. */

/* Returns false, and leaves `counters` unchanged, if the task was interrupted during a write. */
[[nodiscard]] bool probe_read_counters(struct counters_seqlock *seqlock, struct counters *counters);
/* Moves at most `capacity` samples from the ring to `samples`, oldest first, and returns their number. */
[[nodiscard]] size_t probe_pop_samples(struct probe *probe, struct sample *samples, size_t capacity);
