import subprocess

import pytest

from partitioner.model.tsn import Filter
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.tsn.plan.qdiscs import (
    build_qdisc_tree,
    build_vm_filters,
    compute_launch_offset,
    format_tc_arguments,
)
from partitioner.resources.vm.plan.fw_cfg import add_guest_files, read_guest_files
from tests.support.ports import FOUR_QUEUE_PASSTHROUGH, PASSTHROUGH, make_shaped_stream, make_stream, plan_port
from tests.support.specs import get_expected_values


def get_port_plan(**keys):
    return plan_port(**keys).nics["field"]


def get_guest_files(plan, vm):
    return read_guest_files(parse_domain(get_domain_xml(plan)[vm]))


def test_filters_map_only_streams_of_their_vm_to_stream_queues():
    shared = get_port_plan(streams=[make_stream(), make_shaped_stream(vlan=None)])
    assert build_vm_filters(shared, "plc") == [Filter(0xA064, 9), Filter(None, 8)]
    assert build_vm_filters(shared, "hmi") == [Filter(None, 11)]


def test_unprivileged_socket_priorities_map_to_best_effort():
    assert build_qdisc_tree(get_port_plan())[0].options["map"] == [3] * 8 + [0, 1, 2, 3] + [3] * 4


def test_attached_vm_gets_macvtap_that_cannot_bypass_port():
    plan = plan_port(attach=[])
    interface = parse_domain(get_domain_xml(plan)["plc"]).find("devices/interface")
    assert dict(interface.find("source").attrib) == {"dev": "enp3s0", "mode": "private"}
    assert parse_domain(get_domain_xml(plan_port())["plc"]).find("devices/interface/source").get("mode") == "vepa"
    assert interface.find("mac").get("address") in get_guest_files(plan, "plc")["10-link-field.sh"]
    assert parse_domain(get_domain_xml(plan)["hmi"]).find("devices/interface") is None


def test_shaped_streams_alone_need_no_gates():
    assert [
        format_tc_arguments(qdisc) for qdisc in build_qdisc_tree(get_port_plan(streams=[make_shaped_stream()]))
    ] == [
        "root handle 100: mqprio num_tc 4 map 3 3 3 3 3 3 3 3 0 1 2 3 3 3 3 3 queues 1@0 1@1 1@2 1@3 hw 0",
        "parent 100:1 handle 101: cbs idleslope 20000 sendslope -980000 hicredit 31 locredit -1512 offload 1",
    ]


def test_passthrough_schedule_is_installed_in_guest_only():
    plan = plan_port(streams=[make_stream(launch_time=True)], **FOUR_QUEUE_PASSTHROUGH)
    assert get_guest_files(plan, "plc")["80-queues-field.sh"].splitlines()[-4:-2] == [
        "    /usr/sbin/tc qdisc replace dev field root handle 100: taprio num_tc 4 map 3 3 3 3 3 0 3 3 0 1 2 3 3 3 3 3 "
        "queues 1@0 1@1 1@2 1@3 base-time 48000 cycle-time 250000 "
        "sched-entry S 0e 202000 sched-entry S 01 48000 flags 0x2",
        "    /usr/sbin/tc qdisc replace dev field parent 100:1 handle 101: etf clockid CLOCK_TAI delta 125000 offload",
    ]
    assert "-L field combined 4" in get_guest_files(plan, "plc")["10-link-field.sh"]
    assert "nic:enp3s0:queues" not in get_expected_values(plan)


@pytest.mark.parametrize("keys", [{}, PASSTHROUGH, FOUR_QUEUE_PASSTHROUGH, PASSTHROUGH | {"offload": False}])
def test_guest_scripts_are_posix_shell(keys):
    for text in get_guest_files(plan_port(**keys), "plc").values():
        subprocess.run(["sh", "-n"], input=text, text=True, check=True)


def test_guest_files_keep_template_entries_and_replace_managed_ones():
    domain = parse_domain('<domain><sysinfo type="fwcfg"><entry name="opt/own">x</entry></sysinfo></domain>')
    add_guest_files(domain, {"old": "text"})
    add_guest_files(domain, {"new": "a, <b>\n"})
    assert read_guest_files(domain) == {"new": "a, <b>\n"}
    assert [entry.get("name") for entry in domain.iter("entry")] == ["opt/own", "opt/rtpart/new"]


def test_stream_of_best_effort_vm_gets_queue_without_urgent_irq():
    assert get_expected_values(plan_port(streams=[make_stream(), make_shaped_stream(vm="hmi")]))["nic:enp3s0:irqs"][
        "queues"
    ] == [1, 2]


@pytest.mark.parametrize(("offload", "offset"), [(True, 0), (False, 20_000)])
def test_launch_time_is_offset_into_window_only_in_software(offload, offset):
    port = get_port_plan(streams=[make_stream(launch_time=True, window="40us")], offload=offload, **PASSTHROUGH)
    assert compute_launch_offset(port, port.schedule.streams[0]) == offset
