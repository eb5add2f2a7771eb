import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import read_current_plan, read_latest_plan
from partitioner.operate import unattended
from partitioner.system import waiting
from partitioner.system.paths import GUEST_KERNEL, QUEUED
from partitioner.system.systemd import is_active
from partitioner.system.vms.hypervisor import Hypervisor, connect_hypervisor, list_running_domains
from tests.support.hosts import (
    apply_accepting_changes,
    apply_or_stage,
    make_partitioned_host,
    run_start_up,
    simulate_guests,
)
from tests.support.kernel import POOL, WORKQUEUE_MASK, ModelHost
from tests.support.machines import make_machine
from tests.support.specs import get_codes, make_agentless_vms, make_best_effort_vm, make_realtime_vm, make_spec

IRQ = "/proc/irq/131/smp_affinity_list"
BOTH = ["start plc", "start hmi"]


@pytest.fixture
def rebooted(tmp_path, monkeypatch):
    """A host with no boot loader, just booted with the arguments of the plan that was applied."""

    def make_host(**host_keys):
        host, plan = make_partitioned_host(tmp_path, make_agentless_vms(host=host_keys), make_machine(6))
        host.boot_kernel(plan.kernel_args)
        return simulate_guests(host, monkeypatch)

    return make_host


@pytest.fixture
def host(rebooted):
    host = rebooted()
    assert run_start_up(host) == []
    return host


def reboot_host(host):
    host.boot_kernel(read_latest_plan(host).kernel_args)
    host.events.clear()


def make_failing_method(vm, method):
    def call_or_fail(libvirt, name):
        if name == vm:
            raise OSError("libvirt: no")
        method(libvirt, name)

    return call_or_fail


def test_start_up_partitions_and_then_starts_the_plc_before_the_hmi(host):
    assert (host.read_text(POOL), host.events) == ("256", BOTH)
    assert is_active(host, "rtpart-watch")
    assert audit_host(host).ok


def test_staged_plan_starts_with_manually_added_arguments(tmp_path, monkeypatch):
    host = simulate_guests(ModelHost(tmp_path), monkeypatch)
    apply_or_stage(host, make_agentless_vms())
    reboot_host(host)
    assert (run_start_up(host), host.events) == ([], BOTH)


@pytest.mark.parametrize(
    ("policy", "broken", "events"),
    [
        ("block-vital", IRQ, BOTH),
        ("block-vital", WORKQUEUE_MASK, []),
        ("block", IRQ, ["start hmi"]),
        ("block", WORKQUEUE_MASK, []),
        ("alarm", IRQ, BOTH),
        ("alarm", WORKQUEUE_MASK, BOTH),
    ],
)
def test_failed_audit_policy_selects_blocked_vms_and_always_fails_unit(rebooted, rtpart, policy, broken, events):
    host = rebooted(failed_audit=policy)
    host.ignored.add(broken)
    result = rtpart("reconcile", "--start", "--timeout", "1ms", "--json", system=host)
    assert (result.code, host.events) == (1, events)
    assert ("start-blocked" in result.codes) == (events == ["start hmi"])


@pytest.mark.parametrize(("policy", "events"), [("block-vital", []), ("alarm", BOTH)])
def test_only_alarm_starts_the_plc_without_its_kernel_arguments(rebooted, policy, events):
    host = rebooted(failed_audit=policy)
    host.boot_kernel()
    assert (run_start_up(host), host.events) == (["cmdline-not-active"], events)


def test_blocked_plc_starts_once_failing_setting_recovers(rebooted, monkeypatch):
    host = rebooted(failed_audit="block")
    host.ignored.add(IRQ)
    monkeypatch.setattr(waiting.time, "sleep", lambda _: host.ignored.clear())
    findings = unattended.start_partition(host, 60, lambda _: None)
    assert host.events == BOTH
    assert [finding for finding in findings if finding.severity == "error"] == []


def test_event_restores_settings_and_empties_queue(host, rtpart):
    host.add_irq(140, "enp3s0-TxRx-3", cpus=host.machine.cpus)
    host.put_file(QUEUED, "")
    assert rtpart("reconcile", system=host).code == 0
    assert audit_host(host).ok
    assert not host.exists(QUEUED)
    host.effects = []
    assert (rtpart("reconcile", "--json", system=host).codes, host.effects) == ([], [])


def test_event_reconciles_running_plan_while_another_is_staged(host, rtpart):
    apply_or_stage(host, make_agentless_vms({"cores": 2}))
    host.put_file(IRQ, "0-5")
    assert rtpart("reconcile", system=host).code == 0
    assert host.read_text(IRQ) == "0"


def test_no_vm_starts_unattended_under_an_experiments_plan(rebooted):
    host = rebooted()
    apply_plan(host, make_agentless_vms(), "experiment.toml", autostart=False)
    reboot_host(host)
    assert (run_start_up(host), host.events) == (["start-blocked"], [])
    apply_plan(host, make_agentless_vms(), "spec.toml")
    assert (run_start_up(host), host.events) == ([], BOTH)


def test_event_starts_no_vm(rebooted, rtpart):
    host = rebooted()
    assert (rtpart("reconcile", system=host).code, host.events) == (0, [])


def test_stopped_or_crashed_vm_stays_stopped_until_next_boot(host, rtpart):
    rtpart("down", "hmi", system=host)
    host.stop_vm("plc")
    rtpart("reconcile", system=host)
    assert (run_start_up(host), list_running_domains(host)) == (["vm-not-running"], set())
    reboot_host(host)
    assert (run_start_up(host), host.events) == ([], BOTH)


