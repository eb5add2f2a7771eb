"""The example task, built against the library as a user builds it."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from partitioner.agent.client import read_agent_status
from partitioner.measure import measurement
from partitioner.model.units import MS
from partitioner.system.host import System
from partitioner.system.paths import LIBRARY, get_shipped_path
from tests.support.agents import LOOP_CPU, make_test_plan, make_vm_plan, needs_fifo, run_guest, wait_for_user_task
from tests.support.machines import make_machine

pytestmark = [needs_fifo, pytest.mark.slow]
BARE = ("--bare-metal", "--wake", "own", "--cpu", LOOP_CPU)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, header = tmp_path_factory.mktemp("press") / "press", get_shipped_path("guest/rtpart.h")
    (path.parent / header.name).write_bytes(header.read_bytes())
    sources = (get_shipped_path("examples/own-loop/press.c"), get_shipped_path(LIBRARY))
    subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-I", path.parent, *sources, "-o", path], check=True)
    return path


@pytest.fixture
def start_task(program, tmp_path, monkeypatch):
    monkeypatch.setenv("RTPART_LOOPS", str(tmp_path))
    with ExitStack() as stack:

        def start_task():
            task = stack.enter_context(subprocess.Popen([program, str(LOOP_CPU), "60"]))
            stack.callback(task.kill)
            wait_for_user_task(task)
            return task

        yield start_task


@pytest.fixture
def run_measure(rtpart, tmp_path):
    def run_measure(name, *options, system=None):
        common = ("--duration", "0.3s", "--max-missed", "any", "--out", tmp_path / name, "--json")
        return rtpart("measure", *common, *options, system=system or System())

    return run_measure


def test_library_exports_only_prefixed_symbols():
    lines = subprocess.check_output(
        ["nm", "--extern-only", "--defined-only", "-A", get_shipped_path(LIBRARY)], text=True
    )
    assert sorted(lines.split()[2::3]) == ["rtpart_close", "rtpart_end", "rtpart_open", "rtpart_start"]


def test_two_tasks_keep_running_after_two_measurements(start_task, run_measure):
    tasks = [start_task(), start_task()]
    for name in ("first", "second"):
        (run,) = run_measure(name, *BARE).json["runs"]
        assert [(loop["cycles"] + loop["skipped"], loop["lost_samples"]) for loop in run["loops"]] == [(300, 0)] * 2
        assert (run["conditions"]["loop"]["wake"], run["conditions"]["loop"]["period_ns"]) == ("own", MS)
        assert run["loops"][0]["worst"][0]["cause"]["evidence"]["window_ns"] > 0
    assert [task.poll() for task in tasks] == [None, None]


def test_task_in_vm_is_measured_and_counted_outside_runs(start_task, run_measure, tmp_path, monkeypatch):
    plan = make_test_plan(plc=make_vm_plan("realtime", {3}))
    monkeypatch.setattr(measurement, "read_current_plan", lambda _: plan)
    monkeypatch.setattr(measurement, "list_running_domains", lambda _: frozenset(plan.vms))
    monkeypatch.setattr(measurement, "probe_baseline", lambda _: make_machine())
    monkeypatch.setattr(measurement, "_run_audit", lambda *_: None)
    start_task()
    host = System(tmp_path)
    with run_guest(host, "plc", f"rtpart.cpus={LOOP_CPU} rtpart.wake=own"):
        (loop,) = run_measure("vm", system=host).json["runs"][0]["loops"]
        assert run_measure("changed", "--period", "2ms", system=host).codes == ["measure-invalid"]
        assert read_agent_status(host, "plc").loops[0].cycles > loop["cycles"]
    assert loop["cycles"] + loop["skipped"] == 300


def test_experiment_starts_and_stops_task_per_run(rtpart, program, tmp_path, monkeypatch):
    monkeypatch.setenv("RTPART_LOOPS", str(tmp_path))
    task = f"echo $$ >>{tmp_path}/pids; exec {program} $RTPART_CPU 60"
    keys = {"duration": "0.2s", "warm_up": "0.1s", "repeats": 2, "task": task, "matrix": {"wake": "own"}}
    (tmp_path / "own.json").write_text(json.dumps({"version": 1, "name": "own", **keys}))
    result = rtpart("experiment", tmp_path / "own.json", "--out", tmp_path / "out", "--json", system=System())
    assert [run["loops"][0]["cycles"] + run["loops"][0]["skipped"] for run in result.json["runs"]] == [200, 200]
    assert [os.path.exists(f"/proc/{pid}") for pid in (tmp_path / "pids").read_text().split()] == [False, False]


def test_measure_fails_without_realtime_task(start_task, run_measure):
    assert "rtpart_open" in run_measure("none", *BARE).json["findings"][0]["message"]
    os.sched_setscheduler(start_task().pid, os.SCHED_OTHER, os.sched_param(0))
    assert "SCHED_FIFO" in run_measure("other", *BARE).json["findings"][0]["message"]


def test_run_is_void_if_task_exits(start_task, run_measure, monkeypatch):
    task, record = start_task(), measurement.Session.record_run
    monkeypatch.setattr(measurement.Session, "record_run", lambda *arguments: (task.kill(), record(*arguments)))
    assert run_measure("dead", *BARE, "--duration", "30s").codes[0] == "run-void"
