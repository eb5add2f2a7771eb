/* Clock access in nanoseconds. The tests link tests/simulated_clock.c instead. */
#pragma once

#include <stdint.h>
#include <time.h>

/* Units of time, in nanoseconds. */
constexpr uint64_t US = 1'000;
constexpr uint64_t MS = 1'000'000;
constexpr uint64_t SECOND = 1'000'000'000;

/* The kernel's clock ID for a file descriptor of /dev/ptpN. */
#define FD_TO_CLOCKID(fd) ((clockid_t)(~(unsigned)(fd) << 3 | 3))

uint64_t clock_read_monotonic(void);
/* Returns 0 if `clock` cannot be read. */
uint64_t clock_read_time(clockid_t clock);
/* Sleeps until `time_ns` on CLOCK_MONOTONIC, and resumes the sleep after a signal. */
void clock_sleep_until(uint64_t time_ns);
