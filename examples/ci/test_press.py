"""Tests of a control task on a partitioned host. Run `make`, then `pytest`."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.rtpart(scenario=Path(__file__).with_name("smoke.toml"))


def test_task_runs_on_loop_vcpu_without_errors(rtpart_host):
    status = rtpart_host.run("cat /proc/$(pidof press)/status", vm="plc").out
    assert "Cpus_allowed_list:\t1\n" in status
    assert rtpart_host.get("/run/press.log", vm="plc") == b""


def test_task_survives_libvirt_and_collector_restarts(rtpart_host):
    rtpart_host.fault("restart-libvirtd")
    rtpart_host.fault("kill-collector")
    rtpart_host.step("audit", within="1min")
    (loop,) = rtpart_host.measure("--duration", "1s").loops
    assert loop.cycles > 0


def test_audit_detects_irq_on_plc_core(rtpart_host):
    rtpart_host.fault("irq-on-rt-core")
    assert "irq-on-rt-core" in [finding.code for finding in rtpart_host.audit().findings]
