#include "loop/workload.h"

#include <stdckdint.h>
#include <stdlib.h>

constexpr double STEP_S =
    0.001; /* simulated time, independent of the period, so that the controller is always stable */
constexpr int STEPS_PER_SETPOINT = 4096;

/* Selects a pseudo-random line in segment `index`, because a fixed stride would use only a few cache sets. */
static struct cache_line *get_line(struct cache_line *lines, size_t index, size_t line_count, size_t capacity)
{
    size_t scatter = (index * UINT64_C(0x9e3779b97f4a7c15)) >> 32;
    return &lines[index * capacity / line_count + scatter % (capacity / line_count)];
}

bool workload_create_state(struct workload *workload, uint64_t working_set_bytes, uint64_t span_bytes,
                           uint64_t read_count)
{
    size_t line_count = (working_set_bytes + sizeof(struct cache_line) - 1) / sizeof(struct cache_line);
    size_t capacity =
        span_bytes / sizeof(struct cache_line) > line_count ? span_bytes / sizeof(struct cache_line) : line_count;
    *workload = (struct workload){.setpoint = 1};
    if (!line_count)
        return true;
    size_t size;
    if (ckd_mul(&size, capacity, sizeof(struct cache_line)))
        return false;
    struct cache_line *lines = aligned_alloc(sizeof *lines, size);
    if (!lines)
        return false;
    for (size_t i = 0; i < line_count; i++)
        get_line(lines, i, line_count, capacity)->next = get_line(lines, i, line_count, capacity);
    /* Sattolo's shuffle produces one cycle through all lines, which no prefetcher can predict. */
    unsigned short seed[3] = {1, 2, 3};
    for (size_t i = line_count - 1; i > 0; i--) {
        struct cache_line *line = get_line(lines, i, line_count, capacity), *next = line->next;
        struct cache_line *other = get_line(lines, (size_t)nrand48(seed) % i, line_count, capacity);
        line->next = other->next;
        other->next = next;
    }
    workload->lines = lines;
    workload->cursor = get_line(lines, 0, line_count, capacity);
    workload->line_count = line_count;
    workload->read_count = read_count;
    return true;
}

void workload_run_step(struct workload *workload)
{
    /* The moving setpoint also keeps the error out of the denormal range, where arithmetic is slow. */
    if (++workload->steps % STEPS_PER_SETPOINT == 0)
        workload->setpoint = -workload->setpoint;
    double error = workload->setpoint - workload->position;

    struct cache_line *cursor = workload->cursor;
    for (uint64_t i = 0; i < workload->read_count; i++)
        cursor = cursor->next;
    workload->cursor = cursor;
    workload->integral += error * STEP_S;
    double force = 300 * error + 1000 * workload->integral + 28 * (error - workload->last_error) / STEP_S;
    workload->last_error = error;

    workload->velocity += (force - 2 * workload->velocity - 10 * workload->position) * STEP_S;
    workload->position += workload->velocity * STEP_S;
}

void workload_destroy_state(struct workload *workload)
{
    free(workload->lines);
    *workload = (struct workload){0};
}
