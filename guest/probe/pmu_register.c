#include "probe/pmu_register.h"

#include <x86intrin.h>

uint64_t pmu_register_read_counter(uint32_t index)
{
    return __rdpmc((int)index);
}
