#include "agent/user_task.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/files.h"

static bool is_task_alive(int fd)
{
    struct flock lock = shared_memory_make_lock(LOCK_OWNER_TASK);
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* Updates `cpu`, `locked` and `error_message`. Returns false if the task's affinity contains none of `loop_cpus`. */
static bool refresh_task_state(struct loop *loop, const cpu_set_t *loop_cpus)
{
    cpu_set_t cpus;
    if (loop->tid <= 0 || sched_getaffinity(loop->tid, sizeof cpus, &cpus) != 0)
        return false;
    CPU_AND(&cpus, &cpus, loop_cpus);
    for (loop->cpu = 0; loop->cpu < CPU_SETSIZE - 1 && !CPU_ISSET(loop->cpu, &cpus);)
        loop->cpu++;
    char path[40], text[4096];
    snprintf(path, sizeof path, "/proc/%d/status", loop->tid);
    const char *line = strstr(files_read_text(path, text, sizeof text), "\nVmLck:");
    loop->locked = line && strtoull(line + strlen("\nVmLck:"), nullptr, 10);
    snprintf(loop->error_message, ERROR_MESSAGE_SIZE, "%s",
             loop->locked ? "" : "the task has not locked its memory with mlockall()");
    return CPU_COUNT(&cpus);
}

static bool assign_user_task(struct loop *loop, struct user_task user_task, const cpu_set_t *loop_cpus)
{
    loop->user_task = user_task;
    loop->tid = user_task.shared->tid;
    loop->pmu = user_task.shared->pmu;
    loop->started = true;
    loop->total = loop->window = (struct counters){0};
    return refresh_task_state(loop, loop_cpus);
}

static void detach_user_task(const struct user_task *user_task)
{
    if (user_task->shared)
        munmap(user_task->shared, sizeof *user_task->shared);
    close(user_task->fd);
}

static void attach_user_task(struct agent *agent, int directory_fd, const char *file_name)
{
    struct user_task user_task = {.fd = openat(directory_fd, file_name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)};
    if (user_task.fd < 0)
        return;
    struct stat file_status;
    struct flock lock = shared_memory_make_lock(LOCK_OWNER_AGENT);
    /* The lock also rejects a file that this or another agent has already attached. */
    if (fstat(user_task.fd, &file_status) == 0 && S_ISREG(file_status.st_mode) &&
        file_status.st_size == sizeof *user_task.shared && fcntl(user_task.fd, F_OFD_SETLK, &lock) == 0) {
        void *memory = mmap(nullptr, sizeof *user_task.shared, PROT_READ | PROT_WRITE, MAP_SHARED, user_task.fd, 0);
        user_task.shared = memory == MAP_FAILED ? nullptr : memory;
    }
    if (user_task.shared && user_task.shared->magic == SHARED_MAGIC) {
        user_task.period_ns = user_task.shared->period_ns;
        user_task.deadline_ns = user_task.shared->deadline_ns;
        bool is_valid = user_task.period_ns >= 10 * US && user_task.period_ns <= 10 * SECOND &&
                        user_task.deadline_ns <= user_task.period_ns;
        if (!is_task_alive(user_task.fd))
            unlinkat(directory_fd, file_name, 0);
        else if (is_valid && assign_user_task(&agent->loops[agent->loop_count], user_task, &agent->config.cpus)) {
            agent->loop_count++;
            return;
        }
    }
    detach_user_task(&user_task);
}

static void scan_user_tasks(struct agent *agent)
{
    struct config *config = &agent->config;
    for (size_t i = agent->loop_count; i--;) {
        struct loop *loop = &agent->loops[i];
        loop->user_task.stage = USER_TASK_WAITING;
        loop->user_task.warm_up_start_ns = 0;
        if (is_task_alive(loop->user_task.fd) && refresh_task_state(loop, &config->cpus))
            continue;
        detach_user_task(&loop->user_task);
        if (i != --agent->loop_count)
            assign_user_task(loop, agent->loops[agent->loop_count].user_task, &config->cpus);
    }
    DIR *directory = opendir(shared_memory_get_directory());
    for (const struct dirent *entry; directory && agent->loop_count < MAX_USER_TASKS && (entry = readdir(directory));) {
        if (strncmp(entry->d_name, SHARED_PREFIX, strlen(SHARED_PREFIX)) == 0)
            attach_user_task(agent, dirfd(directory), entry->d_name);
    }
    if (directory)
        closedir(directory);
    const char *error_message =
        agent->loop_count ? "" : "no task on a loop CPU has called rtpart_open() from a compatible librtpart.a";
    snprintf(agent->error_message, ERROR_MESSAGE_SIZE, "%s", error_message);
    config->period_ns = agent->loops[0].user_task.period_ns;
    config->deadline_ns = agent->loops[0].user_task.deadline_ns;
    config->working_set_bytes = config->read_count = 0;
}

static bool cancel_window_request(struct shared *shared)
{
    return atomic_compare_exchange_strong(&shared->window, &(int){WINDOW_REQUESTED}, WINDOW_CLOSED);
}

static void request_window(struct loop *loop)
{
    struct user_task *user_task = &loop->user_task;
    struct shared *shared = user_task->shared;
    const struct config *run = &loop->run.config;
    user_task->warm_up_start_ns = user_task->warm_up_start_ns ? user_task->warm_up_start_ns : clock_read_monotonic();
    /* A killed agent may have left an open window, and samples in the ring. */
    cancel_window_request(shared);
    shared->cancel = true;
    if (shared->window != WINDOW_CLOSED || clock_read_monotonic() - user_task->warm_up_start_ns < run->warm_up_ns)
        return;
    shared->probe.tail = shared->probe.head;
    shared->release_count = run->duration_ns < user_task->period_ns ? 1 : run->duration_ns / user_task->period_ns;
    shared->cancel = false;
    shared->window = WINDOW_REQUESTED;
    user_task->stage = USER_TASK_REQUESTED;
}

static void advance_run(struct loop *loop)
{
    struct user_task *user_task = &loop->user_task;
    bool has_exited = !is_task_alive(user_task->fd);
    if (has_exited)
        snprintf(loop->error_message, ERROR_MESSAGE_SIZE, "the task has exited or called rtpart_close()");
    if (has_exited ||
        (loop->cancel && (user_task->stage == USER_TASK_WAITING || cancel_window_request(user_task->shared)))) {
        loop->phase = RUN_FINISHED;
    } else if (user_task->stage == USER_TASK_WAITING) {
        request_window(loop);
    } else {
        user_task->shared->cancel = loop->cancel;
        int window = user_task->shared->window;
        if (window == WINDOW_OPEN || window == WINDOW_CLOSED) {
            user_task->stage = USER_TASK_JOINED;
            loop->phase = window == WINDOW_OPEN ? RUN_ACTIVE : RUN_FINISHED;
        }
    }
}

void user_task_poll_all(struct agent *agent)
{
    if (!agent->config.observes_user_tasks || !CPU_COUNT(&agent->config.cpus))
        return;
    if (!agent->run.active)
        scan_user_tasks(agent);
    for (size_t i = 0; agent->run.active && i < agent->loop_count; i++) {
        if (agent->loops[i].phase != RUN_FINISHED)
            advance_run(&agent->loops[i]);
    }
}
