"""Observed configuration of the host's services that would disturb a running partition."""

import re
from collections.abc import Iterator
from typing import override

from partitioner.machine.managers import COMPETING_MANAGERS
from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.system.host import System
from partitioner.system.systemd import is_active
lazy from partitioner.resources.kernel.plan.boot import make_competing_manager_error

SLEEP_DROP_IN = "/etc/systemd/sleep.conf.d/zz-rtpart.conf"
_CONFIGURATION_DIRECTORIES = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
_SLEEP_KEYS = ("AllowSuspend", "AllowHibernation", "AllowSuspendThenHibernate", "AllowHybridSleep")
_SYSTEMD_FALSE = ("no", "n", "false", "f", "off", "0")


class CompetingManagers(Kind[str]):
    """D-Bus can start a disabled service at any time, so the check during planning is not sufficient."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        active_units = [unit for unit in COMPETING_MANAGERS if is_active(scope.system, unit)]
        return evaluate_findings(active_units or expected, map(make_competing_manager_error, active_units))


class SleepDisabled(Kind[str]):
    """The effective sleep.conf. The start-up setting installs the drop-in, and a later one could override it."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        sources = dict.fromkeys(_SLEEP_KEYS, "")
        for path, key, value in _read_sleep_assignments(scope.system):
            if value.lower() in _SYSTEMD_FALSE:
                sources.pop(key, None)
            else:
                sources[key] = path
        findings = [
            make_error(
                "sleep-allowed",
                f"{key} is enabled{f' by {path}' if path else ''}; {setting.why}",
                f"remove {key} from {path}" if path and scope.system.exists(SLEEP_DROP_IN) else scope.fix_command,
            )
            for key, path in sources.items()
        ]
        return evaluate_findings(list(sources) or expected, findings)


def _read_sleep_assignments(system: System) -> Iterator[tuple[str, str, str]]:
    """Yield the path, key and value of each assignment in the drop-ins, in the order that systemd applies them."""
    # A file in a later directory hides one of the same name in an earlier directory.
    paths = {
        name: f"{directory}/sleep.conf.d/{name}"
        for directory in _CONFIGURATION_DIRECTORIES
        for name in system.list_directory(f"{directory}/sleep.conf.d")
        if name.endswith(".conf")
    }
    pattern = re.compile(rf"^[ \t]*({'|'.join(_SLEEP_KEYS)})[ \t]*=[ \t]*(\S*)", re.MULTILINE)
    for _, path in sorted(paths.items()):
        yield from ((path, key, value) for key, value in pattern.findall(system.read_text(path) or ""))
