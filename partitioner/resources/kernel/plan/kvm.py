"""KVM's halt polling and timers, and the handling of a guest's split locks."""

from partitioner.machine.intel_models import has_itlb_multihit
from partitioner.model.cmdline import find_last, parse_argument
from partitioner.model.domain_devices import read_domain_identity
from partitioner.model.finding import make_error, make_note, make_warning
from partitioner.model.units import MS, US, format_time
from partitioner.model.xml import parse_domain
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import FILE
from partitioner.resources.common.values import make_scalar_setting
from partitioner.resources.kernel.plan.boot import make_kernel_arg_setting
from partitioner.resources.kernel.settings import SPLIT_LOCKS
from partitioner.spec.types import VmSpec

_PARAMETERS = "/sys/module/kvm/parameters"
_KVM_DEFAULT_NS = 200 * US  # of both the polling window and the shortest timer period
_MAX_POLL_NS = 1 * MS
_PAUSE_EXIT_PARAMETERS = frozendict(GenuineIntel="kvm_intel.ple_gap", AuthenticAMD="kvm_amd.pause_filter_count")


def plan_kvm(layout: Layout) -> Planned:
    machine = layout.machine
    if architecture := machine.processor.architecture:
        message = f"the machine's architecture is {architecture}, and rtpart supports only x86-64"
        yield make_error("architecture-unsupported", message, "use a machine with an x86-64 processor and kernel")
    elif machine.kvm.state in ("absent", "unusable"):
        message = f"KVM is {machine.kvm.state}, so this plan cannot be applied here: {machine.kvm.reason}"
        yield make_warning("kvm-unavailable", message, "enable VT-x or AMD-V in the firmware, and load kvm")
    yield from _check_pmu(layout)
    periods = [vm.loop.period_ns for vm in layout.vms.values() if vm.loop]
    if not periods:
        return
    halt_poll_ns = max([_KVM_DEFAULT_NS, *(period for period in periods if period <= _MAX_POLL_NS)])
    reason = "a halted vCPU polls this long for its next timer, and yields to any other thread meanwhile"
    yield make_scalar_setting(FILE, f"{_PARAMETERS}/halt_poll_ns", str(halt_poll_ns), reason, "cpu")
    yield from _check_guest_idle(layout, halt_poll_ns)
    yield from _check_nx_huge_pages(layout)
    if min(periods) < _KVM_DEFAULT_NS:
        reason = "KVM would extend a shorter periodic guest timer to 200 us"
        yield make_scalar_setting(FILE, f"{_PARAMETERS}/min_timer_period_us", str(min(periods) // US), reason, "cpu")
    if machine.kvm.parameters is None or "kvmclock_periodic_sync" in machine.kvm.parameters:
        yield make_kernel_arg_setting("kvm.kvmclock_periodic_sync", "0", "KVM would interrupt every vCPU each 300 s")
    are_cpus_exclusive = all(
        len(vcpu.cpus) == 1 and vcpu.cpus <= vm.cpus for vm in layout.vms.values() for vcpu in vm.vcpus
    )
    if are_cpus_exclusive and (parameter := _PAUSE_EXIT_PARAMETERS.get(machine.processor.vendor or "")):
        yield make_kernel_arg_setting(parameter, "0", "no vCPU shares its CPU, so a pause-loop exit has no benefit")
    yield from _plan_split_lock(layout)


def _check_pmu(layout: Layout) -> Planned:
    machine = layout.machine
    if machine.processor.flags is not None and not machine.processor.flags & {"arch_perfmon", "perfctr_core"}:
        reason = "this processor reports no hardware counters"
    elif machine.hybrid and not machine.kvm.pmu:
        reason = "KVM provides no hardware counters on a hybrid processor"
    elif machine.kvm.pmu is False:
        reason = f"KVM provides no hardware counters ({_PARAMETERS}/enable_pmu is N)"
    else:
        return
    for name in (name for name, vm in layout.spec.vms.items() if vm.pmu):
        yield make_error("pmu-unavailable", f"vm.{name}.pmu: {reason}", "remove `pmu`")


def _check_guest_idle(layout: Layout, halt_poll_ns: int) -> Planned:
    for name, vm in layout.realtime.items():
        vm_spec = layout.spec.vms[name]
        if vm_spec.guest_idle == "poll":
            # With `idle=poll`, `do_idle` restarts the tick, also on a nohz_full CPU.
            message = (
                f'vm.{name}.guest_idle = "poll" keeps the guest\'s scheduler tick running on its loop vCPUs, '
                "and each tick causes VM exits"
            )
            yield make_warning(
                "guest-idle-poll", message, 'set `guest_idle = "cpu-pm"`, which is tickless, or remove it'
            )
        is_host_polling = vm_spec.tuning.idle_latency_ns == 0
        if vm_spec.guest_idle == "halt" and not is_host_polling and vm.loop and vm.loop.period_ns > halt_poll_ns:
            message = (
                f"the period of vm.{name} ({format_time(vm.loop.period_ns)}) exceeds halt_poll_ns "
                f"({format_time(halt_poll_ns)}), so each cycle includes a wake-up of its CPU from an idle state"
            )
            yield make_note("halt-polling-short", message, 'if that latency matters, set `idle_latency = "0us"`')


def _check_nx_huge_pages(layout: Layout) -> Planned:
    host = layout.spec.host
    is_configured = find_last(map(parse_argument, host.kernel_args), "kvm.nx_huge_pages") is not None
    if is_configured or host.mitigations == "off" or not has_itlb_multihit(layout.machine.processor):
        return
    if names := [name for name, vm in layout.realtime.items() if vm.hugepage_bytes]:
        message = (
            f"on this processor KVM mitigates iTLB multihit by default: it maps the code of {', '.join(names)} "
            "in 4 KiB pages, and the first execution of each page causes a VM exit"
        )
        remedy = (
            'only if every guest is trusted, add "kvm.nx_huge_pages=off" to `host.kernel_args`; '
            "a guest can then crash the host"
        )
        yield make_note("nx-huge-pages", message, remedy)


def _has_uefi(vm_spec: VmSpec) -> bool:
    template_firmware = read_domain_identity(parse_domain(vm_spec.base_xml))["firmware"]
    return vm_spec.hardware.uefi or template_firmware.startswith("uefi")


def _plan_split_lock(layout: Layout) -> Planned:
    policy, can_detect = layout.spec.host.split_lock, layout.machine.processor.has("split_lock_detect")
    if policy == "off":
        message = 'host.split_lock = "off": any guest can lock the bus and stall every core, undetected'
        yield make_warning("split-lock-off", message, "remove `split_lock`")
        if can_detect is not False:
            yield make_kernel_arg_setting("split_lock_detect", "off", "the spec requests it")
        return
    if policy == "fatal":
        if can_detect is False:
            message = 'host.split_lock = "fatal": this processor cannot detect split locks'
            yield make_error("split-lock-unavailable", message, "remove `split_lock`")
        for name, vm in layout.vms.items():
            if len(vm.vcpus) > 1 and _has_uefi(layout.spec.vms[name]):
                message = (
                    f'host.split_lock = "fatal" kills vm.{name} at boot if its UEFI firmware is older than May 2025: '
                    "OVMF takes a split lock when it starts a second vCPU"
                )
                yield make_warning("split-lock-fatal-uefi", message, "remove `split_lock`, or install a newer OVMF")
        yield make_kernel_arg_setting(
            "split_lock_detect", "fatal", "a guest that locks the bus is killed, as the spec requests"
        )
    elif can_detect and layout.machine.kernel.at_least(6, 1):
        reason = "a vCPU that locks the bus sleeps for 10 ms, which bounds the harm to the loops"
        yield make_scalar_setting(FILE, "/proc/sys/kernel/split_lock_mitigate", "1", reason, "cpu")
    if can_detect:
        yield make_scalar_setting(
            SPLIT_LOCKS, "split-locks", "none", "a bus lock stalls every core", "vm", phase="vm-started"
        )
