/* The calling thread's hardware performance counters, read without a system call. */
#pragma once

#include <linux/perf_event.h>
#include <stddef.h>

#include "probe/sample.h"

constexpr size_t PMU_COUNTER_COUNT = 3; /* CPU cycles, instructions and last-level cache misses, in user mode */

/* Returns false unless the thread can read all counters on its current CPU. pmu_close_counters unmaps them. */
[[nodiscard]] bool pmu_open_counters(void);
void pmu_close_counters(void);
/* Sets the perf_event pages, in the order above. nullptr disables counting without unmapping the previous pages. */
void pmu_set_pages(struct perf_event_mmap_page *const pages[PMU_COUNTER_COUNT]);
/* Does nothing in a thread without counters. */
void pmu_start_cycle(void);
/* Stores the increments since pmu_start_cycle in `sample` and sets SAMPLE_COUNTED, if both reads succeeded. */
void pmu_end_cycle(struct sample *sample);
