"""Receive rules and transmit filters, against a model of igc's queue selection."""

import re

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from partitioner.model.finding import Refused
from partitioner.model.tsn import Filter
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.tsn.plan.qdiscs import build_vm_filters
from partitioner.resources.vm.plan.fw_cfg import read_guest_files
from partitioner.system.net.netlink import decode_filter, encode_filter
from tests.support import igc
from tests.support.machines import make_i226, make_kernel
from tests.support.ports import (
    FOUR_QUEUE_PASSTHROUGH,
    PASSTHROUGH,
    get_port_errors,
    make_port_machine,
    make_shaped_stream,
    make_stream,
    plan_port,
)
from tests.support.specs import get_codes, get_expected_values

BROADCAST, ARP, PROFINET, ETHERCAT, FIELDBUS = "ff:ff:ff:ff:ff:ff", 0x0806, 0x8892, 0x88A4, 0x88B5


def make_received_stream(**keys):
    return make_stream(**{"period": None, "frame": None, "direction": "receive"} | keys)


def get_rules(plan):
    return [rule["rule"] for rule in get_expected_values(plan)["nic:enp3s0:steering"]["rules"]]


def get_urgent_queues(plan):
    return get_expected_values(plan)["nic:enp3s0:irqs"]["queues"]


@settings(max_examples=150)
@given(
    st.lists(
        st.builds(
            lambda factory, **keys: factory(**keys),
            st.sampled_from([make_stream, make_shaped_stream, make_received_stream]),
            vm=st.sampled_from(["plc", "hmi"]),
            vlan=st.sampled_from([None, 0, 100, 200]),
            priority=st.integers(3, 6),
            ethertype=st.sampled_from([None, None, 0x0800, PROFINET, 0x88BA]),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_receive_rules_select_the_queue_of_every_stream(streams):
    try:
        plan = plan_port(streams=streams)
    except Refused as refusal:
        event("refused")
        errors = {finding.code for finding in refusal.findings if finding.severity == "error"}
        assert errors <= {"receive-rule-conflict", "spec-invalid", "schedule-infeasible"}
        return
    port, rules = plan.nics["field"], get_rules(plan)
    for subject in port.schedule.all_streams:
        ethertype, priority = subject.ethertype or 0x88B6, None if subject.vlan is None else subject.priority
        if subject.vlan is not None or subject.ethertype not in (None, 0x0800):
            assert igc.select_receive_queue(rules, BROADCAST, ethertype, priority) == subject.queue
        unicast_queue = igc.select_receive_queue(rules, port.attached[subject.vm].mac, ethertype, priority)
        if subject.bandwidth_bps:
            other_queues = {other.queue for other in port.schedule.all_streams if other.vm != subject.vm}
            assert unicast_queue not in other_queues - {0}
        else:
            assert unicast_queue == subject.queue


@pytest.mark.parametrize("order", [1, -1])
def test_streams_with_one_priority_in_two_queues_are_refused(order):
    streams = [make_shaped_stream(vm="hmi", vlan=200, priority=None), make_stream(priority=None)][::order]
    finding = get_port_errors(streams=streams)["receive-rule-conflict"]
    assert "VLAN priority 5" in finding.message and "`priority`" in finding.remedy


def test_ethertype_rule_that_captures_another_vms_tagged_stream_is_refused():
    streams = [make_stream(ethertype=PROFINET), make_shaped_stream(vm="hmi", vlan=None, ethertype=PROFINET)]
    assert "ethertype 0x8892" in get_port_errors(streams=streams)["receive-rule-conflict"].message


def test_more_ethertypes_than_igc_has_filters_are_refused():
    streams = [make_received_stream(vlan=None, ethertype=0x9000 + index) for index in range(8)]
    assert len(get_rules(plan_port(streams=streams[:7]))) == 8
    assert "receive-rule-conflict" in get_port_errors(streams=streams)


@pytest.mark.parametrize(
    "streams",
    [
        [make_stream()],
        [make_stream(), make_shaped_stream()],
        [make_stream(), make_stream(vm="hmi", priority=4)],
        [make_received_stream()],
        [make_stream(priority=6), make_stream(vm="hmi", priority=4, queue=2), make_stream(vm="hmi", priority=3)],
    ],
)
def test_unmatched_broadcast_avoids_real_time_queues_and_interrupts(streams):
    plan = plan_port(streams=streams, ptp={})
    queue = igc.select_receive_queue(get_rules(plan), BROADCAST, ARP)
    assert queue not in (plan.nics["field"].schedule.all_streams[0].queue, *get_urgent_queues(plan))


def test_stream_in_queue_0_keeps_its_interrupt_priority_with_a_warning():
    plan = plan_port(streams=[make_stream(queue=0)])
    assert "receive-queue-shared" in get_codes(plan) and 0 in get_urgent_queues(plan)


def test_stream_that_overflows_into_queue_0_has_the_last_window():
    streams = [make_stream(priority=6), make_stream(vm="hmi", priority=4, queue=2), make_stream(vm="hmi", priority=3)]
    assert [gate.open for gate in plan_port(streams=streams).nics["field"].schedule.gates[:3]] == [(1,), (2,), (0,)]


def test_default_queue_is_urgent_on_a_driver_without_receive_rules():
    plan = plan_port(
        make_port_machine(replace(make_i226(), driver="igb")), streams=[make_stream(), make_shaped_stream(vm="hmi")]
    )
    assert get_urgent_queues(plan) == [0, 1, 2]


def test_untagged_stream_without_ethertype_is_reported_as_unicast_only():
    assert "stream-unicast-only" in get_codes(plan_port(streams=[make_stream(vlan=None)]))
    assert "stream-unicast-only" not in get_codes(plan_port(streams=[make_stream(vlan=None, ethertype=PROFINET)]))


@pytest.mark.parametrize("vlan", [100, None])
@pytest.mark.parametrize("other_streams", [[], [make_shaped_stream()], [make_shaped_stream(vlan=200, priority=5)]])
def test_passthrough_guest_steers_frames_to_its_xdp_socket(vlan, other_streams):
    streams = [*other_streams, make_stream(vlan=vlan, queue=1)]
    plan = plan_port(streams=streams, fieldbus={"socket": "xdp"}, **FOUR_QUEUE_PASSTHROUGH)
    script = read_guest_files(parse_domain(get_domain_xml(plan)["plc"]))["10-link-field.sh"]
    rules = re.findall(r"-N field flow-type ether (.*) loc", script)
    assert script.index("-L field combined 4") < script.index("ntuple on") < script.index("-N field")
    for destination in (BROADCAST, make_i226().mac):
        queue = igc.select_receive_queue(rules, destination, FIELDBUS, vlan and 5)
        assert queue == plan.vms["plc"].fieldbus.queue == 1


def test_received_stream_gets_a_queue_and_priorities_but_no_gate():
    plan = plan_port(streams=[make_received_stream(period="125us")], speed="100Mb/s")
    schedule, expected = plan.nics["field"].schedule, get_expected_values(plan)
    assert (schedule.gates, schedule.streams, "nic:enp3s0:queues" in expected) == ((), (), False)
    assert get_rules(plan) == ["proto 0x88f7 action 2", "vlan 0xa000 m 0x1fff action 1"]
    assert (get_urgent_queues(plan), expected["vhost:plc"]["fifo"]) == ([1, 2], 75)
    assert build_vm_filters(plan.nics["field"], "plc") == [Filter(None, 11)]


def test_received_stream_shares_the_queue_of_its_vms_periodic_stream():
    schedule = plan_port(streams=[make_received_stream(priority=6), make_stream()]).nics["field"].schedule
    assert [subject.queue for subject in schedule.all_streams] == [1, 1]


def test_received_stream_without_a_free_queue_is_refused():
    streams = [
        make_shaped_stream(vm="hmi"),
        make_stream(vm="hmi"),
        make_stream(vm="hmi", priority=4, queue=2),
        make_received_stream(),
    ]
    assert "is free for the stream that plc receives" in get_port_errors(streams=streams)["schedule-infeasible"].message


def test_ethertype_filters_precede_less_specific_ones():
    streams = [
        make_shaped_stream(vlan=None),
        make_stream(vlan=None, ethertype=PROFINET),
        make_stream(),
        make_stream(priority=6, ethertype=0x88BA),
    ]
    filters = build_vm_filters(plan_port(streams=streams).nics["field"], "plc")
    assert filters == [Filter(0xC064, 9, 0x88BA), Filter(None, 9, PROFINET), Filter(0xA064, 9), Filter(None, 8)]
    assert [decoded for rule in filters for decoded in decode_filter(encode_filter(rule))] == filters


def test_ethercat_master_gets_a_private_macvtap_and_no_neighbour():
    streams = [make_received_stream(vlan=None, ethertype=ETHERCAT)]
    definitions = get_domain_xml(plan_port(streams=streams))
    assert parse_domain(definitions["plc"]).find("devices/interface/source").get("mode") == "private"
    assert parse_domain(definitions["hmi"]).find("devices/interface") is None
    assert "one master" in get_port_errors(streams=streams, attach=["hmi"])["nic-ownership-conflict"].message


def test_passthrough_without_streams_changes_no_queue():
    script = read_guest_files(parse_domain(get_domain_xml(plan_port(streams=[], **PASSTHROUGH))["plc"]))[
        "10-link-field.sh"
    ]
    assert script.index("-A field autoneg off rx off tx off") < script.index("ip link set dev field up")
    assert "-L" not in script and "-N" not in script


def test_kernel_without_broadcast_cutoff_gets_a_warning():
    plan = plan_port(make_port_machine(kernel=make_kernel("6.1.0-30-rt-amd64")))
    assert (
        "multicast-deferred" in get_codes(plan)
        and "inline_multicast" not in get_expected_values(plan)["nic:enp3s0:tap:plc"]
    )
    assert "multicast-deferred" not in get_codes(plan_port())
