#include "agent/supervisor.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/processes.h"

/* Only children are signalled: their PIDs cannot be reused until they are reaped. */
static void kill_child(const struct process *process, void *killed_count)
{
    if (process->parent == getpid() && kill(process->pid, SIGKILL) == 0)
        ++*(size_t *)killed_count;
}

/* Each pass reparents one more generation to this process. A child that it may not signal is not waited for. */
static void kill_descendants(void)
{
    for (;;) {
        size_t killed_count = 0;
        processes_visit_tree(getpid(), kill_child, &killed_count);
        if (!killed_count)
            return;
        for (; killed_count; killed_count--)
            wait(nullptr);
    }
}

/* Reaps children until `leader` exits or SIGTERM arrives. Returns a wait status. */
static int wait_for_leader(pid_t leader, const sigset_t *signals)
{
    while (sigwaitinfo(signals, nullptr) != SIGTERM) {
        int status;
        for (pid_t child; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (child == leader)
                return status;
        }
    }
    return W_EXITCODE(0, SIGTERM);
}

[[noreturn]] static void exit_with_status(int status, const sigset_t *signals)
{
    if (WIFSIGNALED(status)) {
        prctl(PR_SET_DUMPABLE, 0);
        signal(WTERMSIG(status), SIG_DFL);
        sigprocmask(SIG_UNBLOCK, signals, nullptr);
        raise(WTERMSIG(status));
    }
    _exit(WEXITSTATUS(status));
}

/* Standard input and output, or another descriptor, may be the channel to the host. */
static void close_channel(void)
{
    if (!freopen("/dev/null", "r+", stdin) || !freopen("/dev/null", "r+", stdout))
        _exit(EXIT_FAILURE);
    closefrom(STDERR_FILENO + 1);
}

/* Returns only in the supervised process. */
static void run_supervisor(pid_t parent, const sigset_t *signals)
{
    setpgid(0, 0);
    prctl(PR_SET_NAME, "rtpart-load");
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0)
        _exit(EXIT_FAILURE);
    signal(SIGCHLD, SIG_DFL);
    close_channel();
    pid_t supervisor = getpid(), leader = fork();
    if (leader == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGINT);
        if (getppid() != supervisor)
            _exit(EXIT_FAILURE);
        return;
    }
    if (leader < 0)
        _exit(EXIT_FAILURE);
    int status = wait_for_leader(leader, signals);
    kill_descendants();
    exit_with_status(status, signals);
}

pid_t supervisor_fork_child(void)
{
    sigset_t signals, previous;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, &previous);
    pid_t parent = getpid(), supervisor = fork();
    if (supervisor == 0)
        run_supervisor(parent, &signals);
    sigprocmask(SIG_SETMASK, &previous, nullptr);
    return supervisor;
}
