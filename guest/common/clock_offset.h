/* The offset of a wall clock from CLOCK_MONOTONIC. The kernel slews both equally, so only a step changes it. */
#pragma once

#include <stdint.h>
#include <time.h>

/* Bounds of the offset, which each reading narrows. Initialise to zero. */
struct clock_offset {
    int64_t min_ns, max_ns;
};

/* Reads `clock` and narrows `offset`. Returns true if `clock` was stepped since the previous call. */
bool clock_offset_update_bounds(struct clock_offset *offset, clockid_t clock);
/* Returns the midpoint of the bounds, in nanoseconds. */
int64_t clock_offset_get_estimate(const struct clock_offset *offset);
/* Returns the first CLOCK_MONOTONIC time from `earliest_ns` at which the wall time modulo `period_ns` is `phase_ns`. */
uint64_t clock_offset_align_release(const struct clock_offset *offset, uint64_t earliest_ns, uint64_t period_ns,
                                    uint64_t phase_ns);
/* Returns the wall time with phase `phase_ns` that is nearest to the CLOCK_MONOTONIC time `time_ns`.
 * The result is exact even though `offset` is an estimate. */
uint64_t clock_offset_round_to_phase(const struct clock_offset *offset, uint64_t time_ns, uint64_t period_ns,
                                     uint64_t phase_ns);
