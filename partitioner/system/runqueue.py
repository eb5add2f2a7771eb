"""The run queue of one CPU: find kernel threads that starve on it, or keep a SCHED_OTHER task on it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
lazy import subprocess

from partitioner.model.cpus import Cpus
from partitioner.system.host import System
from partitioner.system.threads import Thread, read_thread
from partitioner.system.waiting import wait_until

STARVATION_TIMEOUT_S = 2.5
"""More than two periods of the fair server, which runs a waiting thread once a second."""
_CONTEXT_SWITCHES = re.compile(r"^\w*ctxt_switches:\s*(\d+)", re.MULTILINE)
# The loop ends with its parent, so a SIGKILL leaves no busy process on an isolated CPU.
_SPIN_SCRIPT = "echo; while kill -0 $PPID; do :; done"


def find_starved_threads(system: System, cpus: Cpus | None = None) -> list[Thread]:
    """Return the per-CPU kernel threads of `cpus` (default: all) that stay runnable and never run.

    Waits for up to `STARVATION_TIMEOUT_S`, and only if such a thread is runnable. Interrupts no CPU.
    """
    runnable = (read_thread(system, pid, pid) for pid in system.list_numbered("/proc") if _is_runnable(system, pid))
    waiting = {
        thread: _count_context_switches(system, thread.pid)
        for thread in runnable
        if thread and thread.kernel and len(thread.cpus) == 1 and (cpus is None or thread.cpus <= cpus)
    }

    def has_every_thread_run() -> bool:
        for thread, switch_count in list(waiting.items()):
            if not _is_runnable(system, thread.pid) or _count_context_switches(system, thread.pid) != switch_count:
                del waiting[thread]
        return not waiting

    wait_until(has_every_thread_run, STARVATION_TIMEOUT_S, 0.01)
    return list(waiting)


@contextmanager
def occupy_cpu(system: System, cpu: int) -> Iterator[int]:
    """Keep a SCHED_OTHER process runnable on `cpu`, and yield its pid. Never waits for it to run there."""
    system.require_live("start a process")
    null = subprocess.DEVNULL
    with subprocess.Popen(["/bin/sh", "-c", _SPIN_SCRIPT], stdin=null, stdout=subprocess.PIPE, stderr=null) as process:
        try:
            system.set_fifo(process.pid, None)
            assert process.stdout
            process.stdout.readline()
            system.set_affinity(process.pid, frozenset({cpu}))
            yield process.pid
        finally:
            process.kill()
            # A killed process must run to exit, which a busy SCHED_FIFO thread on `cpu` would prevent.
            system.set_affinity(process.pid, frozenset(os.sched_getaffinity(0)))


def _is_runnable(system: System, pid: int) -> bool:
    return (system.read_text(f"/proc/{pid}/task/{pid}/stat") or "").rpartition(")")[2].startswith(" R")


def _count_context_switches(system: System, pid: int) -> int:
    return sum(map(int, _CONTEXT_SWITCHES.findall(system.read_text(f"/proc/{pid}/task/{pid}/status") or "")))
