"""Mutual exclusion between measurements on the same CPUs.

The lock is flock(2) on the CPU's sysfs directory. Every user can open it, nothing is created, and the kernel releases
it when the process exits.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from partitioner.machine.facts import Machine
from partitioner.measure.target import add_siblings
from partitioner.model.cpus import Cpus
from partitioner.model.finding import Refused, make_error
from partitioner.system.host import System
from partitioner.system.locks import try_lock

LOCK_DIRECTORY_VARIABLE = "RTPART_CPU_LOCKS"


@contextmanager
def lock_cpus(system: System, machine: Machine, loop_cpus: Cpus, load_cpus: Cpus) -> Iterator[None]:
    """Lock the cores of `loop_cpus` exclusively, and `load_cpus` against other measurements' loops."""
    exclusive_cpus = add_siblings(machine, loop_cpus)
    with ExitStack() as stack:
        for cpu in (*sorted(loop_cpus), *sorted((exclusive_cpus | load_cpus) - loop_cpus)):
            if (path := _get_lock_path(system, cpu)) is None:
                continue
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            if not try_lock(descriptor, shared=cpu not in exclusive_cpus):
                raise _make_busy_error(cpu, descriptor, for_loop=cpu in exclusive_cpus)
        yield


def _get_lock_path(system: System, cpu: int) -> Path | None:
    """Return the path to lock for `cpu`, or None for a captured machine.

    Each container mounts a separate sysfs, so containers need a shared directory in LOCK_DIRECTORY_VARIABLE.
    """
    if directory := os.environ.get(LOCK_DIRECTORY_VARIABLE):
        path = Path(directory, f"cpu{cpu}")
        path.mkdir(exist_ok=True)
        return path
    return system.resolve_path(f"/sys/devices/system/cpu/cpu{cpu}") if system.is_live else None


def _make_busy_error(cpu: int, descriptor: int, for_loop: bool) -> Refused:
    owner = f" (PID {', '.join(pids)})" if (pids := _find_lock_owners(descriptor)) else ""
    if for_loop:
        message = f"CPU {cpu} is in use by another measurement{owner}"
        alternative = "choose another core with --cpu"
    else:
        message = f"the load would run on CPU {cpu}, which is in use by another measurement{owner}"
        alternative = "measure without a load"
    return Refused(make_error("cpu-in-use", message, f"wait until that measurement ends, or {alternative}"))


def _find_lock_owners(descriptor: int) -> list[str]:
    status = os.fstat(descriptor)
    inode = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    rows = (line.split() for line in (System().read_text("/proc/locks") or "").splitlines())
    return [row[4] for row in rows if row[1] == "FLOCK" and row[5] == inode]
