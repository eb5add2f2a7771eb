"""Predicting the result of an apply, without writing a setting, a journal or a generation."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext

from msgspec import Struct

from partitioner.enforce.apply import prepare_plan
from partitioner.enforce.boot import entries
from partitioner.enforce.boot.cmdline import check_host_arguments
from partitioner.enforce.check import check_setting, is_staged_in_this_boot, list_pending_boot_settings, make_scope
from partitioner.enforce.guards import list_busy_cpus
from partitioner.enforce.guest_identity import check_identity_changes
from partitioner.enforce.journal import Entry, find_generation, has_journal, lock_host, read_current_plan, read_journal
from partitioner.enforce.transaction import describe_crash, is_settled, split_settings
from partitioner.model.finding import Finding, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import Scope
from partitioner.resources.common.values import (
    find_scalar_settings,
)
from partitioner.resources.services.settings import BOOT_ENTRY_KEY, START_UP
from partitioner.resources.vm.settings import GUEST_PLATFORM
from partitioner.spec.types import Spec
from partitioner.system.host import System


class Preview(Struct, frozen=True, kw_only=True):
    changed: bool
    reboot: bool
    """The apply would stage its plan and exit 4."""
    generation: int
    written: tuple[str, ...] = ()
    restored: tuple[str, ...] = ()
    findings: tuple[Finding, ...]


def preview_apply(system: System, spec: Spec, source: str, accepted: tuple[str, ...] = ()) -> Preview:
    """Return what `apply_plan` would change, and refuse what it would refuse. Writes may still fail in the kernel."""
    system.require_root("check a plan against this machine")
    with lock_host(system, shared=True) if has_journal(system) else nullcontext():
        journal = read_journal(system)
        new_plan = prepare_plan(system, spec, source, read_current_plan(system), accepted)[1]
        generation, stored = find_generation(system, journal, new_plan, source)
        findings = (*check_host_arguments(system, new_plan), *new_plan.findings)
        if journal.attempt:
            message = f"{describe_crash(journal.attempt)}; apply first rolls that back, so it may write more"
            findings = (make_warning("previous-apply-crashed", message, generation.fix), *findings)
        scope = make_scope(system, generation, list_busy_cpus(system, generation.plan))
        if missing := list_pending_boot_settings(system, generation):
            changes_generation = not is_staged_in_this_boot(system, journal, generation)
            start_up = [setting for setting, _ in find_scalar_settings(generation.plan.settings, START_UP)]
            written = [setting.key for setting in missing if changes_generation] + _list_keys_to_write(
                scope, start_up, journal.originals
            )
            dropped: list[Entry] = []
        else:
            changes_generation = journal.current != generation.number or journal.staged is not None
            settings, dropped = split_settings(generation, journal.originals)
            written = _list_keys_to_write(
                scope, settings, [entry for entry in journal.originals if entry not in dropped]
            )
        if entries.has_pending_changes(system, journal, generation):
            written.append(BOOT_ENTRY_KEY)
        # An apply also clears the record of interrupted changes, and records accepted guest changes.
        changes_records = journal.attempt or journal.crashed or journal.undoing or _has_accepted_change(scope, accepted)
    return Preview(
        changed=bool(not stored or changes_records or changes_generation or written or dropped),
        reboot=bool(missing),
        generation=generation.number,
        written=tuple(written),
        restored=tuple(entry.setting.key for entry in dropped),
        findings=findings,
    )


def _list_keys_to_write(scope: Scope, settings: Iterable[Setting], originals: Iterable[Entry]) -> list[str]:
    originals_by_key = {entry.setting.key: entry for entry in originals}
    return [setting.key for setting in settings if not is_settled(scope, setting, originals_by_key.get(setting.key))]


def _has_accepted_change(scope: Scope, accepted: Collection[str]) -> bool:
    """Whether any VM in `accepted` has a change that would otherwise be an error or a warning."""
    others = scope.plan.vms.keys() - set(accepted)
    platforms = (
        setting for setting, _ in find_scalar_settings(scope.plan.settings, GUEST_PLATFORM) if setting.vm in accepted
    )
    changes = check_identity_changes(scope.system, scope.plan, scope.fix_command, others)
    return any(changes) or any(check_setting(scope, platform).findings for platform in platforms)
