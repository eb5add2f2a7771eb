"""The value types of the settings for threads, interrupts and the scheduler. A CPU list is a string, as in sysfs."""

from msgspec import Struct, field

from partitioner.resources.common.values import ScalarKind, SettingValue

IRQS = ScalarKind("irqs", str)
"""The CPUs that every movable interrupt is confined to."""
FAIR_SERVER = ScalarKind("fair-server", str)
"""The fair server's runtime in each period, in nanoseconds."""
KTHREAD_PROGRESS = ScalarKind("kthread-progress", str)
"""The CPUs on which no kernel thread may starve."""
WATCHDOG_CPUS = ScalarKind("watchdog-cpus", str)
VM_CGROUPS = ScalarKind("vm-cgroups", str)
TRACERS = ScalarKind("tracers", str)


class VcpuThread(Struct, frozen=True):
    cpus: str
    fifo_priority: int | None = field(name="fifo")
    """None for SCHED_OTHER."""


class VmThreads(SettingValue, frozen=True):
    KIND = "vm-threads"
    vcpus: list[VcpuThread]
    other_cpus: str = field(name="others")
    """For the emulator, vhost and timer threads."""


class CpuThreads(SettingValue, frozen=True):
    """The SCHED_FIFO priority of the kernel threads that are bound to `cpu`."""

    KIND = "cpu-threads"
    cpu: int
    fifo_priority: int = field(name="fifo")


class TaskExclusion(SettingValue, frozen=True):
    """No thread runs on `excluded_cpus`, except those of `vms`."""

    KIND = "tasks"
    excluded_cpus: str = field(name="keep_off")
    destination_cpus: str = field(name="move_to")
    vms: list[str]
