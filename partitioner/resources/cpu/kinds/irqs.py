"""The CPU affinity of device interrupts. Their numbers change when drivers load, so they are never cached."""

import errno
from collections.abc import Iterable, Iterator
from functools import partial
from typing import override

from msgspec import Struct, field

from partitioner.model.cpus import Cpus, format_cpus, format_mask, parse_cpus, parse_mask, union_cpus
from partitioner.model.failures import SettingError, run_for_all
from partitioner.model.finding import CheckFailed, Finding, make_error, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.resources.common.cached_reads import load_reading, save_reading
from partitioner.resources.common.kind import (
    CheckResult,
    Kind,
    Scope,
    evaluate_findings,
    make_mismatch_error,
    make_unknown_result,
)
from partitioner.system.host import System
from partitioner.system.systemd import is_active

_DEFAULT_AFFINITY = "/proc/irq/default_smp_affinity"
_MANAGED_ERRNOS = (errno.EIO, errno.EPERM)  # what Linux 6.1 and 6.12 return for a kernel-managed interrupt
_VECTOR_REMEDY = "increase the host's `cores`, or reduce the queue count of its devices (ethtool -L)"


class Irq(Struct, frozen=True):
    number: int
    names: str
    """The names of its handlers; empty while no driver has requested it."""
    cpus: Cpus
    effective: Cpus

    @property
    def path(self) -> str:
        return f"/proc/irq/{self.number}/smp_affinity_list"

    @property
    def label(self) -> str:
        return f"IRQ {self.number} ({self.names or 'unused'})"


def read_irqs(system: System, numbers: Iterable[int] | None = None) -> Iterator[Irq]:
    for number in system.list_numbered("/proc/irq") if numbers is None else numbers:
        cpus = system.read_text(f"/proc/irq/{number}/smp_affinity_list")
        if cpus is not None:
            effective = system.read_text(f"/proc/irq/{number}/effective_affinity_list")
            names = system.read_text(f"/sys/kernel/irq/{number}/actions") or ""
            yield Irq(number, names, parse_cpus(cpus), parse_cpus(cpus if effective is None else effective))


class IrqSnapshot(Struct, frozen=True):
    default_mask: str | None = field(name="default")
    cpus_by_path: dict[str, str] = field(name="irqs")


