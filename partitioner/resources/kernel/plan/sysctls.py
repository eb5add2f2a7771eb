"""Kernel tunables that keep periodic and unbound kernel work off the real-time CPUs."""

from partitioner.model.cpus import format_cpus
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import CPU_MASK, FILE
from partitioner.resources.common.values import make_scalar_setting


def plan_sysctls(layout: Layout) -> Planned:
    if not layout.realtime:
        return
    machine = layout.machine
    reason = "a vCPU's timer fires on its own CPU; 1 would migrate it to a housekeeping CPU, which adds an IPI"
    yield make_scalar_setting(FILE, "/proc/sys/kernel/timer_migration", "0", reason, "cpu")
    reason = "folding memory statistics queues work on each CPU that changed them"
    yield make_scalar_setting(FILE, "/proc/sys/vm/stat_interval", "10", reason, "cpu")
    if machine.kernel.features.get("KSM"):
        reason = "merging pages reads through the guests' memory, and queues work on other CPUs at each pass"
        yield make_scalar_setting(FILE, "/sys/kernel/mm/ksm/run", "0", reason, "memory")
    if machine.processor.has("mca"):
        # Not required, because the firmware or `mce=off` may have disabled the kernel's machine-check driver.
        path = f"/sys/devices/system/machinecheck/machinecheck{min(machine.cpus)}/check_interval"
        reason = (
            "every CPU would poll for corrected errors each 5 minutes; those that raise an interrupt are still logged"
        )
        yield make_scalar_setting(FILE, path, "0", reason, "cpu", required=False)
    reason = "unbound kernel work stays on the housekeeping CPUs"
    yield make_scalar_setting(
        CPU_MASK, "/sys/devices/virtual/workqueue/cpumask", format_cpus(layout.host_cpus), reason, "cpu"
    )
