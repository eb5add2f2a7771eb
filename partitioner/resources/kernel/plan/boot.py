"""The build options and arguments that the host's kernel requires."""

from partitioner.machine.managers import COMPETING_MANAGERS
from partitioner.model.cmdline import find_last, parse_argument, parse_number
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.common.values import make_scalar_setting
from partitioner.resources.kernel.settings import COMPETING_SERVICES, KERNEL_ARG, ONLINE_CPUS, PREEMPT_RT
lazy from partitioner.resources.common.layout import Layout, Planned

_REQUIRED_OPTIONS = frozendict(NO_HZ_FULL="stop the tick", CPU_ISOLATION="isolate CPUs", HUGETLBFS="reserve huge pages")


def make_kernel_arg_setting(name: str, value: str | None, reason: str) -> Setting:
    """Return the setting for `name=value`. The key normalises dashes to underscores, as the kernel does."""
    argument = name if value is None else f"{name}={value}"
    return make_scalar_setting(
        KERNEL_ARG, f"cmdline:{name.replace('-', '_')}", argument, reason, "kernel", phase="boot"
    )


def plan_boot(layout: Layout) -> Planned:
    host = layout.spec.host
    online = format_cpus(layout.machine.cpus)
    yield make_scalar_setting(ONLINE_CPUS, "cpus:online", online, "the plan assigns these CPUs", "cpu", phase="boot")
    if layout.realtime:
        yield from _check_kernel(layout)
        isolated = format_cpus(layout.isolated)
        reason = "no load balancing and no managed interrupts on real-time cores"
        yield make_kernel_arg_setting("isolcpus", f"managed_irq,domain,{isolated}", reason)
        yield make_kernel_arg_setting(
            "nohz_full", isolated, "no tick, RCU callbacks or lockup detector on real-time cores"
        )
        yield make_kernel_arg_setting(
            "irqaffinity", format_cpus(layout.host_cpus), "interrupts default to the housekeeping CPUs"
        )
        yield make_kernel_arg_setting("tsc", "nowatchdog", "the clocksource watchdog would interrupt every CPU in turn")
        if layout.machine.processor.has("nonstop_tsc") is not False:
            yield make_kernel_arg_setting("tsc", "reliable", "the TSC_ADJUST check would interrupt every CPU in turn")
        yield make_kernel_arg_setting(
            "skew_tick", "1", "ticks that remain do not all contend for the same locks at once"
        )
    if host.mitigations == "off":
        message = "host.mitigations = \"off\": a guest may be able to read the host's and other guests' memory"
        yield make_warning("mitigations-off", message, "remove `mitigations` unless every guest is trusted")
        yield make_kernel_arg_setting("mitigations", "off", "the spec requests it")


def make_competing_manager_error(unit: str) -> Finding:
    # D-Bus activation starts a unit that is only disabled.
    return make_error(
        "competing-manager",
        f"{unit}.service is running, and {COMPETING_MANAGERS[unit]}",
        f"systemctl mask --now {unit}",
    )


def _is_rt_group_scheduling_disabled(layout: Layout) -> bool:
    argument = find_last(map(parse_argument, layout.spec.host.kernel_args), "rt_group_sched")
    return bool(layout.machine.kernel.at_least(6, 16) and argument and parse_number(argument.value) == 0)


def _check_kernel(layout: Layout) -> Planned:
    machine = layout.machine
    for option, purpose in _REQUIRED_OPTIONS.items():
        if machine.kernel.features.get(option) is False:
            message = f"kernel {machine.kernel.release} was built without CONFIG_{option}, so it cannot {purpose}"
            yield make_error(
                "kernel-feature-missing",
                message,
                "boot a kernel that has this option, such as Debian's linux-image-rt-amd64",
            )
    if machine.kernel.features.get("RT_GROUP_SCHED") and not _is_rt_group_scheduling_disabled(layout):
        message = (
            f"kernel {machine.kernel.release} has CONFIG_RT_GROUP_SCHED: a VM's cgroup has no real-time budget, so its "
            "vCPUs get SCHED_FIFO only while kernel.sched_rt_runtime_us is -1, and no SCHED_FIFO thread can join it"
        )
        remedy = 'boot a kernel without it, such as Debian\'s; from Linux 6.16, add "rt_group_sched=0" to `kernel_args`'
        yield make_warning("rt-group-sched", message, remedy)
    yield from (make_competing_manager_error(unit) for unit in COMPETING_MANAGERS if unit in machine.managers)
    reason = "no service overwrites the plan's frequency, idle or affinity settings"
    yield make_scalar_setting(COMPETING_SERVICES, "competing-managers", "none", reason, "device")
    is_waived = machine.kernel.preempt_rt is False and "realtime-kernel" in layout.spec.optional
    if machine.kernel.preempt_rt is False:
        consequence = "that is not enforced" if is_waived else "`apply` will refuse it"
        message = f"kernel {machine.kernel.release} is not PREEMPT_RT; {consequence}"
        yield make_warning("kernel-not-rt", message, 'boot a PREEMPT_RT kernel, or add "realtime-kernel" to `optional`')
    reason = "only PREEMPT_RT bounds how long the host can delay a vCPU"
    yield make_scalar_setting(
        PREEMPT_RT, "kernel:preempt-rt", "PREEMPT_RT", reason, "kernel", phase="boot", enforced=not is_waived
    )
