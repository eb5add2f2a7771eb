"""The prerequisites of the next boot. Running VMs do not depend on them, so only this check detects their loss."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import override

import msgspec

import partitioner
from partitioner.model.finding import CannotRun, Finding, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.common.settings import UNITS
from partitioner.resources.services.plan.protection import LIBVIRT_DAEMONS
from partitioner.system.host import System
from partitioner.system.installation import build_python_command, is_packaged
lazy from partitioner.images import guest_image

_UNIT_DIRECTORIES = (UNITS, "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system")
_CODE: FindingCode = "autostart-missing"


class NextBoot(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        findings = [*_check_libvirt(scope.system), *_check_guest_image(scope), *_check_python(scope)]
        return evaluate_findings("blocked" if findings else expected, findings)


def _check_libvirt(system: System) -> Iterator[Finding]:
    """One hypervisor daemon is sufficient. QEMU also needs virtlogd."""
    installed = [name for name in LIBVIRT_DAEMONS if _is_installed(system, f"{name}.service")]
    findings = [_check_daemon(system, name) for name in installed]
    if all(findings):
        yield from filter(None, findings)
    yield from (
        _make_masked_error(unit) for unit in ("virtlogd.service", "virtlogd.socket") if _is_masked(system, unit)
    )


def _check_daemon(system: System, name: str) -> Finding | None:
    service, socket = f"{name}.service", f"{name}.socket"
    if _is_masked(system, service):
        return _make_masked_error(service)
    if _is_started_at_boot(system, service):
        return None
    if _is_masked(system, socket):
        return _make_masked_error(socket)
    if _is_started_at_boot(system, socket):
        return None
    message = f"{service} and {socket} are disabled, so the next boot starts no VM"
    return make_error(_CODE, message, f"systemctl enable {service} {socket}")


def _make_masked_error(unit: str) -> Finding:
    return make_error(_CODE, f"{unit} is masked, so the next boot starts no VM", f"systemctl unmask {unit}")


def _is_installed(system: System, unit: str) -> bool:
    return any(system.exists(f"{directory}/{unit}") for directory in _UNIT_DIRECTORIES)


def _is_masked(system: System, unit: str) -> bool:
    """systemd treats an empty unit file like a link to /dev/null. A mask in /run does not survive the reboot."""
    return system.read_bytes(f"{UNITS}/{unit}", 1) == b""


def _is_started_at_boot(system: System, unit: str) -> bool:
    dependencies = re.findall(
        r"^(?:Wants|Requires)=(.*)", system.read_text(f"{UNITS}/rtpart.service") or "", re.MULTILINE
    )
    return unit in " ".join(dependencies).split() or any(
        system.exists(f"{directory}/{target}.target.wants/{unit}")
        for directory in _UNIT_DIRECTORIES
        for target in ("multi-user", "sockets")
    )


def _check_guest_image(scope: Scope) -> Iterator[Finding]:
    if any(vm.builtin for vm in scope.plan.vms.values()):
        try:
            guest_image.require_guest_image(scope.system)
        except CannotRun as failure:
            yield from failure.findings


def _check_python(scope: Scope) -> Iterator[Finding]:
    """The `start-up` setting verifies that the launcher names this installation, which a running monitor outlives."""
    remedy = (
        f"install rtpart's Debian package, or an environment on a persistent file system, then run: {scope.fix_command}"
    )
    paths = [interpreter := build_python_command()[1][0]]
    # After a package upgrade the next boot uses the new release, not the modules of this process.
    if not is_packaged() or Path(interpreter).resolve().is_relative_to(sys.prefix):
        paths += (str(Path(partitioner.__file__).with_name("__main__.py")), msgspec.__file__)
    for path in paths:
        if not os.path.isfile(path):
            yield make_error(_CODE, f"{path} is missing, so the next boot cannot run rtpart", remedy)
        elif mount_point := _find_tmpfs(scope.system, path) or _find_tmpfs(scope.system, os.path.realpath(path)):
            yield make_error(
                _CODE, f"rtpart is installed on the tmpfs {mount_point}, which the next boot empties", remedy
            )


def _find_tmpfs(system: System, path: str) -> str | None:
    """Return the mount point of `path` if it is a tmpfs. A root file system in memory is rebuilt by each boot."""
    mounts = (line.split() for line in (system.read_text("/proc/mounts") or "").splitlines())
    types = {fields[1]: fields[2] for fields in mounts if Path(path).is_relative_to(fields[1])}
    mount_point = max(types, key=len, default="/")
    return mount_point if mount_point != "/" and types[mount_point] in ("tmpfs", "ramfs") else None
