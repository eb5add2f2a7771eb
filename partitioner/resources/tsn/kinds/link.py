"""The state and speed of a port's link, and the power management of its PCIe link."""

from typing import override

from msgspec import Struct, field

from partitioner.machine.devices import PCI
from partitioner.machine.pcie import is_aspm_enabled
from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.model.units import format_rate
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.tsn.settings import AspmPolicy, DisabledIpv6, LinkConfig, LinkSpeed
from partitioner.system.host import System
from partitioner.system.netdev import PROMISCUOUS, UP, get_ipv6_switch_path, has_link, read_link

# Enabling a substate also enables L1, so the substates are restored last.
_ASPM_ATTRIBUTES = ("l0s_aspm", "l1_aspm", "l1_1_aspm", "l1_2_aspm", "l1_1_pcipm", "l1_2_pcipm")


class LinkSnapshot(Struct, frozen=True, omit_defaults=True):
    up_flag: int = field(name="up")
    mtu: int
    promiscuous_flag: int | None = field(default=None, name="promiscuous")
    """None if the setting does not change that flag."""


class Ipv6Snapshot(Struct, frozen=True):
    disable_ipv6: str | None
    """None if the kernel runs without IPv6."""


class LinkStateKind(Kind[LinkConfig, LinkSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: LinkConfig) -> CheckResult:
        device, mac, flags = expected.device, expected.mac, _get_link_flags(expected)
        link = read_link(scope.system, device)
        if mac and link.mac != mac:
            subject = f"the MAC address of {device} is not that of the planned port"
            remedy = "reinstall the original adapter, or apply the spec again"
            return evaluate_findings(
                link.mac, [make_mismatch_error("device-identity-changed", subject, mac, link.mac, remedy)], mac
            )
        label, found = _describe_link(flags, expected.mtu), _describe_link(link.flags & flags, link.mtu)
        return evaluate_findings(
            found,
            [] if found == label else [make_mismatch_error("drift", device, label, found, scope.fix_command)],
            label,
        )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: LinkConfig) -> LinkSnapshot:
        link = read_link(system, expected.device)
        return LinkSnapshot(link.flags & UP, link.mtu, link.flags & PROMISCUOUS if expected.promiscuous else None)

    @override
    def write_value(self, system: System, setting: Setting, expected: LinkConfig) -> None:
        system.open_netlink().set_link(
            expected.device, _get_link_flags(expected), _get_link_flags(expected), expected.mtu
        )

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: LinkConfig, snapshot: LinkSnapshot) -> None:
        if has_link(system, device := expected.device):
            mask = UP | (0 if snapshot.promiscuous_flag is None else PROMISCUOUS)
            system.open_netlink().set_link(
                device, snapshot.up_flag | (snapshot.promiscuous_flag or 0), mask, snapshot.mtu
            )


class HostIpv6Kind(Kind[DisabledIpv6, Ipv6Snapshot]):
    """The host's IPv6 is disabled on the port."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: DisabledIpv6) -> CheckResult:
        device = expected.device
        found = "on" if scope.system.read_text(get_ipv6_switch_path(device)) == "0" else "off"
        drift = make_mismatch_error(
            "drift", f"the host's IPv6 on {device}: {setting.why}", "off", found, scope.fix_command
        )
        return evaluate_findings(found, [] if found == "off" else [drift], "off")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: DisabledIpv6) -> Ipv6Snapshot:
        return Ipv6Snapshot(system.read_text(get_ipv6_switch_path(expected.device)))

    @override
    def write_value(self, system: System, setting: Setting, expected: DisabledIpv6) -> None:
        self.restore_snapshot(system, setting, expected, Ipv6Snapshot("1"))

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: DisabledIpv6, snapshot: Ipv6Snapshot
    ) -> None:
        path, value = get_ipv6_switch_path(expected.device), snapshot.disable_ipv6
        if value is not None and system.read_text(path) not in (value, None):
            system.write_attribute(path, value)


class CarrierKind(Kind[LinkSpeed]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: LinkSpeed) -> CheckResult:
        device, speed = expected.device, expected.speed_bps
        link, label = read_link(scope.system, device), format_rate(speed)
        if not link.carrier:
            return evaluate_findings(
                "no link",
                [make_error("link-down", f"{device} has no link", "check the cable and the link partner")],
                label,
            )
        if link.half_duplex:
            message = f"{device} has a half-duplex link, on which collisions delay frames"
            remedy = "enable autonegotiation on the link partner, or replace a hub with a switch"
            return evaluate_findings("half duplex", [make_error("link-half-duplex", message, remedy)], label)
        if link.speed_bps is None:
            return CheckResult("ok", "a link of unknown speed", expected=label)
        found, is_sufficient = format_rate(link.speed_bps), link.speed_bps > speed and not expected.exact
        remedy = f'check the cable and the link partner, or set `speed = "{found}"`'
        drift = make_mismatch_error("link-speed", f"the link of {device}: {setting.why}", label, found, remedy)
        return evaluate_findings(found, [] if is_sufficient or link.speed_bps == speed else [drift], label)


class AspmKind(Kind[AspmPolicy, dict[str, str]]):
    """sysfs exposes ASPM only if the firmware grants control, so the Link Control register is read too."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: AspmPolicy) -> CheckResult:
        system, address = scope.system, expected.address
        active = [
            path.rpartition("/")[2]
            for path, value in _read_aspm_attributes(system, expected.address).items()
            if value != "0"
        ]
        remedy = scope.fix_command
        if not active and is_aspm_enabled(system.read_bytes(f"{PCI}/{address}/config", 256) or b""):
            active = ["on, and controlled by the firmware"]
            remedy = 'disable ASPM for this port in the firmware, or add "aspm" to `optional`'
        drift = make_mismatch_error("nic-power-saving", f"ASPM of {address}: {setting.why}", "off", active, remedy)
        return evaluate_findings(active or "off", [drift] if active else [], "off")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: AspmPolicy) -> dict[str, str]:
        return _read_aspm_attributes(system, expected.address)

    @override
    def write_value(self, system: System, setting: Setting, expected: AspmPolicy) -> None:
        self.restore_snapshot(
            system, setting, expected, dict.fromkeys(_read_aspm_attributes(system, expected.address), "0")
        )

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: AspmPolicy, snapshot: dict[str, str]
    ) -> None:
        for path in _read_aspm_attributes(system, expected.address):
            if path in snapshot and system.read_text(path) != snapshot[path]:
                system.write_attribute(path, snapshot[path])


def _get_link_flags(expected: LinkConfig) -> int:
    return UP | (PROMISCUOUS if expected.promiscuous else 0)


def _describe_link(flags: int, mtu: int) -> str:
    return f"{'up' if flags & UP else 'down'}, MTU {mtu}{', promiscuous' if flags & PROMISCUOUS else ''}"


def _read_aspm_attributes(system: System, address: str) -> dict[str, str]:
    """Return, by path, the ASPM attributes that the kernel exposes for the PCI device at `address`."""
    paths = (f"{PCI}/{address}/link/{name}" for name in _ASPM_ATTRIBUTES)
    return {path: value for path in paths if (value := system.read_text(path)) is not None}
