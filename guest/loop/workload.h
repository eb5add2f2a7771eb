/* The work of one cycle: a PID step on a simulated plant, and a pointer chase through a working set. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct cache_line {
    struct cache_line *next;
    char padding[64 - sizeof(struct cache_line *)];
};

struct workload {
    double position, velocity, integral, last_error, setpoint;
    uint64_t steps, read_count;
    struct cache_line *lines, *cursor;
    size_t line_count;
};

/* Allocates a working set, whose cache lines are distributed evenly over `span_bytes` if that is larger.
 * Returns false if the allocation fails. Free it with workload_destroy_state. */
[[nodiscard]] bool workload_create_state(struct workload *workload, uint64_t working_set_bytes, uint64_t span_bytes,
                                         uint64_t read_count);
/* Runs one PID step and follows `read_count` pointers, starting where the previous step stopped. */
void workload_run_step(struct workload *workload);
/* Frees the working set and zeroes `workload`. A repeated call does nothing. */
void workload_destroy_state(struct workload *workload);
