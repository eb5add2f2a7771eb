import errno
from contextlib import suppress
from itertools import count

import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.journal import read_latest_plan
from partitioner.enforce.preview import preview_apply
from partitioner.enforce.undo import undo_plan
from partitioner.model.codec import encode_json
from partitioner.model.finding import CheckFailed, Failure, RebootPending, Refused
from partitioner.operate.lifecycle import stop_vms
from partitioner.operate.unattended import handle_event, handle_kernel_change, start_partition
from partitioner.planning.planner import make_plan
from partitioner.system.vms.hypervisor import connect_hypervisor, list_running_domains
from tests.support.boot_loaders import GrubHost, SystemdBootHost
from tests.support.hosts import apply_accepting_changes, apply_or_stage, restart_host, simulate_guests
from tests.support.kernel import POOL
from tests.support.machines import make_kernel
from tests.support.specs import get_codes, make_agentless_vms

INITIAL_SPEC = make_agentless_vms()
SAME_ARGUMENTS = make_agentless_vms({"memory": "1GiB"}, {"memory": "1GiB"})
WIDER = make_agentless_vms({"cores": 2, "memory": "1GiB"})
IRQ = "/proc/irq/131/smp_affinity_list"
NEWER = "6.100.0-rt"


@pytest.fixture(params=[GrubHost, pytest.param(SystemdBootHost, marks=pytest.mark.slow)])
def make_host(request, tmp_path, monkeypatch):
    numbers = count()
    return lambda **keys: simulate_guests(request.param(tmp_path / str(next(numbers)), **keys), monkeypatch)


@pytest.fixture
def host(make_host):
    """Generation 1 is the default, and its VMs are down."""
    return apply_and_boot(make_host())


def apply_and_boot(host):
    apply_or_stage(host, INITIAL_SPEC)
    assert restart_host(host) == []
    stop_all_vms(host)
    return host


def stop_all_vms(host):
    stop_vms(host, [], 5, False, lambda _: None)


def get_booted_generation(host):
    return next(
        (int(argument.partition("=")[2]) for argument in host.cmdline if argument.startswith("rtpart.generation=")),
        None,
    )


def test_apply_adds_entry_without_changing_existing_entries_or_rebooting(make_host):
    host = make_host()
    before, host.effects = host.read_loader_files(), []
    with pytest.raises(RebootPending) as pending:
        apply_plan(host, INITIAL_SPEC, "spec.toml")
    assert get_codes(pending.value) == ["reboot-pending"]
    assert host.read_loader_files().items() > before.items()
    assert {effect for effect in host.effects if not effect.startswith("save /")} == {
        "systemctl enable --root=/ rtpart.service"
    }
    host.reboot()
    names = ["rtpart.generation=1", f"rtpart.kernel={host.release}"]
    assert host.cmdline[host.cmdline.index("ro") :] == [
        "ro",
        "quiet",
        "panic=10",
        *read_latest_plan(host).kernel_args,
        *names,
    ]


def test_passing_audit_makes_trial_entry_the_permanent_default(host):
    for _ in range(2):
        assert (restart_host(host), get_booted_generation(host), list_running_domains(host)) == ([], 1, {"plc", "hmi"})
    assert "panic=10" not in host.cmdline
    assert audit_host(host).findings == ()
    assert apply_plan(host, INITIAL_SPEC, "spec.toml").changes.written == ()
    assert encode_json(make_plan(INITIAL_SPEC, probe_baseline(host))) == encode_json(read_latest_plan(host))


def test_unbootable_entry_is_tried_once(host):
    apply_or_stage(host, WIDER)
    host.reboot()
    assert get_booted_generation(host) == 2
    assert (restart_host(host), get_booted_generation(host), list_running_domains(host)) == (
        ["boot-fell-back"],
        1,
        {"plc", "hmi"},
    )
    apply_accepting_changes(host, INITIAL_SPEC)
    assert audit_host(host).ok


def test_unbootable_first_entry_leaves_vms_stopped_until_next_apply(make_host):
    host = make_host()
    apply_or_stage(host, INITIAL_SPEC)
    host.reboot()
    assert (restart_host(host), get_booted_generation(host), list_running_domains(host)) == (
        ["cmdline-not-active"],
        None,
        set(),
    )
    apply_or_stage(host, INITIAL_SPEC)
    assert (restart_host(host), get_booted_generation(host)) == ([], 1)


