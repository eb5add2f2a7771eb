"""The partition beside the host's other services: sleep, tuning daemons, late mounts, soft reboots and `undo`."""

import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import Refused
from partitioner.operate.dependencies import find_missing_dependencies
from partitioner.operate.unattended import start_partition, stop_vms_at_shutdown
from partitioner.resources.services.kinds.host_services import SLEEP_DROP_IN
from partitioner.system import waiting
from partitioner.system.paths import QUEUED
from partitioner.system.systemd import is_active
from tests.support.hosts import make_partitioned_host, run_start_up, simulate_guests
from tests.support.machines import make_machine
from tests.support.specs import get_codes, get_failure_codes, make_agentless_vms, plan_spec

NEEDRESTART = "/etc/needrestart/conf.d/rtpart.conf"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A rebooted host on which start-up has not run yet."""
    host, plan = make_partitioned_host(tmp_path, make_agentless_vms(), make_machine(6))
    host.boot_kernel(plan.kernel_args)
    return simulate_guests(host, monkeypatch)


@pytest.mark.parametrize("unit", ["thermald", "intel_lpmd", "power-profiles-daemon"])
def test_competing_manager_fails_audit_and_apply(host, unit):
    run_start_up(host)
    host.start_unit(unit)
    (finding,) = audit_host(host).findings
    assert (finding.code, finding.remedy) == ("competing-manager", f"systemctl mask --now {unit}")
    assert get_failure_codes(Refused, apply_plan, host, make_agentless_vms(), "spec.toml") == ["competing-manager"]


def test_drop_ins_are_installed_audited_and_removed(tmp_path):
    host, _ = make_partitioned_host(tmp_path)
    assert "$nrconf{override_rc}{qr(^rtpart)} = 0;" in host.read_text(NEEDRESTART)
    host.remove_file(SLEEP_DROP_IN)
    assert set(get_codes(audit_host(host))) == {"drift", "sleep-allowed"}
    undo_plan(host)
    assert not host.exists("/etc/needrestart")


@pytest.mark.parametrize(("name", "expected"), [("50-desktop.conf", []), ("zzz-local.conf", ["sleep-allowed"])])
def test_only_a_later_drop_in_enables_sleep(tmp_path, name, expected):
    host, _ = make_partitioned_host(tmp_path)
    host.put_file(f"/run/systemd/sleep.conf.d/{name}", "[Sleep]\nAllowSuspend = yes")
    assert get_codes(audit_host(host)) == expected


def test_vms_start_after_soft_reboot(host):
    run_start_up(host)
    stop_vms_at_shutdown(host, 1, lambda _: None)
    host.events.clear()
    assert (run_start_up(host), host.events) == ([], ["start plc", "start hmi"])


@pytest.mark.parametrize(
    ("disk", "expected"),
    [("/dev/sdb", ["mount", "start plc", "start hmi"]), ("/dev/sdc", ["start plc", "mount", "start hmi"])],
)
def test_start_up_waits_for_late_disk_and_hmi_does_not_delay_plc(host, monkeypatch, disk, expected):
    def mount_disk(_):
        host.events.append("mount")
        host.put_file(disk, "a guest's disk")

    host.remove_file(disk)
    monkeypatch.setattr(waiting.time, "sleep", mount_disk)
    findings = start_partition(host, 5, lambda _: None)
    assert (host.events, [finding for finding in findings if finding.severity == "error"]) == (expected, [])


def test_host_bridge_is_a_dependency_of_its_vms(host):
    plan = plan_spec(make_machine(6), network={"plant": {"mode": "bridge", "bridge": "br7", "vms": ["hmi"]}})
    assert find_missing_dependencies(host, plan, ["plc"]) == []
    assert find_missing_dependencies(host, plan, ["hmi"]) == ["/sys/class/net/br7"]
    host.put_file("/sys/class/net/br7/bridge/stp_state", 0)
    assert find_missing_dependencies(host, plan, ["hmi"]) == []


def test_disk_that_never_appears_fails_only_its_vm(host):
    host.remove_file("/dev/sdc")
    assert ("vm-not-running" in run_start_up(host), host.events) == (True, ["start plc"])


def test_undo_stops_queued_reconcile_and_resets_failed_units(tmp_path, monkeypatch):
    host, _ = make_partitioned_host(tmp_path)
    host.start_unit("rtpart-reconcile")
    host.put_file(QUEUED, "")
    failed_units, run_command = {"rtpart.service", "other.service"}, host.run_command

    def run_with_failed_units(*argv):
        if "--state=failed" in argv:
            return "".join(f"{unit} not-found failed failed {unit}\n" for unit in failed_units & set(argv))
        if argv[:2] == ("systemctl", "reset-failed"):
            return failed_units.difference_update(argv)
        return run_command(*argv)

    monkeypatch.setattr(host, "run_command", run_with_failed_units)
    undo_plan(host)
    assert (is_active(host, "rtpart-reconcile"), host.exists(QUEUED), failed_units) == (False, False, {"other.service"})
