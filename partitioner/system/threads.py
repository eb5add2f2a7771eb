"""Reading threads from /proc."""

import os
import re
from collections.abc import Iterator

from msgspec import Struct

from partitioner.model.cpus import Cpus, parse_cpus
from partitioner.system.host import System

_PF_KTHREAD = 0x00200000
_PF_NO_SETAFFINITY = 0x04000000
_CPUS_ALLOWED = re.compile(r"^Cpus_allowed_list:\s*(\S+)", re.MULTILINE)


class Thread(Struct, frozen=True):
    pid: int
    tid: int
    name: str
    started: int
    """In clock ticks since boot. With `tid`, it distinguishes a thread from a later one that reuses the id."""
    cpus: Cpus
    last_cpu: int
    policy: int
    priority: int
    flags: int

    @property
    def kernel(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def movable(self) -> bool:
        return not self.flags & _PF_NO_SETAFFINITY

    @property
    def fifo(self) -> int | None:
        return self.priority if self.policy == os.SCHED_FIFO else None


def read_thread(system: System, pid: int, tid: int) -> Thread | None:
    """Return None if the thread has exited."""
    fields = _read_stat_fields(system, pid, tid)
    allowed = _CPUS_ALLOWED.search(system.read_text(f"/proc/{pid}/task/{tid}/status") or "")
    if not fields or not allowed or fields[3] in "ZX":
        return None
    started, last_cpu, policy, priority, flags = (int(fields[number]) for number in (22, 39, 41, 40, 9))
    return Thread(pid, tid, fields[2], started, parse_cpus(allowed[1]), last_cpu, policy, priority, flags)


def list_process_threads(system: System, pid: int) -> Iterator[Thread]:
    return filter(None, (read_thread(system, pid, tid) for tid in system.list_numbered(f"/proc/{pid}/task")))


def list_all_threads(system: System) -> Iterator[Thread]:
    return (thread for pid in system.list_numbered("/proc") for thread in list_process_threads(system, pid))


def list_movable_threads(system: System) -> Iterator[Thread]:
    bound_flags = _PF_KTHREAD | _PF_NO_SETAFFINITY
    for pid in system.list_numbered("/proc"):
        # Most processes are such kernel threads. Each is alone in its group, so one read rules it out.
        if not (fields := _read_stat_fields(system, pid, pid)) or int(fields[9]) & bound_flags != bound_flags:
            yield from (thread for thread in list_process_threads(system, pid) if thread.movable)


def _read_stat_fields(system: System, pid: int, tid: int) -> list[str] | None:
    """Return the fields of the thread's stat file, indexed by their numbers in proc_pid_stat(5)."""
    if not (stat := system.read_text(f"/proc/{pid}/task/{tid}/stat")):
        return None
    # The name may contain spaces and parentheses.
    name, _, rest = stat.partition("(")[2].rpartition(")")
    return ["", str(tid), name, *rest.split()]
