#include <pthread.h>
#include <sched.h>
#include <string.h>

#include "common/clock.h"
#include "probe/probe.h"
#include "tests/check.h"

constexpr unsigned CYCLES = 200000;

static struct probe probe;
static const struct schedule endless = {.period_ns = 1000, .deadline_ns = 800, .last_release_ns = UINT64_MAX};

static void reset_probe(void)
{
    memset(&probe, 0, sizeof probe);
    probe_open_window(&probe);
}

static uint64_t run_cycle(uint64_t release_ns, uint64_t wakeup_ns, uint64_t execution_ns)
{
    simulated.now_ns = release_ns + wakeup_ns;
    probe_start_cycle(&probe, release_ns, 0);
    simulated.now_ns += execution_ns;
    return probe_end_cycle(&probe, &endless);
}

static struct counters read_window(void)
{
    struct counters counters = {0};
    CHECK(probe_read_counters(&probe.published_window, &counters));
    return counters;
}

TEST(probe_counts_miss_after_deadline_and_skips_only_past_releases)
{
    const uint64_t cases[][3] = {{800, 0, 0}, {801, 1, 0}, {1000, 1, 0}, {1001, 2, 1}, {10500, 11, 10}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        reset_probe();
        CHECK(run_cycle(5000, 300, cases[i][0] - 300) == 6000 + 1000 * cases[i][2]);
        CHECK(read_window().missed == cases[i][1]);
        CHECK(read_window().skipped == cases[i][2]);
    }
}

TEST(full_ring_drops_samples_but_preserves_maximum_and_misses)
{
    reset_probe();
    for (uint64_t i = 0; i < PROBE_RING_CAPACITY; i++)
        run_cycle(i * 1000, 10, 20);
    run_cycle(PROBE_RING_CAPACITY * 1000, 5 * SECOND, 20);
    struct counters counters = read_window();
    CHECK(counters.cycles == PROBE_RING_CAPACITY + 1 && counters.lost == 1);
    CHECK(counters.wakeup_ns.min == 10 && counters.wakeup_ns.max == 5 * SECOND);
    CHECK(counters.missed == 5 * SECOND / 1000 + 1);
}

TEST(totals_span_windows_and_only_windows_store_samples)
{
    struct sample samples[4];
    reset_probe();
    run_cycle(0, 900, 1);
    probe_close_window(&probe);
    run_cycle(1000, 1, 1);
    CHECK(probe_pop_samples(&probe, samples, 4) == 1);
    probe_open_window(&probe);
    run_cycle(2000, 7, 1);
    struct counters total;
    CHECK(probe_read_counters(&probe.published_total, &total));
    CHECK(total.cycles == 3 && total.missed == 1 && total.wakeup_ns.max == 900);
    CHECK(read_window().cycles == 1 && read_window().wakeup_ns.max == 7 && read_window().first_release_ns == 2000);
}

TEST(histogram_uses_inclusive_upper_bounds)
{
    const uint64_t cases[][2] = {{0, 0}, {1000, 0}, {1001, 1}, {45000, 8}, {100 * MS, 25}, {100 * MS + 1, 26}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        memset(&probe, 0, sizeof probe);
        run_cycle(5000, cases[i][0], 2500);
        run_cycle(SECOND, cases[i][0], 2500);
        CHECK(probe.wakeup_bins[cases[i][1]] == 2 && probe.execution_bins[2] == 2);
    }
}

TEST(counter_read_fails_during_incomplete_write)
{
    struct counters counters = {.cycles = 5};
    reset_probe();
    probe.published_total.version = 1;
    CHECK(!probe_read_counters(&probe.published_total, &counters) && counters.cycles == 5);
}

static void *produce_samples(void *unused)
{
    for (uint64_t i = 1; i <= CYCLES; i++)
        run_cycle(i * 1000, i % 500, 3);
    return unused;
}

TEST(concurrent_reader_gets_ordered_samples_and_consistent_counters)
{
    reset_probe();
    pthread_t producer;
    CHECK(pthread_create(&producer, nullptr, produce_samples, nullptr) == 0);
    struct counters counters = {0};
    uint64_t received = 0, last = 0, torn = 0;
    while (counters.cycles < CYCLES || received < counters.cycles - counters.lost) {
        struct sample samples[100];
        (void)probe_read_counters(&probe.published_window, &counters);
        torn += counters.execution_ns.sum != 3 * counters.cycles;
        size_t sample_count = probe_pop_samples(&probe, samples, 100);
        for (size_t i = 0; i < sample_count; last = samples[i++].release_ns)
            torn += samples[i].release_ns <= last || samples[i].wakeup_ns != samples[i].release_ns / 1000 % 500;
        received += sample_count;
        if (!sample_count)
            sched_yield();
    }
    pthread_join(producer, nullptr);
    CHECK(torn == 0);
    CHECK(received + counters.lost == CYCLES);
}
