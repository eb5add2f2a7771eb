#include "agent/standalone.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

#include "agent/agent.h"

static volatile sig_atomic_t interrupted;

static void handle_signal(int signal_number)
{
    interrupted = signal_number;
}

static const char *get_first_error(const struct agent *agent)
{
    if (agent->error_message[0])
        return agent->error_message;
    if (agent->bus->config.role == BUS_OFF || !agent->config.duration_ns)
        return "fieldbus requires rtpart.bus, rtpart.bus_port, rtpart.cpus and rtpart.duration";
    return agent->run.error_message[0] ? agent->run.error_message : nullptr;
}

int standalone_run_fieldbus(struct agent *agent)
{
    const struct config *config = &agent->config;
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    signal(SIGINT, handle_signal);
    signal(SIGTERM, handle_signal);
    snprintf(agent->queued_run, COMMAND_SIZE,
             "rtpart.duration=%" PRIu64 " rtpart.period=%" PRIu64 " rtpart.deadline=%" PRIu64
             " rtpart.working_set=%" PRIu64 " rtpart.reads=%" PRIu64 " rtpart.wake=%s",
             config->duration_ns, config->period_ns, config->deadline_ns, config->working_set_bytes, config->read_count,
             config->spin ? "spin" : "sleep");
    while (!get_first_error(agent) && (agent->queued_run[0] || agent->run.active)) {
        if (interrupted)
            agent_stop_run_and_load(agent);
        agent_write_report(agent);
        tx_buffer->length = 0;
        clock_sleep_until(clock_read_monotonic() + 50 * MS);
    }
    if (get_first_error(agent)) {
        fprintf(stderr, "rtpart-agent: %s\n", get_first_error(agent));
        return 2;
    }
    const struct counters *counters = &agent->loops[0].window;
    wire_append_format(tx_buffer, "{");
    bus_write_counters(agent->bus, tx_buffer, true);
    wire_append_format(tx_buffer, "\"cycles\":%" PRIu64 ",\"missed\":%" PRIu64 "}\n", counters->cycles,
                       counters->missed);
    fwrite(tx_buffer->bytes, 1, tx_buffer->length, stdout);
    return 0;
}
