#include "agent/load.h"

#include <ftw.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <net/if.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/processes.h"
#include "agent/supervisor.h"
#include "common/clock.h"
#include "common/files.h"

constexpr int EXIT_NO_NETWORK_NAMESPACE = 125;
constexpr int EXIT_NOT_FOUND = 127;
constexpr uint64_t MAX_WORKER_BYTES = UINT64_C(256) << 20;
#define GUEST_COMMAND "/etc/rtpart/load"

/* The namespace has only a loopback interface, so no packet can reach a real network. */
[[nodiscard]] static bool enter_network_namespace(void)
{
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    return unshare(CLONE_NEWNET) == 0 &&
           ioctl(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCSIFFLAGS, &loopback) == 0;
}

static void execute_load(const struct load *load, char *const *arguments)
{
    if (load->io_type == LOAD_IO_NETWORK && !enter_network_namespace())
        _exit(EXIT_NO_NETWORK_NAMESPACE);
    signal(SIGPIPE, SIG_DFL);
    execvp(arguments[0], arguments);
    _exit(EXIT_NOT_FOUND);
}

static bool has_gpu(void)
{
    glob_t found;
    bool has_match = glob("/dev/dri/renderD*", 0, nullptr, &found) == 0;
    globfree(&found);
    return has_match;
}

/* Returns nullptr, or an error message if this machine cannot run a load of `kind`. */
[[nodiscard]] static const char *prepare_load(struct load *load, const char *kind)
{
    struct statfs disk;
    if (strcmp(kind, "graphics") == 0 && !has_gpu())
        return "no GPU for the graphics load: /dev/dri/renderD* does not exist";
    if (strcmp(kind, "command") == 0 && !getenv("RTPART_LOAD_COMMAND"))
        return "RTPART_LOAD_COMMAND is not set in the agent's environment";
    if (strcmp(kind, "guest-command") == 0 && access(GUEST_COMMAND, X_OK) != 0)
        return "no program " GUEST_COMMAND ": the file is missing or not executable";
    if (strcmp(kind, "network") == 0)
        load->io_type = LOAD_IO_NETWORK;
    if (strcmp(kind, "disk") != 0)
        return nullptr;
    load->io_type = LOAD_IO_DISK;
    if (statfs("/var/tmp", &disk) != 0 || disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC)
        return "the disk load requires /var/tmp on a disk-backed file system";
    if (mkdtemp(strcpy(load->directory, "/var/tmp/rtpart-load-XXXXXX")))
        return nullptr;
    load->directory[0] = '\0';
    return "cannot create a directory in /var/tmp";
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    remove(path);
    return 0;
}

static void remove_load_directory(struct load *load)
{
    if (load->directory[0])
        nftw(load->directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    load->directory[0] = '\0';
}

static void spawn_load(struct load *load, const char *kind, char *const *arguments)
{
    const char *error_message = prepare_load(load, kind);
    pid_t child = error_message ? -1 : supervisor_fork_child();
    if (child == 0)
        execute_load(load, arguments);
    if (child < 0) {
        snprintf(load->error_message, ERROR_MESSAGE_SIZE, "%s",
                 error_message ? error_message : "cannot fork the load's supervisor process");
        remove_load_directory(load);
        return;
    }
    load->pid = child;
    load->program = strstr(kind, "command") ? "the command" : "stress-ng";
    load->state = "running";
}

void load_start_process(struct load *load, const struct config *config)
{
    cpu_set_t cpus;
    uint64_t cpu_count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (uint64_t)CPU_COUNT(&cpus) : 1;
    uint64_t worker_bytes = files_read_available_memory() / 4 / cpu_count;
    char workers[24], bytes[24], seconds[24];
    snprintf(workers, sizeof workers, "%" PRIu64, cpu_count);
    snprintf(bytes, sizeof bytes, "%" PRIu64, worker_bytes < MAX_WORKER_BYTES ? worker_bytes : MAX_WORKER_BYTES);
    snprintf(seconds, sizeof seconds, "%" PRIu64, config->duration_ns / SECOND + 1);
#define STRESS(directory) "stress-ng", "--quiet", "--temp-path", directory, "--timeout", seconds
    const struct {
        const char *kind;
        char *arguments[16];
    } kinds[] = {
        {"cpu", {STRESS("/tmp"), "--cpu", workers}},
        {"cpu-pulsed",
         {STRESS("/tmp"), "--cpu", workers, "--cpu-method", "fft", "--cpu-load", "50", "--cpu-load-slice", "5000"}},
        {"cache", {STRESS("/tmp"), "--cache", workers}},
        {"memory", {STRESS("/tmp"), "--vm", workers, "--vm-bytes", bytes, "--vm-keep", "--vm-method", "write64"}},
        {"disk", {STRESS(load->directory), "--hdd", workers, "--hdd-bytes", "32M", "--hdd-opts", "wr-seq,fdatasync"}},
        {"network", {STRESS("/tmp"), "--udp", workers}},
        {"graphics", {STRESS("/tmp"), "--gpu", "1"}},
        /* The host never sends a command line: a guest runs only locally configured commands. */
        {"command", {"/bin/sh", "-c", getenv("RTPART_LOAD_COMMAND")}},
        {"guest-command", {GUEST_COMMAND}},
    };
    *load = (struct load){.id = config->id, .state = "failed"};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (strcmp(kinds[i].kind, config->load) == 0) {
            spawn_load(load, kinds[i].kind, kinds[i].arguments);
            return;
        }
    }
    snprintf(load->error_message, ERROR_MESSAGE_SIZE, "unknown load: rtpart.load=%s", config->load);
}

