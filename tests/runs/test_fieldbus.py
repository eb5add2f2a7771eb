"""The slow tests run both ends on a real kernel, across a veth pair."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from partitioner.agent import wire
from partitioner.model.finding import CannotRun, Refused
from partitioner.model.units import MS, SECOND
from partitioner.runs.fieldbus import check_bus
from partitioner.system.paths import AGENT, get_shipped_path
from tests.support.agents import HELLO, LOOP, LOOP_CPU, needs_fifo
from tests.support.fieldbus import PORT
from tests.support.namespaces import create_veth_pair, needs_namespaces, run_in_background


def mark_veth_test(test):
    return pytest.mark.slow(needs_fifo(needs_namespaces(test)))


@pytest.fixture
def namespace_prefix():
    with create_veth_pair() as prefix:
        yield prefix


def build_peer_command(namespace_prefix, role, duration=60 * SECOND, **agent_options):
    arguments = wire.format_arguments(
        cpus=LOOP_CPU, period=10 * MS, duration=duration, bus=role, bus_port="far", **agent_options
    )
    return [*namespace_prefix, get_shipped_path(AGENT), "fieldbus", arguments]


def run_measure(namespace_prefix, out, options):
    command = f"-m partitioner measure --bare-metal --cpu {LOOP_CPU} --period 10ms --duration 400ms --max-missed any"
    done = subprocess.run(
        [*namespace_prefix, sys.executable, *command.split(), *options.split(), "--out", out, "--json"],
        capture_output=True,
    )
    return done.returncode, json.loads(done.stdout)


def test_check_bus_refuses_missing_fieldbus_and_different_period():
    with pytest.raises(CannotRun, match="runs no fieldbus"):
        check_bus("plc", HELLO, LOOP, planned=True)
    with pytest.raises(Refused, match="cycle of 1 ms"):
        check_bus("plc", replace(HELLO, fieldbus=PORT), replace(LOOP, period_ns=2 * MS), planned=True)


def test_decoder_rejects_truncated_bus_samples():
    decoder = wire.Decoder()
    assert decoder.feed(wire.encode_frame(wire.BUS_SAMPLES, bytes(17))) == []
    assert decoder.rejected_bytes


@mark_veth_test
@pytest.mark.parametrize(
    ("options", "agent_options", "recorded"),
    [
        ("", {}, ("packet", None, "cycle")),
        ("--vlan 100 --priority 5 --trigger frame", {"bus_vlan": 100}, ("packet", None, "frame")),
        ("--socket xdp --frame 1518B --vlan 7", {"bus_vlan": 7, "bus_socket": "xdp"}, ("xdp", "copy", "cycle")),
        ("--socket xdp --trigger frame", {"bus_socket": "xdp"}, ("xdp", "copy", "frame")),
    ],
)
def test_controller_replies_and_run_records_socket_options(
    namespace_prefix, tmp_path, options, agent_options, recorded
):
    with run_in_background(*build_peer_command(namespace_prefix, "device", **agent_options)) as device:
        code, report = run_measure(namespace_prefix, tmp_path / "run", f"--fieldbus controller --port near {options}")
        device.terminate()
        device_counters = json.load(device.stdout)["fieldbus"]["exchanges"]
    assert code == 0, report
    port, bus = report["runs"][0]["conditions"]["agent"]["fieldbus"], report["runs"][0]["fieldbus"]
    assert (port["socket"], port["xdp_mode"], port["trigger"]) == recorded
    assert 0 < device_counters["received"] <= bus["sensor"]["received"] < device_counters["sent"]
    assert bus["turnaround_ns"]["min"] <= bus["turnaround_ns"]["p50"] <= bus["turnaround_ns"]["max"]
    assert bus["round_trip_ns"]["max"] > 0
    assert b"xdp" not in subprocess.check_output([*namespace_prefix, "ip", "link", "show", "dev", "near"])


@mark_veth_test
def test_device_without_controller_loses_every_frame_and_fails(namespace_prefix, tmp_path):
    code, report = run_measure(namespace_prefix, tmp_path / "run", "--fieldbus device --port near")
    run = report["runs"][0]
    assert (code, run["findings"][0]["code"]) == (1, "no-data")
    assert run["fieldbus"]["exchanges"]["lost"] == run["loops"][0]["cycles"] > 0
    statistics = subprocess.check_output([*namespace_prefix, "cat", "/sys/class/net/near/statistics/tx_bytes"])
    assert int(statistics) >= 128 * run["loops"][0]["cycles"]


@mark_veth_test
def test_kernel_transmits_frames_with_launch_times(namespace_prefix):
    with run_in_background(
        *build_peer_command(namespace_prefix, "controller")[:-1],
        build_peer_command(namespace_prefix, "controller")[-1].replace("far", "near"),
    ):
        device = build_peer_command(namespace_prefix, "device", 2 * SECOND, phase=0, bus_launch=5 * MS)
        bus = json.loads(subprocess.check_output(device))["fieldbus"]
    assert (bus["unsent"], bus["exchanges"]["received"] > 0) == (0, True)


@mark_veth_test
def test_missing_port_fails_before_run(namespace_prefix, tmp_path):
    code, report = run_measure(namespace_prefix, tmp_path / "run", "--fieldbus device --port nowhere")
    assert (code, report["findings"][0]["code"]) == (3, "fieldbus-down")
    assert not (tmp_path / "run").exists()
