"""Network ports, PCI devices and IOMMU groups."""

import posixpath
import re
from collections.abc import Container, Iterator

from msgspec.structs import replace

from partitioner.machine.facts import Nic, PciDevice
from partitioner.machine.routes import read_routes
from partitioner.machine.sysfs import NET
from partitioner.model.tsn import TAP_PREFIX
from partitioner.system.host import System

MAC = "[0-9a-f]{2}(:[0-9a-f]{2}){5}"
PCI = "/sys/bus/pci/devices"
_PLATFORM = "/sys/bus/platform/devices"
_GROUPS = "/sys/kernel/iommu_groups"
# A virtio port is its PCI parent. A USB port is not: that parent is the controller of every USB device.
_PCI_FUNCTION = re.compile(r"(.*/([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]))(?:/virtio\d+)?")


def read_nics(system: System, nodes: Container[int]) -> tuple[Nic, ...]:
    """Return the interfaces that have a device, which excludes bridges, bonds and VLANs."""
    routes = read_routes(system)
    return tuple(
        _add_host_uses(system, nic, routes)
        for name in system.list_directory(NET)
        if (nic := _read_nic(system, name, nodes))
    )


def read_pci(system: System) -> tuple[PciDevice, ...]:
    return tuple(read_pci_device(system, address) for address in system.list_directory(PCI))


def read_pci_device(system: System, address: str) -> PciDevice:
    directory = _resolve_link(system, f"{PCI}/{address}") or f"{PCI}/{address}"
    code = system.read_int(f"{directory}/class", 16)
    return PciDevice(address, _read_pci_id(system, directory), None if code is None else f"{code >> 8:04x}")


def read_iommu_groups(system: System) -> dict[int, tuple[str, ...]] | None:
    """Return the PCI addresses by IOMMU group: empty if the IOMMU is disabled, and None if that is unknown."""
    if not system.exists(_GROUPS):
        return None
    return {
        group: tuple(system.list_directory(f"{_GROUPS}/{group}/devices")) for group in system.list_numbered(_GROUPS)
    }


def has_timed_gpio(system: System) -> bool:
    """Return whether a Timed-GPIO PPS generator exists. Other generators, such as the kernel's dummy, do not count."""
    drivers = (
        f"{_PLATFORM}/{name}/driver" for name in system.list_directory(_PLATFORM) if re.match("INTC102[1-4]:", name)
    )
    return bool(system.list_directory("/sys/class/pps-gen")) and any(map(system.exists, drivers))


def _read_nic(system: System, name: str, nodes: Container[int]) -> Nic | None:
    port = _find_interface_directory(system, name)
    device = _resolve_link(system, f"{port}/device") or port.removesuffix(f"/net/{name}")
    if device in ("/sys/class", "/sys/devices/virtual", port):
        return None
    driver = _read_link_name(system, f"{device}/driver")
    tx_queues = len(system.list_numbered(f"{port}/queues", "tx-")) or None
    ptp_clock = next(iter(system.list_numbered(f"{device}/ptp", "ptp")), None)
    pci = _PCI_FUNCTION.fullmatch(device)
    if not pci:
        return Nic(name, driver, tx_queues=tx_queues, ptp_clock=ptp_clock)
    function, address = pci.groups()
    node = system.read_int(f"{function}/numa_node")
    group = _read_link_name(system, f"{function}/iommu_group") or ""
    return Nic(
        name,
        driver,
        pci_address=address,
        pci_id=_read_pci_id(system, function),
        node=node if node is not None and node in nodes else None,
        iommu_group=int(group) if group.isdecimal() else None,
        tx_queues=tx_queues,
        ptp_clock=ptp_clock,
    )


def _read_pci_id(system: System, directory: str) -> str | None:
    vendor, product = (system.read_int(f"{directory}/{part}", 16) for part in ("vendor", "device"))
    return None if vendor is None or product is None else f"{vendor:04x}:{product:04x}"


def _add_host_uses(system: System, nic: Nic, routes: dict[str, bool]) -> Nic:
    port, uppers = _find_interface_directory(system, nic.name), sorted(set(_list_upper_interfaces(system, nic.name)))
    routed = [routes[name] for name in (nic.name, *uppers) if name in routes]
    uses = [f"is under {', '.join(uppers)}"] if uppers else []
    if routed:
        uses.append("carries the host's default route" if any(routed) else "carries a network of the host's")
    mac = system.read_text(f"{port}/address") or ""
    return replace(
        nic,
        mac=mac if re.fullmatch(MAC, mac) else None,
        master=_read_link_name(system, f"{port}/master"),
        uses=tuple(uses),
        default_route=any(routed),
    )


def _list_upper_interfaces(system: System, name: str) -> Iterator[str]:
    """Yield the interfaces stacked on `name`, except the macvtaps of managed VMs."""
    for entry in system.list_directory(_find_interface_directory(system, name)):
        if entry.startswith("upper_") and not (upper := entry.removeprefix("upper_")).startswith(TAP_PREFIX):
            yield upper
            yield from _list_upper_interfaces(system, upper)


def _find_interface_directory(system: System, name: str) -> str:
    return _resolve_link(system, f"{NET}/{name}") or f"{NET}/{name}"


def _resolve_link(system: System, path: str) -> str | None:
    """Resolve `path` textually, since a link in a capture may dangle or point into the machine that reads it."""
    target = system.read_link(path)
    return target and posixpath.normpath(posixpath.join(posixpath.dirname(path), target))


def _read_link_name(system: System, path: str) -> str | None:
    return posixpath.basename(system.read_link(path) or "") or None
