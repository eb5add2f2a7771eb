"""Sets each cache, frequency and idle control of a machine, verifies it through its MSRs, and restores it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from partitioner.enforce.registry import get_kind
from partitioner.model.cpus import parse_cpus
from partitioner.model.finding import CheckFailed, Finding, Refused, make_error
from partitioner.model.plan import Plan
from partitioner.model.setting import Setting
from partitioner.model.units import format_frequency
from partitioner.planning.planner import make_plan
from partitioner.prove.harness import INTERRUPTED, Harness
from partitioner.resources.cache.settings import MASK_REGISTERS, Group
from partitioner.resources.common.kind import Snapshot
from partitioner.resources.common.msr import has_registers
from partitioner.resources.common.settings import CLASS_SHIFT, GPU_MASKS_KEY, MSR_DRIVER, PQR_ASSOC, Registers
from partitioner.resources.common.values import find_settings, make_scalar_setting
from partitioner.resources.power.settings import Policy
from partitioner.spec.load import parse_spec

_HWP_REQUEST = 0x774
_DRIVER = make_scalar_setting(MSR_DRIVER, "msr-driver", "loaded", "to read what the kernel wrote", "kernel")
_UNSUPPORTED_CODES = ("not-enough-cores", "core-type-unknown", "frequency-out-of-range")


class Control(Struct, frozen=True):
    name: str
    state: Literal["ok", "absent", "failed"]
    detail: str


class ControlsProof(Struct, frozen=True):
    verdict: Literal["passed", "failed"]
    processor: str | None
    kernel: str | None
    controls: tuple[Control, ...]
    findings: tuple[Finding, ...]


class _Case(Struct, frozen=True):
    name: str
    resource: str
    loop: dict[str, Any] = {}
    other: dict[str, Any] | None = None
    host: dict[str, Any] = {}


def prove_controls(harness: Harness) -> ControlsProof:
    controls = []
    for case in _list_cases(harness):
        if harness.interrupt.is_set():
            raise CheckFailed(INTERRUPTED)
        harness.progress(f"testing {case.name}")
        controls.append(_test_control(harness, case))
    remedy = (
        "do not use this control on this machine, and report the failure with the output of `rtpart inspect --json`"
    )
    failed = [
        make_error("control-failed", f"{control.name}: {control.detail}", remedy)
        for control in controls
        if control.state == "failed"
    ]
    machine = harness.machine
    verdict: Literal["passed", "failed"] = "failed" if failed else "passed"
    return ControlsProof(verdict, machine.processor.brand, machine.kernel.release, tuple(controls), tuple(failed))


def _list_cases(harness: Harness) -> Iterator[_Case]:
    machine = harness.machine
    yield _Case("cache ways", "cache", {"cache": "50%"})
    if machine.hybrid:
        yield _Case("cache ways of an E-core", "cache", {"cache": "50%", "core_type": "efficiency"})
    yield _Case("memory bandwidth", "cache", other={"memory_bandwidth": "50%"})
    yield _Case("base frequency", "frequency", {"frequency": "base"})
    yield _Case("turbo frequency", "frequency", {"frequency": "turbo"})
    uncore = "lowest" if machine.frequencies.uncores else "1.2GHz"
    yield _Case("uncore frequency", "frequency", host={"uncore_frequency": uncore})
    gpu = machine.frequencies.gpu
    yield _Case("GPU frequency", "frequency", host={"gpu_frequency": format_frequency(gpu.lowest_khz if gpu else 1)})
    yield _Case("idle states", "idle", {"idle_latency": "10us"})


def _test_control(harness: Harness, case: _Case) -> Control:
    small = {"memory": "256MiB"}
    vms = {"prove-loop": small | {"role": "realtime", "housekeeping": "shared"} | case.loop}
    if case.other:
        vms["prove-other"] = small | {"role": "best-effort"} | case.other
    optional = ["cache", "frequency", "memory-bandwidth"]
    document = {"version": 1, "optional": optional, "host": case.host, "vm": vms}
    try:
        planned = make_plan(parse_spec(document, Path(case.name)), harness.machine)
    except Refused as refusal:
        if refusal.findings[0].code not in _UNSUPPORTED_CODES:
            raise
        return Control(case.name, "absent", refusal.findings[0].message)
    settings = [setting for setting in planned.settings if setting.resource == case.resource]
    if not (writes := [setting for setting in settings if setting.enforced and get_kind(setting.kind).writes]):
        return Control(
            case.name, "absent", settings[0].why.partition(": ")[2] if settings else "the kernel does not support it"
        )
    can_read_msrs = harness.machine.virtual is False and harness.machine.kernel.features.get("X86_MSR") is not False
    driver = [_DRIVER] if can_read_msrs or any(find_settings(writes, Registers)) else []
    try:
        with harness.apply_tuning(planned, driver):
            absent = [
                setting for setting, _ in find_settings(writes, Registers) if not has_registers(harness.system, setting)
            ]
            # The cores' masks work without the GPU's.
            if missing_keys := [setting.key for setting in absent if setting.key != GPU_MASKS_KEY]:
                return Control(
                    case.name, "absent", f"the processor does not have the registers of {', '.join(missing_keys)}"
                )
            writes = [setting for setting in writes if setting not in absent]
            before = _take_snapshots(harness, writes)
        with harness.apply_tuning(planned, [*driver, *writes]):
            errors = list(_verify_registers(harness, planned, writes)) if can_read_msrs else []
            if not harness.is_enforced(planned, writes):
                errors.append("a register rejected a write, or did not keep it")
        with harness.apply_tuning(planned, driver):
            errors += [
                f"{key} was not restored"
                for key, snapshot in _take_snapshots(harness, writes).items()
                if snapshot != before[key]
            ]
    except (CheckFailed, OSError) as exception:
        errors = [str(exception)]
    back_ends = ", ".join(dict.fromkeys(setting.kind.partition("-")[0] for setting in writes))
    if errors:
        return Control(case.name, "failed", "; ".join(errors))
    gpu_note = "; the GPU's mask registers are absent, so set `host.confine_gpu = false`" if absent else ""
    return Control(case.name, "ok", f"through {back_ends}{gpu_note}")


def _take_snapshots(harness: Harness, settings: Sequence[Setting]) -> dict[str, Snapshot]:
    return {setting.key: get_kind(setting.kind).take_snapshot(harness.system, setting) for setting in settings}


def _verify_registers(harness: Harness, planned: Plan, settings: Sequence[Setting]) -> Iterator[str]:
    """Yield a message for each MSR that differs from the kernel's copy of its value in sysfs or resctrl."""
    system, cpu = harness.system, min(planned.vms["prove-loop"].realtime_cpus)
    for _, group in find_settings(settings, Group):
        member = min(parse_cpus(group.cpus or ""))
        if not (class_id := system.read_msr(member, PQR_ASSOC) >> CLASS_SHIFT):
            yield f"CPU {member} is still in the default class"
        for domain in group.private.get("L3", ()):
            if (found := system.read_msr(cpu, MASK_REGISTERS[3] + class_id)) != int(group.schemata["L3"][domain], 16):
                yield f"resctrl shows the L3 mask {group.schemata['L3'][domain]}, and the processor has {found:x}"
    for setting, policy in find_settings(settings, Policy):
        if setting.key == f"cpufreq:cpu{cpu}" and policy.epp == "0":
            request = system.read_msr(cpu, _HWP_REQUEST)
            min_ratio, max_ratio, _, epp = request.to_bytes(8, "little")[:4]
            if min_ratio != max_ratio or epp:
                yield f"the HWP request of CPU {cpu} is {request:#x}, which does not fix its frequency"
