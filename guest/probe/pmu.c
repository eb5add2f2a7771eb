#include "probe/pmu.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/files.h"
#include "probe/pmu_register.h"

constexpr int PAGE_BYTES = 4096;
constexpr int PMU_TYPE_SHIFT = 32;

static thread_local struct {
    struct perf_event_mmap_page *pages[PMU_COUNTER_COUNT];
    uint64_t start_values[PMU_COUNTER_COUNT];
    bool counting, started;
} pmu;

/* Returns nullptr on failure. The mapping keeps the event open after its descriptor is closed. */
[[nodiscard]] static struct perf_event_mmap_page *open_counter(uint64_t event)
{
    struct perf_event_attr attributes = {.type = PERF_TYPE_HARDWARE, .size = sizeof attributes, .config = event};
    attributes.pinned = attributes.exclude_kernel = attributes.exclude_hv = 1;
    /* With an explicit CPU, a hybrid processor rejects the events of its other core type. */
    int fd = (int)syscall(SYS_perf_event_open, &attributes, 0, sched_getcpu(), -1, PERF_FLAG_FD_CLOEXEC);
    if (fd < 0)
        return nullptr;
    struct perf_event_mmap_page *page = mmap(nullptr, PAGE_BYTES, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    return page == MAP_FAILED ? nullptr : page;
}

/* Follows the protocol in linux/perf_event.h. Returns false while the event is not scheduled on a counter. */
[[nodiscard]] static bool read_counter(const volatile struct perf_event_mmap_page *page, uint64_t *value)
{
    uint32_t version;
    do {
        version = page->lock;
        atomic_signal_fence(memory_order_seq_cst);
        uint32_t index = page->index;
        if (!index || !page->cap_user_rdpmc)
            return false;
        unsigned unused_bits = 64u - page->pmc_width;
        *value = (uint64_t)page->offset +
                 (uint64_t)((int64_t)(pmu_register_read_counter(index - 1) << unused_bits) >> unused_bits);
        atomic_signal_fence(memory_order_seq_cst);
    } while (page->lock != version);
    return true;
}

[[nodiscard]] static bool read_all_counters(uint64_t values[PMU_COUNTER_COUNT])
{
    for (size_t i = 0; i < PMU_COUNTER_COUNT; i++) {
        if (!pmu.pages[i] || !read_counter(pmu.pages[i], &values[i]))
            return false;
    }
    return true;
}

bool pmu_open_counters(void)
{
    static const uint64_t events[] = {PERF_COUNT_HW_CPU_CYCLES, PERF_COUNT_HW_INSTRUCTIONS, PERF_COUNT_HW_CACHE_MISSES};
    char text[16];
    uint64_t atom_pmu_type =
        strtoull(files_read_text("/sys/bus/event_source/devices/cpu_atom/type", text, sizeof text), nullptr, 10);
    struct perf_event_mmap_page *pages[PMU_COUNTER_COUNT];
    for (size_t i = 0; i < PMU_COUNTER_COUNT; i++) {
        pages[i] = open_counter(events[i]);
        if (!pages[i] && atom_pmu_type)
            pages[i] = open_counter(atom_pmu_type << PMU_TYPE_SHIFT | events[i]);
    }
    pmu_set_pages(pages);
    if (!read_all_counters(pmu.start_values))
        pmu_close_counters();
    return pmu.counting;
}

void pmu_close_counters(void)
{
    for (size_t i = 0; i < PMU_COUNTER_COUNT; i++) {
        if (pmu.pages[i])
            munmap(pmu.pages[i], PAGE_BYTES);
    }
    pmu_set_pages(nullptr);
}

void pmu_set_pages(struct perf_event_mmap_page *const pages[PMU_COUNTER_COUNT])
{
    for (size_t i = 0; i < PMU_COUNTER_COUNT; i++)
        pmu.pages[i] = pages ? pages[i] : nullptr;
    pmu.counting = pages;
    pmu.started = false;
}

void pmu_start_cycle(void)
{
    pmu.started = pmu.counting && read_all_counters(pmu.start_values);
}

void pmu_end_cycle(struct sample *sample)
{
    uint64_t end_values[PMU_COUNTER_COUNT];
    if (!pmu.started || !read_all_counters(end_values))
        return;
    sample->cpu_cycles = end_values[0] - pmu.start_values[0];
    sample->instructions = end_values[1] - pmu.start_values[1];
    sample->cache_misses = end_values[2] - pmu.start_values[2];
    sample->flags |= SAMPLE_COUNTED;
}
