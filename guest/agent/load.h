/* A load on every CPU in the agent's affinity: a predefined stress-ng workload, or a locally configured command. */
#pragma once

#include <sys/types.h>

#include "protocol/config.h"

struct load {
    uint64_t id;
    const char *state; /* nullptr before the first load; then "running", "stopped" or "failed" */
    char error_message[ERROR_MESSAGE_SIZE];
    const char *program; /* its name in error messages */
    pid_t pid; /* of the supervisor; 0 if no load is running */
    uint64_t cpu_time_ns, process_count;
    enum { LOAD_IO_NONE, LOAD_IO_DISK, LOAD_IO_NETWORK } io_type;
    uint64_t bytes; /* written to the disk, or received on the loopback interface */
    char directory[32]; /* temporary directory of a disk load, removed when the load ends */
};

/* Starts the load named `config->load`. On failure, sets `state` to "failed" and fills `error_message`. */
void load_start_process(struct load *load, const struct config *config);
/* Updates the CPU time, process count and byte count. Sets `state` to "failed" if the program has exited. */
void load_poll_process(struct load *load);
/* Terminates the load's processes and waits for them. Does nothing if no load is running. */
void load_stop_process(struct load *load);