def test_failed_trial_audit_restores_complete_previous_plan_at_next_boot(host):
    old = capture_plan_state(host)
    apply_or_stage(host, WIDER)
    host.ignored.add(IRQ)
    assert "irq-on-rt-core" in restart_host(host)
    assert "boot-on-trial" in get_codes(audit_host(host))
    host.ignored.clear()
    assert (restart_host(host), get_booted_generation(host), capture_plan_state(host)) == (["boot-fell-back"], 1, old)


def test_non_rt_kernel_with_rt_release_name_fails_audit_and_starts_no_vm(host):
    host.machine = replace(host.machine, kernel=make_kernel(host.release, preempt_rt=False))
    assert (restart_host(host), list_running_domains(host)) == (["kernel-not-rt"], set())
    assert "kernel-not-rt" in get_codes(audit_host(host))


@pytest.mark.parametrize(("vms_run", "default"), [(True, 2), (False, 1)])
def test_later_audit_promotes_entry_only_if_every_vm_runs(host, vms_run, default):
    apply_or_stage(host, WIDER)
    host.ignored.add(IRQ)
    restart_host(host)
    host.ignored.clear()
    if not vms_run:
        stop_all_vms(host)
    handle_event(host)
    host.reboot()
    assert get_booted_generation(host) == default


def test_plan_with_same_arguments_replaces_default_entry(host):
    previewed = preview_apply(host, SAME_ARGUMENTS, "spec.toml", tuple(SAME_ARGUMENTS.vms)).written
    assert apply_accepting_changes(host, SAME_ARGUMENTS).changes.written == previewed
    assert "boot:entry" in previewed
    assert not preview_apply(host, SAME_ARGUMENTS, "spec.toml").changed
    for _ in range(2):
        assert (restart_host(host), get_booted_generation(host), host.read_text(POOL)) == ([], 2, "512")


def test_applying_the_current_spec_again_withdraws_the_trial(host):
    before = host.read_loader_files()
    apply_or_stage(host, WIDER)
    apply_accepting_changes(host, INITIAL_SPEC)
    assert host.read_loader_files() == before


def test_new_kernel_becomes_default_after_passing_trial(host):
    host.install_kernel(NEWER)
    host.install_kernel("7.0.0-rt-in-name", realtime=False)
    handle_kernel_change(host)
    for _ in range(2):
        assert (restart_host(host), host.image) == ([], f"/boot/vmlinuz-{NEWER}")


@pytest.mark.parametrize("user_content", [None, "before", "edited"])
def test_kernel_install_reads_host_arguments_instead_of_running_ones(tmp_path, monkeypatch, user_content):
    host, path = simulate_guests(SystemdBootHost(tmp_path), monkeypatch), "/etc/kernel/cmdline"
    if user_content == "before":
        host.put_file(path, "ro custom")
    apply_and_boot(host)
    if user_content == "edited":
        host.put_file(path, "ro custom")
    handle_event(host)
    assert host.read_text(path) == ("ro custom" if user_content else "ro quiet")
    undo_plan(host)
    assert host.read_text(path) == (user_content and "ro custom")


def test_unbootable_new_kernel_falls_back_and_is_not_retried(host):
    host.install_kernel(NEWER)
    handle_kernel_change(host)
    host.reboot()
    for _ in range(2):
        assert (restart_host(host), host.image) == ([], f"/boot/vmlinuz-{host.release}")
        assert get_codes(audit_host(host)) == ["boot-fell-back"]
        handle_kernel_change(host)


def test_entry_moves_to_another_kernel_when_its_kernel_is_removed(host):
    host.install_kernel(NEWER)
    host.remove_kernel(host.release)
    handle_kernel_change(host)
    host.reboot()
    assert (restart_host(host), get_booted_generation(host), host.image) == ([], 1, f"/boot/vmlinuz-{NEWER}")


def test_changed_host_arguments_fail_audit_until_reconcile_copies_them(host):
    host.arguments = "ro nomodeset"
    host.write_host_entries()
    assert get_codes(audit_host(host)) == ["autostart-missing"]
    handle_event(host)
    assert restart_host(host) == []
    assert "nomodeset" in host.cmdline


def test_entry_drops_host_isolation_and_keeps_init_arguments_last(make_host):
    host = apply_and_boot(make_host(arguments="isolcpus=1 ro rtpart.generation=9 panic=3 nohz_full=1 -- single"))
    assert not {"isolcpus=1", "nohz_full=1", "rtpart.generation=9", "panic=10"} & set(host.cmdline)
    assert host.cmdline[-2:] == ["--", "single"]


