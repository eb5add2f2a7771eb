#include "common/clock_offset.h"

#include "common/clock.h"

constexpr int ROUNDING_NS = 100;
constexpr int INITIAL_READING_COUNT = 8;

static struct clock_offset measure_bounds(clockid_t clock)
{
    uint64_t before_ns = clock_read_monotonic(), wall_ns = clock_read_time(clock), after_ns = clock_read_monotonic();
    return (struct clock_offset){(int64_t)(wall_ns - after_ns) - ROUNDING_NS,
                                 (int64_t)(wall_ns - before_ns) + ROUNDING_NS};
}

static bool intersect_bounds(struct clock_offset *offset, struct clock_offset reading)
{
    if (reading.min_ns > offset->max_ns || reading.max_ns < offset->min_ns)
        return false;
    offset->min_ns = reading.min_ns > offset->min_ns ? reading.min_ns : offset->min_ns;
    offset->max_ns = reading.max_ns < offset->max_ns ? reading.max_ns : offset->max_ns;
    return true;
}

bool clock_offset_update_bounds(struct clock_offset *offset, clockid_t clock)
{
    bool is_initialised = offset->min_ns || offset->max_ns;
    struct clock_offset reading = measure_bounds(clock);
    if (is_initialised && intersect_bounds(offset, reading))
        return false;
    /* A single reading may have been interrupted, which makes its bounds too wide for timing a release. */
    *offset = reading;
    for (int i = 0; i < INITIAL_READING_COUNT; i++)
        intersect_bounds(offset, measure_bounds(clock));
    return is_initialised;
}

int64_t clock_offset_get_estimate(const struct clock_offset *offset)
{
    return offset->min_ns + (offset->max_ns - offset->min_ns) / 2;
}

uint64_t clock_offset_align_release(const struct clock_offset *offset, uint64_t earliest_ns, uint64_t period_ns,
                                    uint64_t phase_ns)
{
    uint64_t current_phase_ns = (earliest_ns + (uint64_t)clock_offset_get_estimate(offset)) % period_ns;
    return earliest_ns + (phase_ns % period_ns + period_ns - current_phase_ns) % period_ns;
}

uint64_t clock_offset_round_to_phase(const struct clock_offset *offset, uint64_t time_ns, uint64_t period_ns,
                                     uint64_t phase_ns)
{
    return clock_offset_align_release(offset, time_ns - period_ns / 2, period_ns, phase_ns) +
           (uint64_t)clock_offset_get_estimate(offset);
}
