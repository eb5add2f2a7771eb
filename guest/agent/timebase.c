#include "agent/timebase.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/ptp_clock.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/timex.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/ptp_state.h"

#define REFERENCE_CLOCK_PATH "/run/rtpart-time/reference"
constexpr int READING_COUNT = 5;
constexpr uint64_t RESET_TOLERANCE_NS = 50 * MS;

/* The guest's clock minus the reference clock, in nanoseconds. */
struct measured_offset {
    int64_t value_ns;
    uint64_t uncertainty_ns;
};

bool timebase_set_tai_offset(const struct config *config)
{
    return adjtimex(&(struct timex){.modes = ADJ_TAI, .constant = (long)config->tai_offset_s}) >= 0;
}

static int get_tai_offset(void)
{
    struct timex state = {0};
    adjtimex(&state);
    return state.tai;
}

/* Uses a cross-timestamp if the driver supports one, and otherwise the fastest of several bracketed reads. */
[[nodiscard]] static bool measure_offset(int reference_fd, clockid_t clock, struct measured_offset *offset)
{
    struct ptp_sys_offset_precise precise = {0};
    if (ioctl(reference_fd, PTP_SYS_OFFSET_PRECISE, &precise) == 0) {
        int64_t seconds = precise.sys_realtime.sec - precise.device.sec + (clock == CLOCK_TAI ? get_tai_offset() : 0);
        *offset =
            (struct measured_offset){seconds * (int64_t)SECOND + precise.sys_realtime.nsec - precise.device.nsec, 0};
        return true;
    }
    uint64_t shortest_ns = SECOND;
    for (int i = 0; i < READING_COUNT; i++) {
        uint64_t before_ns = clock_read_time(clock), reference_ns = clock_read_time(FD_TO_CLOCKID(reference_fd));
        uint64_t elapsed_ns = clock_read_time(clock) - before_ns;
        if (reference_ns && elapsed_ns < shortest_ns) {
            shortest_ns = elapsed_ns;
            *offset = (struct measured_offset){(int64_t)(before_ns + elapsed_ns / 2 - reference_ns), elapsed_ns / 2};
        }
    }
    return shortest_ns < SECOND;
}

bool timebase_is_reset_to_utc(int64_t previous_offset_ns, int64_t offset_ns, int tai_offset_s)
{
    return tai_offset_s && (uint64_t)llabs(previous_offset_ns) < SECOND / 2 &&
           (uint64_t)llabs(offset_ns - tai_offset_s * (int64_t)SECOND) < RESET_TOLERANCE_NS;
}

void timebase_restore_port_clock(const struct config *config)
{
    /* A clock that was never synchronised also counts UTC, so the first reading is not a jump. */
    static int64_t previous_offset_ns = INT64_MAX;
    int reference_fd = config->clock == CLOCK_FROM_PORT ? open(REFERENCE_CLOCK_PATH, O_RDWR | O_CLOEXEC) : -1;
    if (reference_fd < 0)
        return;
    struct measured_offset offset;
    if (measure_offset(reference_fd, CLOCK_TAI, &offset) && offset.uncertainty_ns < RESET_TOLERANCE_NS / 2) {
        struct timex step = {.modes = ADJ_SETOFFSET | ADJ_NANO,
                             .time = {offset.value_ns / (int64_t)SECOND, offset.value_ns % (int64_t)SECOND}};
        bool is_restored = timebase_is_reset_to_utc(previous_offset_ns, offset.value_ns, get_tai_offset()) &&
                           clock_adjtime(FD_TO_CLOCKID(reference_fd), &step) >= 0;
        previous_offset_ns = is_restored ? 0 : offset.value_ns;
    }
    close(reference_fd);
}

void timebase_write_status(struct tx_buffer *tx_buffer, const struct config *config)
{
    if (config->clock == CLOCK_FREE)
        return;
    char text[128];
    wire_append_format(tx_buffer, "\"clock\":{");
    int reference_fd = open(REFERENCE_CLOCK_PATH, O_RDONLY | O_CLOEXEC);
    if (reference_fd >= 0) {
        struct measured_offset offset;
        /* ptp_kvm returns the host's UTC, and a PTP hardware clock counts TAI. */
        if (measure_offset(reference_fd, config->clock == CLOCK_FROM_HOST ? CLOCK_REALTIME : CLOCK_TAI, &offset))
            wire_append_format(tx_buffer, "\"offset_ns\":%" PRId64 ",\"uncertainty_ns\":%" PRIu64 ",", offset.value_ns,
                               offset.uncertainty_ns);
        close(reference_fd);
    }
    wire_append_string_member(tx_buffer, "ptp", ptp_state_read_line(text, sizeof text));
    wire_append_format(tx_buffer, "\"tai_offset_s\":%d},", get_tai_offset());
}
