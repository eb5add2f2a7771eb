#include "agent/status.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "agent/host_info.h"
#include "agent/qdiscs.h"
#include "agent/timebase.h"
#include "common/clock.h"
#include "common/files.h"

#define JSON_U64(key) "\"" key "\":%" PRIu64

static const char *format_bool(bool value)
{
    return value ? "true" : "false";
}

static void add_file_text(struct tx_buffer *tx_buffer, const char *key, const char *path)
{
    char text[256];
    files_read_text(path, text, sizeof text);
    /* The kernel prints an unset CPU mask as "(null)". */
    wire_append_string_member(tx_buffer, key, strstr(text, "(null)") ? "" : text);
}

static void add_fair_server(struct tx_buffer *tx_buffer, size_t cpu)
{
    /* A kernel in lockdown logs every denied access. */
    static bool locked_down;
    if (locked_down)
        return;
    char path[96];
    snprintf(path, sizeof path, "/sys/kernel/debug/sched/fair_server/cpu%zu/runtime", cpu);
    errno = 0;
    add_file_text(tx_buffer, "fair_runtime_ns", path);
    locked_down = errno == EPERM;
}

/* Queries the kernel on every call, because the thread's affinity and policy may have changed since it started. */
static void add_thread_state(struct tx_buffer *tx_buffer, struct loop *loop)
{
    cpu_set_t cpus;
    struct sched_param parameters = {0};
    bool pinned = false;
    int policy = SCHED_OTHER;
    if (loop->started) {
        pinned = sched_getaffinity(loop->tid, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) == 1 &&
                 CPU_ISSET(loop->cpu, &cpus);
        policy = sched_getscheduler(loop->tid) & ~SCHED_RESET_ON_FORK;
        sched_getparam(loop->tid, &parameters);
    }
    bool fifo = policy == SCHED_FIFO, round_robin = policy == SCHED_RR && loop->user_task.shared;
    const char *thread_error = pinned ? "" : "the loop is not pinned to its CPU";
    thread_error = fifo || round_robin ? thread_error : "the loop's scheduling policy is not SCHED_FIFO";
    wire_append_string_member(tx_buffer, "problem", loop->error_message[0] ? loop->error_message : thread_error);
    add_fair_server(tx_buffer, loop->cpu);
    wire_append_format(tx_buffer, "\"tid\":%d,\"pmu\":%s,", loop->tid, format_bool(loop->pmu));
    if (loop->user_task.shared)
        wire_append_format(tx_buffer, JSON_U64("period_ns") "," JSON_U64("deadline_ns") ",",
                           loop->user_task.period_ns, loop->user_task.deadline_ns);
    wire_append_format(tx_buffer, "\"cpu\":%zu,\"pinned\":%s,\"policy\":\"%s\",\"priority\":%d,\"locked\":%s",
                       loop->cpu, format_bool(pinned),
                       fifo          ? "fifo"
                       : round_robin ? "rr"
                                     : "other",
                       parameters.sched_priority, format_bool(loop->locked));
}

void status_write_hello(struct agent *agent)
{
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    const struct config *config = &agent->config;
    struct utsname kernel;
    uname(&kernel);
    wire_begin_frame(tx_buffer);
    wire_append_format(tx_buffer, "{" JSON_U64("boot_id") ",\"preempt_rt\":%s,", tx_buffer->boot_id,
                       format_bool(strstr(kernel.version, "PREEMPT_RT") || strstr(kernel.version, "PREEMPT RT")));
    host_info_write_binary_hash(tx_buffer);
    wire_append_string_member(tx_buffer, "kernel", kernel.release);
    wire_append_string_member(tx_buffer, "problem", agent->error_message);
    add_file_text(tx_buffer, "clocksource", "/sys/devices/system/clocksource/clocksource0/current_clocksource");
    add_file_text(tx_buffer, "isolated", "/sys/devices/system/cpu/isolated");
    add_file_text(tx_buffer, "nohz_full", "/sys/devices/system/cpu/nohz_full");
    add_file_text(tx_buffer, "irq_mask", "/proc/irq/default_smp_affinity");
    add_file_text(tx_buffer, "rt_runtime_us", "/proc/sys/kernel/sched_rt_runtime_us");
    add_file_text(tx_buffer, "idle_driver", "/sys/devices/system/cpu/cpuidle/current_driver");
    if (agent->loop_count)
        wire_append_format(tx_buffer,
                           "\"loop\":{" JSON_U64("period_ns") "," JSON_U64("deadline_ns") ","
                           JSON_U64("working_set_bytes") "," JSON_U64("reads") ",\"wake\":\"%s\"},",
                           config->period_ns, config->deadline_ns, config->working_set_bytes, config->read_count,
                           config->observes_user_tasks ? "own"
                           : config->spin              ? "spin"
                                                       : "sleep");
    if (agent->loop_count && config->has_phase)
        wire_append_format(tx_buffer, JSON_U64("phase_ns") "," JSON_U64("clock_steps") ",", config->phase_ns,
                           agent->loops[0].clock_steps);
    bus_write_port_status(agent->bus, tx_buffer);
    wire_append_format(tx_buffer, "\"threads\":[");
    for (size_t i = 0; i < agent->loop_count; i++) {
        wire_append_format(tx_buffer, i ? ",{" : "{");
        add_thread_state(tx_buffer, &agent->loops[i]);
        wire_append_format(tx_buffer, "}");
    }
    wire_append_format(tx_buffer, "]}");
    uint32_t crc = wire_end_frame(tx_buffer, HELLO);
    if (crc == agent->hello_crc && !agent->is_hello_requested)
        wire_discard_frame(tx_buffer);
    agent->hello_crc = crc;
    agent->is_hello_requested = false;
}

