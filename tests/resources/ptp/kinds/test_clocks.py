import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CheckFailed
from partitioner.resources.ptp.plan.host import SLEW_ONLY
from tests.support.clocks import PHC2SYS, PTP4L, make_synchronised_host, make_timed_host
from tests.support.ports import make_port_machine
from tests.support.specs import get_codes

SWITCH = "/sys/class/pps-gen/pps-gen0/enable"


def test_apply_sets_the_tai_offset_and_undo_restores_it(tmp_path):
    host, loaded_spec = make_timed_host(tmp_path)
    host.tai = 10
    before = host.capture_state()
    apply_plan(host, loaded_spec, "spec.toml")
    assert host.tai == 37
    undo_plan(host)
    assert (host.tai, host.capture_state()) == (10, before)


def test_daemon_that_does_not_start_rolls_the_apply_back(tmp_path):
    host, loaded_spec = make_timed_host(tmp_path)

    def fail_start(unit):
        host.remove_file(f"/run/systemd/units/invocation:{unit}")
        raise OSError("unknown option")

    host._start = fail_start
    with pytest.raises(CheckFailed, match="unknown option"):
        apply_plan(host, loaded_spec, "spec.toml")
    assert host.tai == 0
    assert not host.exists("/etc/linuxptp/rtpart-field.conf")
    assert f"systemctl stop {PTP4L}" in host.effects


def test_wrong_tai_offset_is_found_but_not_stepped_under_a_running_plc(tmp_path):
    host, plan = make_synchronised_host(tmp_path)
    host.start_vm(plan, "plc")
    host.tai = 0
    assert "timescale-mismatch" in get_codes(audit_host(host))
    assert "write-failed" in get_codes(reconcile_partition(host)[1])
    assert host.tai == 0
    host.stop_vm("plc")
    reconcile_partition(host)
    assert host.tai == 37


def test_reconcile_forbids_steps_when_the_plc_was_started_externally(tmp_path):
    host, plan = make_synchronised_host(tmp_path)
    host.start_vm(plan, "plc")
    assert "clock-may-step" in get_codes(audit_host(host))
    reconcile_partition(host)
    assert "clock-may-step" not in get_codes(audit_host(host))
    assert [host.command_line(unit)[-1] for unit in (PTP4L, PHC2SYS)] == ["--first_step_threshold=0"] * 2
    host.run_command("systemctl", "restart", PTP4L)
    assert host.starts[-1] == (PTP4L, False)
    host.stop_vm("plc")
    undo_plan(host)
    assert not host.exists(SLEW_ONLY)


def test_pps_passes_until_the_driver_logs_that_it_disabled_the_output(tmp_path):
    host, loaded_spec = make_timed_host(tmp_path, make_port_machine(timed_gpio=True), pps=True)
    assert probe_baseline(host).timed_gpio
    host.rules.append((SWITCH, lambda match, text: host.put_file(SWITCH, text)))
    stopped = "3,{},900,-;intel-pps-gen-tio INTC1023:00: Event missed, Disabling Timed I/O\n"
    host.log.append(stopped.format(7))
    apply_plan(host, loaded_spec, "spec.toml")
    assert (host.read_text(SWITCH), audit_host(host).ok) == ("1", True)
    host.log.append(stopped.format(8))
    assert "pps-stopped" in get_codes(audit_host(host))
    reconcile_partition(host)
    assert audit_host(host).ok
    undo_plan(host)
    assert host.read_text(SWITCH) == "0"
