import errno

import pytest

from partitioner.enforce import journal
from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.undo import undo_plan
from partitioner.machine.facts import Kvm
from partitioner.model.codec import encode_json
from partitioner.model.finding import CannotRun, CheckFailed, Failure, RebootPending, Refused
from partitioner.model.units import MIB
from partitioner.planning.planner import make_plan
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.support.hosts import boot_for_spec, make_partitioned_host
from tests.support.kernel import POOL, WORKQUEUE_MASK, ModelHost
from tests.support.machines import make_kernel, make_machine
from tests.support.specs import (
    get_codes,
    get_failure_codes,
    make_best_effort_vm,
    make_realtime_vm,
    make_spec,
    write_spec,
)

STAT_INTERVAL = "/proc/sys/vm/stat_interval"


@pytest.fixture
def host(tmp_path):
    host = boot_for_spec(ModelHost(tmp_path / "host"), make_spec())
    host.start_unit("irqbalance")
    host.add_thread(77, "stray", {3})
    return host


def record_effects(host, action):
    host.effects = []
    action()
    return list(host.effects)


def test_apply_writes_plan_to_kernel_files(host):
    apply_plan(host, make_spec(), "spec.toml")
    assert host.read_text(POOL) == "256"
    assert host.read_text(WORKQUEUE_MASK) == "1"
    assert host.read_text("/proc/irq/131/smp_affinity_list") == "0"
    assert host.read_text("/sys/kernel/debug/sched/fair_server/cpu3/runtime") == "0"
    assert host.read_text("/sys/kernel/debug/sched/fair_server/cpu2/runtime") == "50000000"
    assert not host.exists("/run/systemd/units/invocation:irqbalance.service")
    assert connect_hypervisor(host).get_state("plc") == "off"
    assert audit_host(host).ok


def test_second_apply_changes_nothing(host):
    apply_plan(host, make_spec(), "spec.toml")
    assert record_effects(host, lambda: apply_plan(host, make_spec(), "spec.toml")) == []


def test_planning_again_gives_the_same_bytes_after_apply_start_and_reboot(tmp_path):
    host, first = make_partitioned_host(tmp_path, machine=make_machine(4, hugepages={2 * MIB: 100}))
    assert host.read_text(POOL) == "356"
    host.start_vm(first, "plc")
    for previous in (None, first):
        assert encode_json(make_plan(make_spec(), probe_baseline(host), previous)) == encode_json(first)
    host.boot_kernel(first.kernel_args)
    assert encode_json(make_plan(make_spec(), probe_baseline(host), first)) == encode_json(first)


def test_undo_restores_previous_value_instead_of_default(host):
    host.put_file(STAT_INTERVAL, 7)
    host.put_file("/proc/irq/131/smp_affinity_list", "1,3")
    before = host.capture_state()
    apply_plan(host, make_spec(), "spec.toml")
    host.put_file(STAT_INTERVAL, 3)
    apply_plan(host, make_spec(), "spec.toml")
    assert host.capture_state() != before
    undo_plan(host)
    assert host.capture_state() == before
    assert undo_plan(host).restored == ()


def test_undo_restores_value_that_was_already_correct_at_apply(host):
    host.put_file(STAT_INTERVAL, 10)
    apply_plan(host, make_spec(), "spec.toml")
    host.put_file(STAT_INTERVAL, 3)
    apply_plan(host, make_spec(), "spec.toml")
    undo_plan(host)
    assert host.read_text(STAT_INTERVAL) == "10"


def test_undo_sets_later_interrupt_to_previous_default_affinity(host):
    apply_plan(host, make_spec(), "spec.toml")
    host.add_irq(140, "vfio-msix")
    undo_plan(host)
    assert host.read_text("/proc/irq/140/smp_affinity_list") == "0-3"


def test_old_run_time_values_belong_to_one_boot(host):
    host.put_file(STAT_INTERVAL, 7)
    applied = apply_plan(host, make_spec(), "spec.toml")
    host.boot_kernel(applied.generation.plan.kernel_args)
    persistent_keys = (
        "domain:plc",
        "domain:hmi",
        "apparmor:libvirt-qemu",
        "unit:rtpart-watch.service",
        "unit:rtpart.service",
    )
    assert undo_plan(host).restored == persistent_keys
    assert host.read_text(STAT_INTERVAL) == "1"
    assert connect_hypervisor(host).get_state("plc") == "undefined"


