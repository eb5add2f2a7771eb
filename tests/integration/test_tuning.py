"""Registers that ignore writes, the idle limit and the proofs, on a real kernel. It has no CAT and no cpufreq."""

import json

import pytest

from partitioner.lab.vm import guests
from partitioner.prove.firmware import TRACING
from partitioner.system.paths import get_shipped_path

pytestmark = [pytest.mark.lab, pytest.mark.scenario]

IDLE = "/sys/devices/system/cpu/cpu*/power/pm_qos_resume_latency_us"
STATE = (
    f"cat {IDLE} /proc/sys/vm/nr_hugepages /proc/sys/vm/stat_interval; test -e /sys/class/msr && echo msr; "
    f"cd {TRACING} && cat current_tracer tracing_thresh hwlat_detector/wi*"
)
# rtpart with fake MSRs that store the written values. Everything else is real.
WRITABLE_MSR_SCRIPT = """#!/usr/lib/rtpart/python
import sys
from partitioner.cli import run_command
from partitioner.system.host import System

class Keeping(System):
    registers = {}

    def read_msr(self, cpu, register):
        return self.registers.get((cpu, register), 0)

    def write_msr(self, cpu, register, value):
        self.registers[cpu, register] = value

sys.exit(run_command(sys.argv[1:], Keeping()))
"""


@pytest.fixture(scope="module")
def host(demo_host):
    spec_text = (
        get_shipped_path("examples/demo.toml").read_text().replace('"realtime"\n', '"realtime"\ncache = "50%"\n')
    )
    forced = f'{spec_text}\n[host]\ncache_backend = "msr"\ncache_ways = 12\n'
    optional = forced.replace("cache =", 'frequency = "base"\ncache =')
    demo_host.put("/root/forced.toml", forced.encode())
    demo_host.put("/root/optional.toml", f'optional = ["cache", "frequency"]\n{optional}'.encode())
    return demo_host


@pytest.fixture(autouse=True)
def assert_machine_is_restored(host):
    before = host.check_command(STATE)
    yield
    assert host.check_command(STATE) == before


def run_rtpart(host, arguments, program="rtpart"):
    code, out, err = host.run(f"{program} {arguments} --json", timeout=240)
    assert out, err
    result = json.loads(out)
    return code, result, [finding["code"] for finding in result["findings"]]


def test_apply_fails_if_registers_ignore_writes(host):
    code, _, codes = run_rtpart(host, "apply forced.toml")
    assert (code, codes) == (1, ["cat-write-ignored", "write-failed"])


def test_optional_cache_is_not_enforced_and_idle_limit_is_applied(host):
    code, _, codes = run_rtpart(host, "apply optional.toml")
    assert (code, {"cat-write-ignored", "frequency-unavailable"} <= set(codes)) == (0, True)
    assert host.check_command(f"cat {IDLE}").split() == ["0", "0", "200", "200"]
    code, audit, _ = run_rtpart(host, "audit --deep")
    states = {row["key"]: row["state"] for row in audit["settings"]}
    assert (code, states["cache:plc"], states["frequency:plc"]) == (0, "not-enforced", "not-enforced")
    assert {line["state"] for line in audit["firmware"]} == {"not-visible"}
    host.check_command("rtpart undo")


def test_hardware_latency_tracer_reports_emulator_gaps(host):
    code, proof, codes = run_rtpart(host, "prove firmware --duration 2s --limit 1us")
    assert (code, proof["verdict"], proof["representative"]) == (1, "not-qualified", False)
    assert (codes, proof["smis"]) == (["firmware-latency", "not-representative"], None)
    assert len(proof["longest_gap_ns"]) > 1


def test_cache_proof_runs_all_three_arms(host):
    host.put("/root/keeping", WRITABLE_MSR_SCRIPT.encode(), 0o755)
    _, proof, _ = run_rtpart(host, "prove cache forced.toml --duration 1s --repeats 3 --working-set 64KiB", "./keeping")
    assert (proof["verdict"] in ("helped", "hurt", "did-nothing"), proof["representative"]) == (True, False)
    assert {name: len(arm["repeats"]) for name, arm in proof["arms"].items()} == dict.fromkeys(
        ("alone", "neighbour", "partitioned"), 3
    )
    assert all(arm["execution_ns"]["p50"] > 0 for arm in proof["arms"].values())


def test_frequency_proof_is_not_enforced_without_driver(host):
    code, proof, _ = run_rtpart(host, "prove frequency optional.toml --duration 10s")
    assert (code, proof["verdict"], proof["stall_ns"], proof["package_watts"]) == (1, "not-enforced", None, None)


def test_unsupported_controls_are_absent(host):
    code, proof, _ = run_rtpart(host, "prove controls")
    present = {control["name"]: control["state"] for control in proof["controls"] if control["state"] != "absent"}
    assert (code, present) == (0, {"idle states": "ok"})


class TestBusyVcpu:
    """The PLC runs a process that keeps its loop vCPU from halting."""

    MEASURE = "measure --trace 1ms --max-missed any"
    INSTANCE = f"{TRACING}/instances/rtpart-3"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def busy_plc(cls, host):
        host.check_command("rtpart apply spec.toml")
        host.check_command("rtpart up plc")
        busy_loop = "timeout 300 taskset -c 1 sh -c 'while :; do :; done' </dev/null >/dev/null 2>&1 &"
        assert guests.run_command(host, "plc", busy_loop, 60).code == 0
        yield
        host.check_command("virsh destroy plc && rtpart down && rtpart undo")

    def test_fair_server_changes_without_kernel_warning(self, host):
        host_log, guest_log = host.check_command("dmesg"), guests.run_command(host, "plc", "dmesg", 60).out
        assert "Fair server disabled in CPU 3" in host_log
        assert "Fair server disabled in CPU 1" in guest_log
        assert ("sched/deadline.c" in host_log, "sched/deadline.c" in guest_log) == (False, False)

    def test_trace_completes_beside_busy_vcpu(self, host):
        code, result, _ = run_rtpart(host, f"{self.MEASURE} --duration 1s --out traced")
        assert (code, host.check_command(f"ls {TRACING}/instances")) == (0, ""), result["findings"]

    def test_trace_instance_is_removed_after_sigkill(self, host):
        command = f"$(command -v rtpart) {self.MEASURE} --duration 1h --out /root/killed"
        host.check_command(f"systemd-run --quiet --unit=traced {command}")
        host.check_command(f"until grep -qs 1 {self.INSTANCE}/events/sched/sched_switch/enable; do sleep 0.2; done", 90)
        host.check_command("systemctl kill --signal=KILL traced")
        host.check_command(f"while [ -e {self.INSTANCE} ]; do sleep 0.2; done", 30)

    def test_starved_kworker_fails_audit_and_refuses_trace(self, host):
        # A read of this file queues work on every CPU, and waits for it.
        host.check_command("systemd-run --quiet cat /proc/sys/vm/stat_refresh")
        code, _, codes = run_rtpart(host, "audit")
        assert (code, "host-starvation" in codes) == (1, True), codes
        code, _, codes = run_rtpart(host, f"{self.MEASURE} --duration 1s --out refused")
        assert (code, "trace-unavailable" in codes) == (3, True), codes
