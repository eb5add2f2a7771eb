"""libvirt's networks, and the VMs' interfaces on them."""

import socket
from collections.abc import Iterator
from ipaddress import IPv4Network
from typing import Any, override

from lxml import etree
from msgspec import Struct

from partitioner.machine.devices import read_nics
from partitioner.machine.sysfs import NET
from partitioner.model.claims import list_claim_ids
from partitioner.model.claims.devices import format_pci_address
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.model.xml import MARK, Element, get_attribute, parse_domain
from partitioner.resources.common.domains import list_host_uses
from partitioner.resources.common.files import FileValue
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.networks.settings import NetworkAttachment
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor, read_qemu_pid


class NetworkSnapshot(Struct, frozen=True):
    xml: str | None
    active: bool


class NetworkKind(Kind[str, NetworkSnapshot]):
    """A managed libvirt network. It has no autostart: `up` starts it before the VMs."""

    writes = True
    survives_reboot = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        planned = _parse_network(expected)
        name, label = planned["name"], f"definition {planned['digest']}"
        xml, active = connect_hypervisor(scope.system).get_network(name)
        if xml is None or not active:
            return evaluate_findings(
                "not running",
                [make_error("drift", f"libvirt's network {name} is not running", scope.fix_command)],
                label,
            )
        findings = [
            make_mismatch_error(
                "drift",
                f"the network {name} differs in its {property_name}",
                planned[property_name],
                found,
                scope.fix_command,
            )
            for property_name, found in _parse_network(xml).items()
            if found != planned[property_name]
        ]
        if _is_host_reachable(scope.system, planned):
            findings.append(
                make_error(
                    "drift", f"the host is reachable from the private network {name}: rp_filter is 0", scope.fix_command
                )
            )
        return evaluate_findings("another definition" if findings else label, findings, label)

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: str) -> Iterator[Finding]:
        planned = _parse_network(expected)
        name, bridge = planned["name"], planned["bridge"]
        xml, _ = connect_hypervisor(system).get_network(name)
        if not _parse_network(xml)["digest"] if xml else system.exists(f"{NET}/{bridge}"):
            message = f"the host has a network {name if xml else bridge} that rtpart did not create"
            yield make_error("network-exists", message, "rename the [network.NAME] table in the spec")
        if planned["address"]:
            subnet = IPv4Network(f"{planned['address']}/{planned['prefix']}", strict=False)
            for interface, routed in _read_routes(system):
                # A VPN's two /1 routes are equivalent to a default route.
                if not interface.startswith("rtn-") and routed.prefixlen > 1 and routed.overlaps(subnet):
                    message = f"{name} would use {subnet}, and the host reaches {routed} through {interface}"
                    yield make_error("subnet-in-use", message, "choose another `address`")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> NetworkSnapshot:
        xml, active = connect_hypervisor(system).get_network(_parse_network(expected)["name"])
        return NetworkSnapshot(xml, active)

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        self.restore_snapshot(system, setting, expected, NetworkSnapshot(expected, active=True))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: NetworkSnapshot) -> None:
        libvirt, name = connect_hypervisor(system), _parse_network(expected)["name"]
        current, _ = libvirt.get_network(name)
        if current and not _parse_network(current)["digest"]:
            return
        original = _parse_network(snapshot.xml) if snapshot.xml else None
        if current and _parse_network(current) != original:
            libvirt.remove_network(name)
        if snapshot.xml and original:
            libvirt.provide_network(name, snapshot.xml, snapshot.active)
            if _is_host_reachable(system, original):
                system.write_attribute(_get_rp_filter_path(original), "1")


class IpForwardingKind(FileValue):
    """libvirt enables IP forwarding for a NAT network, and never disables it."""

    batched = False

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: dict[str, str]) -> None:
        """It stays enabled while an unmanaged libvirt network needs it."""
        if all(_parse_network(xml)["digest"] for xml in connect_hypervisor(system).list_forwarding_networks()):
            super().restore_snapshot(system, setting, expected, snapshot)


class AttachmentKind(Kind[NetworkAttachment]):
    """A recreated bridge loses its VMs' tap devices, which libvirt's XML does not show."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: NetworkAttachment) -> CheckResult:
        system, vm, bridge = scope.system, setting.vm, expected.bridge
        assert vm
        findings = list(self.check_preconditions(system, setting, expected))
        xml = connect_hypervisor(system).get_live_xml(vm) if read_qemu_pid(system, vm) else None
        if xml is None:
            return evaluate_findings("not started", findings)
        tap = get_attribute(parse_domain(xml), f"devices/interface/mac[@address='{expected.mac}']/../target", "dev")
        if not findings and not system.exists(f"{NET}/{bridge}/brif/{tap}"):
            remedy = f"ip link set {tap} master {bridge}" if tap else f"rtpart down {vm} && rtpart up"
            findings.append(make_error("network-detached", f"{vm} is not on {bridge}", remedy))
        return evaluate_findings("detached" if findings else f"{tap} on {bridge}", findings)

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: NetworkAttachment) -> Iterator[Finding]:
        bridge = expected.bridge
        if expected.network_digest is None and not system.exists(f"{NET}/{bridge}/bridge"):
            message = f"{setting.vm} needs the bridge {bridge}, which does not exist"
            yield make_error(
                "bridge-missing", message, f'create {bridge} in the host network configuration, or set `mode = "nat"`'
            )


def check_port_pools(system: System, name: str, domain: Element) -> Iterator[Finding]:
    """A libvirt network in `passthrough` or `hostdev` mode assigns one of its ports to the guest."""
    for network in list_claim_ids(domain, "network"):
        root = etree.fromstring(connect_hypervisor(system).get_network(network)[0] or "<network/>")
        names = [port.get("dev") for port in root.findall("forward[@mode='passthrough']/interface")]
        addresses = list(filter(None, map(format_pci_address, root.findall("forward[@mode='hostdev']/address"))))
        for nic in read_nics(system, ()) if names or addresses else ():
            if (nic.name in names or nic.pci_address in addresses) and (uses := list_host_uses(nic, domain)):
                message = f"the libvirt network {network} can assign {name} {nic.name}, which {' and '.join(uses)}"
                yield make_error("nic-is-management", message, f"remove that port with `virsh net-edit {network}`")


def _parse_network(xml: str) -> dict[str, Any]:
    network = etree.fromstring(xml)
    return {
        "name": network.findtext("name"),
        "digest": get_attribute(network, MARK, "digest"),
        "bridge": get_attribute(network, "bridge", "name"),
        "forwarding": None if network.find("forward") is None else get_attribute(network, "forward", "mode"),
        "address": get_attribute(network, "ip", "address"),
        "prefix": get_attribute(network, "ip", "prefix"),
        "leases": sorted(f"{host.get('mac')} {host.get('ip')}" for host in network.findall("ip/dhcp/host")),
    }


def _get_rp_filter_path(network: dict[str, Any]) -> str:
    return f"/proc/sys/net/ipv4/conf/{network['bridge']}/rp_filter"


def _is_host_reachable(system: System, network: dict[str, Any]) -> bool:
    """Linux accepts packets for all its addresses on a bridge without one, unless `rp_filter` is set there."""
    return not network["address"] and system.read_text(_get_rp_filter_path(network)) == "0"


def _read_routes(system: System) -> Iterator[tuple[str, IPv4Network]]:
    for line in (system.read_text("/proc/net/route") or "").splitlines()[1:]:
        fields = line.split()
        destination, mask = (socket.ntohl(int(fields[index], 16)) for index in (1, 7))
        yield fields[0], IPv4Network((destination, mask.bit_count()), strict=False)
