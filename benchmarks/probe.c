/* The thread's CPU time for cycles that are only marked, and for cycles that only read the clock twice.
 * For each burst of cycles it prints its time and both costs, in nanoseconds a cycle. It ends after a minute. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "rtpart.h"

#define PERIOD 10000
#define BURST 1000
#define BURSTS 6000

static uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

int main(int count, char **arguments)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(strtoul(arguments[count - 1], NULL, 10), &cpus);
    struct rtpart_loop *loop = rtpart_open(PERIOD, 0, 0);
    if (!loop || sched_setaffinity(0, sizeof cpus, &cpus) || mlockall(MCL_CURRENT) ||
        sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 80})) {
        perror("probe");
        return 1;
    }
    puts("ready");
    fflush(stdout);
    /* In bursts with rests between them, at about the rate of the period, so that the agent empties the ring. */
    for (int burst = 0; burst < BURSTS; burst++) {
        uint64_t release = read_clock(CLOCK_MONOTONIC), began = read_clock(CLOCK_THREAD_CPUTIME_ID);
        for (int i = 0; i < BURST; i++) {
            rtpart_start(loop, release + (uint64_t)i * 60 - 5000);
            rtpart_end(loop);
        }
        uint64_t marked = read_clock(CLOCK_THREAD_CPUTIME_ID);
        for (int i = 0; i < 2 * BURST; i++)
            read_clock(CLOCK_MONOTONIC);
        uint64_t read = read_clock(CLOCK_THREAD_CPUTIME_ID);
        printf("%llu %.1f %.1f\n", (unsigned long long)release, (double)(marked - began) / BURST,
               (double)(read - marked) / BURST);
        fflush(stdout);
        usleep(BURST * PERIOD / 1000);
    }
    rtpart_close(loop);
    return 0;
}
