"""The `[network.NAME]` and `[shmem.NAME]` tables."""

from ipaddress import IPv4Interface

from partitioner.model.units import MIB, format_size, parse_size
from partitioner.spec.table import Table
from partitioner.spec.types import Network, SharedMemory

_REQUIRED_KEYS = frozendict({"private": None, "host": "address", "nat": "address", "bridge": "bridge"})
_EXAMPLES = frozendict({"address": "192.168.77.1/24", "bridge": "br0"})


def read_networks(top: Table) -> dict[str, Network]:
    networks: dict[str, Network] = {}
    for name, table in top.get_tables("network").items():
        mode = table.data.get("mode", "private")
        for key, example in _EXAMPLES.items():
            if key == _REQUIRED_KEYS[mode] and key not in table.data:
                table.refuse_key("mode", f"a {mode} network needs `{key}`", f'add `{key} = "{example}"`')
            elif key != _REQUIRED_KEYS[mode] and key in table.data:
                table.refuse_key(key, f"a {mode} network has no `{key}`", f"remove `{key}`, or change `mode`")
        vms = _read_members(top, table)
        address = _read_address(table, len(vms))
        for other, earlier in networks.items():
            if address and earlier.address and address.network.overlaps(earlier.address.network):
                table.refuse_key("address", f"it overlaps network.{other}", "choose another subnet")
        networks[name] = Network(vms, mode, address, table.data.get("bridge"))
    return networks


def read_shared_memory(top: Table) -> dict[str, SharedMemory]:
    regions = {}
    for name, table in top.get_tables("shmem").items():
        size = table.parse_value("size", parse_size)
        if size is not None and (size < MIB or size.bit_count() != 1):
            valid_size = format_size(max(MIB, 1 << size.bit_length()))
            table.refuse_key(
                "size",
                f"{format_size(size)} is not a power of two of at least 1 MiB, as a PCI BAR requires",
                f'write "{valid_size}"',
            )
        regions[name] = SharedMemory(_read_members(top, table), size or MIB)
    return regions


def _read_members(top: Table, table: Table) -> tuple[str, ...]:
    table.check_vms("vms", top.data["vm"])
    return tuple(table.data["vms"])


def _read_address(table: Table, guest_count: int) -> IPv4Interface | None:
    address = table.parse_value("address", lambda text: IPv4Interface(text.strip()))
    if address is None:
        return None
    subnet = address.network
    if not int(subnet.network_address) < int(address.ip) < int(subnet.broadcast_address) - guest_count:
        reason = f"{address} is not a host address that is followed by {guest_count} free addresses"
    elif address.is_loopback or address.is_multicast or address.is_reserved or subnet.prefixlen < 16:
        reason = f"libvirt cannot serve {subnet}"
    else:
        return address
    table.refuse_key("address", reason, f'write it like "{_EXAMPLES["address"]}"')
    return None
