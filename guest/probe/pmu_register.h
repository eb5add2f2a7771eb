/* The RDPMC instruction. The tests link a simulated one. */
#pragma once

#include <stdint.h>

/* Returns the raw value of hardware counter `index` on the current CPU. */
uint64_t pmu_register_read_counter(uint32_t index);
