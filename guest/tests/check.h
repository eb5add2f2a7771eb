/* A minimal test runner, and a simulated clock that only tests, reads and sleeps advance. */
#pragma once

#include <stdint.h>

#define TEST(name)                                                                                                     \
    static void name(void);                                                                                            \
    [[gnu::constructor]] static void register_##name(void)                                                          \
    {                                                                                                                  \
        register_test(#name, name);                                                                                    \
    }                                                                                                                  \
    static void name(void)

#define CHECK(condition) check_condition(condition, #condition, __FILE__, __LINE__)

void register_test(const char *name, void (*test)(void));
void check_condition(bool is_true, const char *condition, const char *file, int line);

extern struct simulated {
    uint64_t now_ns;
    uint64_t tick_ns; /* added by each read */
    uint64_t oversleep_ns; /* added after each sleep */
    uint64_t wall_offset_ns; /* of every other clock from CLOCK_MONOTONIC */
} simulated;
