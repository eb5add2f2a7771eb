#include <string.h>

#include "common/clock.h"
#include "loop/loop.h"
#include "tests/check.h"

static struct loop loop;

static struct counters run_task(struct config config)
{
    memset(&loop, 0, sizeof loop);
    config.deadline_ns = config.period_ns;
    CHECK(loop_create_task(&loop.run, &config, loop.error_message));
    probe_open_window(&loop.probe);
    loop_run_task(&loop, &loop.run);
    return loop.probe.window;
}

TEST(run_executes_one_cycle_per_period)
{
    simulated.oversleep_ns = 20 * US;
    struct counters counters = run_task((struct config){.period_ns = 250 * US, .duration_ns = SECOND});
    CHECK(counters.cycles == 4000 && counters.missed == 0);
    CHECK(counters.wakeup_ns.min == 20 * US && counters.wakeup_ns.max == 20 * US);
}

TEST(releases_maximise_distance_from_kernel_tick)
{
    CHECK(run_task((struct config){.period_ns = 250 * US, .duration_ns = MS}).first_release_ns % (250 * US) ==
          125 * US);
    CHECK(run_task((struct config){.period_ns = 10 * MS, .duration_ns = 10 * MS}).first_release_ns % MS == 500 * US);
}

TEST(injected_stall_appears_once_with_its_duration_and_misses)
{
    simulated.oversleep_ns = 20 * US;
    struct counters counters =
        run_task((struct config){.period_ns = MS, .duration_ns = SECOND, .stall_ns = 10500 * US});
    CHECK(counters.wakeup_ns.max == 10520 * US);
    CHECK(counters.missed == 11 && counters.skipped == 10 && counters.cycles == 990);
    size_t injected = 0;
    for (struct sample sample; probe_pop_samples(&loop.probe, &sample, 1);)
        injected += sample.flags == (SAMPLE_INJECTED | SAMPLE_MISSED);
    CHECK(injected == 1);
}

TEST(loop_does_not_count_releases_after_run_as_skipped)
{
    simulated.oversleep_ns = SECOND;
    struct counters counters = run_task((struct config){.period_ns = MS, .duration_ns = 10 * MS});
    CHECK(counters.cycles == 1 && counters.skipped == 9 && counters.missed == 10);
}

TEST(spin_margin_shrinks_with_short_oversleep)
{
    simulated = (struct simulated){.now_ns = SECOND, .tick_ns = 100, .oversleep_ns = 8 * US};
    struct counters counters =
        run_task((struct config){.period_ns = 250 * US, .duration_ns = 5 * SECOND, .spin = true});
    CHECK(counters.wakeup_ns.max <= 200);
    CHECK(loop.run.spin_margin_ns > 8 * US && loop.run.spin_margin_ns < 16 * US);
}

TEST(spin_margin_grows_with_long_oversleep)
{
    simulated = (struct simulated){.now_ns = SECOND, .tick_ns = US, .oversleep_ns = MS};
    run_task((struct config){.period_ns = 10 * MS, .duration_ns = SECOND, .spin = true});
    size_t late = 0;
    for (struct sample sample; probe_pop_samples(&loop.probe, &sample, 1);)
        late += sample.wakeup_ns > 2 * US;
    CHECK(late > 0 && late <= 8);
}

TEST(spin_margin_never_exceeds_half_period)
{
    CHECK(loop_adapt_spin_margin(120 * US, SECOND, 250 * US) == 125 * US);
}

TEST(loop_rejects_working_set_above_available_memory)
{
    CHECK(!loop_create_task(&loop.run, &(struct config){.period_ns = MS, .working_set_bytes = UINT64_C(1) << 50},
                            loop.error_message));
    CHECK(strstr(loop.error_message, "working set"));
}

TEST(warm_up_runs_cycles_without_storing_samples)
{
    memset(&loop, 0, sizeof loop);
    struct config config = {
        .period_ns = MS, .deadline_ns = MS, .duration_ns = 10 * MS, .warm_up_ns = 30 * MS, .stall_ns = 2 * MS};
    CHECK(loop_create_task(&loop.run, &config, loop.error_message));
    loop_run_warm_up(&loop);
    CHECK(loop.probe.total.cycles == 30 && !loop.probe.total.missed && !loop.probe.head);
    CHECK(loop.run.config.duration_ns == 10 * MS && loop.run.config.stall_ns == 2 * MS);
}
