"""rtpart's additions to the AppArmor profile that Ubuntu ships for ptp4l. Debian ships none."""

import re
from typing import override

from msgspec import Struct

from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.system.host import System
from partitioner.system.paths import get_shipped_path

PROFILE = "/etc/apparmor.d/usr.sbin.ptp4l"
OVERRIDES = "/etc/apparmor.d/local/usr.sbin.ptp4l"
RULES = "/etc/apparmor.d/local/rtpart-ptp4l"
LOADED_PROFILES = "/sys/kernel/security/apparmor/profiles"
_INCLUDE = b"include if exists <local/rtpart-ptp4l>\n"


class AppArmorSnapshot(Struct, frozen=True):
    has_rules: bool
    has_overrides: bool


class PtpAppArmorKind(Kind[str, AppArmorSnapshot]):
    """`OVERRIDES` belongs to the administrator, so only one line of it is added and removed.

    The kernel does not show a profile's rules. The `ptp-lock` check proves them, because it needs ptp4l's replies.
    """

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system = scope.system
        if not system.exists(PROFILE):
            return CheckResult("ok", "no profile", expected="allowed, or no profile")
        if _has_include(system) and system.read_bytes(RULES) == _read_rules():
            return CheckResult("ok", "allowed")
        message = f"the AppArmor profile {PROFILE} does not include rtpart's rules, so ptp4l cannot reply to pmc"
        return evaluate_findings("denied", [make_error("drift", message, scope.fix_command)])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> AppArmorSnapshot:
        return AppArmorSnapshot(has_rules=system.exists(RULES), has_overrides=system.exists(OVERRIDES))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        if not system.exists(PROFILE):
            return
        system.save_file(RULES, _read_rules())
        if not _has_include(system):
            # At the start, so that a last line without a newline stays as it is.
            system.save_file(OVERRIDES, _INCLUDE + (system.read_bytes(OVERRIDES) or b""))
        _reload_profile(system)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: AppArmorSnapshot) -> None:
        if snapshot.has_rules or not system.exists(RULES):
            return
        remaining = (system.read_bytes(OVERRIDES) or b"").replace(_INCLUDE, b"")
        if remaining or snapshot.has_overrides:
            system.save_file(OVERRIDES, remaining)
        else:
            system.remove_file(OVERRIDES)
        _reload_profile(system)
        system.remove_file(RULES)


def _read_rules() -> bytes:
    return get_shipped_path("guest/system/apparmor-ptp4l").read_bytes()


def _has_include(system: System) -> bool:
    return _INCLUDE in (system.read_bytes(OVERRIDES) or b"").splitlines(keepends=True)


def _reload_profile(system: System) -> None:
    """Reload `PROFILE`, unless the administrator has unloaded it."""
    is_loaded = re.search(r"^(\S*[/.])?ptp4l \(", system.read_text(LOADED_PROFILES) or "", re.MULTILINE)
    if is_loaded and system.exists(PROFILE):
        system.run_command("apparmor_parser", "--replace", "--skip-read-cache", PROFILE)
