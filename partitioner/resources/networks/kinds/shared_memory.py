"""Memory that VMs share."""

import os
import stat
from typing import override

from msgspec import Struct, field

from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.networks.settings import SharedRegion
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor, read_qemu_pid


class RegionSnapshot(Struct, frozen=True):
    size_bytes: int | None = field(name="bytes")
    """None if the file did not exist."""


class SharedMemoryKind(Kind[SharedRegion, RegionSnapshot]):
    """rtpart creates the file, because QEMU would create a world-readable one, or use any user's existing file."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: SharedRegion) -> CheckResult:
        system, path = scope.system, expected.path
        expected_file = {
            "bytes": expected.size_bytes,
            "owner": connect_hypervisor(system).get_qemu_user()[0],
            "mode": "-rw-------",
        }
        found = None
        if system.exists(path):
            status = system.resolve_path(path).lstat()
            found = {"bytes": status.st_size, "owner": status.st_uid, "mode": stat.filemode(status.st_mode)}
        findings = (
            [make_mismatch_error("drift", f"the shared memory {path}", expected_file, found, scope.fix_command)]
            if found != expected_file
            else []
        )
        for vm in expected.vms:
            if (pid := read_qemu_pid(system, vm)) and f"{path} (deleted)" in (
                system.read_text(f"/proc/{pid}/maps") or ""
            ):
                message = f"{path} was removed while {vm} ran, so a VM that starts later does not share its memory"
                findings.append(make_error("shmem-detached", message, f"rtpart down {vm} && rtpart up"))
        return evaluate_findings(found, findings, expected_file)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: SharedRegion) -> RegionSnapshot:
        path = expected.path
        return RegionSnapshot(system.resolve_path(path).lstat().st_size if system.exists(path) else None)

    @override
    def write_value(self, system: System, setting: Setting, expected: SharedRegion) -> None:
        self.restore_snapshot(system, setting, expected, RegionSnapshot(expected.size_bytes))

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: SharedRegion, snapshot: RegionSnapshot
    ) -> None:
        path, (user, group) = system.resolve_path(expected.path), connect_hypervisor(system).get_qemu_user()
        if system.exists(expected.path):
            status = path.lstat()
            # Running VMs may have it mapped, so a file with the expected size and owner is fixed in place.
            if stat.S_ISREG(status.st_mode) and (status.st_size, status.st_uid) == (snapshot.size_bytes, user):
                path.chmod(0o600)
                return
            path.unlink()
        if snapshot.size_bytes:
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                os.fchown(file.fileno(), user, group)
                os.posix_fallocate(file.fileno(), 0, snapshot.size_bytes)