def test_apply_that_needs_reboot_stages_plan_and_installs_only_start_up(rtpart, tmp_path):
    host = ModelHost(tmp_path / "host")
    before, path = host.capture_state(), write_spec(tmp_path)
    result = rtpart("apply", path, "--json", system=host)
    assert (result.code, result.codes) == (4, ["reboot-pending", "bootloader-unsupported"])
    assert "isolcpus=managed_irq,domain,2-3 nohz_full=2-3" in result.json["findings"][1]["remedy"]
    changed = {path for path, _ in host.capture_state().items() ^ before.items()}
    assert all(path.startswith("/etc/") and "rtpart" in path for path in changed)
    assert rtpart("up", system=host).code == 4
    audited = rtpart("audit", "--json", system=host)
    assert audited.code == 4
    assert {row["state"] for row in audited.json["settings"]} == {"ok", "reboot-pending"}


def test_reconcile_enforces_booted_generation(tmp_path):
    host, old = make_partitioned_host(tmp_path, machine=make_machine(6))
    larger = make_spec({"plc": make_realtime_vm(cores=2, memory="1GiB"), "hmi": make_best_effort_vm()})
    before = host.capture_state()
    assert get_failure_codes(RebootPending, apply_plan, host, larger, "larger.toml")[0] == "reboot-pending"
    assert host.capture_state() == before
    assert get_failure_codes(RebootPending, reconcile_partition, host) == ["reboot-pending"]
    new = journal.read_latest_plan(host)
    host.boot_kernel(old.kernel_args)
    assert (reconcile_partition(host)[0].number, host.read_text(POOL)) == (1, "256")
    assert get_codes(audit_host(host)) == ["cmdline-not-active"]
    host.boot_kernel(new.kernel_args)
    assert (reconcile_partition(host)[0].number, host.read_text(POOL)) == (2, "512")
    assert audit_host(host).ok


def test_applying_the_current_spec_again_drops_a_staged_one(tmp_path):
    host, _ = make_partitioned_host(tmp_path, machine=make_machine(6))
    get_failure_codes(
        RebootPending,
        apply_plan,
        host,
        make_spec({"plc": make_realtime_vm(cpus="1-2"), "hmi": make_best_effort_vm()}),
        "other.toml",
    )
    assert apply_plan(host, make_spec(), "spec.toml").generation.number == 1
    assert audit_host(host).ok


def test_settings_that_a_new_generation_drops_are_restored(tmp_path):
    fast = make_spec({"plc": make_realtime_vm(memory="1GiB", loop={"period": "100us"}), "hmi": make_best_effort_vm()})
    host, _ = make_partitioned_host(tmp_path, fast)
    timer = "/sys/module/kvm/parameters/min_timer_period_us"
    assert host.read_text(timer) == "100"
    applied = apply_plan(host, make_spec({"plc": make_realtime_vm(), "panel": make_best_effort_vm()}), "b")
    assert applied.generation.number == 2
    assert (host.read_text(timer), host.read_text(POOL)) == ("200", "256")
    assert connect_hypervisor(host).get_state("hmi") == "undefined"


def test_too_few_huge_pages_restore_the_old_count(host):
    host.free_pages = 100
    before = host.capture_state()
    assert "hugepages-short" in get_failure_codes(CheckFailed, apply_plan, host, make_spec(), "spec.toml")
    assert host.capture_state() == before


def test_memory_is_compacted_when_that_finds_the_pages(host):
    host.free_pages, host.pages_after_compaction = 100, 300
    apply_plan(host, make_spec(), "spec.toml")
    assert host.read_text(POOL) == "256"


def test_write_that_is_accepted_and_ignored_rolls_back(host):
    host.ignored.add(WORKQUEUE_MASK)
    before = host.capture_state()
    assert "write-failed" in get_failure_codes(CheckFailed, apply_plan, host, make_spec(), "spec.toml")
    assert host.capture_state() == before
    assert journal.read_current_plan(host) is None


@pytest.mark.parametrize("fault", ["refused", "disk-full", "killed"])
def test_failure_at_any_apply_step_leaves_host_unchanged(host, fault):
    before = host.capture_state()
    steps = len(record_effects(host, lambda: apply_plan(host, make_spec(), "spec.toml")))
    undo_plan(host)
    assert steps > 20
    for step in range(steps):
        if fault == "killed":
            with host.inject_failure(step):
                apply_plan(host, make_spec(), "spec.toml")
            undo_plan(host)
        else:
            lasting = (lambda effect: effect.startswith("save")) if fault == "disk-full" else (lambda _: False)
            with (
                host.inject_failure(step, OSError(errno.ENOSPC, "No space"), lasting),
                pytest.raises((Failure, OSError)),
            ):
                apply_plan(host, make_spec(), "spec.toml")
        assert host.capture_state() == before, host.effects[step]
        assert journal.read_current_plan(host) is None
        undo_plan(host)


