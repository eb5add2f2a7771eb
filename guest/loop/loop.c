#include "loop/loop.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/files.h"
#include "probe/pmu.h"

constexpr uint64_t INITIAL_SPIN_MARGIN_NS = 200 * US;
constexpr uint64_t MIN_SPIN_MARGIN_NS = 5 * US;

static uint64_t select_minimum(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

bool loop_create_task(struct task *task, const struct config *config, char error_message[ERROR_MESSAGE_SIZE])
{
    task->config = *config;
    task->spin_margin_ns = select_minimum(INITIAL_SPIN_MARGIN_NS, config->period_ns / 2);
    /* Locked memory is populated immediately, so an excessive allocation would invoke the OOM killer. */
    uint64_t limit_bytes = files_read_available_memory() / 2;
    if (config->working_set_bytes <= limit_bytes && config->span_bytes <= limit_bytes &&
        workload_create_state(&task->workload, config->working_set_bytes, config->span_bytes, config->read_count))
        return true;
    snprintf(error_message, ERROR_MESSAGE_SIZE,
             "cannot allocate the working set: rtpart.working_set=%" PRIu64 " or rtpart.span=%" PRIu64
             " exceeds half of MemAvailable, or RLIMIT_MEMLOCK",
             config->working_set_bytes, config->span_bytes);
    return false;
}

/* Grows by 1/4 after an oversleep above 3/4 of the margin, and shrinks by 1/4096 otherwise. In equilibrium, about one
 * wake-up in 1000 exceeds that threshold. */
uint64_t loop_adapt_spin_margin(uint64_t spin_margin_ns, uint64_t oversleep_ns, uint64_t period_ns)
{
    if (oversleep_ns > spin_margin_ns - spin_margin_ns / 4)
        return select_minimum(spin_margin_ns + spin_margin_ns / 4, period_ns / 2);
    return spin_margin_ns > MIN_SPIN_MARGIN_NS ? spin_margin_ns - spin_margin_ns / 4096 : spin_margin_ns;
}

static void wait_until(struct task *task, uint64_t time_ns)
{
    if (!task->config.spin) {
        clock_sleep_until(time_ns);
        return;
    }
    uint64_t wake_time_ns = time_ns - task->spin_margin_ns;
    if (clock_read_monotonic() < wake_time_ns) {
        clock_sleep_until(wake_time_ns);
        task->spin_margin_ns =
            loop_adapt_spin_margin(task->spin_margin_ns, clock_read_monotonic() - wake_time_ns, task->config.period_ns);
    }
    while (clock_read_monotonic() < time_ns) {
    }
}

static struct bus *get_usable_bus(struct loop *loop, const struct task *task)
{
    struct bus *bus = loop->bus;
    return bus && bus->ready && (task == &loop->run || bus->config.when == BUS_ALWAYS) ? bus : nullptr;
}

/* The background task also exits when the port becomes ready, so that it restarts with the bus. */
static bool is_exit_requested(struct loop *loop, const struct task *task, const struct bus *bus)
{
    return task == &loop->run ? loop->cancel : loop->phase == RUN_REQUESTED || bus != get_usable_bus(loop, task);
}

/* The kernel's tick fires on multiples of 1 ms and would delay a release at the same time.
 * Returns half the greatest common divisor of `period_ns` and 1 ms. */
static uint64_t compute_phase_between_ticks(uint64_t period_ns)
{
    uint64_t divisor = MS;
    for (uint64_t remainder = period_ns; remainder;) {
        uint64_t next = divisor % remainder;
        divisor = remainder;
        remainder = next;
    }
    return divisor / 2;
}

/* Releases are timed on CLOCK_MONOTONIC, so a step of CLOCK_TAI shifts them once, by less than a period. */
static uint64_t align_to_phase(struct loop *loop, const struct config *config, uint64_t release_ns, bool is_first)
{
    if (!config->has_phase)
        return release_ns;
    bool has_stepped = clock_offset_update_bounds(&loop->tai, CLOCK_TAI);
    loop->clock_steps += has_stepped;
    return has_stepped || is_first
               ? clock_offset_align_release(&loop->tai, release_ns, config->period_ns, config->phase_ns)
               : release_ns;
}

static void run_cycle(struct loop *loop, struct task *task, struct bus *bus, uint64_t release_ns)
{
    if (bus && bus->config.role == BUS_CONTROLLER)
        controller_receive_frames(bus);
    workload_run_step(&task->workload);
    if (!bus)
        return;
    uint64_t launch_ns = 0;
    if (bus->port.has_launch_times)
        launch_ns = clock_offset_round_to_phase(&loop->tai, release_ns, task->config.period_ns, task->config.phase_ns) +
                    bus->config.launch_ns;
    (bus->config.role == BUS_DEVICE ? device_run_cycle : controller_send_answer)(bus, launch_ns);
}

/* A frame's arrival is the release. No release is skipped, because frames are queued. */
static void run_frame_triggered_cycles(struct loop *loop, struct task *task, struct bus *bus)
{
    const struct config *config = &task->config;
    uint64_t end_ns = config->duration_ns ? clock_read_monotonic() + config->duration_ns : UINT64_MAX;
    for (uint64_t now_ns; (now_ns = clock_read_monotonic()) < end_ns && !is_exit_requested(loop, task, bus);) {
        port_wait_for_frame(&bus->port, select_minimum(end_ns - now_ns, 100 * MS));
        uint64_t arrival_ns = controller_receive_frames(bus);
        if (arrival_ns) {
            probe_start_cycle(&loop->probe, arrival_ns, 0);
            workload_run_step(&task->workload);
        }
        controller_send_answer(bus, 0);
        if (arrival_ns)
            probe_end_cycle(&loop->probe, &(struct schedule){config->period_ns, config->deadline_ns, arrival_ns});
    }
}

static void run_timer_triggered_cycles(struct loop *loop, struct task *task, struct bus *bus)
{
    const struct config *config = &task->config;
    uint64_t release_ns = (clock_read_monotonic() / config->period_ns + 2) * config->period_ns +
                          compute_phase_between_ticks(config->period_ns);
    release_ns =
        align_to_phase(loop, config, config->has_phase ? clock_read_monotonic() + config->period_ns : release_ns, true);
    uint64_t stall_release_ns = UINT64_MAX;
    struct schedule schedule = {config->period_ns, config->deadline_ns, UINT64_MAX};
    if (config->duration_ns)
        schedule.last_release_ns = release_ns + (config->duration_ns / config->period_ns - 1) * config->period_ns;
    if (config->stall_ns)
        stall_release_ns =
            release_ns + (config->duration_ns - config->stall_ns) / 2 / config->period_ns * config->period_ns;

    while (release_ns <= schedule.last_release_ns && !is_exit_requested(loop, task, bus)) {
        bool is_stalled = release_ns >= stall_release_ns;
        wait_until(task, is_stalled ? release_ns + config->stall_ns : release_ns);
        probe_start_cycle(&loop->probe, release_ns, is_stalled ? SAMPLE_INJECTED : 0);
        run_cycle(loop, task, bus, release_ns);
        release_ns = align_to_phase(loop, config, probe_end_cycle(&loop->probe, &schedule), false);
        if (is_stalled)
            stall_release_ns = UINT64_MAX;
    }
}

void loop_run_task(struct loop *loop, struct task *task)
{
    struct bus *bus = get_usable_bus(loop, task);
    if (bus)
        bus_start_task(bus, task->config.period_ns, task == &loop->run && loop->phase == RUN_ACTIVE);
    (bus && bus->config.trigger == BUS_TRIGGER_FRAME ? run_frame_triggered_cycles
                                                     : run_timer_triggered_cycles)(loop, task, bus);
    if (bus)
        bus_finish_task(bus);
}

void loop_run_warm_up(struct loop *loop)
{
    struct config *config = &loop->run.config, saved_config = *config;
    if (config->warm_up_ns < config->period_ns)
        return;
    config->duration_ns = config->warm_up_ns;
    config->stall_ns = 0;
    loop_run_task(loop, &loop->run);
    *config = saved_config;
}

static void *run_thread(void *argument)
{
    struct loop *loop = argument;
    loop->pmu = loop->background.config.pmu && pmu_open_counters();
    loop->tid = gettid();
    for (;;) {
        while (loop->phase != RUN_REQUESTED)
            loop_run_task(loop, &loop->background);
        loop_run_warm_up(loop);
        probe_open_window(&loop->probe);
        loop->phase = RUN_ACTIVE;
        loop_run_task(loop, &loop->run);
        probe_close_window(&loop->probe);
        loop->phase = RUN_FINISHED;
    }
    return nullptr;
}

void loop_start_thread(struct loop *loop, size_t cpu, const struct config *config)
{
    loop->cpu = cpu;
    loop->locked = mlockall(MCL_CURRENT | MCL_FUTURE) == 0;
    if (!loop->locked) {
        snprintf(loop->error_message, ERROR_MESSAGE_SIZE, "cannot lock memory: %s", strerror(errno));
        return;
    }
    if (!loop_create_task(&loop->background, config, loop->error_message))
        return;

    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
    pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
    pthread_attr_setschedpolicy(&attributes, SCHED_FIFO);
    pthread_attr_setschedparam(&attributes, &(struct sched_param){.sched_priority = LOOP_PRIORITY});
    int error_number = pthread_create(&loop->thread, &attributes, run_thread, loop);
    pthread_attr_destroy(&attributes);
    if (error_number) {
        const char *action = error_number == EPERM    ? "use SCHED_FIFO on"
                             : error_number == EINVAL ? "pin a thread to"
                                                      : "create a thread on";
        snprintf(loop->error_message, ERROR_MESSAGE_SIZE, "cannot %s CPU %zu: %s", action, cpu, strerror(error_number));
        return;
    }
    pthread_setname_np(loop->thread, "rtpart-loop");
    loop->started = true;
    while (!loop->tid)
        usleep(1000);
}
