"""Plans the uncore, GPU and idle state settings, and combines them with those of caches and cores."""

from msgspec.structs import replace

from partitioner.machine.facts import Span
from partitioner.model.cpus import union_cpus
from partitioner.model.finding import Finding, make_error, make_note
from partitioner.model.setting import Setting
from partitioner.model.units import US, format_frequency
from partitioner.resources.cache.plan.allocation import check_msr_access
from partitioner.resources.cache.plan.classes import plan_cache, refuse_unless_optional, select_access_cpu
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import FILE, MSR_DRIVER, Register, Registers
from partitioner.resources.common.values import find_scalar_settings, find_settings, make_scalar_setting, make_setting
from partitioner.resources.power.plan.frequency import BUS_KHZ, OUT_OF_RANGE, plan_frequency
from partitioner.resources.power.plan.io_cpus import find_io_cpus
from partitioner.resources.power.settings import UNTHROTTLED, GpuLimit, UncoreLimits
from partitioner.spec.types import Range

_UNCORE_RATIO_LIMIT, _RATIO_BITS = 0x620, 0x7F7F
_MAX_LIMIT_US = 2**31 - 2  # the kernel uses 2**31 - 1 for "no limit"


def plan_tuning(layout: Layout) -> Planned:
    planned = [*plan_cache(layout), *plan_frequency(layout), *_plan_uncore(layout), *_plan_gpu(layout)]
    settings, machine = [item for item in planned if isinstance(item, Setting)], layout.machine
    writes_msrs = any(find_settings(settings, Registers))
    has_intel_msrs = machine.processor.vendor == "GenuineIntel" and machine.kernel.features.get("X86_MSR") is not False
    if writes_msrs or (has_intel_msrs and any(find_scalar_settings(settings, UNTHROTTLED))):
        reason = "the msr module provides access to model-specific registers"
        yield make_scalar_setting(MSR_DRIVER, "msr-driver", "loaded", reason, "kernel", required=writes_msrs)
    yield from planned
    yield from _plan_idle(layout)


