"""systemd units that rtpart installs, with their files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import TypedDict, override

from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.common.settings import UNITS, ServiceUnit
from partitioner.resources.common.units import get_unit_name
from partitioner.system.host import System
from partitioner.system.systemd import is_active, is_enabled


class FileSnapshot(TypedDict, total=False):
    """The state of one path: a `link`, a file with `text` and `mode`, or `absent`."""

    link: str
    text: str
    mode: int
    absent: list[str]
    """The parent directories that did not exist either."""


ServiceSnapshot = dict[str, FileSnapshot | bool]
"""A `FileSnapshot` for each path, and the flags `enabled` and `active`."""


class Service(Kind[ServiceUnit, ServiceSnapshot]):
    """A unit's files and state are one setting, so that a rollback restarts it with the previous files."""

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: ServiceUnit) -> CheckResult:
        system, unit = scope.system, get_unit_name(setting)
        findings = list(_check_files(scope, expected.files))
        found = ["altered" if findings else "installed"]
        if expected.enabled:
            found.append("enabled" if is_enabled(system, unit) else "disabled")
        if expected.running:
            found.append("running" if is_active(system, unit) else "stopped")
        if "disabled" in found:
            findings.append(
                make_error("autostart-missing", f"{unit} will not start at boot; {setting.why}", scope.fix_command)
            )
        if "stopped" in found:
            remedy = f"see `journalctl -u {unit}`, then: {scope.fix_command}"
            findings.append(make_error("unit-not-running", f"{unit} is not running; {setting.why}", remedy))
        states = {"installed": True, "enabled": expected.enabled, "running": expected.running}
        label = ", ".join(state for state, is_expected in states.items() if is_expected)
        return evaluate_findings(", ".join(found), findings, label)

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: ServiceUnit) -> Iterator[Finding]:
        if not system.exists("/run/systemd/system"):
            yield make_error(
                "systemd-missing", f"{get_unit_name(setting)} needs systemd, which is not running", "boot with systemd"
            )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: ServiceUnit) -> ServiceSnapshot:
        unit = get_unit_name(setting)
        files = snapshot_files(system, expected.files)
        return {**files, "enabled": is_enabled(system, unit), "active": is_active(system, unit)}

    @override
    def write_value(self, system: System, setting: Setting, expected: ServiceUnit) -> None:
        unit = get_unit_name(setting)
        if install_files(system, expected.files):
            _reload_systemd(system, expected.files)
        _set_enabled(system, unit, expected.enabled)
        if expected.running:
            system.run_command("systemctl", "restart", unit)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: ServiceUnit, snapshot: ServiceSnapshot
    ) -> None:
        unit, is_managed = get_unit_name(setting), expected.running
        # systemd finds a unit by its file, so it is stopped and disabled before the files are removed.
        # A unit that keeps failing is inactive between its restarts, and would remain as failed.
        installed = any(path.endswith(f"/{unit}") and system.exists(path) for path in expected.files)
        if is_managed and not snapshot["active"] and (installed or is_active(system, unit)):
            system.run_command("systemctl", "stop", unit)
        if not snapshot["enabled"]:
            _set_enabled(system, unit, False)
        restore_files(system, select_file_snapshots(snapshot))
        _reload_systemd(system, expected.files)
        _reset_failed_units(system, [path for path in expected.files if not system.exists(path)])
        _set_enabled(system, unit, bool(snapshot["enabled"]))
        if is_managed and snapshot["active"]:
            system.run_command("systemctl", "restart", unit)

    @override
    def get_original_files(
        self, setting: Setting, expected: ServiceUnit, snapshot: ServiceSnapshot
    ) -> dict[str, str | None]:
        return {path: original.get("text") for path, original in select_file_snapshots(snapshot).items()}


def select_file_snapshots(snapshot: ServiceSnapshot) -> dict[str, FileSnapshot]:
    return {path: original for path, original in snapshot.items() if not isinstance(original, bool)}


