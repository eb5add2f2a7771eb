"""Model-specific registers. Each access runs on the register's CPU, and therefore interrupts it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, override

from msgspec import Struct

from partitioner.model.cpus import Cpus, format_cpus, parse_cpus
from partitioner.model.failures import SettingError
from partitioner.model.finding import make_error, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.resources.common.cached_reads import delete_reading, load_reading, read_or_load, save_reading
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.common.settings import CLASS_SHIFT, GPU_MASKS_KEY, PQR_ASSOC, Registers
from partitioner.resources.common.values import (
    decode_value,
)
from partitioner.system.host import System

_ALL_BITS = (1 << 64) - 1
_WRITE_IGNORED_KEY = "deaf"


class _Field(NamedTuple):
    cpu: int
    msr: int
    bits: int
    value: int


def has_msr_driver(system: System) -> bool:
    return system.exists("/sys/class/msr")


class DriverSnapshot(Struct, frozen=True):
    loaded: bool


RegisterSnapshot = dict[str, str | None]
"""The value of each field by "CPU MSR MASK", and the saved write failure under `_WRITE_IGNORED_KEY`."""


class MsrDriver(Kind[str, DriverSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        if has_msr_driver(scope.system):
            return CheckResult("ok", "loaded")
        return evaluate_findings("not loaded", [make_error("drift", "the msr module is not loaded", scope.fix_command)])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> DriverSnapshot:
        return DriverSnapshot(has_msr_driver(system))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        system.run_command("modprobe", "msr")

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: DriverSnapshot) -> None:
        if snapshot.loaded and not has_msr_driver(system):
            system.run_command("modprobe", "msr")
        # Another program may have begun to use it.
        elif not snapshot.loaded and has_msr_driver(system) and not system.read_int("/sys/module/msr/refcnt"):
            system.run_command("modprobe", "-r", "msr")


class Msrs(Kind[Registers, RegisterSnapshot]):
    """Registers that belong together, such as the masks and the CPUs of one cache class."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: Registers) -> CheckResult:
        is_cache = setting.resource == "cache"
        if reason := _load_write_failure(scope.system, setting):
            return _report_unsupported(setting, reason)
        reader = _Reader(scope.system, scope.excluded_cpus)
        fields = list(reader.list_fields(expected))
        if not fields:
            message = f"{setting.key}: CPU {expected.class_of} is in the default class"
            return CheckResult(
                "drift", None, (make_error("cache-overlap", message, scope.fix_command),), age_s=reader.age_s
            )
        found = {field: reader.read_register(field.cpu, field.msr) & field.bits for field in fields}
        summary, findings = _format_fields(found), []
        if mismatches := {field: value for field, value in found.items() if value != field.value}:
            expected_values = {field: field.value for field in mismatches}
            detail = f"expected {_format_fields(expected_values)}, found {_format_fields(mismatches)}"
            code: FindingCode = "cache-overlap" if is_cache else "drift"
            findings.append(make_error(code, f"{setting.key}: {setting.why}\n{detail}", scope.fix_command))
        label = _format_fields({field: field.value for field in fields})
        return CheckResult("drift" if mismatches else "ok", summary, tuple(findings), label, reader.age_s)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: Registers) -> RegisterSnapshot:
        reader, values = _Reader(system), {}
        # `write_value` stops at the same register, so the later ones need no snapshot.
        with _catch_fault():
            for cpu, msr, bits, _ in reader.list_fields(expected):
                values[f"{cpu} {msr:#x} {bits:#x}"] = hex(reader.read_register(cpu, msr) & bits)
        return {**values, _WRITE_IGNORED_KEY: (load_reading(system, _get_failure_name(setting)) or [None])[0]}

    @override
    def write_value(self, system: System, setting: Setting, expected: Registers) -> None:
        # After one ignored write the rest of the resource is skipped: a smaller default class alone only does harm.
        if expected.optional and _load_write_failure(system, setting):
            return
        delete_reading(system, _get_failure_name(setting))
        before = self.take_snapshot(system, setting, expected)
        with _catch_fault() as reasons:
            for field in list(_Reader(system).list_fields(expected)):
                if not _write_field(system, field):
                    reasons.append(f"MSR {field.msr:#x} of CPU {field.cpu} ignored a write")
                    break
        if reasons:
            save_reading(system, _get_failure_name(setting), f"{setting.key}: {reasons[0]}")
            _restore_fields(system, before)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: Registers, snapshot: RegisterSnapshot
    ) -> None:
        if snapshot[_WRITE_IGNORED_KEY]:
            save_reading(system, _get_failure_name(setting), snapshot[_WRITE_IGNORED_KEY])
        else:
            delete_reading(system, _get_failure_name(setting))
        _restore_fields(system, snapshot)


