#include "agent/agent.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "agent/status.h"
#include "agent/user_task.h"
#include "common/clock.h"
#include "common/files.h"

constexpr int SAMPLES_PER_FRAME = 1024;

/* getrandom() can block early in boot. The ID only has to differ between starts of the agent. */
static uint64_t make_boot_id(void)
{
    char text[64];
    files_read_text("/proc/sys/kernel/random/boot_id", text, sizeof text);
    return ((uint64_t)wire_compute_crc32(text, strlen(text)) << 31) ^ clock_read_monotonic();
}

static void exclude_loop_cpus(const cpu_set_t *loop_cpus)
{
    cpu_set_t allowed, overlap;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    CPU_AND(&overlap, &allowed, loop_cpus);
    CPU_XOR(&allowed, &allowed, &overlap);
    if (CPU_COUNT(&allowed))
        sched_setaffinity(0, sizeof allowed, &allowed);
}

bool agent_start_loops(struct agent *agent, char *arguments, bool strict)
{
    *agent = (struct agent){.is_hello_requested = true};
    struct config *config = &agent->config;
    if (!config_parse_arguments(config, arguments, strict, agent->error_message))
        CPU_ZERO(&config->cpus);
    size_t loop_capacity = config->observes_user_tasks ? MAX_USER_TASKS : (size_t)CPU_COUNT(&config->cpus);
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    tx_buffer->boot_id = make_boot_id();
    tx_buffer->capacity =
        2 * MAX_PAYLOAD_BYTES + loop_capacity * (PROBE_RING_CAPACITY + SAMPLES_PER_FRAME) * sizeof(struct sample);
    if (config->bus.role != BUS_OFF)
        tx_buffer->capacity += (BUS_RING_CAPACITY + SAMPLES_PER_FRAME) * sizeof(struct bus_sample);
    tx_buffer->bytes = malloc(tx_buffer->capacity);
    agent->loops = calloc(loop_capacity ? loop_capacity : 1, sizeof *agent->loops);
    agent->bus = calloc(1, sizeof *agent->bus);
    if (!tx_buffer->bytes || !agent->loops || !agent->bus)
        return false;
    if (loop_capacity) {
        agent->bus->config = config->bus;
        agent->bus->needs_ptp_lock = config->clock == CLOCK_FROM_PORT;
        agent->loops[0].bus = agent->bus;
        bus_connect_port(agent->bus);
    }
    exclude_loop_cpus(&config->cpus);
    struct config background = *config;
    background.duration_ns = background.stall_ns = 0;
    for (size_t cpu = 0; cpu < CPU_SETSIZE && !config->observes_user_tasks; cpu++) {
        if (CPU_ISSET(cpu, &config->cpus))
            loop_start_thread(&agent->loops[agent->loop_count++], cpu, &background);
    }
    return true;
}

static void free_run_workloads(struct agent *agent)
{
    for (size_t i = 0; i < agent->loop_count; i++)
        workload_destroy_state(&agent->loops[i].run.workload);
}

[[nodiscard]] static bool prepare_run(struct agent *agent, struct config *config)
{
    const char *error_message = nullptr;
    config->has_phase = agent->config.has_phase;
    config->phase_ns = agent->config.phase_ns;
    if (!agent->loop_count)
        error_message = "the agent has no loop to measure";
    else if (agent->bus->error_message[0])
        error_message = agent->bus->error_message;
    else if (agent->bus->config.trigger == BUS_TRIGGER_FRAME && (config->spin || config->stall_ns))
        error_message = "rtpart.bus_trigger=frame does not support rtpart.wake=spin or rtpart.stall";
    else if (config->duration_ns < config->period_ns || config->stall_ns > config->duration_ns)
        error_message = "rtpart.duration is shorter than rtpart.period or rtpart.stall";
    for (size_t i = 0; i < agent->loop_count && !error_message; i++) {
        struct loop *loop = &agent->loops[i];
        if (!loop->started)
            error_message = loop->error_message;
        else if (!loop_create_task(&loop->run, config, agent->run.error_message))
            return false;
    }
    if (error_message)
        snprintf(agent->run.error_message, ERROR_MESSAGE_SIZE, "%s", error_message);
    return !error_message;
}

