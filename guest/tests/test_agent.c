#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "agent/agent.h"
#include "common/clock.h"
#include "tests/check.h"

static struct agent agent;

/* The test runs the real-time thread's code itself, so it needs no privilege for SCHED_FIFO. */
static struct loop *start_agent(const char *arguments, size_t loop_count)
{
    char text[128];
    snprintf(text, sizeof text, "%s", arguments);
    free(agent.tx_buffer.bytes);
    free(agent.loops);
    free(agent.bus);
    CHECK(agent_start_loops(&agent, text, false));
    agent.loop_count = loop_count;
    agent.loops[0].started = true;
    return agent.loops;
}

static void send_command(enum frame_type type, const char *arguments)
{
    struct command command = {.header.type = (uint16_t)type};
    snprintf(command.text, sizeof command.text, "%s", arguments);
    agent_handle_command(&agent, &command);
}

static bool has_reported(const char *text)
{
    agent.tx_buffer.length = 0;
    agent_write_report(&agent);
    return memmem(agent.tx_buffer.bytes, agent.tx_buffer.length, text, strlen(text));
}

static void execute_run(struct loop *loop)
{
    probe_open_window(&loop->probe);
    loop_run_task(loop, &loop->run);
    loop->phase = RUN_FINISHED;
}

TEST(agent_reports_invalid_command_line_and_starts_no_loop)
{
    start_agent("rtpart.cpus=1 rtpart.period=1", 0);
    CHECK(CPU_COUNT(&agent.config.cpus) == 0);
    CHECK(has_reported("\"problem\":\"invalid agent argument rtpart.period=1\""));
}

TEST(agent_repeats_unchanged_hello_only_on_request)
{
    start_agent("", 0);
    CHECK(has_reported("boot_id") && !has_reported("boot_id"));
    send_command(REQUEST_HELLO, "");
    CHECK(has_reported("boot_id"));
}

TEST(agent_reports_run_done_with_its_last_sample)
{
    struct loop *loop = start_agent("", 1);
    send_command(START_RUN, "rtpart.id=9 rtpart.period=1000000 rtpart.duration=3000000000 rtpart.reads=1");
    CHECK(has_reported("\"id\":9,\"state\":\"running\"") && loop->phase == RUN_REQUESTED);
    execute_run(loop);
    CHECK(has_reported("\"state\":\"done\",\"loops\":[{\"cycles\":3000,") && loop->sent == 3000);
    CHECK(!loop->run.workload.lines);
}

TEST(agent_queues_run_until_loop_finishes_previous_run)
{
    struct loop *loop = start_agent("", 1);
    send_command(START_RUN, "rtpart.id=1 rtpart.duration=1000000");
    CHECK(has_reported("\"id\":1,\"state\":\"running\""));
    send_command(START_RUN, "rtpart.id=2 rtpart.duration=1000000");
    CHECK(has_reported("\"id\":1,\"state\":\"running\""));
    execute_run(loop);
    CHECK(has_reported("\"id\":1,\"state\":\"stopped\""));
    CHECK(has_reported("\"id\":2,\"state\":\"running\",\"loops\":[{\"cycles\":0,"));
    execute_run(loop);
    CHECK(has_reported("\"id\":2,\"state\":\"done\""));
}

TEST(agent_rejects_run_without_duration)
{
    struct loop *loop = start_agent("", 1);
    send_command(START_RUN, "rtpart.id=1");
    CHECK(has_reported("\"id\":1,\"state\":\"failed\"") && loop->phase == RUN_IDLE);
}

TEST(agent_rejects_unknown_load_and_load_with_loop)
{
    start_agent("", 0);
    send_command(START_LOAD, "rtpart.id=1 rtpart.load=reboot");
    CHECK(has_reported("unknown load: rtpart.load=reboot"));
    start_agent("", 1);
    send_command(START_LOAD, "rtpart.id=1 rtpart.load=cpu");
    CHECK(has_reported("cannot start a load") && !agent.load.pid);
}

static bool has_reported_frequency(const char *file_text, const char *text)
{
    char path[] = "/tmp/rtpart-frequency-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    fputs(file_text, file);
    fclose(file);
    agent.frequency_file = path;
    bool reported = has_reported(text);
    agent.frequency_file = nullptr;
    remove(path);
    return reported;
}

TEST(status_includes_frequency_request_only_if_numeric)
{
    start_agent("", 0);
    CHECK(has_reported_frequency("3100000\n", "\"frequency_khz\":3100000,"));
    CHECK(has_reported_frequency("800000\r\n", "\"frequency_khz\":800000,"));
    CHECK(!has_reported_frequency("3.1GHz\n", "frequency_khz") && !has_reported_frequency("-1", "frequency_khz"));
    CHECK(!has_reported_frequency("", "frequency_khz") && !has_reported("frequency_khz"));
}
