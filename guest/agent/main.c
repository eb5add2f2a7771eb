/* The serving thread: it exchanges frames with the host, and never blocks on the host. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/agent.h"
#include "agent/qdiscs.h"
#include "agent/standalone.h"
#include "agent/timebase.h"
#include "common/clock.h"
#include "common/files.h"

constexpr uint64_t BUSY_INTERVAL_NS = 100 * MS;
constexpr uint64_t IDLE_INTERVAL_NS = 500 * MS;

static const char usage[] =
    "usage: rtpart-agent serve                 serve the host from a guest, configured by the kernel command line\n"
    "       rtpart-agent pipe 'ARGUMENTS'      serve the host on standard input and output, until end of input\n"
    "       rtpart-agent fieldbus 'ARGUMENTS'  execute one run as device or controller, and print its counters\n"
    "       rtpart-agent tai                   set a guest's TAI - UTC offset to rtpart.tai\n"
    "       rtpart-agent qdiscs                print the qdiscs as they are reported to the host\n"
    "ARGUMENTS: rtpart.cpus=LIST rtpart.period=NS rtpart.deadline=NS rtpart.working_set=BYTES\n"
    "           rtpart.reads=N rtpart.wake=sleep|spin rtpart.duration=NS rtpart.phase=NS\n"
    "           rtpart.bus=device|controller rtpart.bus_port=NAME rtpart.bus_socket=packet|xdp\n"
    "           rtpart.bus_vlan=ID rtpart.bus_priority=0..7 rtpart.bus_frame=BYTES\n";

static void discard_output(struct agent *agent)
{
    agent->tx_buffer.length = agent->tx_buffer.written_length = 0;
}

static bool is_retryable_error(void)
{
    return errno == EAGAIN || errno == EINTR;
}

/* Returns when the host disconnects, or at `end_ns` on CLOCK_MONOTONIC. */
static void exchange_frames(struct agent *agent, int input_fd, int output_fd, uint64_t end_ns)
{
    struct rx_buffer rx_buffer = {0};
    struct tx_buffer *tx_buffer = &agent->tx_buffer;
    uint64_t next_report_ns = 0;
    agent->is_hello_requested = true;
    for (uint64_t now_ns; (now_ns = clock_read_monotonic()) < end_ns;) {
        timebase_restore_port_clock(&agent->config);
        if (!tx_buffer->length && now_ns >= next_report_ns) {
            agent_write_report(agent);
            next_report_ns = now_ns + (agent->run.active || agent->queued_run[0] ? BUSY_INTERVAL_NS : IDLE_INTERVAL_NS);
        }
        struct pollfd poll_fds[] = {{input_fd, POLLIN, 0}, {tx_buffer->length ? output_fd : -1, POLLOUT, 0}};
        poll(poll_fds, 2, (int)((tx_buffer->length ? IDLE_INTERVAL_NS : next_report_ns - now_ns) / MS) + 1);
        if (poll_fds[0].revents) {
            char bytes[4096];
            ssize_t size = read(input_fd, bytes, sizeof bytes);
            if (size == 0 || (size < 0 && !is_retryable_error()))
                return;
            for (ssize_t i = 0; i < size; i++) {
                if (wire_receive_byte(&rx_buffer, bytes[i])) {
                    agent_handle_command(agent, &rx_buffer.command);
                    next_report_ns = 0;
                }
            }
        }
        if (poll_fds[1].revents) {
            ssize_t size = write(output_fd, tx_buffer->bytes + tx_buffer->written_length,
                                 tx_buffer->length - tx_buffer->written_length);
            if (size < 0 && !is_retryable_error())
                return;
            if (size > 0 && (tx_buffer->written_length += (size_t)size) == tx_buffer->length)
                discard_output(agent);
        }
    }
}

