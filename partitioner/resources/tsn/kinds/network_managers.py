"""Excluding a port from NetworkManager and systemd-networkd, which would run DHCP on the field network."""

from collections.abc import Callable
from typing import override

from msgspec import Struct

from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, Snapshot, evaluate_findings
from partitioner.resources.common.service import install_files, restore_files, snapshot_files
from partitioner.resources.tsn.settings import UnmanagedPort
from partitioner.system.host import System
from partitioner.system.netdev import get_attribute_path
from partitioner.system.systemd import is_active
from partitioner.system.waiting import wait_until

_RELOAD_TIMEOUT_S = 5
_NM_STATE_UNMANAGED = "10"


class _Manager(Struct, frozen=True):
    unit: str
    path: str
    """The configuration file that excludes a port. It and `text` are templates of `device`."""
    text: str
    reload_command: tuple[str, ...]
    is_managing: Callable[[System, str], bool]


def _is_managed_by_network_manager(system: System, device: str) -> bool:
    state = system.run_command("nmcli", "--get-values", "GENERAL.STATE", "device", "show", device)
    return state.split()[:1] != [_NM_STATE_UNMANAGED]


def _is_managed_by_networkd(system: System, device: str) -> bool:
    state = (
        system.read_text(f"/run/systemd/netif/links/{system.read_text(get_attribute_path(device, 'ifindex'))}") or ""
    )
    return "NETWORK_FILE=" in state and "ADMIN_STATE=unmanaged" not in state


_MANAGERS = (
    _Manager(
        "NetworkManager",
        "/etc/NetworkManager/conf.d/rtpart-{device}.conf",
        "[keyfile]\nunmanaged-devices+=interface-name:={device}\n",
        ("nmcli", "general", "reload", "conf"),
        _is_managed_by_network_manager,
    ),
    _Manager(
        "systemd-networkd",
        "/etc/systemd/network/00-rtpart-{device}.network",
        "[Match]\nName={device}\n\n[Link]\nUnmanaged=yes\n",
        ("networkctl", "reload"),
        _is_managed_by_networkd,
    ),
)


class UnmanagedKind(Kind[UnmanagedPort]):
    """The files are persistent, so that a manager does not claim the port at boot, before the first reconcile."""

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: UnmanagedPort) -> CheckResult:
        device = expected.device
        units = [manager.unit for manager in _find_managers(scope.system, device)]
        findings = (
            make_error(
                "nic-managed",
                f"{unit} manages {device}; {setting.why}",
                f"mark it unmanaged in {unit}, or: {scope.fix_command}",
            )
            for unit in units
        )
        return evaluate_findings(units or "unmanaged", findings, "unmanaged")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: UnmanagedPort) -> Snapshot:
        return snapshot_files(system, (manager.path.format(device=expected.device) for manager in _MANAGERS))

    @override
    def write_value(self, system: System, setting: Setting, expected: UnmanagedPort) -> None:
        device = expected.device
        for manager in _find_managers(system, device):
            install_files(system, {manager.path.format(device=device): manager.text.format(device=device)})
            system.run_command(*manager.reload_command)
        wait_until(lambda: not _find_managers(system, device), _RELOAD_TIMEOUT_S, 0.2)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: UnmanagedPort, snapshot: Snapshot) -> None:
        for manager in _MANAGERS:
            path = manager.path.format(device=expected.device)
            if system.exists(path) and snapshot_files(system, [path])[path] != snapshot[path]:
                restore_files(system, {path: snapshot[path]})
                if is_active(system, manager.unit):
                    system.run_command(*manager.reload_command)


def _find_managers(system: System, device: str) -> list[_Manager]:
    return [manager for manager in _MANAGERS if is_active(system, manager.unit) and manager.is_managing(system, device)]
