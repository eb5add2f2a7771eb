"""Planning around the limits and defects of particular drivers."""

import subprocess

import pytest
from msgspec.structs import replace

from partitioner.model.units import US
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.tsn.plan.qdiscs import build_qdisc_tree, compute_launch_offset
from partitioner.resources.vm.plan.fw_cfg import read_guest_files
from tests.support.machines import make_i226, make_kernel, make_machine
from tests.support.ports import (
    FOUR_QUEUE_PASSTHROUGH,
    PASSTHROUGH,
    get_port_errors,
    make_port_arguments,
    make_port_machine,
    make_shaped_stream,
    make_stream,
    plan_port,
)
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)


def get_link_script(plan):
    return read_guest_files(parse_domain(get_domain_xml(plan)["plc"]))["10-link-field.sh"]


def get_delta_ns(port):
    return build_qdisc_tree(port)[-1].options["delta"]


@pytest.mark.parametrize("keys", [{}, PASSTHROUGH])
@pytest.mark.parametrize("driver", ["intel-eth-pci", "stmmaceth", "dwmac-rk"])
def test_stmmac_is_refused_with_the_reason(driver, keys):
    message = get_port_errors(make_port_machine(replace(make_i226(), driver=driver)), **keys)["nic-unsupported"].message
    assert "stmmac" in message and "queue 0" in message


@pytest.mark.parametrize(
    ("plc", "queue_count"),
    [({}, 2), ({"housekeeping": "shared"}, 2), ({"cpus": "N"}, 2), ({"cores": 2}, 4), ({"cpus": "4-5"}, 4)],
)
def test_passthrough_igc_gets_four_queues_only_with_three_vcpus(plc, queue_count):
    plan = plan_port(plc=plc, **PASSTHROUGH)
    assert plan.nics["field"].schedule.queues == queue_count
    assert (len(plan.vms["plc"].vcpus) <= 2) == ("queue-count-limited" in get_codes(plan)) == (queue_count == 2)
    assert f"combined {queue_count}" in get_link_script(plan)


def test_streams_that_exceed_two_queues_are_refused_with_the_vcpu_remedy():
    findings = get_port_errors(streams=[make_stream(), make_shaped_stream()], **PASSTHROUGH)
    assert "cores = 2" in findings["schedule-infeasible"].remedy


def test_igb_gets_four_queues_with_two_vcpus():
    assert (
        plan_port(make_port_machine(replace(make_i226(), driver="igb")), **PASSTHROUGH).nics["field"].schedule.queues
        == 4
    )


def test_best_effort_owner_that_is_placed_on_two_cpus_is_refused():
    nic = {"field": {"device": "enp3s0", "mode": "passthrough", "vm": "hmi", "streams": [make_stream(vm="hmi")]}}
    assert "queue-count-unsafe" in get_plan_errors(
        make_port_machine(), vms={"hmi": make_best_effort_vm(cores=2)}, nic=nic
    )
    assert (
        plan_spec(make_port_machine(), vms={"hmi": make_best_effort_vm(cores=2, vcpus=2)}, nic=nic)
        .nics["field"]
        .schedule.queues
        == 2
    )


def test_host_with_two_cpus_plans_two_igc_queues():
    vms = {"plc": make_realtime_vm(housekeeping="shared")}
    plan = plan_spec(make_machine(2, nics=[make_i226()]), vms=vms, nic=make_port_arguments()["nic"])
    assert get_expected_values(plan)["nic:enp3s0:combined"]["combined"] == "2"


