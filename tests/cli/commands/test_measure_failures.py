"""Measurements on this host that a second measurement, a signal or a fault in the output directory disturbs."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from partitioner.agent.messages import RunState
from partitioner.measure import measurement, writer
from partitioner.runs.format import read_run
from partitioner.system.host import System
from tests.support.agents import needs_fifo, wait_for_value

pytestmark = needs_fifo
MEASURE = ("measure", "--bare-metal", "--period", "1ms", "--max-missed", "any", "--json")


@contextmanager
def start_measurement(output_directory):
    """Yield the process once it has saved a checkpoint with cycles."""
    command = [sys.executable, "-m", "partitioner", *MEASURE, "--duration", "1min", "--out", output_directory]
    with subprocess.Popen(["env", "--default-signal", *command], stdout=subprocess.PIPE) as process:
        try:
            wait_for_value(lambda: (output_directory / "run.json").exists() and count_cycles(output_directory))
            yield process
        finally:
            process.kill()


def count_cycles(output_directory):
    return json.loads((output_directory / "results.json").read_bytes())["loops"][0]["counters"]["cycles"]


@pytest.fixture
def after_first_cycles(monkeypatch):
    """Register an action that runs once, just before the writer receives its first cycles."""

    def register_action(action):
        take, actions = writer.Writer.add_item, [action]

        def take_after_action(self, item):
            if actions and isinstance(item, RunState) and item.loops[0].cycles:
                actions.pop()()
            take(self, item)

        monkeypatch.setattr(writer.Writer, "add_item", take_after_action)

    return register_action


def test_second_measurement_is_refused_until_first_is_killed(rtpart, tmp_path):
    arguments = (*MEASURE, "--duration", "0.1s", "--out", tmp_path / "second")
    with start_measurement(tmp_path / "first") as process:
        result = rtpart(*arguments, system=System())
    assert (result.code, result.codes, (tmp_path / "second").exists()) == (2, ["cpu-in-use"], False)
    assert f"PID {process.pid}" in result.out
    assert rtpart(*arguments, system=System()).code == 0


@pytest.mark.parametrize("numbers", [(signal.SIGINT, signal.SIGINT), (signal.SIGHUP, signal.SIGTERM)])
def test_run_is_finalised_after_two_signals(tmp_path, numbers):
    with start_measurement(tmp_path) as process:
        for number in numbers:
            process.send_signal(number)
            time.sleep(0.02)
        process.communicate(timeout=60)
    run, results = read_run(tmp_path)
    assert (run.state, "results.json" in run.files) == ("incomplete", True)
    assert results.loops[0].counters.cycles == results.loops[0].wakeup.total > 0


def test_run_continues_in_renamed_directory(rtpart, tmp_path, after_first_cycles):
    after_first_cycles(lambda: (tmp_path / "old").rename(tmp_path / "new"))
    result = rtpart(*MEASURE, "--duration", "0.3s", "--raw", "--out", tmp_path / "old", system=System())
    (run,) = result.json["runs"]
    assert (result.code, run["path"], "out-moved" in result.codes) == (0, str(tmp_path / "new"), True)
    assert run["loops"][0]["cycles"] + run["loops"][0]["skipped"] == 300
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("fault", ["deleted", "full"])
def test_statistics_are_printed_when_directory_is_unwritable(rtpart, tmp_path, after_first_cycles, monkeypatch, fault):
    def fail_with_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    output_directory = tmp_path / "out"
    faults = {
        "deleted": lambda: shutil.rmtree(output_directory),
        "full": lambda: monkeypatch.setattr(writer, "save_result", fail_with_enospc),
    }
    after_first_cycles(faults[fault])
    result = rtpart(*MEASURE, "--duration", "1min", "--out", output_directory, system=System())
    (run,) = result.json["runs"]
    (finding,) = (finding for finding in result.json["findings"] if finding["code"] == "run-not-saved")
    assert (result.code, run["conditions"]["state"], run["loops"][0]["lost_samples"]) == (3, "incomplete", 0)
    assert run["loops"][0]["cycles"] > 0
    assert f"cannot write the run to {output_directory}" in finding["message"]


def test_run_is_finalised_when_interrupted_during_final_audit(rtpart, tmp_path, monkeypatch):
    def interrupt_second_audit(*_):
        if (tmp_path / "run.json").exists():
            raise KeyboardInterrupt

    monkeypatch.setattr(measurement, "_run_audit", interrupt_second_audit)
    assert rtpart(*MEASURE, "--duration", "0.1s", "--out", tmp_path, system=System()).code == 130
    run, results = read_run(tmp_path)
    assert (run.state, results.loops[0].counters.cycles + results.loops[0].counters.skipped) == ("incomplete", 100)
