/* A 1 ms task that executes every release, however late. It stalls for 100 ms in every 300 cycles, for 30 s. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "rtpart.h"

#define PERIOD_NS 1000000u
#define SECOND_NS 1000000000u

int main(int argument_count, char **arguments)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(argument_count > 1 ? atoi(arguments[1]) : 0, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus) || sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){80}) ||
        mlockall(MCL_CURRENT | MCL_FUTURE))
        return 1;
    struct rtpart_loop *loop = rtpart_open(PERIOD_NS, 0, 0);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t release = (uint64_t)now.tv_sec * SECOND_NS + now.tv_nsec;
    for (int cycle = 0; cycle < 30000; cycle++) {
        release += PERIOD_NS;
        struct timespec wake_time = {release / SECOND_NS, release % SECOND_NS};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake_time, NULL);
        rtpart_start(loop, release);
        if (cycle % 300 == 0)
            usleep(100000);
        rtpart_end(loop);
    }
    rtpart_close(loop);
    return 0;
}