def test_apply_refuses_command_line_that_kernel_would_truncate(make_host):
    host = make_host(arguments="x" * 1800)
    before = host.capture_state(), host.read_loader_files()
    with pytest.raises(Refused) as refusal:
        apply_plan(host, INITIAL_SPEC, "spec.toml")
    assert get_codes(refusal.value) == ["cmdline-too-long"]
    assert "isolcpus=" in refusal.value.findings[0].remedy
    assert (host.capture_state(), host.read_loader_files()) == before


def test_undo_removes_only_managed_entries(make_host):
    host = make_host()
    before = host.read_loader_files()
    apply_or_stage(apply_and_boot(host), WIDER)
    assert undo_plan(host).findings[0].remedy == "reboot"
    assert host.read_loader_files() == before
    assert (restart_host(host), get_booted_generation(host)) == (["no unit"], None)


def test_apply_changes_nothing_when_entry_cannot_be_written(host, monkeypatch):
    before, save = (host.capture_state(), host.read_loader_files()), host.save_file

    def save_unless_boot_file(path, *rest):
        if path.startswith(("/boot", "/efi")):
            raise OSError(errno.EROFS, "Read-only file system")
        save(path, *rest)

    monkeypatch.setattr(host, "save_file", save_unless_boot_file)
    for spec in (SAME_ARGUMENTS, WIDER):
        with pytest.raises(CheckFailed) as failure:
            apply_accepting_changes(host, spec)
        assert get_codes(failure.value) == ["boot-entry-failed"]
        assert (host.capture_state(), host.read_loader_files()) == before
        assert audit_host(host).ok


def capture_plan_state(host):
    """Return the state that would differ if two plans were mixed."""
    kernel = (host.read_text(path) for path in ("/sys/devices/system/cpu/isolated", POOL))
    domains = (connect_hypervisor(host).get_definition(name) for name in ("plc", "hmi"))
    return (*kernel, *domains)


def keep_unapplied(host):
    return host


def stage_wider_plan(host):
    apply_or_stage(apply_and_boot(host), WIDER)
    return host


def boot_trial_entry(host):
    stage_wider_plan(host).reboot()
    return host


def run_start_partition(host):
    start_partition(host, 0, lambda _: None)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "disk-full"])
@pytest.mark.parametrize(
    ("prepare", "change"),
    [
        pytest.param(keep_unapplied, lambda host: apply_or_stage(host, INITIAL_SPEC), id="first apply"),
        pytest.param(apply_and_boot, lambda host: apply_or_stage(host, SAME_ARGUMENTS), id="live apply"),
        pytest.param(apply_and_boot, lambda host: apply_or_stage(host, WIDER), id="staging"),
        pytest.param(stage_wider_plan, lambda host: apply_or_stage(host, SAME_ARGUMENTS), id="live apply over a trial"),
        pytest.param(boot_trial_entry, run_start_partition, id="start-up on trial"),
        pytest.param(apply_and_boot, undo_plan, id="undo"),
    ],
)
def test_reboot_restores_one_complete_plan_after_fault_at_any_step(make_host, prepare, change, fault):
    host = make_host()
    initial_state = host.read_loader_files(), capture_plan_state(host)
    plans = {capture_plan_state(host)} if prepare is keep_unapplied or change is undo_plan else set()
    for spec in (INITIAL_SPEC, SAME_ARGUMENTS, WIDER):
        apply_or_stage(host := make_host(), spec)
        restart_host(host)
        plans.add(capture_plan_state(host))
    host = prepare(make_host())
    host.effects = []
    change(host)
    effects = list(host.effects)
    assert len(effects) > 2
    for step, effect in enumerate(effects):
        host = prepare(make_host())
        full = (OSError(errno.ENOSPC, "No space"), lambda effect: effect.startswith("save"))
        with host.inject_failure(step, *full if fault == "disk-full" else ()), suppress(Failure, OSError):
            change(host)
        for _ in range(2):
            restart_host(host)
            assert capture_plan_state(host) in plans, effect
            assert list_running_domains(host) == (
                set() if capture_plan_state(host) == initial_state[1] else {"plc", "hmi"}
            ), effect
        with suppress(Refused):
            stop_all_vms(host)
        undo_plan(host)
        assert host.read_loader_files() == initial_state[0], effect
        assert not [*host.resolve_path("/etc").rglob("*rtpart*")], effect
