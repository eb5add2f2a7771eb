"""Settings that protect the VMs from the host's other software, in this boot and the next."""

from partitioner.model.cpus import format_cpus
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.cpu.settings import TRACERS, VM_CGROUPS, WATCHDOG_CPUS
from partitioner.resources.services.settings import NEXT_BOOT, OomScores
from partitioner.system.systemd import SERVICE_OOM_SCORE
lazy from partitioner.resources.common.layout import Layout, Planned

LIBVIRT_DAEMONS = ("libvirtd", "virtqemud")
REALTIME_OOM_SCORE = -1000
"""Exempt from the OOM killer. The guest's RAM is allocated in advance, so killing QEMU would free little."""


def plan_protection(layout: Layout) -> Planned:
    # None of these has a `vm`, so they can be applied while the VMs run.
    reason = "no cgroup freezes a VM or restricts its cpuset, and none imposes a CPU quota on a real-time VM"
    yield make_scalar_setting(VM_CGROUPS, "cgroups", "unlimited", reason, "cpu")
    reason = "libvirt, the built-in guest and rtpart's Python environment are available at the next boot"
    yield make_scalar_setting(NEXT_BOOT, "boot:next", "ready", reason, "startup")
    scores = OomScores(list(layout.realtime), REALTIME_OOM_SCORE, SERVICE_OOM_SCORE)
    reason = "the OOM killer never selects a real-time QEMU, and selects libvirt and the collectors last"
    yield make_setting(scores, "oom-scores", reason, "memory")
    if not layout.realtime:
        return
    yield make_scalar_setting(TRACERS, "tracers", "inactive", "a kernel tracer would delay the real-time CPUs", "cpu")
    # Without nohz_full the detector runs on every CPU, and an experiment must measure that.
    if "isolation" not in layout.spec.without:
        cpus = format_cpus(layout.machine.cpus - layout.isolated)
        reason = "the lockup detector would interrupt each real-time CPU every 4 s"
        yield make_scalar_setting(WATCHDOG_CPUS, "/proc/sys/kernel/watchdog_cpumask", cpus, reason, "cpu")