def snapshot_files(system: System, paths: Iterable[str]) -> dict[str, FileSnapshot]:
    """Return the current state of each of `paths`."""
    snapshot: dict[str, FileSnapshot] = {}
    for path in paths:
        if target := system.read_link(path):
            snapshot[path] = {"link": target}
        elif system.exists(path):
            file = system.resolve_path(path)
            # Latin-1 preserves arbitrary bytes in JSON.
            snapshot[path] = {"text": file.read_bytes().decode("latin-1"), "mode": file.stat().st_mode & 0o7777}
        else:
            snapshot[path] = {
                "absent": [str(parent) for parent in PurePosixPath(path).parents if not system.exists(str(parent))]
            }
    return snapshot


def install_files(system: System, files: Mapping[str, str]) -> bool:
    """Write each of `files` whose content differs, and return whether any did."""
    stale = [path for path, text in files.items() if not _has_content(system, path, text)]
    for path in stale:
        system.save_file(path, files[path].encode(), 0o755 if files[path].startswith("#!") else 0o644)
    return bool(stale)


def restore_files(system: System, snapshot: dict[str, FileSnapshot]) -> None:
    for path, original in reversed(snapshot.items()):
        if "absent" in original:
            if system.exists(path):
                system.remove_file(path)
            for directory in original["absent"]:
                # Another program may have created a file in it.
                with suppress(OSError):
                    system.resolve_path(directory).rmdir()
        elif snapshot_files(system, [path])[path] == original:
            continue
        elif "link" in original:
            system.remove_file(path)
            system.resolve_path(path).symlink_to(original["link"])
        else:
            system.save_file(path, original["text"].encode("latin-1"), original["mode"])


def _has_content(system: System, path: str, text: str) -> bool:
    is_executable = not text.startswith("#!") or os.access(system.resolve_path(path), os.X_OK)
    return is_executable and system.read_bytes(path) == text.encode()


def _check_files(scope: Scope, files: Mapping[str, str]) -> Iterator[Finding]:
    for path, text in files.items():
        if not _has_content(scope.system, path, text):
            yield make_error(
                "drift", f"{path} {'was changed' if scope.system.exists(path) else 'is missing'}", scope.fix_command
            )


def _reload_systemd(system: System, paths: Iterable[str]) -> None:
    """Run daemon-reload only if systemd has already loaded a unit in `paths`. It reads the others on first use."""
    units = [name.removesuffix(".d") for name in _get_unit_patterns(paths)]
    if units and system.run_command("systemctl", "list-units", "--all", "--no-legend", *units).strip():
        system.run_command("systemctl", "daemon-reload")


def _reset_failed_units(system: System, removed_paths: Iterable[str]) -> None:
    """systemd keeps a failed unit after its file is removed, and reports the system as `degraded` until a reset."""
    if patterns := [name for name in _get_unit_patterns(removed_paths) if not name.endswith(".d")]:
        listing = system.run_command("systemctl", "list-units", "--state=failed", "--plain", "--no-legend", *patterns)
        if failed_units := re.findall(r"^\s*(\S+) +\S+ +failed\b", listing, re.MULTILINE):
            system.run_command("systemctl", "reset-failed", *failed_units)


def _get_unit_patterns(paths: Iterable[str]) -> list[str]:
    """Return the name of each unit or drop-in directory in `paths`. A template's name matches all its instances."""
    names = (path.removeprefix(f"{UNITS}/").partition("/")[0] for path in paths if path.startswith(f"{UNITS}/"))
    return [name.replace("@.", "@*.") for name in names]


def _set_enabled(system: System, unit: str, enabled: bool) -> None:
    if is_enabled(system, unit) != enabled:
        # The link matters only at boot. Creating it through the daemon would mark every unit as needing a reload.
        system.run_command("systemctl", "enable" if enabled else "disable", "--root=/", unit)
