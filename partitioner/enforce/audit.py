"""Comparing the stored plan with the live state, without changing either."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from partitioner.enforce.check import (
    check_setting,
    find_booted_generation,
    has_crashed,
    is_staged_in_this_boot,
    list_pending_boot_settings,
    make_crash_error,
    make_reboot_error,
    make_scope,
)
from partitioner.enforce.journal import (
    NOT_APPLIED,
    Generation,
    Journal,
    find_damaged_state,
    has_journal,
    lock_host,
    read_generation,
    read_journal,
)
from partitioner.enforce.transaction import TRIAL, describe_crash
from partitioner.machine.firmware import build_firmware_checklist
from partitioner.model.failures import collect_failure
from partitioner.model.finding import CheckFailed, Finding, has_errors, make_error
from partitioner.model.setting import Audit, Checked, FirmwareLine, Setting
from partitioner.resources.common.cached_reads import check_reading_ages, load_reading, save_reading
from partitioner.resources.common.kind import CheckResult
from partitioner.system.host import System
lazy from partitioner.enforce.baseline import probe_baseline


def audit_host(system: System, deep: bool = False) -> Audit:
    """Check every setting of the booted generation. Only a `deep` audit interrupts real-time CPUs to read registers.

    Once the plan has been read, a step that raises adds an error finding, and the remaining steps still run.
    """
    if not has_journal(system):
        raise CheckFailed(NOT_APPLIED)
    system.require_root("audit the host")
    findings: list[Finding] = []
    with lock_host(system, shared=True):
        journal = read_journal(system)
        with collect_failure(findings, "check for an interrupted change"):
            findings += _check_interrupted_changes(system, journal)
        if journal.current is None and journal.staged is None:
            raise CheckFailed(*findings, NOT_APPLIED)
        generation = find_booted_generation(system, journal)
        results = list(_check_settings(system, journal, generation, deep))
        with collect_failure(findings, "check the state files"):
            findings += find_damaged_state(system, journal)
        with collect_failure(findings, "check for a crashed apply"):
            findings += _check_crashes(system, journal, generation)
        with collect_failure(findings, "check for a pending reboot"):
            findings += _check_reboot(system, journal, generation)
    findings += (finding for _, result in results for finding in result.findings)
    firmware: tuple[FirmwareLine, ...] = ()
    with collect_failure(findings, "read the firmware checklist"):
        firmware = _read_firmware_checklist(system, deep)
    settings = tuple(
        Checked(
            setting.key,
            result.state,
            result.expected or setting.wanted,
            result.found,
            setting.why,
            setting.resource,
            setting.required,
            result.age_s,
        )
        for setting, result in results
    )
    findings += check_reading_ages(settings)
    ok = not has_errors(findings) and not any(setting.fails for setting in settings)
    # One cause, such as an unreachable libvirt, can fail several settings with the same finding.
    return Audit(ok, generation.number, settings, tuple(dict.fromkeys(findings)), firmware)


def _check_crashes(system: System, journal: Journal, generation: Generation) -> Iterator[Finding]:
    for number in sorted({number for number in journal.crashed if has_crashed(journal, number)}):
        crash = make_crash_error(read_generation(system, number))
        yield crash if number == generation.number else replace(crash, severity="warning")


def _check_reboot(system: System, journal: Journal, generation: Generation) -> Iterator[Finding]:
    if list_pending_boot_settings(system, generation):
        yield make_reboot_error(system, journal, generation)
    elif journal.staged and journal.staged.generation != generation.number:
        yield make_reboot_error(system, journal, read_generation(system, journal.staged.generation))


def _read_firmware_checklist(system: System, deep: bool) -> tuple[FirmwareLine, ...]:
    """Firmware settings change only at boot, so the saved checklist is reused unless `deep` is set."""
    if not deep and (reading := load_reading(system, "firmware")):
        return msgspec.convert(reading[0], tuple[FirmwareLine, ...])
    save_reading(system, "firmware", lines := build_firmware_checklist(probe_baseline(system)))
    return lines


def _check_settings(
    system: System, journal: Journal, generation: Generation, deep: bool
) -> Iterator[tuple[Setting, CheckResult]]:
    scope = make_scope(system, generation, frozenset() if deep else None)
    is_waiting = is_staged_in_this_boot(system, journal, generation) and bool(
        list_pending_boot_settings(system, generation)
    )
    for setting in generation.plan.settings:
        if is_waiting and setting.phase != "boot" and setting.enforced:
            yield setting, CheckResult("reboot-pending", None)
        elif (result := check_setting(scope, setting)).state == "reboot-pending" and not is_waiting:
            yield setting, CheckResult("drift", result.found)
        else:
            yield setting, result


def _check_interrupted_changes(system: System, journal: Journal) -> Iterator[Finding]:
    if journal.attempt and journal.attempt.generation == TRIAL:
        yield make_error(
            "previous-apply-crashed", describe_crash(journal.attempt), "rtpart up, apply or undo rolls it back"
        )
    elif journal.attempt:
        fix = read_generation(system, journal.attempt.generation).fix
        yield make_error("previous-apply-crashed", describe_crash(journal.attempt), f"{fix}, or rtpart undo")
    elif journal.undoing or (journal.originals and journal.current is None and journal.staged is None):
        yield make_error("undo-unfinished", "an undo did not restore everything", "rtpart undo")
