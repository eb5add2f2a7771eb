#include <string.h>

#include "loop/loop.h"
#include "tests/check.h"

static struct loop loop;

static struct counters run_phased_task(uint64_t period_ns, uint64_t phase_ns)
{
    struct config config = {.period_ns = period_ns,
                            .deadline_ns = period_ns,
                            .duration_ns = 10 * period_ns,
                            .has_phase = true,
                            .phase_ns = phase_ns};
    CHECK(loop_create_task(&loop.run, &config, loop.error_message));
    probe_open_window(&loop.probe);
    loop_run_task(&loop, &loop.run);
    return loop.probe.window;
}

TEST(loop_aligns_releases_to_tai_phase)
{
    memset(&loop, 0, sizeof loop);
    simulated.wall_offset_ns += 123457;
    struct counters counters = run_phased_task(300 * US, 70 * US);
    CHECK((counters.first_release_ns + simulated.wall_offset_ns) % (300 * US) == 70 * US);
    CHECK(counters.cycles == 10 && loop.clock_steps == 0);
}

TEST(loop_counts_tai_step_and_realigns_phase)
{
    memset(&loop, 0, sizeof loop);
    run_phased_task(MS, 0);
    simulated.wall_offset_ns -= 37 * SECOND + 400 * US;
    CHECK((run_phased_task(MS, 0).first_release_ns + simulated.wall_offset_ns) % MS == 0);
    CHECK(loop.clock_steps == 1);
}

TEST(slow_reading_reports_no_step_and_preserves_precision)
{
    struct clock_offset offset = {0};
    CHECK(!clock_offset_update_bounds(&offset, CLOCK_TAI));
    simulated.tick_ns = MS;
    CHECK(!clock_offset_update_bounds(&offset, CLOCK_TAI));
    CHECK(clock_offset_get_estimate(&offset) == (int64_t)simulated.wall_offset_ns);
}

TEST(launch_time_is_exact_despite_offset_error)
{
    for (int64_t error_ns = -80; error_ns <= 80; error_ns += 80) {
        struct clock_offset offset = {37 * (int64_t)SECOND + error_ns, 37 * (int64_t)SECOND + error_ns};
        CHECK(clock_offset_round_to_phase(&offset, 5 * SECOND + 50 * US, 250 * US, 50 * US) == 42 * SECOND + 50 * US);
    }
}
