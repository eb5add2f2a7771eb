#include "common/clock.h"
#include "tests/check.h"

struct simulated simulated;

uint64_t clock_read_monotonic(void)
{
    return simulated.now_ns += simulated.tick_ns;
}

uint64_t clock_read_time(clockid_t clock)
{
    (void)clock;
    return clock_read_monotonic() + simulated.wall_offset_ns;
}

void clock_sleep_until(uint64_t time_ns)
{
    if (time_ns > simulated.now_ns)
        simulated.now_ns = time_ns + simulated.oversleep_ns;
}
