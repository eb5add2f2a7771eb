"""What an earlier rtpart wrote opens in this one, and what a later one wrote is refused.

The files under v1/ are never made again. Where a test here fails, teach the reader the old format.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from partitioner import api
from partitioner.enforce.journal import read_current_plan, read_generation, read_journal
from partitioner.experiment import directory
from partitioner.experiment.design import load_experiment
from partitioner.experiment.host_lease import LEASE_FILE, Lease
from partitioner.lab.scenario.load import load_scenario
from partitioner.machine.load import load_machine
from partitioner.model.codec import decode_json
from partitioner.model.finding import Refused
from partitioner.model.plan import Plan
from partitioner.model.setting import Audit
from partitioner.resources.common.domains import get_domain_xml
from partitioner.runs.format import read_inventory
from partitioner.spec.load import load_spec
from partitioner.system.paths import STATE
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.formats.record import WAKEUPS, read_host_files
from tests.support.boot_loaders import GrubHost
from tests.support.kernel import POOL

V1 = Path(__file__).with_name("v1")
LATER = "it has format version 2, and this rtpart reads version 1"


def write_files(host, files):
    for name, file in files.items():
        host.resolve_path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file, str):
            host.resolve_path(name).symlink_to(file)
        else:
            host.resolve_path(name).write_bytes(file[1].encode("latin-1"))
            host.resolve_path(name).chmod(file[0])


def make_later(path):
    """With a key that this rtpart cannot read, which must not be what it complains of."""
    if path.suffix == ".toml":
        path.write_text("novelty = 1\n" + path.read_text().replace("version = 1", "version = 2"))
    else:
        path.write_text(json.dumps({"novelty": 1, "name": [], "current": []} | {"version": 2}))


def check_plan(plan):
    plc = plan.vms["plc"]
    assert (plan.name, plan.host.cpus, plan.vms["hmi"].cpus) == ("presse-süd", {0}, {1, 2, 3})
    assert (plc.cpus, plc.realtime_cpus, plc.memory_bytes, plc.loop.period_ns) == ({4, 5}, {5}, 512 << 20, 10**6)
    assert plc.uuid == "a4dc3f46-d53e-5baa-b19c-f5fb71968013"
    assert "nohz_full=4-5" in plan.kernel_args


@pytest.fixture
def stored_copy(tmp_path):
    return shutil.copytree(V1, tmp_path / "v1")


@pytest.fixture
def host(tmp_path):
    """As the earlier rtpart left it, in the same boot. `stock` is its files without that."""
    host, left = GrubHost(tmp_path / "host"), json.loads((V1 / "host.json").read_bytes())
    write_files(host, left["disk"])
    host.boots = left["boots"] - 1
    host.reboot()
    host.original_files = {name: file for name, file in read_host_files(host).items() if name not in left["disk"]}
    write_files(host, left["live"])
    shutil.copytree(V1 / "state", host.resolve_path(STATE), dirs_exist_ok=True)
    for xml in get_domain_xml(read_current_plan(host)).values():
        connect_hypervisor(host).define_domain(xml)
    return host


def test_stored_files_match_recorded_digest():
    files = sorted(path for path in V1.rglob("*") if path.is_file())
    assert hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16] == "668d408fa4d34820"


def test_specs_experiments_and_scenarios_open():
    spec, first = load_spec(V1 / "spec.toml"), load_spec(V1 / "init.toml")
    assert (spec.name, spec.vms["plc"].disk.path, spec.vms["hmi"].memory_bytes) == ("presse-süd", "/dev/sdb", 1 << 30)
    assert (first.vms["plc"].loop.period_ns, first.vms["hmi"].cores, first.host.cores) == (10**6, "rest", 1)
    (arm,) = load_experiment(V1 / "experiment.toml").arms
    assert (arm.name, arm.vm, arm.request.duration_ns) == ("partitioned-vm", "plc", 200 * 10**6)
    scenario = load_scenario(V1 / "scenario.toml")
    assert (scenario.machine_config.cpus, scenario.machine_config.memory_bytes, scenario.steps[0].do) == (
        6,
        8 << 30,
        "apply",
    )


def test_saved_output_opens(rtpart):
    machine = load_machine(V1 / "inspect.json")
    assert (machine.cpus, len(machine.cores), machine.kernel.release) == (set(range(6)), 6, "6.12.0-rt-amd64")
    assert api.plan(V1 / "spec.toml", machine).vms["plc"].realtime_cpus == {5}
    check_plan(decode_json((V1 / "plan.json").read_bytes(), Plan))
    audit = decode_json((V1 / "audit.json").read_bytes(), Audit)
    pool = next(setting for setting in audit.settings if setting.key == POOL)
    assert (audit.ok, audit.generation, pool.state, str(pool.found)) == (True, 1, "ok", "256")
    compared = rtpart("diff", V1 / "audit.json", V1 / "audit.json", "--json").json
    assert (compared["kind"], compared["same"]) == ("audit", True)


def test_stored_run_directory_opens(rtpart, tmp_path):
    run = api.read_run(V1 / "run")
    (loop,) = run.report.loops
    statistics = loop.wakeup_ns
    assert (loop.cycles, loop.missed, statistics.min, statistics.mean, statistics.max) == (200, 0, 2000, 2460, 45_000)
    assert (statistics.p50, statistics.p99) == pytest.approx((2000, 3000), rel=0.01)
    assert (run.conditions.state, run.conditions.host_cpus, run.conditions.audit_after.ok) == ("complete", (5,), True)
    assert run.samples()["wakeup_ns"].tolist() == WAKEUPS
    assert run.series()["cycles"].tolist() == [200]
    assert read_inventory(run.path, run.conditions).vms["plc"].realtime_cpus == {5}
    assert load_machine(run.path / "machine.json").cpus == set(range(6))
    check_plan(decode_json((run.path / "plan.json").read_bytes(), Plan))
    assert rtpart("anonymise", run.path, "--out", tmp_path / "copy").code == 0


def test_stored_experiment_directory_opens(rtpart):
    result = rtpart("report", V1 / "experiment", "--json")
    (run,) = result.json["runs"]
    trial = run["conditions"]["trial"]
    assert (result.code, trial["experiment"], trial["arm"], trial["repeat"]) == (0, "kept", "partitioned-vm", 1)
    assert run["loops"][0]["wakeup_ns"]["max"] == 45_000
    assert decode_json((V1 / "experiment/experiment.json").read_bytes(), directory.Manifest).order == (
        "0001-partitioned-vm-r1",
    )
    lease = decode_json((V1 / "custody.json").read_bytes(), Lease)
    assert (lease.original.source, set(lease.started)) == ("/etc/rtpart/spec.toml", {"plc", "hmi"})


def test_stored_state_opens_and_undo_restores_host(rtpart, host):
    journal = read_journal(host)
    assert (journal.current, journal.default.kernel, host.read_text(POOL)) == (1, "6.12.0-rt-amd64", "256")
    check_plan(read_generation(host, 1).plan)
    assert rtpart("undo", system=host).code == 0
    assert {name: file for name, file in read_host_files(host).items() if not re.match(f"{STATE}|/run/", name)} == {
        name: file for name, file in host.original_files.items() if not re.match(f"{STATE}|/run/", name)
    }
    assert (read_current_plan(host), connect_hypervisor(host).get_definition("plc"), host.read_text(POOL)) == (
        None,
        None,
        "0",
    )


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        ("journal.json", ["apply", "undo", "up", "down", "audit", "reconcile"]),
        ("generations/1/plan.json", ["apply", "undo", "up", "audit", "reconcile"]),
        ("guests/plc.json", ["apply"]),
        (Path(LEASE_FILE).name, ["experiment --restore"]),
    ],
)
def test_later_state_is_refused_and_nothing_changes(rtpart, host, name, commands):
    make_later(host.resolve_path(f"{STATE}/{name}"))
    host.effects = []
    for command in commands:
        result = rtpart(*command.split(), *[V1 / "spec.toml"] * (command == "apply"), "--json", system=host)
        assert (result.code, result.codes, LATER in result.out) == (3, ["state-unreadable"], True), command
    assert host.effects == []


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("spec.toml", "apply spec.toml"),
        ("experiment.toml", "experiment experiment.toml --out new"),
        ("scenario.toml", "lab run scenario.toml --out new"),
        ("inspect.json", "plan spec.toml --machine inspect.json --out new"),
        ("audit.json", "diff audit.json audit.json"),
        ("plan.json", "diff plan.json plan.json"),
        ("run/run.json", "report run --csv new"),
        ("run/run.json", "anonymise run --out new"),
        ("experiment/experiment.json", "report experiment --csv new"),
        ("experiment/experiment.json", "anonymise experiment --out new"),
    ],
)
def test_later_file_is_refused_and_nothing_is_written(rtpart, stored_copy, monkeypatch, name, command):
    monkeypatch.chdir(stored_copy)
    make_later(stored_copy / name)
    result = rtpart(*command.split(), "--json")
    (finding,) = result.json["findings"]
    assert (result.code, finding["message"].endswith(f"{name}: {LATER}")) == (2, True)
    assert "later" in finding["remedy"]
    assert not (stored_copy / "new").exists()


def test_experiment_does_not_resume_in_directory_of_later_format(stored_copy):
    expected = decode_json((stored_copy / "experiment/experiment.json").read_bytes(), directory.Manifest)
    make_later(stored_copy / "experiment/experiment.json")
    with pytest.raises(Refused, match=LATER):
        directory.check_output_directory(stored_copy / "experiment", expected)
