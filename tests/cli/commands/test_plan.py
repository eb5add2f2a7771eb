import json
import shutil

import pytest

from partitioner.system.paths import get_shipped_path
from tests.support.machines import load_capture_facts, make_machine, unpack_capture, write_tree
from tests.support.specs import make_best_effort_vm, make_realtime_vm, write_spec

EXAMPLE = get_shipped_path("examples/press-line.toml")
MACHINES = [path.stem for path in sorted(get_shipped_path("examples/machines").glob("*.json"))]


def test_plan_json_has_documented_keys(rtpart):
    plan = rtpart("plan", EXAMPLE, "--machine", "core-i7-13800hre", "--json").json
    assert plan["host"]["cpus"] == [0, 1]
    assert {key: plan["vms"]["plc"][key] for key in ("cpus", "realtime_cpus", "l3_mask")} == {
        "cpus": [8, 9, 10, 11],
        "realtime_cpus": [10],
        "l3_mask": "0x3f",
    }
    assert all({"key", "wanted", "why"} <= set(setting) for setting in plan["settings"])


def test_out_writes_domain_xml_and_kernel_arguments(rtpart, tmp_path):
    result = rtpart("plan", EXAMPLE, "--machine", "xeon-2s", "--out", tmp_path / "out")
    assert (result.code, "plc loop" in result.out) == (0, True)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"plc.xml", "hmi.xml", "host.cmdline", "guest-plc.cmdline", "plan.json"}
    arguments = json.loads((tmp_path / "out" / "plan.json").read_text())["kernel_args"]
    assert (tmp_path / "out" / "host.cmdline").read_text().split() == arguments


def test_out_refuses_to_overwrite_template(rtpart, tmp_path):
    shutil.copy(get_shipped_path("vm-templates/realtime.xml"), tmp_path / "plc.xml")
    path = write_spec(tmp_path, {"plc": make_realtime_vm(template="plc.xml")})
    result = rtpart("plan", path, "--machine", "xeon-2s", "--out", tmp_path, "--json")
    assert (result.code, result.codes) == (2, ["out-exists"])
    assert (tmp_path / "plc.xml").read_text() == get_shipped_path("vm-templates/realtime.xml").read_text()


@pytest.fixture
def plan_out(rtpart, tmp_path):
    def run_plan(**vms):
        return rtpart("plan", write_spec(tmp_path, vms), "--machine", "xeon-2s", "--out", tmp_path / "out", "--json")

    return run_plan


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["plc.xml", "host.cmdline", "plan.json"])
@pytest.mark.parametrize("planned_before", [False, True])
def test_out_changes_nothing_when_user_file_conflicts(plan_out, tmp_path, name, planned_before):
    (output_directory := tmp_path / "out").mkdir()
    if planned_before:
        plan_out(plc=make_realtime_vm(), hmi=make_best_effort_vm())
    (output_directory / name).write_text("user data")
    before = read_files(output_directory)
    result = plan_out(plc=make_realtime_vm(cores=2))
    assert (result.code, result.codes, read_files(output_directory)) == (2, ["out-exists"], before)


def test_out_replaces_previous_plan_and_removes_only_unmodified_files(plan_out, tmp_path):
    output_directory = tmp_path / "out"
    plan_out(
        plc=make_realtime_vm(), hmi=make_best_effort_vm(), edited=make_best_effort_vm(), base=make_best_effort_vm()
    )
    (output_directory / "edited.xml").write_text("user data")
    assert plan_out(plc=make_realtime_vm(cores=2), panel=make_best_effort_vm(template="out/base.xml")).code == 0
    assert {path.stem for path in output_directory.glob("*.xml")} == {"plc", "panel", "edited", "base"}


def test_out_completes_directory_whose_files_already_match(plan_out, tmp_path):
    plan_out(plc=make_realtime_vm())
    expected_files = read_files(tmp_path / "out")
    (tmp_path / "out/plan.json").unlink()
    assert (plan_out(plc=make_realtime_vm()).code, read_files(tmp_path / "out")) == (0, expected_files)


def test_refused_plan_prints_only_findings_and_writes_nothing(rtpart, tmp_path):
    path = write_spec(tmp_path, {"plc": make_realtime_vm(cores=9)})
    result = rtpart("plan", path, "--machine", "atom-x7425e", "--out", tmp_path / "out", "--json")
    assert (result.code, list(result.json), result.codes) == (2, ["findings"], ["not-enough-cores"])
    assert not (tmp_path / "out").exists()


def test_usage_error_is_reported_as_finding(rtpart):
    result = rtpart("plan", "--json")
    assert (result.code, result.codes) == (2, ["usage"])


@pytest.mark.parametrize("name", [*MACHINES, *load_capture_facts(), "tiny", "one-p-core"])
def test_init_writes_plannable_spec_and_never_overwrites(rtpart, tmp_path, name):
    modelled_machines = {"tiny": make_machine(2, memory=3 << 29), "one-p-core": make_machine(1, smt=True, modules=1)}
    machine = (
        write_tree(modelled_machines[name], tmp_path / "machine")
        if name in modelled_machines
        else unpack_capture(name)
        if name in load_capture_facts()
        else name
    )
    path = tmp_path / "spec.toml"
    assert rtpart("init", path, "--machine", machine).code == 0
    assert set(rtpart("plan", path, "--machine", machine, "--json").json["vms"]) == {"plc", "hmi"}
    assert rtpart("init", "--machine", machine).out == path.read_text()
    assert rtpart("init", path, "--machine", machine).code == 2


def test_init_writes_json_for_json_suffix(rtpart, tmp_path):
    paths = [tmp_path / name for name in ("line.toml", "line.json", "other.JSON")]
    assert [rtpart("init", path, "--machine", "xeon-2s").code for path in paths] == [0, 0, 0]
    first, *others = (rtpart("plan", path, "--machine", "xeon-2s", "--json").json["vms"] for path in paths)
    assert others == [first, first]


def test_init_refuses_single_core_machine(rtpart, tmp_path):
    result = rtpart("init", "--machine", write_tree(make_machine(1, smt=True), tmp_path), "--json")
    assert (result.code, result.codes) == (2, ["not-enough-cores"])
