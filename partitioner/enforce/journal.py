"""The host's persistent state: numbered plans, and one journal that is replaced atomically at each step."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from partitioner.model.codec import encode_json
from partitioner.model.finding import CannotRun, Finding, Refused, make_error
from partitioner.model.plan import Plan
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import Snapshot
from partitioner.system.host import System
from partitioner.system.locks import try_lock
from partitioner.system.paths import RUN, STATE
from partitioner.system.state_files import (
    StateDamaged,
    decode_file,
    find_damage,
    get_backup_path,
    has_state,
    read_state,
    repair_state,
    write_state,
)
from partitioner.system.waiting import wait_until

JOURNAL = f"{STATE}/journal.json"
VOLATILE_JOURNAL = f"{RUN}/journal.json"
"""Supersedes JOURNAL while the state directory cannot be written."""
_GENERATIONS = f"{STATE}/generations"
LOCK_WAIT_S = 120.0
_LOCK_POLL_INTERVAL_S = 0.05

NOT_APPLIED: Finding = make_error("not-applied", "no plan is applied on this machine", "rtpart apply SPEC")


class Generation(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    number: int
    source: str
    """The spec that it was planned from."""
    plan: Plan
    autostart: bool = True
    """False for an experiment's plan, under which no controller may start unattended."""

    @property
    def fix(self) -> str:
        return shlex.join(["rtpart", "apply", self.source])


class Entry(Struct, frozen=True):
    setting: Setting
    snapshot: Snapshot = field(name="old")
    boot: str | None
    """The boot id of `snapshot`, or None if it survives a reboot."""


class Staged(Struct, frozen=True):
    generation: int
    boot: str


class Target(Struct, frozen=True):
    """The generation and the kernel release of a managed boot entry."""

    generation: int
    kernel: str


class Attempt(Struct, frozen=True):
    """A transaction that has started and not finished."""

    generation: int
    steps: tuple[Entry, ...] = ()
    """The snapshot of each setting before its write, in write order."""
    boot: str = ""


class Journal(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    current: int | None = None
    boot: str | None = None
    """The last boot in which `current` was applied."""
    staged: Staged | None = None
    originals: tuple[Entry, ...] = ()
    """The snapshot of each setting before rtpart first managed it."""
    attempt: Attempt | None = None
    crashed: tuple[int, ...] = ()
    """One generation number for each crash of the machine during an apply."""
    default: Target | None = None
    trial: Target | None = None
    armed: str | None = None
    """The boot after which `trial` is tried."""
    undoing: bool = False
    """An undo is removing the boot entries. The plan stays applied as long as one of them is booted."""


def has_journal(system: System) -> bool:
    return has_state(system, JOURNAL)


def read_journal(system: System) -> Journal:
    """Return the journal without the run-time snapshots of earlier boots, which the reboot has restored."""
    if not has_journal(system):
        return Journal()
    journal, boot = read_state(system, JOURNAL, Journal), system.read_boot_id()
    with suppress(StateDamaged):
        journal = decode_file(system, VOLATILE_JOURNAL, Journal)

    def select_valid(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
        return tuple(entry for entry in entries if entry.boot in (None, boot))

    attempt = journal.attempt and replace(journal.attempt, steps=select_valid(journal.attempt.steps))
    return replace(journal, originals=select_valid(journal.originals), attempt=attempt)


def write_journal(system: System, journal: Journal) -> None:
    write_state(system, JOURNAL, encode_json(journal))
    system.remove_file(VOLATILE_JOURNAL)


def write_volatile_journal(system: System, journal: Journal) -> None:
    """Write `journal` to /run. Use this only for changes that need not survive a reboot."""
    system.save_file(VOLATILE_JOURNAL, encode_json(journal))


def find_damaged_state(system: System, journal: Journal) -> list[Finding]:
    """Return a finding for each file in use that is damaged."""
    return [
        finding for path, state_type in _list_state_files(journal) if (finding := find_damage(system, path, state_type))
    ]


def repair_state_files(system: System, journal: Journal) -> None:
    """Restore damaged files and missing backups, and persist a volatile journal if possible. Requires the lock."""
    for path, state_type in _list_state_files(journal):
        repair_state(system, path, state_type)
    if system.exists(VOLATILE_JOURNAL) and has_journal(system):
        with suppress(OSError):
            write_journal(system, journal)


def _list_state_files(journal: Journal) -> Iterator[tuple[str, type[Struct]]]:
    yield JOURNAL, Journal
    references = (journal.staged, journal.default, journal.trial)
    numbers = {journal.current, *(reference.generation for reference in references if reference)}
    for number in sorted(filter(None, numbers)):
        yield _get_generation_path(number), Generation


def _get_generation_path(number: int) -> str:
    return f"{_GENERATIONS}/{number}/plan.json"


def read_generation(system: System, number: int) -> Generation:
    return read_state(system, _get_generation_path(number), Generation)


def has_generation(system: System, number: int) -> bool:
    return has_state(system, _get_generation_path(number))


def find_generation(
    system: System, journal: Journal, plan: Plan, source: str, autostart: bool = True
) -> tuple[Generation, bool]:
    """Return the staged or current generation with `plan`, or a new one; and whether it is stored unchanged."""
    numbers = (journal.staged and journal.staged.generation, journal.current)
    for stored_generation in (read_generation(system, number) for number in numbers if number):
        if encode_json(stored_generation.plan) == encode_json(plan):
            stored = (stored_generation.source, stored_generation.autostart) == (source, autostart)
            return replace(stored_generation, source=source, autostart=autostart), stored
    number = (
        max((*system.list_numbered(_GENERATIONS), *system.list_numbered(get_backup_path(_GENERATIONS))), default=0) + 1
    )
    return Generation(number=number, source=source, plan=plan, autostart=autostart), False


def store_generation(system: System, journal: Journal, plan: Plan, source: str, autostart: bool = True) -> Generation:
    generation, stored = find_generation(system, journal, plan, source, autostart)
    return generation if stored else _write_generation(system, generation)


def read_current_plan(system: System) -> Plan | None:
    number = read_journal(system).current
    return read_generation(system, number).plan if number else None


def require_plan(system: System) -> Plan:
    if plan := read_current_plan(system):
        return plan
    raise Refused(NOT_APPLIED)


def read_latest_plan(system: System) -> Plan | None:
    """Return the staged plan, or else the applied one. The next plan keeps its placement where possible."""
    staged = read_journal(system).staged
    return read_generation(system, staged.generation).plan if staged else read_current_plan(system)


@contextmanager
def lock_host(system: System, shared: bool = False) -> Iterator[None]:
    """Hold the host lock. The kernel releases it if the process dies."""
    path = system.resolve_path(f"{RUN}/lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    with path.open() as file:
        if not wait_until(lambda: try_lock(file.fileno(), shared=shared), LOCK_WAIT_S, _LOCK_POLL_INTERVAL_S):
            raise CannotRun(
                make_error(
                    "busy",
                    "another rtpart is changing this machine",
                    "wait until it has finished, then run the command again",
                )
            )
        yield


def _write_generation(system: System, generation: Generation) -> Generation:
    write_state(system, _get_generation_path(generation.number), encode_json(generation))
    return generation