static void start_queued_run(struct agent *agent)
{
    struct config config;
    struct run *run = &agent->run;
    *run = (struct run){0};
    run->active =
        config_parse_arguments(&config, agent->queued_run, true, run->error_message) && prepare_run(agent, &config);
    run->id = config.id;
    run->state = run->active ? "running" : "failed";
    agent->queued_run[0] = '\0';
    if (!run->active)
        free_run_workloads(agent);
    agent->bus->window = (struct bus_counters){0};
    for (size_t i = 0; i < agent->loop_count; i++) {
        struct loop *loop = &agent->loops[i];
        loop->window = (struct counters){0};
        loop->sent = 0;
        loop->cancel = false;
        loop->phase = run->active ? RUN_REQUESTED : RUN_IDLE;
    }
}

static void cancel_run(struct agent *agent)
{
    agent->queued_run[0] = '\0';
    for (size_t i = 0; i < agent->loop_count; i++)
        agent->loops[i].cancel = true;
}

void agent_stop_run_and_load(struct agent *agent)
{
    cancel_run(agent);
    load_stop_process(&agent->load);
}

static void start_load(struct agent *agent, char *arguments)
{
    struct config config;
    struct load *load = &agent->load;
    load_stop_process(load);
    *load = (struct load){.state = "failed"};
    bool is_valid = config_parse_arguments(&config, arguments, true, load->error_message);
    load->id = config.id;
    /* fork() would write-protect the loops' pages and cause page faults in them. */
    if (agent->loop_count)
        snprintf(load->error_message, ERROR_MESSAGE_SIZE, "cannot start a load in an agent that runs a loop");
    else if (is_valid)
        load_start_process(load, &config);
}

void agent_handle_command(struct agent *agent, struct command *command)
{
    switch (command->header.type) {
    case REQUEST_HELLO:
        agent->is_hello_requested = true;
        break;
    case START_RUN:
        cancel_run(agent);
        memcpy(agent->queued_run, command->text, COMMAND_SIZE);
        break;
    case START_LOAD:
        start_load(agent, command->text);
        break;
    case STOP:
        agent_stop_run_and_load(agent);
        break;
    default:
        break;
    }
}

/* Until a user task has joined the run, its probe contains the window of an earlier run. */
static struct probe *get_window_probe(struct loop *loop)
{
    return loop->user_task.stage == USER_TASK_JOINED ? &loop->user_task.shared->probe : &loop->probe;
}

/* Sends exactly the samples that the counters in `loop->window` cover. */
static void send_samples(struct tx_buffer *tx_buffer, struct loop *loop, size_t index)
{
    static struct sample samples[SAMPLES_PER_FRAME];
    for (uint64_t pending_count; (pending_count = loop->window.cycles - loop->window.lost - loop->sent);) {
        size_t sample_count = probe_pop_samples(get_window_probe(loop), samples,
                                                pending_count < SAMPLES_PER_FRAME ? pending_count : SAMPLES_PER_FRAME);
        if (!sample_count)
            return;
        uint32_t prefix[] = {(uint32_t)index, sizeof(struct sample)};
        wire_begin_frame(tx_buffer);
        wire_append_bytes(tx_buffer, prefix, sizeof prefix);
        wire_append_bytes(tx_buffer, samples, sample_count * sizeof *samples);
        wire_end_frame(tx_buffer, SAMPLES);
        loop->sent += sample_count;
    }
}

static void poll_run(struct agent *agent)
{
    size_t finished_count = 0;
    for (size_t i = 0; i < agent->loop_count; i++) {
        struct loop *loop = &agent->loops[i];
        enum run_phase phase = loop->phase;
        if (phase != RUN_REQUESTED && probe_read_counters(&get_window_probe(loop)->published_window, &loop->window)) {
            send_samples(&agent->tx_buffer, loop, i);
            finished_count += phase == RUN_FINISHED;
        }
    }
    bus_write_samples(agent->bus, &agent->tx_buffer);
    if (finished_count == agent->loop_count) {
        agent->run.active = false;
        agent->run.state = agent->loops[0].cancel ? "stopped" : "done";
        free_run_workloads(agent);
    }
}

void agent_write_report(struct agent *agent)
{
    user_task_poll_all(agent);
    bus_connect_port(agent->bus);
    status_write_hello(agent);
    bool is_waiting_for_link = agent->bus->is_open && !agent->bus->ready;
    if (agent->run.active)
        poll_run(agent);
    else if (agent->queued_run[0] && !is_waiting_for_link)
        start_queued_run(agent);
    load_poll_process(&agent->load);
    /* A failed read leaves the previous totals. */
    for (size_t i = 0; i < agent->loop_count; i++)
        (void)probe_read_counters(&loop_get_probe(&agent->loops[i])->published_total, &agent->loops[i].total);
    status_write_status(agent);
}