def test_interrupted_apply_fails_the_audit_and_the_next_one_recovers(host):
    with host.inject_failure(8):
        apply_plan(host, make_spec(), "spec.toml")
    assert "previous-apply-crashed" in get_failure_codes(CheckFailed, audit_host, host)
    assert "previous-apply-crashed" in get_codes(apply_plan(host, make_spec(), "spec.toml").changes)
    assert audit_host(host).ok


def test_undo_killed_at_any_step_is_finished_by_the_next(host):
    before = host.capture_state()
    apply_plan(host, make_spec(), "spec.toml")
    for step in range(len(record_effects(host, lambda: undo_plan(host)))):
        apply_plan(host, make_spec(), "spec.toml")
        with host.inject_failure(step):
            undo_plan(host)
        assert (
            audit_host(host).ok if step == 0 else "undo-unfinished" in get_failure_codes(CheckFailed, audit_host, host)
        )
        undo_plan(host)
        assert host.capture_state() == before


def test_running_plc_blocks_undo_and_any_apply_that_changes_it(tmp_path):
    host, current = make_partitioned_host(tmp_path)
    host.start_vm(current, "plc")
    before = host.capture_state()
    assert get_failure_codes(Refused, undo_plan, host) == ["rt-vm-running"]
    smaller = make_spec({"plc": make_realtime_vm(memory="256MiB"), "hmi": make_best_effort_vm()})
    assert get_failure_codes(Refused, apply_plan, host, smaller, "spec.toml") == ["rt-vm-running"]
    assert host.capture_state() == before


def test_hmi_can_change_while_the_plc_runs(tmp_path):
    host, current = make_partitioned_host(tmp_path)
    host.start_vm(current, "plc")
    applied = apply_plan(
        host, make_spec({"plc": make_realtime_vm(), "hmi": make_best_effort_vm(memory="1GiB")}), "spec.toml"
    )
    assert applied.changes.written == ("domain:hmi",)


def test_unmanaged_domain_is_never_overwritten(host):
    connect_hypervisor(host).define_domain(
        "<domain type='test'><name>plc</name><memory>1024</memory><os><type>hvm</type></os></domain>"
    )
    before = host.capture_state()
    assert get_failure_codes(Refused, apply_plan, host, make_spec(), "spec.toml") == ["domain-exists"]
    assert host.capture_state() == before


def test_kernel_without_preempt_rt_is_refused_unless_it_is_optional(tmp_path):
    host = boot_for_spec(
        ModelHost(tmp_path, make_machine(4, kernel=make_kernel("6.12.0-rt-in-name", preempt_rt=False))), make_spec()
    )
    assert get_failure_codes(Refused, apply_plan, host, make_spec(), "spec.toml") == ["kernel-not-rt"]
    apply_plan(host, make_spec(optional=["realtime-kernel"]), "spec.toml")
    result = audit_host(host)
    assert result.ok
    assert [row.key for row in result.settings if row.state == "not-enforced"] == ["kernel:preempt-rt"]


def test_apply_needs_root_and_kvm(tmp_path):
    host = ModelHost(tmp_path, make_machine(4, kvm=Kvm("absent")))
    assert get_failure_codes(CannotRun, apply_plan, host, make_spec(), "spec.toml") == ["kvm-unavailable"]
    host.root_user = False
    assert get_failure_codes(CannotRun, apply_plan, host, make_spec(), "spec.toml") == ["not-root"]


def test_two_changes_never_run_at_once(host, monkeypatch):
    monkeypatch.setattr(journal, "LOCK_WAIT_S", 0)
    with journal.lock_host(host):
        assert get_failure_codes(CannotRun, apply_plan, host, make_spec(), "spec.toml") == ["busy"]


def test_damaged_journal_is_reported_and_not_modified(host):
    host.put_file(journal.JOURNAL, '{"version": 2}')
    assert get_failure_codes(CannotRun, undo_plan, host) == ["state-unreadable"]
    assert host.read_text(journal.JOURNAL) == '{"version": 2}'


def test_start_up_blocks_plc_only_for_vital_failure(tmp_path):
    host, current = make_partitioned_host(tmp_path)
    host.boot_kernel(current.kernel_args)
    host.ignored.add("/proc/irq/131/smp_affinity_list")
    assert "irq-on-rt-core" in get_codes(reconcile_partition(host)[1])
    host.boot_kernel(current.kernel_args)
    host.free_pages = 0
    assert "hugepages-short" in get_failure_codes(CheckFailed, reconcile_partition, host)
