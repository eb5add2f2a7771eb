/* A subreaper process that keeps every descendant of a program below it, also across setsid() and double forks. */
#pragma once

#include <sys/types.h>

/*
 * Like fork(), but the new process is the child of a supervisor, whose PID is returned to the caller.
 * The supervisor kills all its descendants when the new process exits, on SIGTERM, and when the calling thread exits.
 * It then exits with the new process's status. Returns 0 in the new process, and -1 on failure.
 */
[[nodiscard]] pid_t supervisor_fork_child(void);
