/* The descendants of a process, from /proc. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

struct process {
    pid_t pid, parent;
    uint64_t ticks; /* CPU time in clock ticks */
    uint64_t reaped_ticks; /* CPU time of the children that it has waited for */
};

/* Calls `visit` for `root` and each of its descendants, in ascending order of PID. */
void processes_visit_tree(pid_t root, void (*visit)(const struct process *, void *context), void *context);
