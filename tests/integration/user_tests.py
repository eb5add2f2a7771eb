"""test_fixture.py runs this beside the example for CI, whose tests come first. plc is on CPUs 2 and 3."""

import json
import os

import pytest
from test_press import *  # noqa: F403

from partitioner.model.finding import CheckFailed, Refused


def test_guest_run_returns_exit_code_and_both_streams(rtpart_host):
    script = "grep -o 'rtpart.cpus=1' /proc/cmdline; echo \"it's ü\" >&2; exit 7"
    assert rtpart_host.run(script, vm="plc", exit=7) == (7, "rtpart.cpus=1\n", "it's ü\n")
    with pytest.raises(Refused, match="has no VM pcl"):
        rtpart_host.run("true", vm="pcl")


def test_multi_chunk_file_round_trips_unchanged(rtpart_host):
    data = os.urandom(70_000)
    rtpart_host.put("/a b/it's", data, vm="hmi")
    assert rtpart_host.get("/a b/it's", vm="hmi") == data


def test_failed_audit_is_named_by_step_and_fails_measurement(rtpart_host):
    rtpart_host.fault("irq-on-rt-core")
    with pytest.raises(CheckFailed, match=r"irq-on-rt-core: .*log: .*-audit\.log"):
        rtpart_host.step("audit")
    rtpart_host.measure("--duration", "0.1s", exit=1, finding="audit-failed")


@pytest.mark.parametrize("vm", [None, "hmi"])
def test_script_failure_names_line_and_timeout_keeps_output(rtpart_host, vm):
    with pytest.raises(CheckFailed, match="found 1; line 2: test -e /absent"):
        rtpart_host.run("echo collected >/run/app.log\ntest -e /absent\ntrue", vm=vm)
    with pytest.raises(CheckFailed, match="within 4 s; line 2: sleep 600"):
        rtpart_host.run("echo started\nsleep 600\ntrue", vm=vm, timeout="4s")
    assert max(rtpart_host.evidence.glob("*-run.log")).read_text().startswith("started\n")
    rtpart_host.step("get", vm=vm, **{"from": "/run/app.log"})
    assert max(rtpart_host.evidence.glob("*-get/app.log")).read_text() == "collected\n"


def test_daemonised_guest_load_is_counted_and_killed(rtpart_host):
    rtpart_host.step("reconcile")
    rtpart_host.put("/etc/rtpart/load", b"#!/bin/sh\n(setsid timeout 60 yes &)\nsleep 60\n", vm="hmi", mode=0o755)
    (proof,) = rtpart_host.measure("--duration", "1s", "--load", "guest-command").conditions.load_proof
    assert proof.cpu_ns > 0
    rtpart_host.run("pidof yes", vm="hmi", exit=1)


def test_experiment_step_collects_its_runs(rtpart_host, tmp_path):
    keys = 'cpu = 0\nduration = "0.2s"\nwarm_up = "0s"\nrepeats = 1\nmatrix.period = "20ms"'
    (tmp_path / "short.toml").write_text(f'version = 1\nname = "short"\n{keys}')
    rtpart_host.step("experiment", file=tmp_path / "short.toml")
    (manifest,) = rtpart_host.evidence.glob("*-experiment/runs/*/run.json")
    assert json.loads(manifest.read_bytes())["state"] == "complete"


def test_error_names_guest_without_agent(rtpart_host):
    rtpart_host.run("(rm /usr/sbin/qemu-ga; sleep 4; kill -9 $(pidof qemu-ga)) >/dev/null 2>&1 &", vm="hmi")
    rtpart_host.run("grep -q \"guest_agent.0' state='disconnected'\" /run/libvirt/qemu/hmi.xml", within="1min")
    with pytest.raises(CheckFailed, match="no QEMU guest agent in hmi answered"):
        rtpart_host.run("true", vm="hmi", timeout="1s")


def test_remaining_faults_are_injected(rtpart_host):
    for kind, keys in {"task-on-rt-core": {}, "kill-vm": {"vm": "hmi"}}.items():
        rtpart_host.fault(kind, **keys)
    rtpart_host.step("audit", finding=["foreign-task-on-rt-core", "vm-not-running"])
    rtpart_host.fault("cpu-offline", vm="hmi")
    assert rtpart_host.get("/sys/devices/system/cpu/offline") == b"1\n"


def test_pulled_cable_drops_carrier_on_both_ports_until_restored(rtpart_host):
    """Runs last: a link that comes up queues a reconcile, which would repair the faults of a later test."""
    rtpart_host.run("ip link set enp1s0 up; ip link set enp2s0 up")
    both = "echo $(cat /sys/class/net/enp?s0/carrier)"
    rtpart_host.run(both, output="1 1", within="1min")
    for kind, carrier in (("link-down", 0), ("link-up", 1)):
        rtpart_host.fault(kind)
        assert rtpart_host.get("/sys/class/net/enp2s0/carrier") == b"%d\n" % carrier
        rtpart_host.run(both, output=f"{carrier} {carrier}", within="1min")
