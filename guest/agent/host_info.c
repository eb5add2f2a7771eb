#include "agent/host_info.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/files.h"

constexpr int MAX_PTP_CLOCKS = 16;

static uint64_t compute_binary_hash(void)
{
    int fd = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    uint64_t hash = 1, words[512];
    while (read(fd, memset(words, 0, sizeof words), sizeof words) > 0) {
        for (size_t i = 0; i < sizeof words / sizeof *words; i++)
            hash = ((hash << 23 | hash >> 41) ^ words[i]) * UINT64_C(0x9e3779b97f4a7c15);
    }
    close(fd);
    return hash;
}

void host_info_write_binary_hash(struct tx_buffer *tx_buffer)
{
    static uint64_t hash;
    if (hash || (hash = compute_binary_hash()))
        wire_append_format(tx_buffer, "\"binary\":\"%016" PRIx64 "\",", hash);
}

[[nodiscard]] static int open_host_clock(void)
{
    for (int index = 0; index < MAX_PTP_CLOCKS; index++) {
        char path[64], name[32];
        snprintf(path, sizeof path, "/sys/class/ptp/ptp%d/clock_name", index);
        if (strcmp(files_read_text(path, name, sizeof name), "KVM virtual PTP") == 0) {
            snprintf(path, sizeof path, "/dev/ptp%d", index);
            return open(path, O_RDONLY | O_CLOEXEC);
        }
    }
    return -1;
}

void host_info_write_host_time(struct tx_buffer *tx_buffer)
{
    static int fd = -1;
    static uint64_t next_search_ns;
    if (fd < 0 && clock_read_monotonic() >= next_search_ns) {
        fd = open_host_clock();
        next_search_ns = clock_read_monotonic() + 10 * SECOND;
    }
    if (fd < 0)
        return;
    uint64_t before_ns = clock_read_monotonic(), host_ns = clock_read_time(FD_TO_CLOCKID(fd)),
             after_ns = clock_read_monotonic();
    if (host_ns)
        wire_append_format(tx_buffer,
                           "\"host_time\":{\"before_ns\":%" PRIu64 ",\"after_ns\":%" PRIu64 ",\"realtime_ns\":%" PRIu64
                           "},",
                           before_ns, after_ns, host_ns);
}
