/* One real-time thread. It runs its background task, switches to a run's task on request, and then switches back. */
#pragma once

#include <pthread.h>

#include "fieldbus/bus.h"
#include "loop/workload.h"
#include "probe/probe.h"
#include "probe/shared_memory.h"
#include "protocol/config.h"

constexpr int LOOP_PRIORITY = 80; /* SCHED_FIFO: above threaded IRQs (50), below the kernel's watchdogs (99) */

struct task {
    struct config config;
    struct workload workload;
    uint64_t spin_margin_ns; /* with rtpart.wake=spin, how long before a release the sleep ends */
};

/* The serving thread sets RUN_REQUESTED, and owns `loop->run` in RUN_IDLE and RUN_FINISHED. */
enum run_phase { RUN_IDLE, RUN_REQUESTED, RUN_ACTIVE, RUN_FINISHED };

/* A thread in another process that links librtpart.a. agent/user_task.c owns the mapping and the descriptor. */
struct user_task {
    struct shared *shared; /* nullptr for a built-in loop */
    int fd;
    uint64_t period_ns, deadline_ns, warm_up_start_ns;
    enum { USER_TASK_WAITING, USER_TASK_REQUESTED, USER_TASK_JOINED } stage;
};

struct loop {
    struct task background, run;
    _Atomic enum run_phase phase;
    atomic_bool cancel;
    struct probe probe;
    struct bus *bus; /* nullptr except in the first loop */
    struct clock_offset tai;
    _Atomic uint64_t clock_steps;

    size_t cpu;
    pthread_t thread;
    _Atomic pid_t tid;
    bool started, locked, pmu;
    struct user_task user_task;
    char error_message[ERROR_MESSAGE_SIZE];
    struct counters total, window; /* the serving thread's latest copies */
    uint64_t sent; /* samples of the current run that were sent to the host */
};

/* Copies `config` and allocates `task->workload`, which the caller frees with workload_destroy_state.
 * Returns false and fills `error_message` on failure. */
[[nodiscard]] bool loop_create_task(struct task *task, const struct config *config,
                                    char error_message[ERROR_MESSAGE_SIZE]);
/* Runs `loop->run` for its `warm_up_ns`. Call it before the window opens, so that no sample is stored. */
void loop_run_warm_up(struct loop *loop);
/* Runs cycles until the task's `duration_ns` has elapsed, or until a cancellation or a run request ends the task. */
void loop_run_task(struct loop *loop, struct task *task);
/* Returns the next spin margin after a sleep that ended `oversleep_ns` late. Growth stops at `period_ns` / 2. */
uint64_t loop_adapt_spin_margin(uint64_t spin_margin_ns, uint64_t oversleep_ns, uint64_t period_ns);
/* Locks the process's memory and starts the thread on `cpu` with SCHED_FIFO.
 * On failure, leaves `loop->started` false and fills `loop->error_message`. */
void loop_start_thread(struct loop *loop, size_t cpu, const struct config *config);

/* Returns the user task's probe if the loop observes one, and otherwise the loop's. */
static inline struct probe *loop_get_probe(struct loop *loop)
{
    return loop->user_task.shared ? &loop->user_task.shared->probe : &loop->probe;
}
