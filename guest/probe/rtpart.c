#include "rtpart.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/clock.h"
#include "probe/pmu.h"
#include "probe/shared_memory.h"

struct rtpart_loop {
    struct shared *shared;
    struct schedule schedule;
    uint64_t release_count;
    /* A task may skip late releases or execute them, and only its next release shows which. So a sample is added to
     * the window one cycle later, when its `skipped` is known. */
    struct sample previous;
    bool has_previous, previous_is_pending;
    int fd;
    char path[PATH_MAX];
};

static thread_local bool has_loop;

[[nodiscard]] static bool create_shared_memory(struct rtpart_loop *loop)
{
    snprintf(loop->path, sizeof loop->path, "%s/" SHARED_PREFIX "%d", shared_memory_get_directory(), gettid());
    unlink(loop->path);
    loop->fd = open(loop->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    struct flock lock = shared_memory_make_lock(LOCK_OWNER_TASK);
    if (loop->fd < 0 || fcntl(loop->fd, F_OFD_SETLK, &lock) != 0)
        return false;
    /* A full tmpfs must fail here, instead of raising SIGBUS during a cycle. */
    if ((errno = posix_fallocate(loop->fd, 0, sizeof *loop->shared)))
        return false;
    void *memory = mmap(nullptr, sizeof *loop->shared, PROT_READ | PROT_WRITE, MAP_SHARED, loop->fd, 0);
    if (memory == MAP_FAILED)
        return false;
    loop->shared = memset(memory, 0, sizeof *loop->shared);
    return true;
}

struct rtpart_loop *rtpart_open(uint64_t period_ns, uint64_t deadline_ns, unsigned flags)
{
    if (has_loop || period_ns < 10 * US || period_ns > 10 * SECOND || deadline_ns > period_ns || flags & ~RTPART_PMU) {
        errno = has_loop ? EBUSY : EINVAL;
        return nullptr;
    }
    struct rtpart_loop *loop = calloc(1, sizeof *loop);
    if (!loop)
        return nullptr;
    if (!create_shared_memory(loop)) {
        int saved_errno = errno;
        rtpart_close(loop);
        errno = saved_errno;
        return nullptr;
    }
    loop->schedule = (struct schedule){period_ns, deadline_ns ? deadline_ns : period_ns, UINT64_MAX};
    loop->shared->period_ns = period_ns;
    loop->shared->deadline_ns = loop->schedule.deadline_ns;
    loop->shared->tid = gettid();
    loop->shared->pmu = (flags & RTPART_PMU) && pmu_open_counters();
    loop->shared->magic = SHARED_MAGIC;
    has_loop = true;
    return loop;
}

/* Returns how many releases after `sample` the open window still needs.
 *
 * The window is counted in releases, because a task that follows a bus clock drifts against CLOCK_MONOTONIC. It also
 * spans at least 99% of its duration, so that a task that cycles faster than its period cannot end a run early. */
static uint64_t count_remaining_releases(const struct rtpart_loop *loop, const struct sample *sample)
{
    const struct counters *window = &loop->shared->probe.window;
    uint64_t period_ns = loop->schedule.period_ns, counted = window->cycles + window->skipped + 1;
    uint64_t by_count = loop->release_count > counted ? loop->release_count - counted : 0;
    bool has_advanced = window->cycles && sample->release_ns > window->first_release_ns;
    /* One period for `sample` itself, and one for rounding. */
    uint64_t elapsed_periods = (has_advanced ? sample->release_ns - window->first_release_ns : 0) / period_ns + 2;
    uint64_t minimum_periods = loop->release_count - loop->release_count / 100;
    uint64_t by_time = minimum_periods > elapsed_periods ? minimum_periods - elapsed_periods : 0;
    return by_count > by_time ? by_count : by_time;
}

/* Returns the number of releases between the previous cycle's and `release`, rounded to whole periods. */
static uint32_t count_skipped_releases(const struct rtpart_loop *loop, uint64_t release_ns)
{
    uint64_t period_ns = loop->schedule.period_ns;
    if (!loop->has_previous || release_ns < loop->previous.release_ns + period_ns + period_ns / 2)
        return 0;
    uint64_t skipped = (release_ns - loop->previous.release_ns + period_ns / 2) / period_ns - 1;
    return skipped < UINT32_MAX ? (uint32_t)skipped : UINT32_MAX;
}

/* Adds `loop->previous` to the window, and closes the window if it is then complete or `is_cancelled`. */
static void flush_previous_sample(struct rtpart_loop *loop, uint32_t skipped, bool is_cancelled)
{
    struct shared *shared = loop->shared;
    uint64_t remaining = count_remaining_releases(loop, &loop->previous);
    loop->previous.skipped = skipped < remaining ? skipped : (uint32_t)remaining;
    loop->previous_is_pending = false;
    probe_add_to_window(&shared->probe, &loop->previous);
    if (skipped >= remaining || is_cancelled) {
        probe_close_window(&shared->probe);
        shared->window = WINDOW_CLOSED;
    }
}

void rtpart_start(struct rtpart_loop *loop, uint64_t release_ns)
{
    if (!loop)
        return;
    struct shared *shared = loop->shared;
    struct probe *probe = &shared->probe;
    int expected = WINDOW_REQUESTED;
    if (shared->window == expected && atomic_compare_exchange_strong(&shared->window, &expected, WINDOW_OPENING)) {
        loop->release_count = shared->release_count;
        probe_open_window(probe);
        shared->window = WINDOW_OPEN;
    }
    probe_start_cycle(probe, release_ns, 0);
}

uint64_t rtpart_end(struct rtpart_loop *loop)
{
    if (!loop)
        return 0;
    struct shared *shared = loop->shared;
    struct probe *probe = &shared->probe;
    uint64_t next_release_ns = probe_measure_cycle(probe, &loop->schedule);
    /* The totals include each cycle at once, together with the releases that were skipped before it. */
    uint32_t skipped = probe->current.skipped = count_skipped_releases(loop, probe->current.release_ns);
    probe_add_to_total(probe, &probe->current);
    if (loop->previous_is_pending)
        flush_previous_sample(loop, skipped, false);
    loop->previous = probe->current;
    loop->has_previous = true;
    loop->previous_is_pending = probe->window_open;
    bool is_cancelled = shared->cancel;
    if (probe->window_open && (is_cancelled || !count_remaining_releases(loop, &loop->previous)))
        flush_previous_sample(loop, 0, is_cancelled);
    return next_release_ns;
}

void rtpart_close(struct rtpart_loop *loop)
{
    if (!loop)
        return;
    if (loop->shared)
        munmap(loop->shared, sizeof *loop->shared);
    if (loop->fd >= 0) {
        unlink(loop->path);
        close(loop->fd);
    }
    pmu_close_counters();
    has_loop = false;
    free(loop);
}
