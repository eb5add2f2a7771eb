import pickle
import re
import signal
import subprocess
import sys
from threading import Event
from types import MappingProxyType

import numpy as np
import pytest

from partitioner import api
from partitioner.model.codec import encode_json
from partitioner.model.units import MIB
from partitioner.system.paths import get_shipped_path
from tests.support.agents import needs_fifo
from tests.support.data import PROJECT
from tests.support.hosts import make_partitioned_host
from tests.support.specs import make_document

MACHINE, SPEC = get_shipped_path("examples/machines/xeon-2s.json"), get_shipped_path("examples/demo.toml")
PAGE = PROJECT / "docs/api.md"


def test_inspect_and_plan_return_what_the_commands_print(rtpart):
    assert encode_json(api.inspect(MACHINE)).decode() == rtpart("inspect", "--machine", MACHINE, "--json").out
    assert (
        encode_json(api.plan(str(SPEC), MACHINE)).decode() == rtpart("plan", SPEC, "--machine", MACHINE, "--json").out
    )
    assert set(api.plan(make_document(), api.inspect(MACHINE)).vms) == {"plc", "hmi"}


def test_audit_returns_drift_as_result(tmp_path, monkeypatch):
    host, _ = make_partitioned_host(tmp_path)
    monkeypatch.setattr(api, "System", lambda: host)
    assert api.audit().ok
    host.put_file("/proc/sys/vm/stat_interval", 1)
    assert [setting.key for setting in api.audit().settings if setting.fails] == ["/proc/sys/vm/stat_interval"]


def make_spec(**plc_keys):
    plc = MappingProxyType({"role": "realtime", "memory": "1GiB", **plc_keys})
    return MappingProxyType({"version": 1, "vm": MappingProxyType({"plc": plc})})


@pytest.mark.parametrize("cpus", [(4, 5), range(4, 6), frozenset({5, 4}), np.array([4, 5]), [np.int64(4), "5"]])
def test_plan_accepts_any_mapping_and_sequence(cpus):
    machine = api.inspect(MACHINE)
    assert api.plan(make_spec(cpus=cpus), machine) == api.plan(make_spec(cpus=[4, 5]), machine)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cores": 16**50_000}, "vm.plc.cores: the integer exceeds"),
        ({"loop": {1: 2}}, "vm.plc.loop: every key must be a string"),
        ({"cpus": b"4"}, "vm.plc.cpus"),
        ({"cpus": object()}, "vm.plc.cpus"),
    ],
)
def test_plan_refuses_values_that_no_file_can_contain(keys, message):
    with pytest.raises(api.Refused, match=message):
        api.plan(make_spec(**keys), MACHINE)


def test_plan_refuses_huge_integer_in_file(tmp_path):
    (tmp_path / "spec.toml").write_text(f'version = 1\n[vm.plc]\nrole = "realtime"\ncores = 0x{"f" * 50_000}')
    with pytest.raises(api.Refused, match=r"vm\.plc\.cores: the integer exceeds"):
        api.plan(tmp_path / "spec.toml", MACHINE)


@pytest.mark.parametrize("function", [api.inspect, api.plan, api.measure, api.read_run])
@pytest.mark.parametrize("path", [5, b"run", "a\0b"])
def test_invalid_path_is_refused(function, path):
    with pytest.raises(api.Refused):
        function(path)


@pytest.mark.parametrize(
    "keys",
    [
        {"period": 250},
        {"load": "disco"},
        {"vm": "plc"},
        {"wake": "nap"},
        {"reads": "5"},
        {"reads": 5.5},
        {"reads": 16**50_000},
        {"cpu": True},
        {"raw": "false"},
        {"load_command": ["yes"]},
        {"load_command": "yes\0"},
        {"progress": None},
        {"stop": True},
    ],
)
def test_bad_input_raises_with_findings_and_prints_nothing(tmp_path, capfd, keys):
    with pytest.raises(api.Refused) as raised:
        api.measure(tmp_path / "out", bare_metal=True, **keys)
    assert (raised.value.findings[0].code, capfd.readouterr(), list(tmp_path.iterdir())) == ("usage", ("", ""), [])


@needs_fifo
def test_measured_run_reads_back_with_arrays_and_causes(tmp_path):
    run = api.measure(tmp_path, bare_metal=True, duration="0.1s", period="1ms", span="1MiB", raw=True)
    (loop,) = run.report.loops
    assert run == api.read_run(tmp_path / "run.json")
    assert (len(run.samples()), run.series()["cycles"].sum()) == (loop.cycles, loop.cycles)
    assert run.conditions.loop.span_bytes == MIB
    assert all(cycle.cause.host_release_ns == cycle.release_ns for cycle in loop.worst)
    with pytest.raises(api.Refused, match=r"no pmu-0\.npy"):
        run.pmu()


@needs_fifo
def test_stopped_measurement_raises_with_its_run(tmp_path):
    stop = Event()
    with pytest.raises(api.RunFailed, match="interrupted") as raised:
        api.measure(
            tmp_path, bare_metal=True, duration="1min", stop=stop, progress=lambda line: "cycles" in line and stop.set()
        )
    run = raised.value.run
    assert run == api.read_run(tmp_path) == pickle.loads(pickle.dumps(raised.value)).run
    assert (run.conditions.state, run.report.loops[0].cycles > 0) == ("incomplete", True)


@needs_fifo
@pytest.mark.parametrize(
    ("interrupt", "exception"),
    [(lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt), (sys.exit, SystemExit)],
)
def test_interrupted_measurement_is_finalised_before_exception_propagates(tmp_path, interrupt, exception):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(exception):
            api.measure(
                tmp_path, bare_metal=True, duration="1min", progress=lambda line: "cycles" in line and interrupt()
            )
    finally:
        assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    run = api.read_run(tmp_path)
    assert (run.conditions.state, "results.json" in run.conditions.files) == ("incomplete", True)
    assert run.report.loops[0].cycles > 0


def test_manual_lists_every_public_name():
    assert [name for name in api.__all__ if not re.search(rf"`{name}\b", PAGE.read_text())] == []


@needs_fifo
@pytest.mark.slow
def test_manual_example_type_checks_and_runs(tmp_path):
    (tmp_path / "examples").symlink_to(get_shipped_path("examples"))
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    subprocess.run([sys.executable, "-m", "mypy", "--strict", script], cwd=PROJECT, check=True)
    assert "p99" in subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