class Irqs(Kind[str, IrqSnapshot]):
    """Confines every interrupt, and the default affinity of new ones, to the expected CPUs."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system, expected_cpus = scope.system, parse_cpus(expected)
        default = system.read_text(_DEFAULT_AFFINITY)
        if default is None:
            return make_unknown_result(_DEFAULT_AFFINITY, "mount /proc")
        findings, found = [], [parse_mask(default)]
        unknown: list[Finding] = []
        if not found[0] <= expected_cpus:
            subject = "new interrupts may start on any of these CPUs"
            findings.append(make_mismatch_error("drift", subject, expected, format_cpus(found[0]), scope.fix_command))
        for irq in read_irqs(system):
            try:
                if _is_within(irq, expected_cpus):
                    found.append(irq.cpus)
                elif is_managed(system, irq):
                    findings += _check_managed_irq(scope, irq)
                elif not irq.cpus <= expected_cpus:
                    found.append(irq.cpus)
                    findings.append(_make_affinity_error(scope, expected, irq))
                else:
                    found.append(irq.cpus | irq.effective)
                    findings.append(_make_effective_finding(scope, expected, irq))
            except OSError as exception:
                subject = f"whether {irq.label}, on CPU {format_cpus(irq.effective)}, can be moved: {exception}"
                unknown += make_unknown_result(
                    subject, "run the command as root, with /proc/irq mounted read-write"
                ).findings
        result = evaluate_findings(format_cpus(union_cpus(found)), findings)
        if unknown:
            return CheckResult("drift" if result.state == "drift" else "unknown", result.found, (*findings, *unknown))
        return result

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> IrqSnapshot:
        return IrqSnapshot(
            system.read_text(_DEFAULT_AFFINITY), {irq.path: format_cpus(irq.cpus) for irq in read_irqs(system)}
        )

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        expected_cpus = parse_cpus(expected)
        system.write_attribute(_DEFAULT_AFFINITY, format_mask(expected_cpus))
        run_for_all(
            (irq for irq in read_irqs(system) if not _is_within(irq, expected_cpus)),
            partial(_confine_irq, system, expected_cpus),
        )

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: IrqSnapshot) -> None:
        if (default_mask := snapshot.default_mask) is None:
            raise SettingError(f"{_DEFAULT_AFFINITY} was unreadable when its snapshot was taken")

        def restore_irq(irq: Irq) -> None:
            if irq.path in snapshot.cpus_by_path:
                move_irq(system, irq, parse_cpus(snapshot.cpus_by_path[irq.path]))
            elif irq.cpus == parse_cpus(expected):
                # It appeared later and inherited the planned default.
                move_irq(system, irq, parse_mask(default_mask))

        try:
            system.write_attribute(_DEFAULT_AFFINITY, default_mask)
        finally:
            run_for_all(read_irqs(system), restore_irq)


def move_irq(system: System, irq: Irq, cpus: Cpus) -> None:
    if irq.cpus != cpus:
        _write_affinity(system, irq, cpus)


def is_managed(system: System, irq: Irq) -> bool:
    """Return whether the kernel refuses to move `irq`. Raises OSError if that cannot be determined.

    The kernel checks whether an interrupt may move before it parses the list, so an invalid list changes nothing.
    """
    try:
        system.write_attribute(irq.path, "?")
    except FileNotFoundError:
        return True  # its driver has freed it, so there is nothing to move
    except OSError as exception:
        if exception.errno not in (errno.EINVAL, *_MANAGED_ERRNOS):
            raise
        return exception.errno in _MANAGED_ERRNOS
    return False


def _write_affinity(system: System, irq: Irq, cpus: Cpus) -> None:
    try:
        system.write_attribute(irq.path, format_cpus(cpus))
    except FileNotFoundError:
        pass  # its driver freed it meanwhile
    except OSError as exception:
        if exception.errno == errno.ENOSPC:
            message = f"cannot move {irq.label} to CPUs {format_cpus(cpus)}: they have no free interrupt vector"
            raise CheckFailed(make_error("irq-vectors-exhausted", message, _VECTOR_REMEDY)) from None
        if exception.errno not in _MANAGED_ERRNOS:
            raise


def _is_within(irq: Irq, cpus: Cpus) -> bool:
    """Without a free vector in the requested mask, x86 uses any CPU. `effective` is meaningless without a handler."""
    return irq.cpus <= cpus and (not irq.names or irq.effective <= cpus)


def _confine_irq(system: System, cpus: Cpus, irq: Irq) -> None:
    _write_affinity(system, irq, cpus)
    # Repeating a move that had no effect must not make it pending again.
    if irq.names and not irq.effective <= cpus and not (irq.cpus <= cpus and load_reading(system, f"irq-{irq.number}")):
        save_reading(system, f"irq-{irq.number}", [format_cpus(irq.effective), _count_interrupts(system, irq)])


def _is_move_pending(system: System, irq: Irq) -> bool:
    """Without interrupt remapping, a move takes effect at the next interrupt. Return whether that is still to come."""
    record, count = load_reading(system, f"irq-{irq.number}"), _count_interrupts(system, irq)
    return record is not None and count is not None and record[0] == [format_cpus(irq.effective), count]


def _count_interrupts(system: System, irq: Irq) -> int | None:
    counts = system.read_text(f"/sys/kernel/irq/{irq.number}/per_cpu_count")
    return sum(map(int, counts.split(","))) if counts else None


def _make_effective_finding(scope: Scope, expected: str, irq: Irq) -> Finding:
    cpu = min(irq.effective & scope.plan.isolated or irq.effective - irq.cpus)
    code: FindingCode = "irq-on-rt-core" if cpu in scope.plan.isolated else "drift"
    subject = f"{irq.label} runs on CPU {cpu}, although its affinity is {format_cpus(irq.cpus)}"
    if _is_move_pending(scope.system, irq):
        return make_warning(
            code, f"{subject}; it moves at its next interrupt", "enable interrupt remapping (VT-d, AMD-Vi)"
        )
    remedy = f"{scope.fix_command}; if the housekeeping CPUs have no free interrupt vector, {_VECTOR_REMEDY}"
    return make_mismatch_error(code, subject, expected, format_cpus(irq.effective), remedy)


def _make_affinity_error(scope: Scope, expected: str, irq: Irq) -> Finding:
    plan, label = scope.plan, irq.label
    found = format_cpus(irq.cpus) + ("; irqbalance is running" if is_active(scope.system, "irqbalance") else "")
    if realtime_cpus := irq.cpus & plan.isolated:
        running = realtime_cpus & irq.effective
        cpu = min(running or realtime_cpus)
        subject = f"{label} {'runs' if running else 'may run'} on CPU {cpu}, which belongs to {plan.owner(cpu)}"
        return make_mismatch_error("irq-on-rt-core", subject, expected, found, scope.fix_command)
    return make_mismatch_error("drift", f"{label} is not on the housekeeping CPUs", expected, found, scope.fix_command)


def _check_managed_irq(scope: Scope, irq: Irq) -> Iterator[Finding]:
    """Warn if `irq` runs on a real-time CPU. One that is confined to them serves only their I/O, which is none."""
    realtime_cpus = irq.effective & scope.plan.isolated
    if irq.names and realtime_cpus and not irq.cpus <= scope.plan.isolated:
        message = (
            f"IRQ {irq.number} ({irq.names}) runs on CPU {format_cpus(realtime_cpus)}, and the kernel will not move it"
        )
        yield make_warning(
            "irq-on-rt-core",
            message,
            "check that isolcpus=managed_irq is on the kernel command line, or reload its driver",
        )
