/* Instruments a user's control task for rtpart. Link with librtpart.a; see docs/agent.md.
 * Times are nanoseconds on CLOCK_MONOTONIC. Make all calls for one loop from the thread that runs it. */
#ifndef RTPART_H
#define RTPART_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RTPART_PMU 1u /* count cache misses and instructions in each cycle, if the CPU has counters */

struct rtpart_loop;

/* Creates the calling thread's loop, without changing its scheduling policy or CPU affinity. Free it with rtpart_close.
 * `period_ns` is from 10 us to 10 s. `deadline_ns` is at most `period_ns`; 0 means `period_ns`.
 * `flags` is 0 or RTPART_PMU. On failure, returns NULL and sets errno: EINVAL for an invalid argument, EBUSY if the
 * thread already has a loop, or that of a failed system call. The other functions do nothing for a NULL loop. */
struct rtpart_loop *rtpart_open(uint64_t period_ns, uint64_t deadline_ns, unsigned flags);

/* Marks the start of a cycle that was scheduled for `release_ns`.
 * rtpart_start and rtpart_end acquire no lock, allocate nothing and never block. */
void rtpart_start(struct rtpart_loop *loop, uint64_t release_ns);
/* Marks the end of the cycle. Returns the next release that has not passed, or 0 for a NULL loop.
 * The task may continue at that release, or execute the late releases first.
 * A release that it never passes to rtpart_start counts as skipped. */
uint64_t rtpart_end(struct rtpart_loop *loop);

/* Removes the loop's shared memory file and frees `loop`. */
void rtpart_close(struct rtpart_loop *loop);

#ifdef __cplusplus
}
#endif

#endif
