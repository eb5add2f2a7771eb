import shutil

import pytest
from lxml import html
from msgspec.structs import replace

from partitioner.cli.views import acceptance
from partitioner.enforce import inventory as inventory_module
from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import read_current_plan
from partitioner.machine.facts import Nic
from partitioner.model.codec import compute_digest
from partitioner.model.finding import make_warning
from partitioner.model.plan_hash import hash_plan
from partitioner.runs.format import INVENTORY_FILE, Audited, LoadProof
from partitioner.system.vms.hypervisor import Hypervisor
from tests.support.agents import HELLO, LOOP, make_cycles, write_run
from tests.support.fieldbus import make_bus_counters
from tests.support.hosts import make_partitioned_host
from tests.support.machines import make_machine
from tests.support.monitoring import make_agent_status
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec

VMS = {"plc": make_realtime_vm(loop={"period": "1ms", "working_set": "0B"}), "hmi": make_best_effort_vm()}
PASSED = Audited(True, 1, (), ())
PROOF = (LoadProof("hmi", 10**6, 10**6),)
LATER = "2026-01-02T00:00:00+00:00"
BIOS = "/sys/class/dmi/id/bios_version"


class Harness:
    def __init__(self, directory, rtpart):
        self.directory, self.rtpart = directory, rtpart
        machine = make_machine(4, virtual=False, nics=(Nic("enp3s0", "igc", "0000:03:00.0", "8086:125b"),))
        self.host, _ = make_partitioned_host(directory, make_spec(VMS, name="<b>line</b>"), machine)
        self.agent = make_agent_status([3000, 61000])
        for path, text in (
            (BIOS, "1.0"),
            ("/firmware/enp3s0", "2017:888d"),
            ("/sys/class/dmi/id/product_serial", "S7"),
        ):
            self.host.put_file(path, text)

    def record_run(self, name, wakeups=(2000, 41000), attached=None, **conditions):
        attached = {INVENTORY_FILE: inventory_module.collect_audited_inventory(self.host, audit_host(self.host))[0]} | (
            attached or {}
        )
        defaults = {"audit_before": PASSED, "audit_after": PASSED, "load": "cpu", "load_proof": PROOF}
        return write_run(
            self.directory / "runs" / name, make_cycles(wakeups), attached=attached, **defaults | conditions
        )

    def run_acceptance(self, *runs, criteria="--min-duration 2ms"):
        options = [*criteria.split(), *(argument for run in runs for argument in ("--run", run))]
        result = self.rtpart(
            "audit", "--html", self.directory / "acceptance.html", *options, "--json", system=self.host
        )
        return result.code, result.json["acceptance"]

    def get_section_text(self, part):
        page = html.fromstring((self.directory / "acceptance.html").read_bytes())
        assert page.xpath("//script | //h1/* | //@src | //@href") == ["data:,"]
        return " ".join(" ".join(page.get_element_by_id(part).itertext()).split())


@pytest.fixture
def harness(tmp_path, rtpart, monkeypatch):
    harness = Harness(tmp_path, rtpart)
    for module in (acceptance, inventory_module):
        monkeypatch.setattr(module, "read_agent_status", lambda *_: harness.agent)
    return harness


def test_report_contains_identity_versions_settings_worst_case_and_untested_items(harness):
    one, _ = harness.record_run("one", load="cpu"), harness.record_run("two", (1000, 52000, 3000), load="cache")
    code, result = harness.run_acceptance(harness.directory / "runs", one)
    assert (code, result["verdict"], harness.get_section_text("verdict")[:7]) == (0, "passed", "Passed.")
    assert result["vms"]["plc"]["measured"] == {"cycles": 5, "missed": 0, "wakeup_ns": 52000, "execution_ns": 5000}
    assert all(
        part in harness.get_section_text("identity")
        for part in ("S7", "<b>line</b>", hash_plan(read_current_plan(harness.host)))
    )
    assert all(
        part in harness.get_section_text("versions")
        for part in ("BIOS 1.0", "enp3s0 2017:888d", "kernel of plc 6.12.0-rt")
    )
    assert "load: cache, cpu 5 0 52 us 5 us 1 ms" in harness.get_section_text("worst")
    assert "unknown load 2 0 61 us" in harness.get_section_text("worst")
    assert all(setting.key in harness.get_section_text("in-force") for setting in audit_host(harness.host).settings)
    assert "plc under these loads: cpu-pulsed, memory, disk, network, graphics, hmi-reboot" in harness.get_section_text(
        "not-tested"
    )
    assert all(line.setting in harness.get_section_text("firmware") for line in audit_host(harness.host).firmware)
    assert "The fieldbus of plc" in harness.get_section_text("not-tested")


def update_microcode(harness, _):
    lines = harness.host.read_text("/proc/cpuinfo").splitlines()
    harness.host.put_file(
        "/proc/cpuinfo", "\n".join("microcode : 0xbad" if "microcode" in line else line for line in lines)
    )


