"""Restoring a host to its state before the first apply."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from partitioner.enforce.apply import check_leftover_arguments
from partitioner.enforce.boot import entries
from partitioner.enforce.guards import check_running_vms
from partitioner.enforce.guest_identity import check_removed_domains
from partitioner.enforce.journal import (
    Entry,
    Journal,
    has_journal,
    lock_host,
    read_current_plan,
    read_journal,
    write_journal,
)
from partitioner.enforce.transaction import Changes, recover_journal, restore_entries
from partitioner.model.failures import collect_failure
from partitioner.model.finding import CheckFailed, Finding, Refused, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.common.settings import DOMAIN, UNITS
from partitioner.resources.services.settings import BOOT_ENTRY_KEY
from partitioner.system.host import System


def undo_plan(system: System) -> Changes:
    system.require_root("undo a plan")
    if not has_journal(system):
        return Changes(findings=tuple(_check_leftovers(system)))
    with lock_host(system):
        plan = read_current_plan(system)
        if plan and (errors := list(check_running_vms(system, plan, plan.vms, "undo removes"))):
            raise Refused(*errors)
        if errors := list(check_removed_domains(system)):
            raise Refused(*errors)
        notes: list[Finding] = []
        # The steps of a rollback that fails stay in the journal, and are retried below with all other entries.
        with suppress(CheckFailed):
            notes = recover_journal(system)
        originals = _merge_attempt(read_journal(system))
        removed = (BOOT_ENTRY_KEY,) if _remove_entries(system) else ()
        # From here no plan is applied, so an audit after an interrupted undo cannot pass.
        write_journal(system, Journal(originals=originals))
        failures = restore_entries(system, originals)
        findings = list(failures.values())
        with collect_failure(findings, "record the undo in the journal"):
            write_journal(
                system, Journal(originals=tuple(entry for entry in originals if entry.setting.key in failures))
            )
        if findings:
            raise CheckFailed(*findings)
        leftovers = [entry.setting for entry in originals if _is_leftover(system, entry)]
        restored = (*removed, *(entry.setting.key for entry in reversed(originals) if entry.setting not in leftovers))
        notes += (*_check_leftovers(system, leftovers), *check_leftover_arguments(system, plan, None))
        return Changes(restored=restored, findings=tuple(notes))


def _merge_attempt(journal: Journal) -> tuple[Entry, ...]:
    """Return the original values, followed by those that only an interrupted change has recorded."""
    merged = {entry.setting.key: entry for entry in journal.originals}
    for step in journal.attempt.steps if journal.attempt else ():
        original = merged.get(step.setting.key, step)
        merged[step.setting.key] = replace(original, snapshot=step.snapshot | original.snapshot)
    return tuple(merged.values())


def _is_leftover(system: System, entry: Entry) -> bool:
    """Return whether the restored value is an rtpart unit or domain, installed under a journal that was lost."""
    key = entry.setting.key
    if entry.setting.kind == DOMAIN.name:
        # apply refuses to replace a domain that rtpart did not define.
        return bool(entry.snapshot.get("xml"))
    return key.startswith("unit:rtpart") and system.exists(f"{UNITS}/{key.removeprefix('unit:')}")


def _check_leftovers(system: System, leftovers: Iterable[Setting] = ()) -> Iterator[Finding]:
    reason = "no journal records the state before it was installed"
    for setting in leftovers:
        if setting.kind == DOMAIN.name:
            remedy = shlex.join(["virsh", "undefine", "--keep-nvram", "--keep-tpm", str(setting.vm)])
            yield make_warning("undo-leftover", f"the domain {setting.vm} remains defined: {reason}", remedy)
    if system.exists(f"{UNITS}/rtpart.service"):
        remedy = "run `systemctl disable rtpart.service`, then remove the files listed by `find /etc -name '*rtpart*'`"
        yield make_warning("undo-leftover", f"rtpart.service remains installed, with its hooks: {reason}", remedy)


def _remove_entries(system: System) -> bool:
    """Remove the boot entries before anything else, so that no boot has the arguments without their plan."""
    journal = read_journal(system)
    if journal.default or journal.trial:
        write_journal(system, replace(journal, undoing=True))
    return entries.write_entries(system, Journal())
