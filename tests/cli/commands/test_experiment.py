import json
import os
from types import SimpleNamespace

import pytest

from partitioner.experiment.design import load_experiment
from partitioner.experiment.preflight import plan_arms
from partitioner.machine.load import load_machine
from partitioner.model.codec import encode_json
from partitioner.system.host import System
from partitioner.system.paths import get_shipped_path
from tests.support.agents import needs_fifo

EXAMPLES = sorted(get_shipped_path("examples/experiments").glob("*.toml"))
MACHINE = get_shipped_path("examples/machines/core-i7-13800hre.json")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_experiment_can_be_planned(rtpart, path):
    result = rtpart("experiment", path, "--check", "--machine", MACHINE, "--json")
    assert result.code == 0, result.out
    assert len({run["arm"] for run in result.json["runs"]}) > 1


def test_intel_example_arms_differ_as_documented():
    def plan_example(name):
        return plan_arms(
            load_experiment(get_shipped_path(f"examples/experiments/{name}.toml")), load_machine(MACHINE), None
        )

    def encode_enforced_settings(plan, resource):
        return encode_json([setting for setting in plan.settings if setting.resource == resource and setting.enforced])

    cache, idle, frequencies = plan_example("cache-allocation"), plan_example("idle-states"), plan_example("frequency")
    masks = [cache[f"partitioned-vm, cache={state}, load=memory"].vms["plc"].l3_mask for state in ("on", "off")]
    assert masks == ["0x3f", None]
    assert b"pm_qos" in encode_enforced_settings(idle["bare-metal, idle=on"], "idle")
    assert b"pm_qos" not in encode_enforced_settings(idle["bare-metal, idle=off"], "idle")
    assert len({encode_enforced_settings(plan, "frequency") for plan in frequencies.values()}) == 4
    assert all(len({plan.kernel_args for plan in arm_plans.values()}) == 1 for arm_plans in (cache, idle, frequencies))


@pytest.mark.parametrize("arguments", [(), ("a.toml", "--restore"), ("a.toml", "--machine", MACHINE)])
def test_conflicting_options_are_refused(rtpart, arguments):
    assert rtpart("experiment", *arguments, "--json").codes == ["usage"]


@needs_fifo
@pytest.mark.slow
def test_experiment_without_spec_runs_each_arm_once_on_this_host(rtpart, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrix = {"period": "1ms", "load": ["none", "cpu"]}
    data = {"version": 1, "name": "here", "duration": "0.2s", "warm_up": "0.1s", "repeats": 2, "matrix": matrix}
    (tmp_path / "here.json").write_text(json.dumps(data))
    first, resumed = (rtpart("experiment", "here.json", "--json", system=System()) for _ in range(2))
    trials = sorted(
        (run["conditions"]["trial"]["arm"], run["conditions"]["trial"]["repeat"]) for run in first.json["runs"]
    )
    assert trials == [("load=cpu", 1), ("load=cpu", 2), ("load=none", 1), ("load=none", 2)]
    assert (first.code, resumed.json) == (0, first.json)
    assert "load=cpu" in (tmp_path / "runs/here/report.html").read_text()
    assert [len(arm["runs"]) for arm in first.json["arms"]] == [2, 2]
    assert "measuring" not in resumed.err


def test_total_size_is_printed_and_refused_when_it_exceeds_free_space(rtpart, tmp_path, monkeypatch):
    data = {"version": 1, "name": "long", "duration": "1d", "raw": True, "matrix": {"period": ["125us", "250us"]}}
    (tmp_path / "long.json").write_text(json.dumps(data))
    arguments = ("experiment", tmp_path / "long.json", "--out", tmp_path / "out")
    space = SimpleNamespace(f_blocks=1000, f_bavail=100, f_frsize=2**30)
    monkeypatch.setattr(os, "statvfs", lambda _: space)
    size = rtpart(*arguments, "--check", "--json", system=System()).json["output_bytes"]
    assert size == pytest.approx(3 * 86400 * (8000 + 4000) * 32, rel=0.001)
    assert "92.75 GiB on disk" in rtpart(*arguments, "--check", system=System()).out
    # Each run fits, and their sum does not.
    space.f_bavail = 50
    for options in (["--check"], []):
        result = rtpart(*arguments, *options, "--json", system=System())
        assert (result.code, result.codes, (tmp_path / "out").exists()) == (2, ["out-unwritable"], False)
        assert "92.75 GiB" in result.out
    other_machine = rtpart(*arguments, "--check", "--machine", MACHINE, "--json")
    assert (other_machine.code, other_machine.codes) == (0, ["out-unwritable"])