def test_managed_save_image_is_discarded_at_start_up(host):
    domain = connect_hypervisor(host)._connection.lookupByName("plc")
    domain.managedSave()
    assert domain.hasManagedSaveImage()
    host.remove_file("/run/libvirt/qemu/plc.pid")
    reboot_host(host)
    assert run_start_up(host) == []
    assert domain.state() == [1, 1]  # running, booted


def test_apply_that_crashed_host_is_not_replayed(host, rtpart):
    rtpart("down", system=host)
    with host.inject_failure(4):
        apply_accepting_changes(host, make_agentless_vms({"memory": "1GiB"}))
    reboot_host(host)
    assert (run_start_up(host), host.read_text(POOL), host.events) == ([], "256", BOTH)
    assert (audit_host(host).ok, get_codes(audit_host(host))) == (True, ["previous-apply-crashed"])


def crash_at_start_up(host):
    reboot_host(host)
    with host.inject_failure(6):
        run_start_up(host)
    reboot_host(host)


def test_staged_plan_that_crashed_host_waits_for_operator(tmp_path, monkeypatch, rtpart):
    host = simulate_guests(ModelHost(tmp_path / "host"), monkeypatch)
    apply_or_stage(host, make_agentless_vms())
    crash_at_start_up(host)
    for _ in range(2):
        assert (run_start_up(host), host.read_text(POOL), host.events) == (["previous-apply-crashed"], "0", [])
        assert "previous-apply-crashed" in get_codes(audit_host(host))
        reboot_host(host)
    assert rtpart("up", system=host).code == 0
    assert audit_host(host).findings == ()


def test_applied_plan_is_retried_after_one_start_up_crash_but_not_two(host):
    crash_at_start_up(host)
    assert (run_start_up(host), host.events) == ([], BOTH)
    crash_at_start_up(host)
    crash_at_start_up(host)
    assert (run_start_up(host), host.events) == (["previous-apply-crashed"], [])


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/etc/systemd/system/multi-user.target.wants/rtpart.service", "autostart-missing"),
        ("/etc/udev/rules.d/99-rtpart.rules", "drift"),
        ("/run/systemd/units/invocation:rtpart-watch.service", "unit-not-running"),
    ],
)
def test_audit_detects_missing_start_up_unit_or_hook(host, rtpart, path, code):
    host.remove_file(path)
    assert get_codes(audit_host(host)) == [code]
    rtpart("reconcile", system=host)
    assert audit_host(host).ok


def test_shutdown_powers_off_unresponsive_hmi_and_then_stops_plc(host, rtpart):
    host.unresponsive_vms.add("hmi")
    assert rtpart("down", "--with-host", "--timeout", "50ms", system=host).code == 0
    assert host.events[2:] == ["stop plc"]
    assert {connect_hypervisor(host).get_state(name) for name in read_current_plan(host).vms} == {"off"}


@pytest.mark.parametrize("options", [[], ["--start"], ["--entries"]])
def test_reconcile_is_refused_without_plan(rtpart, options):
    result = rtpart("reconcile", *options, "--json")
    assert (result.code, result.codes) == (2, ["not-applied"])


def test_failed_vm_start_fails_audit_until_vm_is_started_or_stopped(rebooted, rtpart, monkeypatch):
    host = rebooted()
    with monkeypatch.context() as patch:
        patch.setattr(Hypervisor, "start_domain", make_failing_method("plc", Hypervisor.start_domain))
        assert (run_start_up(host), list_running_domains(host)) == (["vm-start-failed", "vm-not-running"], {"hmi"})
        rtpart("down", "plc", system=host)
        assert audit_host(host).ok
        assert rtpart("up", system=host).code == 1
    assert get_codes(audit_host(host)) == ["vm-not-running"]
    assert (run_start_up(host), list_running_domains(host), audit_host(host).ok) == ([], {"plc", "hmi"}, True)


@pytest.mark.parametrize(("broken", "down"), [(IRQ, 1), (WORKQUEUE_MASK, 2)])
def test_blocked_vm_still_fails_audit_after_cause_is_fixed(rebooted, broken, down):
    host = rebooted(failed_audit="block")
    host.ignored.add(broken)
    run_start_up(host)
    host.ignored.clear()
    unattended.handle_event(host)
    assert get_codes(audit_host(host)) == ["vm-not-running"] * down


def test_missing_built_in_guest_does_not_block_vm_with_disk(tmp_path, monkeypatch):
    host, _ = make_partitioned_host(
        tmp_path, make_spec({"plc": make_realtime_vm(agent=False, disk="/dev/sdb"), "hmi": make_best_effort_vm()})
    )
    simulate_guests(host, monkeypatch)
    host.remove_file(GUEST_KERNEL)
    reboot_host(host)
    assert (run_start_up(host), host.events) == (["guest-image-missing", "vm-not-running"], ["start plc"])


def test_shutdown_stops_plc_when_libvirt_cannot_stop_hmi(host, rtpart, monkeypatch):
    for method_name in ("shut_down_domain", "destroy_domain"):
        monkeypatch.setattr(Hypervisor, method_name, make_failing_method("hmi", getattr(Hypervisor, method_name)))
    result = rtpart("down", "--with-host", "--timeout", "50ms", system=host)
    assert (result.code, "libvirt: no" in result.err, host.events[2:]) == (1, True, ["stop plc"])


def test_libvirt_autostart_is_drift_and_is_disabled_by_reconcile(host):
    connect_hypervisor(host).set_autostart("plc", True)
    assert get_codes(audit_host(host)) == ["drift"]
    unattended.handle_event(host)
    assert (connect_hypervisor(host).has_autostart("plc"), audit_host(host).ok) == (False, True)
