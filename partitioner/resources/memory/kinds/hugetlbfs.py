"""A hugetlbfs mount for one page size. libvirt reads the mount table only when its daemon starts."""

from typing import override

from msgspec import Struct

from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.model.units import KIB, MIB, format_size
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.memory.settings import HugetlbfsMount
from partitioner.system.host import System
from partitioner.system.systemd import is_active
from partitioner.system.vms.hypervisor import connect_hypervisor


class MountSnapshot(Struct, frozen=True):
    mounted: bool


class Hugetlbfs(Kind[HugetlbfsMount, MountSnapshot]):
    """Any mount that libvirt uses is accepted. systemd provides one for the default page size."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: HugetlbfsMount) -> CheckResult:
        system, page_bytes = scope.system, expected.page_bytes
        is_known = connect_hypervisor(system).has_hugetlbfs(page_bytes)
        # libvirt does not notice an unmount.
        if is_known is None or (is_known and _list_mounts(system, page_bytes)):
            return evaluate_findings("known to libvirt", (), "known to libvirt")
        message = f"libvirt knows no hugetlbfs mount for {format_size(page_bytes)} pages"
        remedy = f"remove `hugetlbfs_mount` from /etc/libvirt/qemu.conf if it is set, then: {scope.fix_command}"
        return evaluate_findings(
            "unknown to libvirt", [make_error("hugepages-unavailable", message, remedy)], "known to libvirt"
        )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: HugetlbfsMount) -> MountSnapshot:
        return MountSnapshot(_is_mounted(system, expected))

    @override
    def write_value(self, system: System, setting: Setting, expected: HugetlbfsMount) -> None:
        page_bytes, path = expected.page_bytes, _get_mount_point(expected)
        if not _list_mounts(system, page_bytes):
            system.resolve_path(path).mkdir(exist_ok=True)
            system.run_command(
                "mount", "-t", "hugetlbfs", "-o", f"nosuid,nodev,pagesize={page_bytes}", "hugetlbfs", path
            )
        _restart_libvirt(system)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: HugetlbfsMount, snapshot: MountSnapshot
    ) -> None:
        is_mounted, path = _is_mounted(system, expected), _get_mount_point(expected)
        if snapshot.mounted and not is_mounted:
            self.write_value(system, setting, expected)
        elif is_mounted and not snapshot.mounted:
            system.run_command("umount", "--lazy", path)
            system.resolve_path(path).rmdir()
            _restart_libvirt(system)


def _get_mount_point(expected: HugetlbfsMount) -> str:
    return f"/dev/rtpart-hugepages-{expected.page_bytes // KIB}kB"


def _is_mounted(system: System, expected: HugetlbfsMount) -> bool:
    return _get_mount_point(expected) in _list_mounts(system, expected.page_bytes)


def _list_mounts(system: System, page_bytes: int) -> list[str]:
    mounts = (line.split() for line in (system.read_text("/proc/self/mounts") or "").splitlines())
    # The kernel prints the size in MiB, from 2M to 1024M.
    option = f"pagesize={page_bytes // MIB}M"
    return [fields[1] for fields in mounts if fields[2] == "hugetlbfs" and option in fields[3].split(",")]


def _restart_libvirt(system: System) -> None:
    """Running VMs are not affected."""
    for daemon in ("libvirtd.service", "virtqemud.service"):
        if is_active(system, daemon):
            system.run_command("systemctl", "restart", daemon)
