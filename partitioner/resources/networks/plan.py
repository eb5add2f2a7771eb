"""Networks and shared memory between the VMs of one machine."""

from lxml import etree

from partitioner.model.codec import compute_digest
from partitioner.model.units import MIB
from partitioner.model.xml import RTPART_NAMESPACE, Element, add_element, format_domain, make_element
from partitioner.resources.common.addresses import derive_mac_address
from partitioner.resources.common.layout import Device, Layout, Planned
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.networks.settings import IP_FORWARDING, NETWORK, NetworkAttachment, SharedRegion
from partitioner.spec.types import Network

_PURPOSES = frozendict(
    {
        "private": "connects its VMs only to each other",
        "host": "connects its VMs to each other and to the host",
        "nat": "connects its VMs to the host, and to its networks through NAT",
    }
)


def plan_links(layout: Layout) -> Planned:
    if any(network.mode == "nat" for network in layout.spec.networks.values()):
        reason = "a NAT network needs it; libvirt would enable it too, and never restore it"
        yield make_scalar_setting(IP_FORWARDING, "/proc/sys/net/ipv4/ip_forward", "1", reason, "network")
    for name, network in layout.spec.networks.items():
        yield from _plan_network(layout, name, network)
    for name, region in layout.spec.shared_memory.items():
        value = SharedRegion(f"/dev/shm/rtpart-{name}", region.size_bytes, list(region.vms))
        yield make_setting(value, f"shmem:{name}", "memory that only these VMs and root can open", "device")
        for vm in region.vms:
            device = make_element("shmem", name=f"rtpart-{name}")
            add_element(device, "model", type="ivshmem-plain")
            add_element(device, "size", region.size_bytes // MIB, unit="M")
            yield Device(vm, device, f"shmem[@name='rtpart-{name}']")


def _plan_network(layout: Layout, name: str, network: Network) -> Planned:
    bridge = network.bridge or f"rtn-{name}"
    macs = {vm: derive_mac_address(layout.machine, vm, f"network {name}") for vm in network.vms}
    leases = (
        {vm: str(network.address.ip + offset) for offset, vm in enumerate(network.vms, 1)} if network.address else {}
    )
    if network.mode != "bridge":
        definition = _format_network_xml(
            layout, name, network, bridge, {macs[vm]: lease for vm, lease in leases.items()}
        )
        yield make_scalar_setting(
            NETWORK, f"network:{name}", definition, f"{bridge} {_PURPOSES[network.mode]}", "network"
        )
    for vm, mac in macs.items():
        interface = make_element("interface", type="bridge" if network.bridge else "network")
        add_element(interface, "mac", address=mac)
        add_element(interface, "source", **({"bridge": bridge} if network.bridge else {"network": f"rtpart-{name}"}))
        add_element(interface, "model", type="e1000e" if layout.spec.vms[vm].hardware.windows else "virtio")
        add_element(interface, "rom", enabled="no")
        yield Device(vm, interface, f"interface/source[@network='rtpart-{name}']/..")
        value = NetworkAttachment(bridge, mac, leases.get(vm), None if network.bridge else compute_digest(definition))
        yield make_setting(
            value, f"network:{name}:{vm}", f"{vm} is attached to {bridge}", "network", phase="vm-started", vm=vm
        )


def _format_network_xml(layout: Layout, name: str, network: Network, bridge: str, leases: dict[str, str]) -> str:
    root: Element = make_element("network")
    add_element(root, "name", f"rtpart-{name}")
    mark = etree.SubElement(
        add_element(root, "metadata"), f"{{{RTPART_NAMESPACE}}}partition", nsmap={"rtpart": RTPART_NAMESPACE}
    )
    if network.mode == "nat":
        add_element(root, "forward", mode="nat")
    add_element(root, "bridge", name=bridge, stp="off", delay=0)
    # Windows identifies a network, and so selects its firewall profile, by this address.
    add_element(root, "mac", address=derive_mac_address(layout.machine, "", f"network {name}"))
    if network.address:
        dhcp = add_element(
            add_element(root, "ip", address=network.address.ip, prefix=network.address.network.prefixlen), "dhcp"
        )
        for mac, lease in leases.items():
            add_element(dhcp, "host", mac=mac, ip=lease)
    mark.set("digest", compute_digest(format_domain(root)))
    return format_domain(root)
