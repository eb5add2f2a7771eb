/* One thread runs both the user task and the agent. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/agent.h"
#include "common/clock.h"
#include "rtpart.h"
#include "tests/check.h"

static struct agent agent;
static struct rtpart_loop *task;
static char directory[32];

static bool has_reported(const char *text)
{
    agent.tx_buffer.length = 0;
    agent_write_report(&agent);
    return memmem(agent.tx_buffer.bytes, agent.tx_buffer.length, text, strlen(text));
}

static void send_command(enum frame_type type, const char *arguments)
{
    struct command command = {.header.type = (uint16_t)type};
    snprintf(command.text, sizeof command.text, "%s", arguments);
    agent_handle_command(&agent, &command);
    has_reported("");
    has_reported("");
}

static void start_agent_and_task(void)
{
    char arguments[] = "rtpart.cpus=0-255 rtpart.wake=own";
    setenv("RTPART_LOOPS", mkdtemp(strcpy(directory, "/tmp/rtpart-test-XXXXXX")), 1);
    CHECK(agent_start_loops(&agent, arguments, true) && has_reported("no task on a loop CPU"));
    CHECK((task = rtpart_open(MS, 0, 0)) && has_reported("\"period_ns\":1000000,\"deadline_ns\":1000000"));
}

static void stop_agent_and_task(void)
{
    rtpart_close(task);
    has_reported("");
    has_reported("");
    CHECK(agent.loop_count == 0 && rmdir(directory) == 0);
    free(agent.tx_buffer.bytes);
    free(agent.loops);
    free(agent.bus);
}

static void run_cycles(int count, uint64_t period_ns)
{
    while (count--) {
        simulated.now_ns += period_ns;
        rtpart_start(task, simulated.now_ns - 7 * US);
        rtpart_end(task);
    }
}

TEST(run_records_one_cycle_per_period_of_drifting_user_task)
{
    start_agent_and_task();
    run_cycles(5, MS);
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=100000000 rtpart.wake=own");
    run_cycles(150, MS + 30 * US);
    CHECK(has_reported("\"state\":\"done\"") && agent.loops[0].sent == 100);
    CHECK(agent.loops[0].window.wakeup_ns.max == 7 * US && agent.loops[0].total.cycles == 155);
    stop_agent_and_task();
}

TEST(run_stops_without_earlier_cycles_if_hung_task_never_joins)
{
    start_agent_and_task();
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=10000000");
    run_cycles(10, MS);
    CHECK(has_reported("\"state\":\"done\""));
    send_command(START_RUN, "rtpart.id=2 rtpart.duration=10000000");
    send_command(STOP, "");
    CHECK(has_reported("\"id\":2,\"state\":\"stopped\"") && agent.loops[0].window.cycles == 0);
    stop_agent_and_task();
}

TEST(agent_does_not_record_user_task_during_warm_up)
{
    start_agent_and_task();
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=10000000 rtpart.warm_up=50000000");
    run_cycles(49, MS);
    has_reported("");
    run_cycles(2, MS);
    has_reported("");
    CHECK(agent.loops[0].window.cycles == 0);
    run_cycles(10, MS);
    CHECK(has_reported("\"state\":\"done\"") && agent.loops[0].sent == 10);
    stop_agent_and_task();
}

TEST(agent_reports_task_that_exits_during_run)
{
    start_agent_and_task();
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=10000000");
    run_cycles(3, MS);
    rtpart_close(task);
    task = nullptr;
    CHECK(has_reported("the task has exited"));
    stop_agent_and_task();
}

TEST(failed_open_sets_errno_and_null_loop_records_nothing)
{
    CHECK(!rtpart_open(MS, 2 * MS, 0) && errno == EINVAL);
    setenv("RTPART_LOOPS", "/nonexistent", 1);
    CHECK(!rtpart_open(MS, 0, 0) && errno == ENOENT);
    rtpart_start(nullptr, 1);
    CHECK(rtpart_end(nullptr) == 0);
}

static void run_cycle(uint64_t release_ns, uint64_t execution_ns)
{
    if (simulated.now_ns < release_ns)
        simulated.now_ns = release_ns;
    rtpart_start(task, release_ns);
    simulated.now_ns += execution_ns;
    rtpart_end(task);
}

/* Runs a 1 s measurement in which cycle 100 takes `stall_ns`. The release after it is `release_step` periods later.
 * Returns the time from the first release until the run is done. */
static uint64_t measure_stalled_task(uint64_t stall_ns, uint64_t release_step)
{
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=1000000000");
    uint64_t first_release_ns = simulated.now_ns + MS, release_ns = first_release_ns;
    for (int index = 0; index < 2000 && !has_reported("\"state\":\"done\""); index++) {
        run_cycle(release_ns, index == 100 ? stall_ns : 10 * US);
        release_ns += (index == 100 ? release_step : 1) * MS;
    }
    return simulated.now_ns - first_release_ns;
}

TEST(executed_late_releases_count_once_and_run_lasts_its_duration)
{
    start_agent_and_task();
    CHECK(measure_stalled_task(50 * MS + 100 * US, 1) == 999 * MS + 10 * US);
    const struct loop *loop = &agent.loops[0];
    CHECK(loop->window.cycles == 1000 && loop->window.skipped == 0 && loop->sent == 1000);
    CHECK(loop->window.missed == 50 && loop->total.missed == 50);
    CHECK(loop->window.wakeup_ns.max == 49 * MS + 100 * US);
    stop_agent_and_task();
}

TEST(omitted_releases_count_as_skipped_with_or_without_overrun)
{
    /* Duration of cycle 100, periods until the next release, and expected misses. */
    const uint64_t cases[][3] = {{50 * MS + 100 * US, 51, 51}, {50 * MS + 100 * US, 41, 50}, {10 * US, 51, 50}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        start_agent_and_task();
        CHECK(measure_stalled_task(cases[i][0], cases[i][1]) == 999 * MS + 10 * US);
        const struct loop *loop = &agent.loops[0];
        CHECK(loop->window.skipped == cases[i][1] - 1 && loop->window.cycles + loop->window.skipped == 1000);
        CHECK(loop->window.missed == cases[i][2] && loop->total.missed == loop->window.missed);
        stop_agent_and_task();
    }
}

TEST(releases_skipped_after_run_count_only_in_totals)
{
    start_agent_and_task();
    measure_stalled_task(5 * SECOND, 5001);
    const struct loop *loop = &agent.loops[0];
    CHECK(loop->window.cycles == 101 && loop->window.skipped == 899 && loop->total.skipped == 5000);
    stop_agent_and_task();
}

TEST(run_lasts_its_duration_if_task_cycles_faster_than_its_period)
{
    start_agent_and_task();
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=100000000");
    run_cycles(900, MS / 10);
    CHECK(has_reported("\"state\":\"running\""));
    run_cycles(100, MS / 10);
    CHECK(has_reported("\"state\":\"done\""));
    stop_agent_and_task();
}