def _plan_uncore(layout: Layout) -> Planned:
    machine, requested, subject = layout.machine, layout.spec.host.tuning.uncore_frequency, "host.uncore_frequency"
    if requested is None:
        return
    reason = "the uncore frequency determines L3 and memory latency"
    for name, span in machine.frequencies.uncores.items():
        if isinstance(limits := _resolve_uncore_range(requested, span, subject), Finding):
            yield limits
            return
        yield make_setting(UncoreLimits(*limits), f"uncore:{name}", reason, "frequency")
    if machine.frequencies.uncores:
        return
    remedy = 'remove `uncore_frequency`, or add "frequency" to `optional`'
    error = check_msr_access(machine, subject, "frequency-unavailable", remedy)
    if machine.processor.vendor != "GenuineIntel" or machine.virtual:
        error = make_error("frequency-unavailable", f"{subject}: only a physical Intel processor supports it", remedy)
    if error:
        yield from refuse_unless_optional(layout, "frequency", error, {"uncore": "as the spec says"}, "frequency")
    elif isinstance(requested.min, str) or isinstance(requested.max, str):
        yield make_error(OUT_OF_RANGE, f"{subject}: no driver reports the uncore's range", "set both limits as numbers")
    elif isinstance(limits := _resolve_uncore_range(requested, Span(BUS_KHZ, 0x7F * BUS_KHZ), subject), Finding):
        yield limits
    else:
        value = hex(limits[0] // BUS_KHZ << 8 | limits[1] // BUS_KHZ)
        packages = dict.fromkeys(core.package for core in machine.cores)
        cpus = (
            select_access_cpu(layout, union_cpus(core.cpus for core in machine.cores if core.package == package))
            for package in packages
        )
        registers = [Register(hex(_UNCORE_RATIO_LIMIT), cpu, value, hex(_RATIO_BITS)) for cpu in cpus]
        expected = Registers(registers, optional="frequency" in layout.spec.optional)
        yield make_setting(expected, "uncore", reason, "frequency")


def _resolve_uncore_range(requested: Range, span: Span, subject: str) -> tuple[int, int] | Finding:
    ends = {"lowest": span.lowest_khz, "turbo": span.highest_khz}
    min_khz, max_khz = (ends[level] if isinstance(level, str) else level for level in (requested.min, requested.max))
    if span.lowest_khz <= min_khz <= max_khz <= span.highest_khz and not min_khz % BUS_KHZ and not max_khz % BUS_KHZ:
        return min_khz, max_khz
    requested_text = " to ".join(map(format_frequency, dict.fromkeys((min_khz, max_khz))))
    lowest, highest = format_frequency(span.lowest_khz), format_frequency(span.highest_khz)
    remedy = f"set a frequency from {lowest} to {highest}, in steps of 100 MHz"
    return make_error(OUT_OF_RANGE, f"{subject}: the uncore cannot run at {requested_text}", remedy)


def _plan_gpu(layout: Layout) -> Planned:
    max_khz, span = layout.spec.host.tuning.gpu_khz, layout.machine.frequencies.gpu
    if max_khz is None:
        return
    if span is None:
        message = "host.gpu_frequency: neither i915 nor xe drives an integrated GPU on this host"
        remedy = 'limit it in the firmware and remove `gpu_frequency`, or add "frequency" to `optional`'
        error = make_error("frequency-unavailable", message, remedy)
        yield from refuse_unless_optional(
            layout, "frequency", error, {"gpu-clock": format_frequency(max_khz)}, "frequency"
        )
    elif span.lowest_khz <= max_khz <= span.highest_khz:
        # Both drivers count in steps of 50/3 MHz, and only the multiples of 50 read back as they were written.
        limit = GpuLimit(max(span.lowest_khz, max_khz // 50_000 * 50_000))
        yield make_setting(limit, "gpu-clock", "the GPU shares the power budget of the cores", "frequency")
    else:
        remedy = f"set a frequency from {format_frequency(span.lowest_khz)} to {format_frequency(span.highest_khz)}"
        yield make_error(OUT_OF_RANGE, f"host.gpu_frequency: the GPU cannot run at {format_frequency(max_khz)}", remedy)


def _plan_idle(layout: Layout) -> Planned:
    """Yield the wake-up latency limits. An idle SMT sibling needs none: a core is in its threads' shallowest state."""
    if layout.machine.kernel.features.get("CPU_IDLE") is False:
        return
    states = layout.machine.board.idle_states or {}
    io_limits: dict[int, list[tuple[int, str]]] = {}
    for name, vm in layout.realtime.items():
        vm_spec = layout.spec.vms[name]
        latency_ns = vm_spec.tuning.idle_latency_ns
        if latency_ns == "any" or vm.loop is None:
            continue
        if latency_ns is None:
            # The default always allows the shallowest state, because a polling CPU heats the other cores.
            shallowest_us = max(min(states.values(), default=2), 1)
            limit = max(min(vm.loop.period_ns // 50, vm.loop.deadline_ns // 10) // US, shallowest_us)
        else:
            limit = min(latency_ns // US, _MAX_LIMIT_US)
            if vm_spec.guest_idle != "halt":
                message = f'vm.{name}.idle_latency has no effect with `guest_idle = "{vm_spec.guest_idle}"`'
                yield make_note("idle-in-guest", message, "remove `guest_idle` or `idle_latency`")
        for cpu in sorted(union_cpus(vcpu.cpus for vcpu in vm.vcpus) & vm.cpus):
            yield replace(_make_idle_setting(cpu, limit, name, states), vm=name)
        for cpu in find_io_cpus(layout, name):
            io_limits.setdefault(cpu, []).append((limit, name))
    for cpu, limits in sorted(io_limits.items()):
        limit, name = min(limits)
        yield _make_idle_setting(cpu, limit, f"the I/O of {name}", states)


def _make_idle_setting(cpu: int, limit_us: int, subject: str, exit_latencies: dict[str, int]) -> Setting:
    reason = f"{subject} waits at most {limit_us} us for this CPU to wake"
    states = sorted(exit_latencies, key=exit_latencies.__getitem__)
    if excluded := [state for state in states if exit_latencies[state] > limit_us]:
        reason += f", which excludes {', '.join(excluded)}"
    # In this file, 0 means no limit and n/a means a limit of zero.
    path = f"/sys/devices/system/cpu/cpu{cpu}/power/pm_qos_resume_latency_us"
    return make_scalar_setting(FILE, path, str(limit_us or "n/a"), reason, "idle")
