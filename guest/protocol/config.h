/* Parses rtpart.KEY=VALUE arguments from the kernel command line, the agent's command line and the host's commands. */
#pragma once

#include <sched.h>
#include <stdint.h>

#include "protocol/bus_config.h"

constexpr size_t ERROR_MESSAGE_SIZE = 200;
constexpr int MAX_LOOPS = 256;

/* config.c lists the names of these values in the same order, and stores them through an `int *`. */
enum clock_source : int { CLOCK_FREE, CLOCK_FROM_HOST, CLOCK_FROM_PORT };

struct config {
    cpu_set_t cpus;
    uint64_t period_ns, deadline_ns, working_set_bytes, read_count, span_bytes, warm_up_ns, pmu;
    bool spin, observes_user_tasks; /* rtpart.wake=spin and rtpart.wake=own */
    uint64_t id, duration_ns, stall_ns;
    char load[16];
    bool has_phase;
    uint64_t phase_ns; /* of each release, on CLOCK_TAI */
    enum clock_source clock;
    uint64_t tai_offset_s;
    struct bus_config bus;
};

/* Parses a MAC address of 17 characters. Returns false, and leaves `address` unchanged, for any other `text`. */
[[nodiscard]] bool config_parse_address(const char *text, uint8_t address[6]);
/* Resets `config` to the defaults and parses `text`, which it modifies. An unknown key is an error only if `strict`.
 * Returns false and fills `error_message` on failure; `config` then contains the values parsed so far. */
[[nodiscard]] bool config_parse_arguments(struct config *config, char *text, bool strict,
                                          char error_message[ERROR_MESSAGE_SIZE]);
