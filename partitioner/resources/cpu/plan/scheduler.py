"""Which threads may run on a real-time CPU, and with which scheduler limits."""

from partitioner.machine.facts import Kernel
from partitioner.model.cpus import Cpus, format_cpus, union_cpus
from partitioner.model.finding import make_warning
from partitioner.model.units import US
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import FILE, GUEST
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.cpu.settings import (
    FAIR_SERVER,
    KTHREAD_PROGRESS,
    CpuThreads,
    TaskExclusion,
    VcpuThread,
    VmThreads,
)

VCPU_PRIORITY = 1  # above every normal thread, and below the kernel's interrupt threads at 50
_POLLING_BUDGET_NS = 20 * US  # in each second


def has_global_throttling(kernel: Kernel) -> bool:
    """Return whether `kernel` predates the fair server, so that one sysctl throttles all CPUs."""
    return not kernel.at_least(6, 12)


def plan_scheduler(layout: Layout) -> Planned:
    if not layout.realtime:
        return
    kernel = layout.machine.kernel
    polling_vms = [name for name in layout.realtime if layout.spec.vms[name].guest_idle != "halt"]
    reason = "RT throttling would stop a busy loop vCPU for 50 ms in each second"
    if not has_global_throttling(kernel):
        # Linux 6.12 loses count of the bandwidth on isolated CPUs, and answers EBUSY while it checks that count.
        reason = "an isolated CPU's fair server can be changed only with this limit off; the other CPUs keep theirs"
    yield make_scalar_setting(FILE, "/proc/sys/kernel/sched_rt_runtime_us", "-1", reason, "cpu")
    if not has_global_throttling(kernel):
        yield from _plan_fair_server(layout, polling_vms)
    elif polling_vms and "stalld" not in layout.machine.managers:
        message = f"{', '.join(polling_vms)} never yields its loop CPUs, and this kernel cannot schedule their kworkers"
        yield make_warning("host-starvation", message, "run stalld, boot Linux 6.12 or later, or remove `guest_idle`")
    # One for each CPU, so that a plan that moves the loop restores the CPU that it leaves.
    for cpu in sorted(_find_busy_fifo_cpus(layout, polling_vms)):
        reason = "a vCPU that never yields would starve its CPU's own timer, softirq, RCU and irq_work threads"
        yield make_setting(CpuThreads(cpu, VCPU_PRIORITY + 1), f"cpu-threads:{cpu}", reason, "cpu")
    reason = "a busy SCHED_FIFO vCPU starves the kernel threads of its CPU, and host processes that wait for them hang"
    # stalld runs a starved thread, but later than the timeout of this check.
    is_required = "stalld" not in layout.machine.managers
    yield make_scalar_setting(
        KTHREAD_PROGRESS, "starved-threads", format_cpus(layout.isolated), reason, "cpu", required=is_required
    )


def _find_busy_fifo_cpus(layout: Layout, polling_vms: list[str]) -> Cpus:
    """Return the CPUs of SCHED_FIFO vCPUs that can run for long: vCPU 0, and each vCPU of `polling_vms`."""
    return union_cpus(
        vcpu.cpus
        for name, vm in layout.realtime.items()
        for vcpu in (vm.vcpus if name in polling_vms else vm.vcpus[:1])
        if vcpu.fifo_priority
    )


def plan_threads(layout: Layout) -> Planned:
    housekeeping_cpus = format_cpus(layout.host_cpus)
    for name, vm in layout.vms.items():
        vcpus = [VcpuThread(format_cpus(vcpu.cpus), vcpu.fifo_priority) for vcpu in vm.vcpus]
        reason = "vCPU threads are pinned; emulator, vhost and timer threads stay on the housekeeping CPUs"
        yield make_setting(
            VmThreads(vcpus, housekeeping_cpus), f"threads:{name}", reason, "cpu", phase="vm-started", vm=name
        )
        reason = "a VM that was started still runs" + (", and its agent reports" if vm.agent else "")
        yield make_scalar_setting(GUEST, f"guest:{name}", "running", reason, "vm", phase="vm-started", vm=name)
    if layout.realtime:
        exclusion = TaskExclusion(format_cpus(layout.isolated), housekeeping_cpus, list(layout.vms))
        yield make_setting(exclusion, "tasks", "no other task runs on a real-time core", "cpu")


def _plan_fair_server(layout: Layout, polling_vms: list[str]) -> Planned:
    kernel = layout.machine.kernel
    reachable = kernel.lockdown in (None, "none") and kernel.features.get("DEBUG_FS") is not False
    if not reachable:
        message = (
            "the fair server cannot be disabled without debugfs, so a starved host thread may take 50 ms from a loop"
        )
        yield make_warning(
            "fair-server-locked", message, "boot a kernel with debugfs and without lockdown (Secure Boot)"
        )
    for name, vm in layout.realtime.items():
        runtime, reason = 0, f"the fair server would give other threads 50 ms of each second on a loop CPU of {name}"
        if name in polling_vms:
            runtime, reason = _POLLING_BUDGET_NS, f"{name} never yields this CPU, so its kworkers keep a small budget"
        for cpu in sorted(vm.realtime_cpus):
            path = f"/sys/kernel/debug/sched/fair_server/cpu{cpu}/runtime"
            yield make_scalar_setting(FAIR_SERVER, path, str(runtime), reason, "cpu", enforced=reachable)