static void add_statistics(struct tx_buffer *tx_buffer, const char *key, const struct statistics *statistics)
{
    wire_append_format(tx_buffer, ",\"%s\":{" JSON_U64("min") "," JSON_U64("max") "," JSON_U64("sum") "}", key,
                       statistics->min, statistics->max, statistics->sum);
}

static void add_loop_counters(struct agent *agent, bool for_run)
{
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    wire_append_format(tx_buffer, "\"loops\":[");
    for (size_t i = 0; i < agent->loop_count; i++) {
        const struct counters *counters = for_run ? &agent->loops[i].window : &agent->loops[i].total;
        wire_append_format(tx_buffer,
                           "%s{" JSON_U64("cycles") "," JSON_U64("missed") "," JSON_U64("skipped") ","
                           JSON_U64("first_release_ns"),
                           i ? "," : "", counters->cycles, counters->missed, counters->skipped,
                           counters->first_release_ns);
        add_statistics(tx_buffer, "wakeup_ns", &counters->wakeup_ns);
        add_statistics(tx_buffer, "execution_ns", &counters->execution_ns);
        wire_append_format(tx_buffer, "}");
    }
    wire_append_format(tx_buffer, "]");
}

static void add_bins(struct tx_buffer *tx_buffer, const char *key, _Atomic uint64_t *bins)
{
    wire_append_format(tx_buffer, "\"%s\":[", key);
    for (size_t i = 0; i < PROBE_BIN_COUNT; i++)
        wire_append_format(tx_buffer, "%s%" PRIu64, i ? "," : "", atomic_load(&bins[i]));
    wire_append_format(tx_buffer, "]");
}

static void add_histograms(struct agent *agent)
{
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    wire_append_format(tx_buffer, "\"spreads\":[");
    for (size_t i = 0; i < agent->loop_count; i++) {
        struct probe *probe = loop_get_probe(&agent->loops[i]);
        wire_append_format(tx_buffer, i ? ",{" : "{");
        add_bins(tx_buffer, "wakeup", probe->wakeup_bins);
        wire_append_format(tx_buffer, ",");
        add_bins(tx_buffer, "execution", probe->execution_bins);
        wire_append_format(tx_buffer, "," JSON_U64("counted") "," JSON_U64("cache_misses") "}",
                           atomic_load(&probe->counted), atomic_load(&probe->cache_misses));
    }
    wire_append_format(tx_buffer, "],");
}

/* Every status repeats the request, so it survives a restart of either side. Non-numeric text is ignored. */
static void add_frequency(struct tx_buffer *tx_buffer, const char *path)
{
    char text[32], *end;
    uint64_t kilohertz = strtoull(files_read_text(path, text, sizeof text), &end, 10);
    if (kilohertz && kilohertz <= UINT32_MAX && !end[strspn(end, " \r\n")])
        wire_append_format(tx_buffer, JSON_U64("frequency_khz") ",", kilohertz);
}

void status_write_status(struct agent *agent)
{
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    const struct run *run = &agent->run;
    const struct load *load = &agent->load;
    wire_begin_frame(tx_buffer);
    wire_append_format(tx_buffer, "{" JSON_U64("now_ns") ",", clock_read_monotonic());
    if (agent->frequency_file)
        add_frequency(tx_buffer, agent->frequency_file);
    if (run->active)
        host_info_write_host_time(tx_buffer);
    if (run->state) {
        wire_append_format(tx_buffer, "\"run\":{" JSON_U64("id") ",\"state\":\"%s\",", run->id, run->state);
        wire_append_string_member(tx_buffer, "problem", run->error_message);
        bus_write_counters(agent->bus, tx_buffer, true);
        add_loop_counters(agent, true);
        wire_append_format(tx_buffer, "},");
    }
    if (load->state) {
        wire_append_format(tx_buffer, "\"load\":{" JSON_U64("id") ",\"state\":\"%s\",", load->id, load->state);
        wire_append_string_member(tx_buffer, "problem", load->error_message);
        if (load->io_type != LOAD_IO_NONE)
            wire_append_format(tx_buffer, JSON_U64("bytes") ",", load->bytes);
        wire_append_format(tx_buffer, JSON_U64("cpu_ns") "," JSON_U64("processes") "},", load->cpu_time_ns,
                           load->process_count);
    }
    add_histograms(agent);
    bus_write_counters(agent->bus, tx_buffer, false);
    if (agent->reports_qdiscs)
        qdiscs_write_all(tx_buffer);
    timebase_write_status(tx_buffer, &agent->config);
    add_loop_counters(agent, false);
    wire_append_format(tx_buffer, "}");
    wire_end_frame(tx_buffer, STATUS);
}
