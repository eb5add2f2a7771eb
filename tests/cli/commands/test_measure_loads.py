"""Each load with the real agent and stress-ng, on this host's CPUs."""

import os
from pathlib import Path

import pytest

from partitioner.system.host import System
from tests.support.agents import needs_fifo, wait_for_value

pytestmark = [needs_fifo, pytest.mark.slow]


@pytest.fixture
def measure(rtpart, tmp_path):
    options = ("--bare-metal", "--period", "1ms", "--duration", "0.5s", "--max-missed", "any", "--json")
    return lambda *arguments: rtpart("measure", *options, *arguments, "--out", tmp_path / "out", system=System())


def get_load_proof(result):
    assert result.code == 0, result.out
    return result.json["runs"][0]["conditions"]["load_proof"][0]


def test_pulsed_load_uses_cpu_time(measure):
    assert get_load_proof(measure("--load", "cpu-pulsed"))["cpu_ns"] > 0


def test_disk_load_reports_bytes_and_leaves_no_file(measure):
    before = set(Path("/var/tmp").glob("rtpart-load-*"))
    assert get_load_proof(measure("--load", "disk", "--duration", "2s"))["bytes"] > 0
    assert set(Path("/var/tmp").glob("rtpart-load-*")) <= before


@pytest.mark.skipif(os.geteuid() != 0, reason="creating a network namespace needs root")
def test_network_load_reports_bytes(measure):
    assert get_load_proof(measure("--load", "network"))["bytes"] > 0


@pytest.mark.skipif(any(Path("/dev/dri").glob("renderD*")), reason="this machine has a GPU")
def test_graphics_load_fails_without_gpu(measure):
    result = measure("--load", "graphics")
    assert (result.code, result.codes) == (3, ["load-failed"])
    assert "no GPU" in result.out


def test_guest_command_load_fails_without_installed_program(measure):
    assert "no program /etc/rtpart/load" in measure("--load", "guest-command").out


def test_load_command_runs_and_is_killed_after_run(measure, tmp_path):
    result = measure(
        "--load-command", f"echo $$ >'{tmp_path}/pid'; exec timeout --foreground 60 yes", "--warm-up", "0.3s"
    )
    assert get_load_proof(result)["cpu_ns"] > 0
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()
    (loop,) = result.json["runs"][0]["loops"]
    assert loop["cycles"] + loop["skipped"] == 500


def test_load_command_fails_when_it_exits_early(measure):
    result = measure("--load-command", "exit 7")
    assert (result.code, result.codes) == (3, ["load-failed"])
    assert "status 7" in result.out


def test_command_with_low_utilisation_is_reported(measure):
    result = measure("--load-command", "while :; do timeout 0.05 yes; sleep 0.3; done", "--duration", "2s")
    (finding,) = (finding for finding in result.json["findings"] if finding["code"] == "load-low")
    load = get_load_proof(result)
    assert f"only {load['cpu_ns'] * 100 // load['elapsed_ns']} % of one CPU" in finding["message"]


@pytest.mark.parametrize(
    "template", ["timeout 60 {worker}; true", "(setsid timeout 60 {worker} &); sleep 60"], ids=["group", "daemon"]
)
def test_descendants_outside_process_group_are_counted_and_killed(measure, tmp_path, template):
    worker = f"sh -c 'echo $$ >{tmp_path}/pid; exec yes'"
    assert get_load_proof(measure("--load-command", template.format(worker=worker)))["cpu_ns"] > 0
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_descendants_are_killed_when_agent_is_killed(measure, tmp_path):
    worker = f"setsid timeout 60 sh -c 'echo $$ >{tmp_path}/pid; exec sleep 60' &"
    kill_agent = "read -r _ _ _ agent _ </proc/$PPID/stat; kill -9 $agent"
    result = measure(
        "--load-command", f"{worker} until [ -s {tmp_path}/pid ]; do sleep 0.1; done; {kill_agent}; sleep 60"
    )
    assert result.code == 1
    wait_for_value(lambda: not Path("/proc", (tmp_path / "pid").read_text().strip()).exists())


def test_signal_that_ends_command_is_reported(measure):
    assert "ended early, with signal 15" in measure("--load-command", "kill $$").out
