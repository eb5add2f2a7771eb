#include "probe/probe.h"

#include <string.h>

#include "common/clock.h"
#include "probe/pmu.h"

constexpr size_t WORD_COUNT = sizeof(struct counters) / sizeof(uint64_t);
#define LOAD(object) atomic_load_explicit(object, memory_order_acquire)
#define STORE(object, value_ns) atomic_store_explicit(object, value_ns, memory_order_release)

static void publish_counters(struct counters_seqlock *seqlock, const struct counters *counters)
{
    uint64_t words[WORD_COUNT], version = LOAD(&seqlock->version);
    memcpy(words, counters, sizeof words);
    STORE(&seqlock->version, version + 1);
    for (size_t i = 0; i < WORD_COUNT; i++)
        STORE(&seqlock->words[i], words[i]);
    STORE(&seqlock->version, version + 2);
}

static void update_statistics(struct statistics *statistics, uint64_t value_ns, bool is_first)
{
    if (is_first || value_ns < statistics->min)
        statistics->min = value_ns;
    if (value_ns > statistics->max)
        statistics->max = value_ns;
    statistics->sum += value_ns;
}

static void count_sample(struct counters *counters, const struct sample *sample)
{
    bool is_first = counters->cycles++ == 0;
    if (is_first)
        counters->first_release_ns = sample->release_ns;
    counters->skipped += sample->skipped;
    counters->missed += (uint64_t)sample->skipped + (sample->flags & SAMPLE_MISSED ? 1u : 0u);
    update_statistics(&counters->wakeup_ns, sample->wakeup_ns, is_first);
    update_statistics(&counters->execution_ns, sample->execution_ns, is_first);
}

static void increment_bin(_Atomic uint64_t *bins, uint64_t value_ns)
{
    static const uint32_t upper_bounds_us[PROBE_BIN_COUNT - 1] = {
        1,   2,   3,    5,    7,    10,   20,   30,    50,    70,    100,   200,   300,
        500, 700, 1000, 2000, 3000, 5000, 7000, 10000, 20000, 30000, 50000, 70000, 100000};
    size_t index = 0;
    while (index < PROBE_BIN_COUNT - 1 && value_ns > upper_bounds_us[index] * UINT64_C(1000))
        index++;
    /* There is one writer, so this needs no locked instruction. */
    STORE(&bins[index], LOAD(&bins[index]) + 1);
}

[[nodiscard]] static bool push_sample(struct probe *probe, const struct sample *sample)
{
    uint64_t head = LOAD(&probe->head);
    if (head - LOAD(&probe->tail) == PROBE_RING_CAPACITY)
        return false;
    probe->ring[head % PROBE_RING_CAPACITY] = *sample;
    STORE(&probe->head, head + 1);
    return true;
}

void probe_open_window(struct probe *probe)
{
    probe->window = (struct counters){0};
    probe->window_open = true;
    publish_counters(&probe->published_window, &probe->window);
}

void probe_close_window(struct probe *probe)
{
    probe->window_open = false;
}

void probe_start_cycle(struct probe *probe, uint64_t release_ns, uint32_t flags)
{
    uint64_t now_ns = clock_read_monotonic();
    probe->current = (struct sample){
        .release_ns = release_ns, .wakeup_ns = now_ns > release_ns ? now_ns - release_ns : 0, .flags = flags};
    pmu_start_cycle();
}

uint64_t probe_measure_cycle(struct probe *probe, const struct schedule *schedule)
{
    struct sample *sample = &probe->current;
    pmu_end_cycle(sample);
    uint64_t now_ns = clock_read_monotonic(), start_ns = sample->release_ns + sample->wakeup_ns, passed_count = 0;
    sample->execution_ns = now_ns > start_ns ? now_ns - start_ns : 0;
    uint64_t response_ns = sample->wakeup_ns + sample->execution_ns;
    if (response_ns > schedule->deadline_ns)
        sample->flags |= SAMPLE_MISSED;
    if (response_ns > schedule->period_ns) {
        passed_count = (response_ns - 1) / schedule->period_ns;
        uint64_t remaining_count = (schedule->last_release_ns - sample->release_ns) / schedule->period_ns;
        uint64_t skipped = passed_count < remaining_count ? passed_count : remaining_count;
        sample->skipped = skipped < UINT32_MAX ? (uint32_t)skipped : UINT32_MAX;
    }
    increment_bin(probe->wakeup_bins, sample->wakeup_ns);
    increment_bin(probe->execution_bins, sample->execution_ns);
    if (sample->flags & SAMPLE_COUNTED) {
        STORE(&probe->cache_misses, LOAD(&probe->cache_misses) + sample->cache_misses);
        STORE(&probe->counted, LOAD(&probe->counted) + 1);
    }
    return sample->release_ns + (passed_count + 1) * schedule->period_ns;
}

void probe_add_to_total(struct probe *probe, const struct sample *sample)
{
    count_sample(&probe->total, sample);
    publish_counters(&probe->published_total, &probe->total);
}

void probe_add_to_window(struct probe *probe, const struct sample *sample)
{
    count_sample(&probe->window, sample);
    if (!push_sample(probe, sample))
        probe->window.lost++;
    publish_counters(&probe->published_window, &probe->window);
}

uint64_t probe_end_cycle(struct probe *probe, const struct schedule *schedule)
{
    uint64_t next_release_ns = probe_measure_cycle(probe, schedule);
    probe_add_to_total(probe, &probe->current);
    if (probe->window_open)
        probe_add_to_window(probe, &probe->current);
    return next_release_ns;
}

bool probe_read_counters(struct counters_seqlock *seqlock, struct counters *counters)
{
    for (int attempt = 0; attempt < 1000; attempt++) {
        uint64_t words[WORD_COUNT], version = LOAD(&seqlock->version);
        for (size_t i = 0; i < WORD_COUNT; i++)
            words[i] = LOAD(&seqlock->words[i]);
        if (version % 2 == 0 && version == LOAD(&seqlock->version)) {
            memcpy(counters, words, sizeof words);
            return true;
        }
    }
    return false;
}

size_t probe_pop_samples(struct probe *probe, struct sample *samples, size_t capacity)
{
    uint64_t tail = LOAD(&probe->tail), available_count = LOAD(&probe->head) - tail;
    size_t sample_count = available_count < capacity ? available_count : capacity;
    for (size_t i = 0; i < sample_count; i++)
        samples[i] = probe->ring[(tail + i) % PROBE_RING_CAPACITY];
    STORE(&probe->tail, tail + sample_count);
    return sample_count;
}