CHANGES = {
    "kernel": lambda harness, _: harness.host.put_file("/proc/sys/kernel/osrelease", "6.12.99-rt"),
    "microcode": update_microcode,
    "BIOS": lambda harness, _: harness.host.put_file(BIOS, "1.1"),
    "QEMU": lambda _, patch: patch.setattr(Hypervisor, "get_versions", lambda _: ("99.0.0", "1.0.0")),
    "firmware of enp3s0": lambda harness, _: harness.host.put_file("/firmware/enp3s0", "2020:888d"),
    "kernel of plc": lambda harness, _: setattr(
        harness, "agent", replace(harness.agent, hello=replace(HELLO, kernel="7.0"))
    ),
    "the plan": lambda harness, _: apply_plan(harness.host, make_spec(VMS, name="other"), "spec.toml"),
}


@pytest.mark.parametrize("part", CHANGES)
def test_platform_change_makes_earlier_runs_stale(harness, monkeypatch, part):
    run = harness.record_run("one")
    CHANGES[part](harness, monkeypatch)
    code, result = harness.run_acceptance(run)
    (evidence,) = result["evidence"]
    assert (code, result["verdict"], result["vms"]["plc"]["measured"]) == (1, "incomplete", None)
    assert (evidence["standing"], evidence["reason"].startswith(f"{part} changed from")) == ("stale", True)
    assert ([item["code"] for item in result["findings"]], "stale" in harness.get_section_text("runs")) == (
        ["evidence-stale"],
        True,
    )


UNFIT = {
    "a longer period": ({"loop": replace(LOOP, period_ns=2 * LOOP.period_ns)}, "other-loop"),
    "spinning": ({"loop": replace(LOOP, wake="spin")}, "other-loop"),
    "other work": ({"loop": replace(LOOP, reads=5)}, "other-loop"),
    "a stall": ({"stall_ns": 5}, "other-loop"),
    "bare metal": ({"vm": None, "placement": "bare-metal"}, "other-loop"),
    "interrupted": ({"state": "incomplete"}, "flawed"),
    "drift meanwhile": ({"audit_after": replace(PASSED, ok=False)}, "flawed"),
}


def test_run_of_other_machine_or_loop_does_not_count(harness):
    for name, (conditions, _) in UNFIT.items():
        harness.record_run(name, **conditions)
    harness.host.put_file("/sys/class/dmi/id/product_serial", "S8")
    harness.record_run("its twin")
    harness.host.put_file("/sys/class/dmi/id/product_serial", "S7")
    _, result = harness.run_acceptance(harness.directory / "runs")
    statuses = {item["path"].rpartition("/")[2]: item["standing"] for item in result["evidence"]}
    assert statuses == {name: status for name, (_, status) in UNFIT.items()} | {"its twin": "other-box"}
    assert (result["verdict"], "The latency of plc" in harness.get_section_text("not-tested")) == ("incomplete", True)


@pytest.mark.parametrize("state", ["complete", "incomplete"])
def test_missed_deadline_fails_acceptance_even_in_incomplete_run(harness, state):
    code, result = harness.run_acceptance(harness.record_run("good"), harness.record_run("bad", (999000,), state=state))
    assert (code, result["verdict"], harness.get_section_text("verdict")) == (
        1,
        "failed",
        "Failed. A run missed deadlines.",
    )


def test_misses_outside_runs_prevent_pass(harness):
    harness.agent = make_agent_status([3000], missed=1)
    assert harness.run_acceptance(harness.record_run("good"))[1]["verdict"] == "incomplete"
    assert "missed deadlines outside these runs" in harness.get_section_text("verdict")


def test_drift_fails_acceptance_and_is_listed_first(harness):
    run = harness.record_run("good")
    harness.host.put_file("/proc/sys/vm/stat_interval", 7)
    code, result = harness.run_acceptance(run)
    assert (code, result["verdict"]) == (1, "failed")
    assert "Value drift /proc/sys/vm/stat_interval" in harness.get_section_text("in-force")


def test_virtual_host_never_passes_and_unreadable_version_is_listed(harness):
    run = harness.record_run("good")
    harness.host.put_file("/sys/class/dmi/id/sys_vendor", "QEMU")
    harness.host.remove_file("/firmware/enp3s0")
    assert harness.run_acceptance(run)[1]["verdict"] == "incomplete"
    assert "not representative" in harness.get_section_text("worst")
    assert "firmware of enp3s0" in harness.get_section_text("not-tested")


def test_invalid_run_or_destination_is_refused_without_replacing_report(harness, rtpart, tmp_path):
    (report := tmp_path / "acceptance.html").write_text("earlier")
    assert rtpart("audit", "--html", report, "--run", tmp_path, "--json", system=harness.host).codes == ["run-invalid"]
    assert report.read_text() == "earlier"
    assert rtpart("audit", "--html", report / "acceptance.html", "--json", system=harness.host).codes == [
        "out-unwritable"
    ]


