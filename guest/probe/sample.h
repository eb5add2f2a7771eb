/* The measurement of one cycle. */
#pragma once

#include <stdint.h>

constexpr uint32_t SAMPLE_MISSED = 1; /* the cycle ended after its deadline */
constexpr uint32_t SAMPLE_INJECTED = 2; /* rtpart.stall delayed the cycle */
constexpr uint32_t SAMPLE_COUNTED = 4; /* the PMU fields are valid */

/* Sent to the host in this layout. Add new fields at the end. */
struct sample {
    uint64_t release_ns; /* on CLOCK_MONOTONIC */
    uint64_t wakeup_ns; /* from the release to the start of the cycle */
    uint64_t execution_ns; /* from the start to the end of the cycle */
    uint32_t skipped; /* releases between this cycle and the next that were not executed */
    uint32_t flags;
    uint64_t cpu_cycles, instructions, cache_misses;
};
