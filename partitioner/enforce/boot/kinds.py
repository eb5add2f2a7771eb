"""The start-up units and the boot entries. Both depend on this installation, so a plan does not contain them."""

import shlex
from collections.abc import Iterator
from typing import override

from partitioner.enforce import boot
from partitioner.enforce.boot import entries
from partitioner.enforce.boot.cmdline import check_next_boot
from partitioner.enforce.boot.entry_copy import check_length
from partitioner.enforce.journal import read_journal
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.common.service import Service, ServiceSnapshot, select_file_snapshots
from partitioner.resources.common.settings import UNITS, ServiceUnit
from partitioner.resources.services.kinds.host_services import SLEEP_DROP_IN
from partitioner.system.host import System
from partitioner.system.installation import build_python_command, find_current_shipped_path
from partitioner.system.paths import QUEUED
from partitioner.system.systemd import is_active

LAUNCHER = "/etc/rtpart/launch"
_SERVICE = Service()
_SERVICE_SUFFIXES = ("", "-watch", "-reconcile", "-shutdown", "-resume", "-alarm")
_UNITS = (*(f"rtpart{name}.service" for name in _SERVICE_SUFFIXES), "rtpart-reconcile.path")
_RECONCILE_SERVICE = "rtpart-reconcile.service"
_SHIPPED = {
    **{f"{UNITS}/{unit}": f"systemd/{unit}" for unit in _UNITS},
    f"{UNITS}/sleep.target.d/rtpart.conf": "systemd/sleep.conf",
    f"{UNITS}/systemd-bless-boot.service.d/rtpart.conf": "systemd/bless-boot.conf",
    SLEEP_DROP_IN: "systemd/no-sleep.conf",
    "/etc/needrestart/conf.d/rtpart.conf": "hooks/needrestart.conf",
    "/etc/udev/rules.d/99-rtpart.rules": "hooks/udev.rules",
    "/etc/libvirt/hooks/qemu.d/rtpart": "hooks/libvirt",
    "/etc/libvirt/hooks/daemon.d/rtpart": "hooks/libvirt-daemon",
    # These names sort after the hooks that write the host's boot entries.
    "/etc/kernel/postinst.d/zzz-rtpart": "hooks/kernel",
    "/etc/kernel/postrm.d/zzz-rtpart": "hooks/kernel",
    "/etc/kernel/install.d/99-rtpart.install": "hooks/kernel",
}


class StartUp(Kind[str, ServiceSnapshot]):
    """rtpart.service, with the other units and the hooks in host/."""

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        return _SERVICE.check_state(scope, setting, _build_service_unit())

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: str) -> Iterator[Finding]:
        return _SERVICE.check_preconditions(system, setting, _build_service_unit())

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> ServiceSnapshot:
        return _SERVICE.take_snapshot(system, setting, _build_service_unit())

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        _SERVICE.write_value(system, setting, _build_service_unit())
        # libvirt searches for hooks only when it starts or reloads.
        for daemon in ("libvirtd.service", "virtqemud.service"):
            if is_active(system, daemon):
                system.run_command("systemctl", "try-reload-or-restart", daemon)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: ServiceSnapshot) -> None:
        if "absent" in select_file_snapshots(snapshot).get(f"{UNITS}/{_RECONCILE_SERVICE}", {}):
            _stop_reconcile(system)
        _SERVICE.restore_snapshot(system, setting, _build_service_unit(), snapshot)

    @override
    def get_original_files(self, setting: Setting, expected: str, snapshot: ServiceSnapshot) -> dict[str, str | None]:
        return {path: original.get("text") for path, original in select_file_snapshots(snapshot).items()}


class BootEntry(Kind[str]):
    """An entry names a generation, so it is written together with the journal. This kind only checks it."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system, journal = scope.system, read_journal(scope.system)
        default, trial = journal.default, journal.trial
        findings = check_next_boot(system, scope.plan)
        if not (default or trial):
            return evaluate_findings("none: the arguments are given manually", findings)
        if paths := entries.find_outdated_files(system, journal):
            message = f"the boot entries are missing or out of date in {', '.join(paths)}"
            findings.append(make_error("autostart-missing", message, "rtpart reconcile"))
        found = [f"generation {default.generation} is the default" if default else "the host's own is the default"]
        if trial and entries.is_armed(system, journal):
            found.append(f"generation {trial.generation} on Linux {trial.kernel} is tried at the next boot")
        elif entries.is_awaiting_audit(system, journal):
            message = "this boot was a trial, and the next one returns to the earlier entry"
            findings.append(
                make_warning("boot-on-trial", message, "once the audit passes: rtpart up && rtpart reconcile")
            )
        elif trial and trial.kernel != entries.get_running_kernel(system):
            message = f"Linux {trial.kernel} was tried once and not kept"
            if limitation := boot.find_active_loader(system).get_trial_limitation():
                message = f"Linux {trial.kernel} was tried only if it was selected in the boot menu: {limitation}"
            findings.append(
                make_warning(
                    "boot-fell-back", message, "see `journalctl -b -1`; the next newer kernel gets a new trial"
                )
            )
        return evaluate_findings("; ".join(found), findings)

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: str) -> Iterator[Finding]:
        return check_length(system, expected.split())


def _stop_reconcile(system: System) -> None:
    """Restoring a port causes link events. A reconcile that they queued would fail once its files are removed."""
    for unit in ("rtpart-reconcile.path", _RECONCILE_SERVICE):
        # A reconcile that rolls back an interrupted apply must not terminate itself.
        if system.exists(f"{UNITS}/{unit}") and not (system.read_text("/proc/self/cgroup") or "").endswith(f"/{unit}"):
            system.run_command("systemctl", "stop", unit)
    system.remove_file(QUEUED)


def _build_service_unit() -> ServiceUnit:
    variables, python = build_python_command()
    assignments = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    launcher = f'#!/bin/sh\n{assignments}exec {shlex.join(python)} -m partitioner "$@"\n'
    # A measurement that outlives an upgrade must not report the new release's units as drift.
    files = {path: find_current_shipped_path(f"host/{name}").read_text() for path, name in _SHIPPED.items()}
    return ServiceUnit({LAUNCHER: launcher} | files, enabled=True, running=False)
