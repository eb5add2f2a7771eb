import pytest
from lxml import etree

from partitioner.model.domain_devices import list_mac_addresses
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from tests.support.domains import DOMAIN_MACHINE, define_planned_domain, load_schema
from tests.support.specs import get_expected_values, make_best_effort_vm, plan_spec

BOTH = {"vms": ["plc", "hmi"]}


@pytest.mark.parametrize(
    ("keys", "elements"),
    [
        ({}, []),
        ({"mode": "host", "address": "10.1.0.1/24"}, ["ip"]),
        ({"mode": "nat", "address": "10.1.0.1/24"}, ["forward", "ip"]),
    ],
)
def test_network_xml_has_only_elements_of_its_mode(keys, elements):
    network = etree.fromstring(
        get_expected_values(plan_spec(DOMAIN_MACHINE, network={"net": BOTH | keys}))["network:net"]
    )
    load_schema("network").assertValid(network)
    assert [element.tag for element in network.xpath("forward | ip")] == elements


def test_leases_follow_host_address_in_spec_order():
    result = plan_spec(DOMAIN_MACHINE, network={"net": BOTH | {"mode": "host", "address": "10.1.0.9/24"}})
    leases = {
        element.get("mac"): element.get("ip")
        for element in etree.fromstring(get_expected_values(result)["network:net"]).iter("host")
    }
    assert [leases[list_mac_addresses(parse_domain(get_domain_xml(result)[vm]))[0]] for vm in BOTH["vms"]] == [
        "10.1.0.10",
        "10.1.0.11",
    ]


def test_bridge_mode_attaches_vm_without_defining_network():
    top = {"network": {"plant": {"vms": ["vm"], "mode": "bridge", "bridge": "br0"}}}
    assert define_planned_domain(make_best_effort_vm(), **top).xpath(
        "devices/interface[model/@type='virtio']/source/@bridge"
    ) == ["br0"]
    assert "network:plant" not in get_expected_values(plan_spec(DOMAIN_MACHINE, {"vm": make_best_effort_vm()}, **top))


def test_shared_memory_is_added_only_to_listed_vms():
    assert (
        define_planned_domain(make_best_effort_vm(), shmem={"io": {"vms": ["vm"], "size": "4M"}}).findtext(
            "devices/shmem/size"
        )
        == "4"
    )
    result = plan_spec(DOMAIN_MACHINE, shmem={"io": {"vms": ["plc"], "size": "4M"}})
    assert [vm for vm, xml in get_domain_xml(result).items() if "ivshmem" in xml] == ["plc"]