def test_report_replaces_unedited_report_but_no_user_file(harness, rtpart, tmp_path):
    (user_file := tmp_path / "line.toml").write_text("version = 1")
    assert rtpart("audit", "--html", user_file, "--json", system=harness.host).codes == ["out-exists"]
    assert user_file.read_text() == "version = 1"
    assert (harness.run_acceptance()[1]["verdict"], harness.run_acceptance(harness.record_run("good"))[0]) == (
        "incomplete",
        0,
    )
    with (tmp_path / "acceptance.html").open("a") as page:
        page.write("<p>Signed</p>")
    assert rtpart("audit", "--html", tmp_path / "acceptance.html", "--json", system=harness.host).codes == [
        "out-exists"
    ]


@pytest.mark.parametrize(
    ("counts", "verdict", "code"),
    [
        ({}, "passed", None),
        ({"lost": 1}, "failed", "frames-missed"),
        ({"late": 1}, "failed", "frames-missed"),
        ({"received": 0}, "incomplete", "evidence-unfit"),
    ],
)
def test_fieldbus_does_not_pass_with_lost_late_or_no_frames(harness, counts, verdict, code):
    _, result = harness.run_acceptance(harness.record_run("bus", bus=make_bus_counters(**counts)))
    assert (result["verdict"], next((item["code"] for item in result["findings"]), None)) == (verdict, code)


@pytest.mark.parametrize(
    ("conditions", "criteria", "unmet"),
    [
        ({}, "", ["plc has 2 ms of current runs under load, and needs 1 h."]),
        ({"load": None}, "--min-duration 2ms", ["plc has no current run under a proven load."]),
        ({"load_proof": ()}, "--min-duration 2ms", ["plc has no current run under a proven load."]),
        (
            {"findings": (make_warning("load-low", "", ""),)},
            "--min-duration 2ms",
            ["plc has no current run under a proven load."],
        ),
        ({"duration_ns": 86_400 * 10**9}, "", ["plc has no current run."]),
        ({"load": None}, "--min-duration 2ms --allow-idle", []),
    ],
)
def test_exit_code_is_0_only_when_runs_meet_criteria(harness, conditions, criteria, unmet):
    code, result = harness.run_acceptance(harness.record_run("run", **conditions), criteria=criteria)
    assert (code, result["verdict"], result["unmet"]) == ((1, "incomplete", unmet) if unmet else (0, "passed", []))
    assert f"at least {'2 ms' if criteria else '1 h'} of current runs" in harness.get_section_text("criteria")


def test_run_without_a_manifest_prevents_a_pass(harness):
    harness.record_run("good")
    (harness.record_run("bad", (999000,)) / "run.json").unlink()
    code, result = harness.run_acceptance(harness.directory / "runs")
    assert (code, result["verdict"], result["findings"][0]["code"]) == (1, "incomplete", "run-skipped")


def test_copy_of_a_run_adds_no_duration(harness):
    shutil.copytree(harness.record_run("run"), harness.directory / "runs/copy")
    _, result = harness.run_acceptance(harness.directory / "runs", criteria="--min-duration 4ms")
    assert (result["verdict"], result["vms"]["plc"]["measured"]["cycles"]) == ("incomplete", 2)
    assert [finding["code"] for finding in result["findings"]] == ["run-duplicate"]


@pytest.mark.parametrize(
    ("conditions", "verdict"),
    [
        ({}, "passed"),
        ({"load": "disk"}, "failed"),
        ({"started": "2025-01-01T00:00:00+00:00"}, "failed"),
        ({"wakeups": (2000, 3000)}, "failed"),
        ({"state": "incomplete"}, "failed"),
        ({"loop": replace(LOOP, wake="spin")}, "failed"),
    ],
)
def test_failure_counts_after_a_change_until_a_later_run_of_the_same_kind_passes(harness, conditions, verdict):
    failed = harness.record_run("failed", (2000, 3000, 999000))
    CHANGES["the plan"](harness, None)
    assert harness.run_acceptance(failed)[1]["verdict"] == "failed"
    later = harness.record_run("later", **{"wakeups": (2000,) * 4, "started": LATER} | conditions)
    assert harness.run_acceptance(failed, later)[1]["verdict"] == verdict


def test_retry_without_a_change_does_not_supersede_a_failure(harness):
    runs = harness.record_run("failed", (999000,)), harness.record_run("retry", started=LATER)
    assert harness.run_acceptance(*runs)[1]["verdict"] == "failed"
    CHANGES["BIOS"](harness, None)
    assert harness.run_acceptance(*runs)[1]["verdict"] == "failed"


def test_stale_run_with_an_injected_stall_is_no_failure(harness):
    run = harness.record_run("stalled", (999000,), stall_ns=999000)
    CHANGES["BIOS"](harness, None)
    assert harness.run_acceptance(run)[1]["verdict"] == "incomplete"


def test_run_that_stores_the_digest_of_a_reworded_plan_stays_current(harness):
    inventory, plan = inventory_module.collect_audited_inventory(harness.host, audit_host(harness.host))
    reworded = replace(plan, settings=tuple(replace(setting, why="earlier wording") for setting in plan.settings))
    run = harness.record_run(
        "run", attached={INVENTORY_FILE: replace(inventory, plan_hash=compute_digest(reworded)), "plan.json": reworded}
    )
    assert harness.run_acceptance(run)[1]["verdict"] == "passed"
