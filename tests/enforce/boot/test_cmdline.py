"""The kernel parameter table, applied to the host's own boot entry and to the running kernel."""

import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.boot.cmdline import check_next_boot
from partitioner.enforce.journal import read_current_plan
from partitioner.model.finding import RebootPending, Refused
from tests.support.boot_loaders import CUSTOM, ENTRIES, GrubHost, SystemdBootHost
from tests.support.hosts import apply_or_stage, make_partitioned_host, restart_host, run_start_up, simulate_guests
from tests.support.machines import PROCESSOR, make_machine
from tests.support.specs import get_codes, get_failure_codes, make_agentless_vms, make_spec, write_spec


@pytest.fixture(params=[GrubHost, SystemdBootHost])
def make_host(request, tmp_path, monkeypatch):
    return lambda arguments: simulate_guests(request.param(tmp_path / "host", arguments), monkeypatch)


@pytest.mark.parametrize("argument", ["highres=off", 'nohz="off"', "maxcpus=2"])
def test_apply_refuses_conflict_in_host_entry_and_writes_nothing(make_host, argument):
    host = make_host(f"ro {argument}")
    files = host.read_loader_files()
    assert set(get_failure_codes(Refused, apply_plan, host, make_spec(), "spec.toml")) == {"cmdline-conflict"}
    assert host.read_loader_files() == files


@pytest.mark.parametrize("arguments", ["nohz=off nohz=on", "quiet -- nohz=off", 'note="a nohz=off b"', "nosmt"])
def test_ineffective_argument_in_host_entry_has_no_finding(make_host, arguments):
    assert get_failure_codes(RebootPending, apply_plan, make_host(arguments), make_spec(), "spec.toml") == [
        "reboot-pending"
    ]


def test_disabled_mitigation_in_host_entry_is_reported_by_plan_apply_and_audit(make_host, rtpart, tmp_path):
    host = make_host("ro retbleed=off")
    assert rtpart("plan", write_spec(tmp_path), "--json", system=host).codes == ["mitigations-off"]
    assert "mitigations-off" in get_failure_codes(RebootPending, apply_plan, host, make_agentless_vms(), "spec.toml")
    assert restart_host(host) == []
    result = audit_host(host)
    assert (result.ok, get_codes(result).count("mitigations-off")) == (True, 1)
    assert "mitigations-off" in get_codes(apply_plan(host, make_agentless_vms(), "spec.toml").changes)


def test_apply_requests_reboot_once_conflict_is_removed_from_host_entry(make_host):
    host = make_host("ro")
    apply_or_stage(host, make_agentless_vms())
    assert restart_host(host) == []
    host.put_file("/proc/cmdline", f"{host.read_text('/proc/cmdline')} highres=off")
    result = audit_host(host)
    assert not result.ok
    assert any("highres=off" in finding.message for finding in result.findings)
    with pytest.raises(RebootPending, match="the removal of highres=off"):
        apply_plan(host, make_agentless_vms(), "spec.toml")
    assert restart_host(host) == []


def test_audit_reports_conflict_added_to_host_entry_before_the_next_boot(make_host):
    host = make_host("ro")
    apply_or_stage(host, make_agentless_vms())
    restart_host(host)
    host.arguments = "ro nr_cpus=2"
    host.write_host_entries()
    assert "cmdline-conflict" in get_codes(audit_host(host))


def test_conflict_on_running_kernel_fails_audit_and_blocks_the_plc(tmp_path, monkeypatch):
    host, plan = make_partitioned_host(tmp_path, make_agentless_vms(), make_machine(6))
    simulate_guests(host, monkeypatch).boot_kernel(["nohz=off", *plan.kernel_args])
    assert (run_start_up(host), host.events) == (["cmdline-conflict"], [])
    assert "cmdline-conflict" in get_codes(audit_host(host))


def test_earlier_isolcpus_on_running_kernel_fails_audit(tmp_path):
    host, plan = make_partitioned_host(tmp_path)
    host.put_file("/proc/cmdline", " ".join(["isolcpus=1", *plan.kernel_args]))
    assert get_codes(audit_host(host)) == ["cmdline-conflict"]


def test_stored_plan_without_cmdline_setting_is_checked_too(tmp_path):
    host, plan = make_partitioned_host(tmp_path)
    host.put_file("/proc/cmdline", " ".join(["highres=off", *plan.kernel_args]))
    stored = replace(
        read_current_plan(host), settings=tuple(row for row in plan.settings if row.kind != "kernel-cmdline")
    )
    assert [finding.code for finding in check_next_boot(host, stored)] == ["cmdline-conflict"]


def test_split_locks_are_not_reported_as_absent_when_detection_is_off(tmp_path):
    processor = replace(PROCESSOR, flags=PROCESSOR.flags | {"split_lock_detect"})
    host, plan = make_partitioned_host(tmp_path, make_spec(), make_machine(4, processor=processor))
    host.put_file("/proc/cmdline", " ".join(["split_lock_detect=off", *plan.kernel_args]))
    result = audit_host(host)
    assert get_codes(result) == ["split-lock-off"]
    assert [row.state for row in result.settings if row.key == "split-locks"] == ["not-enforced"]


def test_systemd_boot_entry_of_another_installation_is_not_copied(tmp_path):
    host = SystemdBootHost(tmp_path, "root=/dev/sda1")
    host.put_file(f"{ENTRIES}/a.conf", f"version {host.release}\nlinux /other/linux\noptions root=/dev/sdc4")
    apply_or_stage(host, make_spec())
    assert "options root=/dev/sda1 " in host.read_text(f"{ENTRIES}/rtpart-1-trial+1.conf")


def test_host_isolation_is_displaced_in_any_spelling(tmp_path):
    host = GrubHost(tmp_path, "ro  nohz-full=1 'isolcpus=1' quiet")
    apply_or_stage(host, make_spec())
    assert " ro  quiet panic=10 isolcpus=managed_irq" in host.read_text(CUSTOM)
