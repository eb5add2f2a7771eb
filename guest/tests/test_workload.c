#include "loop/workload.h"
#include "tests/check.h"

TEST(pointer_chase_visits_every_line_before_repeating)
{
    struct workload workload;
    CHECK(workload_create_state(&workload, 64 * 1000 - 1, 0, 1));
    size_t steps = 0;
    do
        workload_run_step(&workload);
    while (++steps < 2000 && workload.cursor != workload.lines);
    CHECK(steps == 1000);
    workload_destroy_state(&workload);
}

TEST(pid_controller_converges_to_each_setpoint)
{
    struct workload workload;
    CHECK(workload_create_state(&workload, 0, 0, 1024));
    for (int step = 0; step < 4000; step++)
        workload_run_step(&workload);
    CHECK(workload.position > 0.999 && workload.position < 1.001);
    for (int step = 0; step < 4000; step++)
        workload_run_step(&workload);
    CHECK(workload.position < -0.999 && workload.position > -1.001);
}

TEST(working_set_covers_entire_span)
{
    struct workload workload;
    CHECK(workload_create_state(&workload, 64 * 100, 64 * 6400, 1));
    const struct cache_line *first = workload.cursor;
    size_t steps = 0, segment_visits[100] = {0}, segment_start_count = 0;
    do {
        size_t line = (size_t)(workload.cursor - workload.lines);
        segment_visits[line / 64]++;
        segment_start_count += line % 64 == 0;
        workload_run_step(&workload);
    } while (++steps < 200 && workload.cursor != first);
    CHECK(steps == 100 && segment_start_count < 10);
    for (size_t i = 0; i < 100; i++)
        CHECK(segment_visits[i] == 1);
    workload_destroy_state(&workload);
}
