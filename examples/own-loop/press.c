/* A control task that rtpart can measure: a filter at 1 kHz on one CPU, for a given time.
 *
 *     cc -O2 -iquote guest examples/own-loop/press.c build/librtpart.a -o press
 *     sudo ./press 3 60 &
 *     sudo rtpart measure --bare-metal --wake own --cpu 3 --out runs/press
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "rtpart.h"

#define SECOND UINT64_C(1000000000)
#ifndef PERIOD
#define PERIOD (SECOND / 1000)
#endif

static volatile double sensor = 1, actuator;

int main(int count, char **arguments)
{
    if (count != 3) {
        fputs("usage: press CPU SECONDS\n", stderr);
        return 2;
    }
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(strtoul(arguments[1], NULL, 10), &cpus);
    struct sched_param priority = {.sched_priority = 80};
    if (sched_setaffinity(0, sizeof cpus, &cpus) || sched_setscheduler(0, SCHED_FIFO, &priority) ||
        mlockall(MCL_CURRENT | MCL_FUTURE)) {
        perror("press: cannot run in real time");
        return 1;
    }
    struct rtpart_loop *loop = rtpart_open(PERIOD, 0, 0);
    if (!loop) {
        perror("press: rtpart_open");
        return 1;
    }

    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t release = (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec + PERIOD;
    for (uint64_t end = release + strtoull(arguments[2], NULL, 10) * SECOND; release < end;) {
        struct timespec until = {(time_t)(release / SECOND), (long)(release % SECOND)};
        if (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL))
            continue;
        rtpart_start(loop, release);
        actuator += 0.1 * (sensor - actuator);
        release = rtpart_end(loop);
    }
    rtpart_close(loop);
    return 0;
}
