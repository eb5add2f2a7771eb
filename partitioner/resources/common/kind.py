"""The interface of a kind of setting."""

from collections.abc import Callable, Iterable
from types import get_original_bases
from typing import Any, ClassVar, cast, get_args, get_origin, override

from msgspec import Struct

from partitioner.machine.facts import Machine
from partitioner.model.cpus import Cpus
from partitioner.model.failures import SettingError
from partitioner.model.finding import Finding, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.plan import Plan
from partitioner.model.setting import Setting, State, format_value
from partitioner.system.host import System

Snapshot = dict[str, Any]
"""A snapshot, as JSON data. When snapshots of one setting are merged, the earliest value of each key wins."""


class Scope(Struct, frozen=True):
    """The context of a check."""

    system: System
    plan: Plan
    fix_command: str
    """The command that applies the plan again."""
    excluded_cpus: Cpus = frozenset()
    """No read may interrupt these."""
    scans: dict[object, Any] = {}

    def scan_once[T](self, read: Callable[[System], T]) -> T:
        """Return the cached result of `read`, a host-wide scan that many settings need. Every write clears `scans`."""
        if read not in self.scans:
            self.scans[read] = read(self.system)
        found: T = self.scans[read]
        return found


class CheckResult(Struct, frozen=True):
    state: State
    found: Any
    findings: tuple[Finding, ...] = ()
    expected: Any = None
    """Displayed instead of the setting's value, if that is too long to read."""
    age_s: float | None = None
    """The age of `found`, if it is a saved reading."""


class Kind[V, S = Snapshot]:
    """How to check and enforce settings whose value is a `V`, and whose snapshot is an `S`.

    A kind that only observes overrides `check_state` alone. Each method raises OSError if the system refuses.
    """

    value_type: ClassVar[Any] = Any
    """`V`, which `Setting.wanted` is decoded to."""
    snapshot_type: ClassVar[Any] = Snapshot
    """`S`, which must be stored as a JSON object."""
    writes: ClassVar[bool] = False
    survives_reboot: ClassVar[bool] = False
    batched: ClassVar[bool] = False
    """A plan may contain one for each CPU, so the snapshots of consecutive settings are journalled together."""
    interrupts: ClassVar[bool] = False
    """It only observes, and its read interrupts a CPU. Each apply saves a reading for the audits that may not."""

    @override
    def __init_subclass__(cls) -> None:
        """Set `value_type` and `snapshot_type` from the type arguments, so that mypy checks the decoded types."""
        for base in get_original_bases(cls):
            if get_origin(base) is Kind:
                cls.value_type, cls.snapshot_type = get_args(base)

    def check_state(self, scope: Scope, setting: Setting, expected: V) -> CheckResult:
        """Compare `expected` with the effective state, never with a record of what was requested."""
        raise TypeError(f"{type(self).__name__} does not override check_state")

    def check_preconditions(self, system: System, setting: Setting, expected: V) -> Iterable[Finding]:
        """Return the errors that refuse the whole apply before anything is written."""
        return ()

    def take_snapshot(self, system: System, setting: Setting, expected: V) -> S:
        """Return the state that `restore_snapshot` needs in order to undo `write_value`."""
        return cast(S, {})

    def write_value(self, system: System, setting: Setting, expected: V) -> None:
        pass

    def restore_snapshot(self, system: System, setting: Setting, expected: V, snapshot: S) -> None:
        """Restore `snapshot`. This must be idempotent, and safe if `write_value` never ran."""

    def get_original_files(self, setting: Setting, expected: V, snapshot: S) -> dict[str, str | None]:
        """Return, by path, the content before the write of files that describe the machine. None hides a file."""
        return {}

    def restore_hidden_facts(self, setting: Setting, expected: V, snapshot: S, machine: Machine) -> Machine:
        """Return `machine` with the facts that the write has hidden and that no file can restore."""
        return machine


class UnknownKind(Kind[Any, Any]):
    """A kind in a plan or journal that this release does not implement. Only that setting fails."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: Any) -> CheckResult:
        message = f"{setting.key} has the unknown kind {setting.kind!r}"
        error = make_error("state-unreadable", message, "use the version of rtpart that applied this plan")
        return CheckResult("unknown", None, (error,))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: Any, snapshot: Snapshot) -> None:
        raise SettingError(f"unknown kind {setting.kind!r}; use the rtpart that applied it")


def evaluate_findings(found: Any, findings: Iterable[Finding], expected: Any = None) -> CheckResult:
    """Return state `drift` if any of `findings` is an error, and `ok` otherwise."""
    finding_tuple = tuple(findings)
    return CheckResult(
        "drift" if any(finding.severity == "error" for finding in finding_tuple) else "ok",
        found,
        finding_tuple,
        expected,
    )


def make_mismatch_error(code: FindingCode, subject: str, expected: Any, found: Any, remedy: str) -> Finding:
    return make_error(code, f"{subject}\nexpected {format_value(expected)}, found {format_value(found)}", remedy)


def make_unknown_result(subject: str, remedy: str) -> CheckResult:
    return CheckResult("unknown", None, (make_error("state-unknown", f"cannot read {subject}", remedy),))
