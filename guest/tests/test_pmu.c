#include <string.h>

#include "common/clock.h"
#include "probe/pmu.h"
#include "probe/pmu_register.h"
#include "probe/probe.h"
#include "tests/check.h"

static uint64_t hardware[PMU_COUNTER_COUNT];
static struct perf_event_mmap_page pages[PMU_COUNTER_COUNT];
static struct probe probe;

uint64_t pmu_register_read_counter(uint32_t index)
{
    return hardware[index] & ((UINT64_C(1) << 48) - 1);
}

static void start_cycle(void)
{
    for (uint32_t i = 0; i < PMU_COUNTER_COUNT; i++) {
        pages[i] = (struct perf_event_mmap_page){.index = i + 1, .offset = 1000000, .pmc_width = 48};
        pages[i].cap_user_rdpmc = 1;
        hardware[i] = (uint64_t)-5; /* the kernel initialises a counter to a negative value */
    }
    pmu_set_pages((struct perf_event_mmap_page *[]){&pages[0], &pages[1], &pages[2]});
    probe_start_cycle(&probe, simulated.now_ns, 0);
}

static struct sample end_cycle(void)
{
    probe_end_cycle(&probe, &(struct schedule){MS, MS, UINT64_MAX});
    pmu_set_pages(nullptr);
    return probe.current;
}

TEST(sample_contains_counter_increments_across_wrap_or_context_switch)
{
    start_cycle();
    hardware[0] += 4000;
    hardware[2] += 3;
    pages[1].offset += 5000;
    hardware[1] += 1000;
    struct sample sample = end_cycle();
    CHECK(sample.flags == SAMPLE_COUNTED);
    CHECK(sample.cpu_cycles == 4000 && sample.instructions == 6000 && sample.cache_misses == 3);
}

TEST(totals_sum_cache_misses_of_counted_cycles)
{
    memset(&probe, 0, sizeof probe);
    for (uint32_t i = 1; i <= 3; i++) {
        start_cycle();
        hardware[2] += 10 * i;
        pages[2].index = i == 2 ? 0 : 3;
        end_cycle();
    }
    CHECK(probe.counted == 2 && probe.cache_misses == 40);
}

TEST(sample_omits_counters_if_event_was_descheduled)
{
    start_cycle();
    pages[2].index = 0;
    CHECK(end_cycle().flags == 0);
}