@pytest.mark.parametrize(("probed_count", "is_raised"), [(1, False), (2, False), (3, True)])
def test_guest_script_never_raises_an_unpaired_queue_count(tmp_path, probed_count, is_raised):
    for index in range(probed_count):
        (tmp_path / f"field/queues/tx-{index}").mkdir(parents=True)
    (tmp_path / "field/address").write_text(make_i226().mac)
    script = get_link_script(plan_port(**FOUR_QUEUE_PASSTHROUGH))
    for path, replacement in {"/sys/class/net": tmp_path, "/proc/sys": tmp_path, "/usr/sbin/ethtool": "echo"}.items():
        script = script.replace(path, str(replacement))
    result = subprocess.run(["sh"], input=f"ip() {{ :; }}\n{script}", text=True, capture_output=True, check=False)
    assert ("-L field combined 4" in result.stdout) == (result.returncode == 0) == is_raised
    assert ("corrupt the heap" in result.stderr) != is_raised


def test_preemption_needs_linux_6_17():
    assert (
        "6.17"
        in get_port_errors(make_port_machine(kernel=make_kernel("6.16.3-rt")), preemption=True)[
            "preemption-unavailable"
        ].message
    )
    assert plan_port(make_port_machine(kernel=make_kernel("6.17.0-rt")), preemption=True).nics["field"].preemption


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"offset": "30us"},
        {"streams": [make_stream(launch_time=True, window="200us")]},
        {"streams": [make_stream(launch_time=True), make_stream(priority=6), make_shaped_stream()]},
        {"gates": [{"open": [0], "duration": "50us"}, {"open": [2, 3], "duration": "200us"}]},
    ],
)
def test_igc_gets_every_frame_in_the_cycle_of_its_launch_time(keys):
    keys = {"streams": [make_stream(launch_time=True)]} | keys | FOUR_QUEUE_PASSTHROUGH
    plan = plan_port(**keys)
    port = plan.nics["field"]
    launched = port.schedule.streams[0]
    delta_ns = next(qdisc.options["delta"] for qdisc in build_qdisc_tree(port) if qdisc.kind == "etf")
    assert launched.window.start_ns + compute_launch_offset(port, launched) >= delta_ns > 0
    assert "launch-crosses-cycle" not in get_codes(plan)


def test_rotation_for_launch_times_keeps_the_window_at_its_offset():
    schedule = plan_port(streams=[make_stream(launch_time=True)], offset="30us", **PASSTHROUGH).nics["field"].schedule
    assert (schedule.base_ns + schedule.streams[0].window.start_ns) % schedule.cycle_ns == 30 * US


@pytest.mark.parametrize("offload", [True, False])
def test_delta_sets_etf_for_all_streams_of_its_queue(offload):
    streams = [make_stream(launch_time=True), make_stream(launch_time=True, delta="35us")]
    port = plan_port(streams=streams, offload=offload, **PASSTHROUGH).nics["field"]
    assert get_delta_ns(port) == 35 * US
    assert compute_launch_offset(port, port.schedule.streams[0]) == (0 if offload else 35 * US)


def test_delta_that_crosses_the_cycle_start_is_a_warning_and_a_full_cycle_is_refused():
    assert "launch-crosses-cycle" in get_codes(
        plan_port(streams=[make_stream(launch_time=True, delta="220us")], **PASSTHROUGH)
    )
    findings = get_port_errors(streams=[make_stream(launch_time=True, delta="250us")], **PASSTHROUGH)
    assert "`delta` below 250000ns" in findings["schedule-infeasible"].remedy


@pytest.mark.parametrize(
    ("facts", "keys", "is_isolated"),
    [
        ({}, {}, True),
        ({"uses": ("carries a network of the host's",)}, {}, False),
        ({}, {"allow_management": True}, False),
        ({}, {"ptp": {"profile": "default", "transport": "udp"}}, False),
    ],
)
def test_host_networking_is_disabled_only_on_a_port_that_the_host_does_not_use(facts, keys, is_isolated):
    expected = get_expected_values(plan_port(make_port_machine(replace(make_i226(), **facts)), **keys))
    assert ("nic:enp3s0:ipv6" in expected) == ("nic:enp3s0:unmanaged" in expected) == is_isolated
