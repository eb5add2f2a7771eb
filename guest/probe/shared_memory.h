/* The file through which a user task (probe/rtpart.c) and the agent (agent/user_task.c) share a probe. */
#pragma once

#include <fcntl.h>
#include <stdlib.h>
#include <sys/types.h>

#include "probe/probe.h"

constexpr uint64_t SHARED_MAGIC = 0x31504f4f4c5452; /* changes with the layout of struct shared */
#define SHARED_PREFIX "rtpart-loop-"

/* The agent changes WINDOW_CLOSED to WINDOW_REQUESTED and back. The task makes all other transitions. */
enum window { WINDOW_CLOSED, WINDOW_REQUESTED, WINDOW_OPENING, WINDOW_OPEN };
/* The byte of the file that each side locks. The kernel releases the lock when its owner exits. */
enum lock_owner { LOCK_OWNER_TASK, LOCK_OWNER_AGENT };

struct shared {
    _Atomic uint64_t magic; /* written last */
    uint64_t period_ns, deadline_ns;
    pid_t tid;
    bool pmu;
    _Atomic uint64_t release_count; /* the requested length of the window */
    _Atomic int window; /* an enum window */
    atomic_bool cancel;
    struct probe probe;
};

/* Returns $RTPART_LOOPS, or /dev/shm if that is unset or empty. The caller must not free the result. */
static inline const char *shared_memory_get_directory(void)
{
    const char *directory = secure_getenv("RTPART_LOOPS");
    return directory && *directory ? directory : "/dev/shm";
}

/* Returns the argument for F_OFD_SETLK and F_OFD_GETLK on the byte of `owner`. */
static inline struct flock shared_memory_make_lock(enum lock_owner owner)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = owner, .l_len = 1};
}