static uint64_t read_proc_field(pid_t pid, const char *file, const char *label)
{
    char path[64], text[2048];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    const char *found = strstr(files_read_text(path, text, sizeof text), label);
    return found ? strtoull(found + strlen(label), nullptr, 10) : 0;
}

struct usage {
    const struct load *load;
    uint64_t process_count, ticks, bytes;
};

static void add_process_usage(const struct process *process, void *context)
{
    struct usage *usage = context;
    usage->ticks += process->reaped_ticks;
    if (process->pid == usage->load->pid)
        return;
    usage->ticks += process->ticks;
    usage->process_count++;
    if (usage->load->io_type == LOAD_IO_DISK)
        usage->bytes += read_proc_field(process->pid, "io", "\nwrite_bytes:");
    /* The leader is certain to be in the new network namespace only once it has workers. */
    else if (usage->load->io_type == LOAD_IO_NETWORK && usage->process_count > 1)
        usage->bytes = read_proc_field(process->pid, "net/dev", " lo:");
}

static void update_usage(struct load *load)
{
    struct usage usage = {.load = load};
    processes_visit_tree(load->pid, add_process_usage, &usage);
    load->process_count = usage.process_count;
    uint64_t cpu_time_ns = usage.ticks * (SECOND / (uint64_t)sysconf(_SC_CLK_TCK));
    if (cpu_time_ns > load->cpu_time_ns)
        load->cpu_time_ns = cpu_time_ns;
    if (usage.bytes > load->bytes)
        load->bytes = usage.bytes;
}

static void terminate_load(struct load *load, const char *state)
{
    kill(load->pid, SIGTERM);
    waitpid(load->pid, nullptr, 0);
    remove_load_directory(load);
    load->pid = 0;
    load->state = state;
}

void load_poll_process(struct load *load)
{
    if (!load->pid)
        return;
    update_usage(load);
    siginfo_t exit_info = {0};
    if (waitid(P_PID, (id_t)load->pid, &exit_info, WEXITED | WNOHANG | WNOWAIT) != 0 || !exit_info.si_pid)
        return;
    if (exit_info.si_code == CLD_EXITED && exit_info.si_status == EXIT_NOT_FOUND)
        snprintf(load->error_message, ERROR_MESSAGE_SIZE, "%s is not installed", load->program);
    else if (exit_info.si_code == CLD_EXITED && exit_info.si_status == EXIT_NO_NETWORK_NAMESPACE &&
             load->io_type == LOAD_IO_NETWORK)
        snprintf(load->error_message, ERROR_MESSAGE_SIZE,
                 "cannot create a network namespace: the network load requires root");
    else
        snprintf(load->error_message, ERROR_MESSAGE_SIZE, "%s ended early, with %s %d", load->program,
                 exit_info.si_code == CLD_EXITED ? "status" : "signal", exit_info.si_status);
    terminate_load(load, "failed");
}

void load_stop_process(struct load *load)
{
    load_poll_process(load);
    if (load->pid)
        terminate_load(load, "stopped");
}
