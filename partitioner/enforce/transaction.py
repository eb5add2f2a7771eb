"""Transactions on a host: each previous value reaches the disk before the new value reaches the kernel."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from typing import override

from msgspec import Struct
from msgspec.structs import replace

from partitioner.enforce.check import check_setting, make_scope
from partitioner.enforce.journal import (
    Attempt,
    Entry,
    Generation,
    Journal,
    Staged,
    read_journal,
    repair_state_files,
    write_journal,
    write_volatile_journal,
)
from partitioner.enforce.registry import get_kind
from partitioner.model.cpus import Cpus
from partitioner.model.failures import describe_exception, raise_with_findings
from partitioner.model.finding import CheckFailed, Failure, Finding, make_error, make_warning
from partitioner.model.plan import Plan
from partitioner.model.setting import Setting, format_value
from partitioner.resources.common.cached_reads import save_facts
from partitioner.resources.common.kind import Scope
from partitioner.system.host import System
from partitioner.system.paths import STATE
lazy from partitioner.enforce.guest_identity import record_guests

TRIAL = 0
"""The generation number of a temporary change."""
_PASSING_STATES = ("ok", "not-enforced")


class Changes(Struct, frozen=True):
    written: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()


Finaliser = Callable[[Journal], Journal]
"""The last step of a transaction. It receives the resulting journal, and returns the one to write."""


def enforce_generation(
    system: System,
    generation: Generation,
    tolerate: Callable[[Setting], bool] = lambda _: False,
    excluded_cpus: Cpus = frozenset(),
    finalise: Finaliser = lambda journal: journal,
) -> Changes:
    """Apply all settings of `generation`, or none. A failure that `tolerate` accepts becomes a finding.

    Requires the host lock.
    """
    with _open_transaction(system, generation, excluded_cpus) as transaction:
        changes = transaction.enforce_settings(tolerate, finalise)
    return replace(changes, findings=(*changes.findings, *record_guests(system, generation.plan)))


@contextmanager
def stage_generation(
    system: System, generation: Generation, settings: Iterable[Setting], finalise: Finaliser
) -> Iterator[Journal]:
    """Stage `generation` for the next boot, and apply only `settings` now. Requires the host lock.

    The body runs after the journal is written. If it raises, the transaction is rolled back.
    """
    with _open_transaction(system, generation) as transaction:
        yield transaction.stage_settings(settings, finalise)


@contextmanager
def _open_transaction(
    system: System, generation: Generation, excluded_cpus: Cpus = frozenset()
) -> Iterator[_Transaction]:
    transaction = _Transaction(system, generation, excluded_cpus)
    try:
        yield transaction
    except BaseException as exception:
        failures = transaction.roll_back()
        if isinstance(exception, OSError):
            exception = CheckFailed(_make_journal_error(exception))
        raise_with_findings(exception, failures, "apply the plan")


def _make_journal_error(exception: OSError) -> Finding:
    remedy = f"free some space in {STATE}, or remount it read-write; then run the command again"
    return make_error("write-failed", f"cannot write the journal: {exception}", remedy)


@contextmanager
def apply_temporarily(
    system: System, plan: Plan, replaces: Callable[[Setting], bool], disturbed: Iterable[Setting] = ()
) -> Iterator[None]:
    """Apply `plan` instead of the applied settings that `replaces` selects, until the body ends.

    The body may change the settings in `disturbed`. After a kill, the journal rolls all of them back. Requires the
    host lock.
    """
    transaction = _Trial(system, Generation(number=TRIAL, source="SPEC", plan=plan), frozenset())
    transaction.originals = {key: entry for key, entry in transaction.originals.items() if replaces(entry.setting)}
    try:
        transaction.enforce_settings(lambda _: False, lambda journal: journal)
        transaction.protect_settings(disturbed)
        yield
    except BaseException as exception:
        raise_with_findings(exception, transaction.roll_back(), "run the proof")
    if failures := transaction.roll_back():
        raise CheckFailed(*failures)


def recover_journal(system: System) -> list[Finding]:
    """Repair damaged state files, and roll back an interrupted change. Requires the lock."""
    journal = read_journal(system)
    repair_state_files(system, journal)
    if journal.attempt is None:
        return []
    if failures := restore_entries(system, journal.attempt.steps):
        raise CheckFailed(*failures.values())
    number = journal.attempt.generation
    new_crashes = () if journal.attempt.boot == system.read_boot_id() or number == TRIAL else (number,)
    recovered = replace(journal, attempt=None, crashed=(*journal.crashed, *new_crashes))
    try:
        write_journal(system, recovered)
    except OSError:
        # The next boot repeats the rollback, which is idempotent.
        write_volatile_journal(system, recovered)
    return [
        make_warning("previous-apply-crashed", f"{describe_crash(journal.attempt)}; it was rolled back", "rtpart audit")
    ]


def describe_crash(attempt: Attempt) -> str:
    step = f" at or before {attempt.steps[-1].setting.key}" if attempt.steps else ""
    subject = "`rtpart prove`" if attempt.generation == TRIAL else f"the apply of generation {attempt.generation}"
    return f"{subject} was interrupted{step}"


def restore_entries(
    system: System, entries: Iterable[Entry], handled: type[BaseException] | tuple[type[BaseException], ...] = Exception
) -> dict[str, Finding]:
    """Restore `entries` in reverse order, continuing after any `handled` exception. Returns the failures by key."""
    failures = {}
    for entry in reversed(list(entries)):
        setting = entry.setting
        try:
            get_kind(setting.kind).restore_snapshot(system, setting, entry.snapshot)
        except handled as exception:
            message = f"cannot restore {setting.key}: {describe_exception(exception)}"
            remedy = "check the system log (journalctl -b), or reboot; then run: rtpart undo"
            failures[setting.key] = make_error("restore-failed", message, remedy)
    return failures


def split_settings(generation: Generation, originals: Iterable[Entry]) -> tuple[list[Setting], list[Entry]]:
    """Return the settings that `generation` writes, and the entries of `originals` that it no longer has."""
    settings = [setting for setting in generation.plan.settings if setting.enforced and get_kind(setting.kind).writes]
    planned_ids = {(setting.key, setting.kind) for setting in settings}
    return settings, [entry for entry in originals if (entry.setting.key, entry.setting.kind) not in planned_ids]


def is_settled(scope: Scope, setting: Setting, original: Entry | None) -> bool:
    """Whether `setting` needs no write."""
    unchanged = original is None or original.setting.wanted == setting.wanted
    return unchanged and check_setting(scope, setting).state in _PASSING_STATES


class _Transaction:
    def __init__(self, system: System, generation: Generation, excluded_cpus: Cpus) -> None:
        self.system, self.generation, self.scope = system, generation, make_scope(system, generation, excluded_cpus)
        self.before = read_journal(system)
        self.originals = {entry.setting.key: entry for entry in self.before.originals}
        self.steps: list[Entry] = []
        self.journalled_entries: dict[str, Entry] = {}
        """Entries that are journalled, and whose settings are not yet written."""
        self.committed = False
        self.journal_error: OSError | None = None

    def enforce_settings(self, tolerate: Callable[[Setting], bool], finalise: Finaliser) -> Changes:
        settings, dropped = split_settings(self.generation, self.originals.values())
        for entry in reversed(dropped):
            self._record_step(self._take_snapshot(entry.setting))
            if failures := restore_entries(self.system, [self.originals.pop(entry.setting.key)]):
                raise CheckFailed(*failures.values())
        findings: list[Finding] = []
        for index, setting in enumerate(settings):
            try:
                findings += self._enforce_setting(setting, settings[index + 1 :])
            except CheckFailed as failure:
                if setting.required and not tolerate(setting):
                    raise
                findings += (
                    finding if setting.required else replace(finding, severity="warning")
                    for finding in failure.findings
                )
        for setting in self.generation.plan.settings:
            if get_kind(setting.kind).interrupts:
                check_setting(self.scope, setting)
        save_facts(self.system, self.generation.plan.isolated - self.scope.excluded_cpus)
        self._commit_journal(finalise(self._make_final_journal()))
        if self.journal_error:
            findings.append(replace(_make_journal_error(self.journal_error), severity="warning"))
        written = tuple(step.setting.key for step in self.steps[len(dropped) :])
        return Changes(written, tuple(entry.setting.key for entry in dropped), tuple(findings))

    def stage_settings(self, settings: Iterable[Setting], finalise: Finaliser) -> Journal:
        for setting in settings:
            self._enforce_setting(setting)
        staged = Staged(self.generation.number, self.system.read_boot_id())
        after = finalise(replace(self.before, staged=staged, originals=tuple(self.originals.values())))
        self._commit_journal(after)
        return after

    def roll_back(self) -> list[Finding]:
        # A second Ctrl-C abandons only the step that it interrupts.
        failures = restore_entries(self.system, self.steps, (Exception, KeyboardInterrupt))
        if (self.steps or self.committed) and not failures:
            # On a full disk the attempt stays in the journal, and the next command rolls it back again.
            with suppress(OSError):
                self._write_journal(self.before)
        return list(failures.values())

    def _enforce_setting(self, setting: Setting, later: Iterable[Setting] = ()) -> Iterable[Finding]:
        """Write and verify `setting`. Return its findings if it is optional and turns out not to be enforced."""
        original = self.originals.get(setting.key)
        settled = is_settled(self.scope, setting, original)
        if settled and original:
            return ()
        # A value that is already correct is recorded too, so that undo can restore it after a later change.
        step = self._take_snapshot(setting)
        self.originals[setting.key] = replace(step, snapshot=step.snapshot | original.snapshot) if original else step
        if settled:
            return ()
        self._record_step(step, later)
        try:
            get_kind(setting.kind).write_value(self.system, setting)
        except Failure:
            raise
        except Exception as exception:
            raise self._make_write_failure(setting, describe_exception(exception)) from None
        result = check_setting(self.scope, setting)
        if result.state not in _PASSING_STATES:
            raise self._make_write_failure(
                setting, f"it was written, and reads back as {format_value(result.found)}", result.findings
            )
        return result.findings if result.state == "not-enforced" else ()

    def _take_snapshot(self, setting: Setting) -> Entry:
        handler = get_kind(setting.kind)
        try:
            snapshot = handler.take_snapshot(self.system, setting)
        except Failure:
            raise
        except Exception as exception:
            raise self._make_write_failure(setting, describe_exception(exception)) from None
        return Entry(setting, snapshot, None if handler.survives_reboot else self.system.read_boot_id())

    def _record_step(self, step: Entry, later: Iterable[Setting] = ()) -> None:
        """Journal `step`. This must precede each change to the host."""
        if self.journalled_entries.get(step.setting.key) != step:
            journalled_entries = {entry.setting.key: entry for entry in self._snapshot_batch(step.setting.kind, later)}
            attempt = Attempt(
                self.generation.number, (*self.steps, step, *journalled_entries.values()), self.system.read_boot_id()
            )
            self._write_journal(replace(self.before, attempt=attempt))
            self.journalled_entries = journalled_entries
        self.steps.append(step)
        self.scope.scans.clear()

    def _snapshot_batch(self, name: str, later: Iterable[Setting]) -> Iterator[Entry]:
        """Snapshot only settings without an original: the others may need none, and a read may interrupt a CPU."""
        with suppress(CheckFailed):
            for setting in takewhile(lambda candidate: candidate.kind == name and get_kind(name).batched, later):
                if setting.key not in self.originals:
                    yield self._take_snapshot(setting)

    def _make_final_journal(self) -> Journal:
        number, before = self.generation.number, self.before
        order = {setting.key: index for index, setting in enumerate(self.generation.plan.settings)}
        # Booting an earlier generation leaves the later one staged, so that the audit reports it.
        staged = before.staged or (Staged(before.current, before.boot or "") if before.current else None)
        return replace(
            before,
            current=number,
            boot=self.system.read_boot_id(),
            staged=staged if staged and staged.generation > number else None,
            originals=tuple(sorted(self.originals.values(), key=lambda entry: order[entry.setting.key])),
            undoing=False,
            crashed=tuple(crashed for crashed in before.crashed if crashed != number),
        )

    def _commit_journal(self, after: Journal) -> None:
        if self.steps or after != self.before:
            self._write_journal(after)
            self.committed = True

    def _write_journal(self, journal: Journal) -> None:
        """Enforcing the current generation again needs no disk space: it falls back to the volatile journal."""
        try:
            write_journal(self.system, journal)
        except OSError as exception:
            before = self.before
            persistent_part = replace(
                journal, boot=before.boot, originals=before.originals, attempt=before.attempt, crashed=before.crashed
            )
            if self.generation.number != before.current or persistent_part != before:
                raise
            self.journal_error = exception
            # In the boot that applied the generation, the journal already contains the values that undo needs.
            with suppress(OSError) if before.boot == self.system.read_boot_id() else nullcontext():
                write_volatile_journal(self.system, journal)

    def _make_write_failure(self, setting: Setting, reason: object, details: Sequence[Finding] = ()) -> CheckFailed:
        fix = self.generation.fix
        specific_remedies = (finding.remedy for finding in details if finding.remedy != fix)
        remedy = next(specific_remedies, f"read the kernel log (journalctl -k), then run: {fix}")
        return CheckFailed(*details, make_error("write-failed", f"cannot set {setting.key}: {reason}", remedy))


class _Trial(_Transaction):
    def protect_settings(self, settings: Iterable[Setting]) -> None:
        for setting in settings:
            self._record_step(self._take_snapshot(setting))

    @override
    def _commit_journal(self, after: Journal) -> None:
        """The journal keeps the attempt, so the next command rolls it back if this process is killed."""

    @override
    def _make_write_failure(self, setting: Setting, reason: object, details: Iterable[Finding] = ()) -> CheckFailed:
        failure = make_error(
            "write-failed",
            f"cannot set {setting.key}: {reason}",
            "read the kernel log (journalctl -k), then run the proof again",
        )
        return CheckFailed(*details, failure)
