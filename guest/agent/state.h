/* The state of the serving thread: the loops, the current run and load, and the transmit buffer. */
#pragma once

#include "agent/load.h"
#include "loop/loop.h"
#include "protocol/wire.h"

struct run {
    uint64_t id;
    const char *state; /* nullptr before the first run; then "running", "done", "stopped" or "failed" */
    char error_message[ERROR_MESSAGE_SIZE];
    bool active;
};

struct agent {
    struct config config;
    char error_message[ERROR_MESSAGE_SIZE];
    struct loop *loops;
    size_t loop_count;
    struct bus *bus;
    struct run run;
    char queued_run[COMMAND_SIZE]; /* arguments of a run that starts once all loops have finished the previous one */
    struct load load;
    struct tx_buffer tx_buffer;
    const char *frequency_file; /* contains the CPU frequency in kHz that the guest requests; may be nullptr */
    bool reports_qdiscs;
    bool is_hello_requested;
    uint32_t hello_crc; /* of the previous hello's payload */
};