[[noreturn]] static void serve_host(struct agent *agent)
{
    for (int port_fd = -1;; clock_sleep_until(clock_read_monotonic() + BUSY_INTERVAL_NS)) {
        timebase_restore_port_clock(&agent->config);
        bus_connect_port(agent->bus);
        if (port_fd < 0)
            port_fd = files_open_channel("/sys/class/virtio-ports", "/dev");
        if (port_fd < 0)
            continue;
        /* The port reports POLLHUP while no host is connected, and after it is unplugged. */
        struct pollfd state = {port_fd, POLLIN, 0};
        poll(&state, 1, 0);
        if (!(state.revents & POLLHUP)) {
            exchange_frames(agent, port_fd, port_fd, UINT64_MAX);
            agent_stop_run_and_load(agent);
            discard_output(agent);
            continue;
        }
        /* Unread bytes come from a host that has disconnected. */
        char stale[4096];
        if ((state.revents & POLLIN) && read(port_fd, stale, sizeof stale) > 0)
            continue;
        /* A zero-length read fails only on an unplugged port. */
        if (read(port_fd, stale, 0) < 0 && errno == ENODEV) {
            close(port_fd);
            port_fd = -1;
        }
    }
}

static int set_tai_offset(char *arguments)
{
    struct config config;
    char error_message[ERROR_MESSAGE_SIZE] = "the kernel command line has no rtpart.clock";
    if (config_parse_arguments(&config, arguments, false, error_message) && config.clock != CLOCK_FREE) {
        if (timebase_set_tai_offset(&config))
            return 0;
        snprintf(error_message, sizeof error_message, "cannot set the TAI offset: %s", strerror(errno));
    }
    fprintf(stderr, "rtpart-agent: %s\n", error_message);
    return 2;
}

static int print_qdiscs(void)
{
    static char bytes[MAX_PAYLOAD_BYTES];
    struct tx_buffer tx_buffer = {.bytes = bytes, .capacity = sizeof bytes};
    qdiscs_write_all(&tx_buffer);
    if (!tx_buffer.length || tx_buffer.overflow) {
        fputs("rtpart-agent: cannot dump the qdiscs through rtnetlink\n", stderr);
        return 3;
    }
    /* Without the trailing comma. */
    printf("{%.*s}\n", (int)tx_buffer.length - 1, bytes);
    return 0;
}

int main(int argc, char **argv)
{
    static struct agent agent;
    static char command_line[8192];
    bool in_guest = argc == 2 && strcmp(argv[1], "serve") == 0;
    bool is_standalone = argc == 3 && strcmp(argv[1], "fieldbus") == 0;
    if (argc == 2 && strcmp(argv[1], "tai") == 0)
        return set_tai_offset(files_read_text("/proc/cmdline", command_line, sizeof command_line));
    if (argc == 2 && strcmp(argv[1], "qdiscs") == 0)
        return print_qdiscs();
    if (!in_guest && !is_standalone && (argc != 3 || strcmp(argv[1], "pipe") != 0)) {
        fputs(usage, stderr);
        return 2;
    }
    signal(SIGPIPE, SIG_IGN);
    char *arguments = in_guest ? files_read_text("/proc/cmdline", command_line, sizeof command_line) : argv[2];
    if (is_standalone) {
        snprintf(command_line, sizeof command_line, "%s rtpart.bus_when=run", arguments);
        arguments = command_line;
    }
    if (!agent_start_loops(&agent, arguments, !in_guest)) {
        fputs("rtpart-agent: out of memory\n", stderr);
        return 3;
    }
    if (in_guest) {
        agent.frequency_file = "/run/rtpart-frequency";
        agent.reports_qdiscs = true;
        serve_host(&agent);
    }
    if (is_standalone)
        return standalone_run_fieldbus(&agent);
    fcntl(STDOUT_FILENO, F_SETFL, O_NONBLOCK);
    uint64_t lifetime_ns = agent.config.duration_ns;
    exchange_frames(&agent, STDIN_FILENO, STDOUT_FILENO,
                    lifetime_ns ? clock_read_monotonic() + lifetime_ns : UINT64_MAX);
    agent_stop_run_and_load(&agent);
    return 0;
}