def has_registers(system: System, setting: Setting) -> bool:
    """Return False if the processor faults on a read of any register of `setting`."""
    reader = _Reader(system)
    with _catch_fault() as faults:
        for field in reader.list_fields(decode_value(setting, Registers)):
            reader.read_register(field.cpu, field.msr)
    return not faults


@contextmanager
def _catch_fault() -> Iterator[list[str]]:
    """Suppress EIO, and append its description to the yielded list.

    The msr driver returns EIO for the #GP of an absent register or an invalid value, such as too wide a mask.
    """
    reasons: list[str] = []
    try:
        yield reasons
    except OSError as fault:
        if fault.errno != errno.EIO:
            raise
        reasons.append(f"the processor rejected the register or its value ({fault.strerror})")


def _report_unsupported(setting: Setting, reason: str) -> CheckResult:
    """Return the result for a register that faults or ignores writes."""
    code: FindingCode = "cat-write-ignored" if setting.resource == "cache" else "msr-write-ignored"
    if decode_value(setting, Registers).optional:
        remedy = "no action is needed while it is `optional`"
        return CheckResult("not-enforced", None, (make_warning(code, f"{reason}; not-enforced", remedy),))
    remedy = f'this processor does not support it: add "{setting.resource}" to `optional`, or remove it from the spec'
    if setting.key == GPU_MASKS_KEY:
        remedy = "enable GT CLOS in the firmware, and set `host.confine_gpu = false`"
    return CheckResult("drift", None, (make_error(code, reason, remedy),))


class _Reader:
    def __init__(self, system: System, excluded_cpus: Cpus = frozenset()) -> None:
        self._system, self._excluded_cpus = system, excluded_cpus
        self.age_s: float | None = None

    def read_register(self, cpu: int, msr: int) -> int:
        system = self._system
        text, age = read_or_load(
            system, f"cpu{cpu}-{msr:x}", lambda: hex(system.read_msr(cpu, msr)), cpu in self._excluded_cpus
        )
        if age is not None:
            self.age_s = max(age, self.age_s or 0)
        return int(text, 16)

    def list_fields(self, expected: Registers) -> Iterator[_Field]:
        """Yield the fields to set. Yield none if CPU `class_of` is still in class 0, whose registers are shared."""
        number = 0 if expected.class_of is None else self.read_register(expected.class_of, PQR_ASSOC) >> CLASS_SHIFT
        for register in expected.registers if number or expected.class_of is None else ():
            bits = int(register.bits, 16) if register.bits else _ALL_BITS
            for cpu in sorted(parse_cpus(register.cpus)):
                yield _Field(cpu, int(register.msr, 16) + number, bits, int(register.value, 16))


def _get_failure_name(setting: Setting) -> str:
    """Return the name of the saved reading that records an ignored write for `setting`."""
    return f"{_WRITE_IGNORED_KEY}-{setting.resource}{'-gpu' if setting.key == GPU_MASKS_KEY else ''}"


def _load_write_failure(system: System, setting: Setting) -> str | None:
    """Return the saved failure. One of the cores' masks also applies to the GPU's, but not the reverse."""
    reading = load_reading(system, _get_failure_name(setting)) or load_reading(
        system, f"{_WRITE_IGNORED_KEY}-{setting.resource}"
    )
    return reading[0] if reading else None


def _write_field(system: System, field: _Field) -> bool:
    """Return whether the register then contains the value. A write taints the kernel, so it is skipped if equal."""
    cpu, msr, bits, value = field
    reader = _Reader(system)
    if (current := reader.read_register(cpu, msr)) & bits == value:
        return True
    system.write_msr(cpu, msr, current & ~bits | value)
    return reader.read_register(cpu, msr) & bits == value


def _restore_fields(system: System, snapshot: RegisterSnapshot) -> None:
    for location, value in snapshot.items():
        if location == _WRITE_IGNORED_KEY or value is None:
            continue
        field = _Field(*(int(number_text, 0) for number_text in (*location.split(), value)))
        if not _write_field(system, field):
            raise SettingError(f"MSR {field.msr:#x} of CPU {field.cpu} ignored a write of {value}")


def _format_fields(values: dict[_Field, int]) -> str:
    cpus_by_value: dict[tuple[int, int], set[int]] = {}
    for field, value in values.items():
        cpus_by_value.setdefault((field.msr, value), set()).add(field.cpu)
    return "; ".join(
        f"{msr:#x} = {value:#x} on CPU {format_cpus(cpus)}" for (msr, value), cpus in cpus_by_value.items()
    )
