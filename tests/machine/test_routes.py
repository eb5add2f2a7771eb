import pytest

from partitioner.machine.devices import read_nics
from partitioner.system.host import System
from tests.support.machines import write_tree
from tests.support.ports import make_port_machine

HEADER = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"


def probe_port(root, uppers=(), v4="", v6=""):
    system = System(write_tree(make_port_machine(), root))
    for lower, upper in zip(("enp3s0", *uppers), uppers, strict=False):
        system.save_file(f"/sys/class/net/{lower}/upper_{upper}", b"")
    system.save_file("/proc/net/route", (HEADER + v4).encode())
    system.save_file("/proc/net/ipv6_route", v6.encode())
    return read_nics(system, {0})[0]


def format_v4_route(name, destination, mask):
    return f"{name} {destination} 00000000 0001 0 0 0 {mask} 0 0 0\n"


def format_v6_route(name, destination, length):
    return f"{destination:0<32} {length:02x} {'0' * 32} 00 {'0' * 32} 00000100 00000001 00000000 00000001 {name}\n"


@pytest.mark.parametrize("uppers", [(), ("br0",), ("enp3s0.7",), ("bond0", "bond0.7", "br7")])
def test_default_route_is_found_through_bridges_bonds_and_vlans(tmp_path, uppers):
    top = ("enp3s0", *uppers)[-1]
    assert probe_port(tmp_path / "4", uppers, v4=format_v4_route(top, "00000000", "00000000")).default_route
    assert probe_port(tmp_path / "6", uppers, v6=format_v6_route(top, "0", 0)).default_route


def test_subnet_route_counts_as_use_but_not_as_default_route(tmp_path):
    nic = probe_port(tmp_path, v4=format_v4_route("enp3s0", "0000000A", "00FFFFFF"))
    assert (nic.uses, nic.default_route) == (("carries a network of the host's",), False)


def test_link_local_routes_and_managed_macvtaps_are_not_uses(tmp_path):
    local = format_v6_route("enp3s0", "fe80", 64) + format_v6_route("enp3s0", "ff", 8)
    assert (
        probe_port(tmp_path, ["rtpart123456789"], format_v4_route("enp3s0", "0000FEA9", "0000FFFF"), local).uses == ()
    )
