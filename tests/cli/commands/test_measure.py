"""`rtpart measure` with the real agent and collector. Periods and counts are checked, never the machine's speed."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from itertools import cycle
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

from partitioner import api
from partitioner.agent.client import Client
from partitioner.agent.messages import HelloRequest, StartRun, Status
from partitioner.enforce import audit
from partitioner.measure import measurement
from partitioner.measure.request import Request
from partitioner.model.finding import CheckFailed
from partitioner.model.setting import Audit
from partitioner.model.units import MS, SECOND
from partitioner.runs.arrays import INJECTED
from partitioner.system.host import System
from tests.support.agents import LOOP, LOOP_CPU, make_test_plan, make_vm_plan, needs_fifo, run_guest, wait_for_value
from tests.support.machines import make_machine

MEASURE_BARE_METAL = ("measure", "--bare-metal", "--period", "1ms", "--json")
PLC_CMDLINE = f"rtpart.cpus={LOOP_CPU} rtpart.period={2 * MS} rtpart.deadline={MS}"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def host(tmp_path, monkeypatch):
    plan = make_test_plan(plc=make_vm_plan("realtime", {3}), hmi=make_vm_plan("best-effort", {1}))
    monkeypatch.setattr(measurement, "read_current_plan", lambda _: plan)
    monkeypatch.setattr(measurement, "list_running_domains", lambda _: frozenset(plan.vms))
    monkeypatch.setattr(measurement, "probe_baseline", lambda _: make_machine(virtual=False))
    monkeypatch.setattr(audit, "audit_host", lambda _: Audit(True, 1, (), ()))
    return System(tmp_path)


def start_measurement(output_directory, *arguments, wrapper=()):
    command = [
        *wrapper,
        sys.executable,
        "-m",
        "partitioner",
        *MEASURE_BARE_METAL,
        "--out",
        output_directory,
        *arguments,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


@needs_fifo
@pytest.mark.parametrize("wake", ["sleep", "spin"])
def test_injected_stall_is_recorded_with_its_duration_and_misses(rtpart, output_directory, wake):
    options = ("--duration", "0.2s", "--inject-stall", "20.5ms", "--wake", wake, "--raw")
    result = rtpart(*MEASURE_BARE_METAL, *options, "--out", output_directory, system=System())
    (loop,) = result.json["runs"][0]["loops"]
    samples = np.load(output_directory / "samples-0.npy")
    (stalled,) = samples[samples["flags"] & INJECTED > 0]
    response = samples["wakeup_ns"] + samples["execution_ns"]
    assert (result.code, result.codes) == (1, ["deadline-missed", "releases-skipped"])
    assert loop["wakeup_ns"]["max"] == samples["wakeup_ns"].max() >= stalled["wakeup_ns"] >= 20.5 * MS
    assert stalled["skipped"] == (stalled["wakeup_ns"] + stalled["execution_ns"] - 1) // MS >= 20
    assert loop["missed"] == (response > MS).sum() + samples["skipped"].sum()
    assert (loop["cycles"], loop["cycles"] + loop["skipped"], loop["lost_samples"]) == (len(samples), 200, 0)


@needs_fifo
@pytest.mark.parametrize("load", ["cpu", "cache", "memory"])
def test_bare_metal_load_is_proven(rtpart, output_directory, load):
    allowed = os.sched_getaffinity(0)
    result = rtpart(
        *MEASURE_BARE_METAL,
        "--duration",
        "0.2s",
        "--load",
        load,
        "--max-missed",
        "any",
        "--out",
        output_directory,
        system=System(),
    )
    conditions = result.json["runs"][0]["conditions"]
    assert result.code == 0
    assert conditions["load_proof"][0]["cpu_ns"] > 0
    assert conditions["representative"] == (
        json.loads((output_directory / "machine.json").read_text())["virtual"] is False
    )
    assert os.sched_getaffinity(0) == allowed


@needs_fifo
def test_load_fails_without_stress_ng(rtpart, output_directory, monkeypatch):
    monkeypatch.setenv("PATH", str(output_directory))
    result = rtpart(*MEASURE_BARE_METAL, "--load", "cpu", "--out", output_directory, system=System())
    assert (result.code, result.codes, output_directory.exists()) == (3, ["load-failed"], False)


@needs_fifo
def test_raw_run_is_refused_when_samples_exceed_free_space(rtpart, output_directory, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=100, f_bavail=7, f_frsize=4096))
    result = rtpart(*MEASURE_BARE_METAL, "--duration", "1024ms", "--raw", "--out", output_directory, system=System())
    assert (result.code, result.codes, output_directory.exists()) == (2, ["out-unwritable"], False)
    assert "needs 32 KiB, and its disk has 28 KiB free" in result.out


@pytest.mark.parametrize(
    ("limit", "capability", "expected_text"),
    [("rtprio", "sys_nice", "SCHED_FIFO"), ("memlock", "ipc_lock", "lock memory")],
)
def test_run_fails_without_fifo_or_locked_memory(output_directory, limit, capability, expected_text):
    unprivileged = (
        ("setpriv", f"--bounding-set=-{capability}", f"--inh-caps=-{capability}") if os.geteuid() == 0 else ()
    )
    process = start_measurement(output_directory, wrapper=("prlimit", f"--{limit}=0", *unprivileged))
    (finding,) = json.loads(process.communicate(timeout=60)[0])["findings"]
    assert (process.returncode, finding["code"], output_directory.exists()) == (3, "loop-not-realtime", False)
    assert expected_text in finding["message"]


@needs_fifo
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGHUP, signal.SIGHUP]])
def test_interrupted_run_is_saved_and_fails_when_stderr_is_unwritable(output_directory, signals):
    without_stderr = ("env", "--default-signal=HUP", "sh", "-c", 'exec "$@" 2>/dev/full', "sh")
    process = start_measurement(output_directory, "--duration", "1min", "--max-missed", "any", wrapper=without_stderr)
    wait_for_value((output_directory / "run.json").exists)
    for number in signals:
        process.send_signal(number)
    (run,) = json.loads(process.communicate(timeout=60)[0])["runs"]
    assert (process.returncode, run["conditions"]["state"]) == (1, "incomplete")
    assert run["loops"][0]["lost_samples"] == 0


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--bare-metal --vm plc", "usage"),
        ("--vm plc --cpu 1", "usage"),
        ("--bare-metal --period 250", "usage"),
        ("--bare-metal --load disco", "usage"),
        ("--bare-metal --period 0us", "measure-invalid"),
        ("", "not-applied"),
    ],
)
def test_invalid_options_are_refused_and_write_nothing(rtpart, output_directory, arguments, code):
    result = rtpart("measure", *arguments.split(), "--out", output_directory, "--json")
    assert (result.code, result.codes, output_directory.exists()) == (2, [code], False)


@needs_fifo
def test_vm_run_uses_vm_loop_under_load_and_stores_evidence(rtpart, host, output_directory):
    with run_guest(host, "plc", PLC_CMDLINE), run_guest(host, "hmi"):
        options = ("--duration", "0.3s", "--load", "cpu", "--max-missed", "any")
        result = rtpart("measure", *options, "--out", output_directory, "--json", system=host)
    (run,) = result.json["runs"]
    conditions, (loop,) = run["conditions"], run["loops"]
    assert (result.code, run["representative"], loop["cycles"] + loop["skipped"]) == (0, True, 150)
    assert (conditions["loop"]["deadline_ns"], conditions["load_proof"][0]["where"]) == (MS, "hmi")
    assert {"plan.json", "machine.json", "audit-before.json", "audit-after.json"} < set(conditions["files"])
    assert rtpart("report", output_directory, "--json").json == result.json


@needs_fifo
def test_vm_resumes_default_loop_when_client_disconnects(rtpart, host, output_directory):
    def wait_for_status(client, state):
        while True:
            client.send(HelloRequest())
            for event in client.receive():
                if isinstance(event, Status) and event.run and event.run.state == state:
                    return event

    with run_guest(host, "plc", PLC_CMDLINE):
        with closing(Client(host, "plc")) as client:
            client.send(StartRun(1, LOOP, 100 * SECOND))
            wait_for_status(client, "running")
            assert rtpart("measure", "--out", output_directory, "--json", system=host).codes == ["agent-busy"]
        with closing(Client(host, "plc")) as client:
            before = wait_for_status(client, "stopped")
            after = wait_for_value(
                lambda: (status := wait_for_status(client, "stopped")).loops != before.loops and status
            )
    assert after.run == before.run
    assert after.loops[0].cycles > before.loops[0].cycles


@needs_fifo
@pytest.mark.parametrize(
    ("inject_fault", "code"),
    [(lambda agent: agent.kill(), "no-data"), (lambda agent: demote_threads(agent.pid), "run-void")],
)
def test_run_fails_when_agent_dies_or_loses_fifo(rtpart, host, output_directory, monkeypatch, inject_fault, code):
    record = measurement.Session.record_run
    with run_guest(host, "plc", PLC_CMDLINE) as agent:
        monkeypatch.setattr(
            measurement.Session, "record_run", lambda *arguments: (inject_fault(agent), record(*arguments))
        )
        result = rtpart(
            "measure", "--duration", "1min", "--max-missed", "any", "--out", output_directory, "--json", system=host
        )
    assert (result.code, result.codes[0]) == (1, code)
    assert result.json["runs"][0]["conditions"]["state"] != "complete"


def demote_threads(pid):
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))


@pytest.mark.parametrize(("cmdline", "code"), [("", "no-loop"), ("rtpart.cpus=1023", "loop-not-realtime")])
def test_guest_without_realtime_loop_is_not_measured(rtpart, host, output_directory, cmdline, code):
    with run_guest(host, "plc", cmdline):
        result = rtpart("measure", "--out", output_directory, "--json", system=host)
    assert (result.code, result.codes, output_directory.exists()) == (3, [code], False)


def test_vm_without_collector_reports_no_data(rtpart, host, output_directory):
    result = rtpart("measure", "--out", output_directory, "--json", system=host)
    assert (result.code, result.codes, output_directory.exists()) == (1, ["no-data"], False)


def test_run_is_refused_when_required_audit_fails(host, output_directory, monkeypatch):
    monkeypatch.setattr(audit, "audit_host", lambda _: Audit(False, 1, (), ()))
    monkeypatch.setattr(measurement, "AUDIT_TIMEOUT_S", 0)
    with pytest.raises(CheckFailed, match="audit before the run fails"):
        measurement.run_measurement(host, Request(out=output_directory, require_audit=True), print, Event())
    assert not output_directory.exists()


@needs_fifo
def test_pmu_run_records_counters_or_is_refused(rtpart, output_directory):
    result = rtpart(
        *MEASURE_BARE_METAL,
        "--pmu",
        "--duration",
        "0.1s",
        "--max-missed",
        "any",
        "--out",
        output_directory,
        system=System(),
    )
    if output_directory.exists():
        assert json.loads((output_directory / "results.json").read_bytes())["loops"][0]["pmu"]["instructions"] > 0
    else:
        assert (result.code, result.codes) == (2, ["pmu-unavailable"])


@needs_fifo
@pytest.mark.parametrize("verdicts", [(False, True), (True, False)])
def test_failed_audit_before_or_after_fails_command_and_api(rtpart, host, tmp_path, monkeypatch, verdicts):
    results = cycle(verdicts)
    monkeypatch.setattr(audit, "audit_host", lambda _: Audit(next(results), 1, (), ()))
    monkeypatch.setattr(api, "System", lambda: host)
    with run_guest(host, "plc", PLC_CMDLINE):
        options = ("--duration", "0.1s", "--max-missed", "any", "--out", tmp_path / "command", "--json")
        result = rtpart("measure", *options, system=host)
        with pytest.raises(api.RunFailed, match=r"audit .* the run failed") as raised:
            api.measure(tmp_path / "api", duration="0.1s")
    assert (result.code, "audit-failed" in result.codes) == (1, True)
    assert raised.value.run.conditions.state == "complete"
