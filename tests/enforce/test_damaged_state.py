"""Commands on a host whose state directory is damaged, lost or full."""

import errno
import shutil

import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import JOURNAL, VOLATILE_JOURNAL, read_current_plan, read_journal
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CheckFailed
from partitioner.system import state_files
from partitioner.system.paths import STATE
from partitioner.system.state_files import get_backup_path
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.support.hosts import boot_for_spec, make_partitioned_host, simulate_guests
from tests.support.kernel import POOL, ModelHost
from tests.support.specs import get_codes, get_failure_codes, make_agentless_vms

PLAN = f"{STATE}/generations/1/plan.json"
IRQ = "/proc/irq/131/smp_affinity_list"


@pytest.fixture
def host(tmp_path, monkeypatch):
    return simulate_guests(make_partitioned_host(tmp_path, make_agentless_vms())[0], monkeypatch)


def fill_file_system(host, patch, prefix="/var/"):
    save = host.save_file

    def save_unless_full(path, *arguments):
        if path.startswith(prefix):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(path, *arguments)

    patch.setattr(host, "save_file", save_unless_full)


@pytest.mark.parametrize("path", [JOURNAL, PLAN])
@pytest.mark.parametrize("content", [b"", b'{"vers', None])
def test_damaged_file_fails_audit_and_is_repaired_from_backup(host, rtpart, path, content):
    intact = host.read_bytes(path)
    host.remove_file(path) if content is None else host.save_file(path, content)
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (False, ["state-unreadable"])
    status = rtpart("status", "--json", system=host)
    assert (status.code, status.json["generation"], status.codes) == (0, 1, ["state-unreadable"])
    assert rtpart("reconcile", system=host).code == 0
    assert (host.read_bytes(path), audit_host(host).ok) == (intact, True)


def test_undo_restores_every_value_from_backup(tmp_path):
    host = boot_for_spec(ModelHost(tmp_path), make_agentless_vms())
    before = host.capture_state()
    apply_plan(host, make_agentless_vms(), "spec.toml")
    host.put_file(JOURNAL, "{")
    assert (get_codes(undo_plan(host)), host.capture_state()) == (["cmdline-leftover"], before)


def test_reconcile_creates_backups_for_state_of_earlier_release(host):
    shutil.rmtree(host.resolve_path(f"{STATE}/backup"))
    assert audit_host(host).ok
    reconcile_partition(host)
    assert all(host.read_text(get_backup_path(path)) == host.read_text(path) for path in (JOURNAL, PLAN))


def test_failed_backup_write_removes_outdated_backup(host, monkeypatch):
    monkeypatch.setattr(state_files, "write_atomically", lambda path, _: path.joinpath("not-a-directory").touch())
    undo_plan(host)
    assert not host.exists(get_backup_path(JOURNAL))


@pytest.mark.parametrize("damaged_path", [JOURNAL, PLAN, STATE])
@pytest.mark.parametrize("option", ["--json", "--with-host"])
def test_down_and_status_use_libvirt_when_no_copy_is_readable(host, rtpart, damaged_path, option):
    rtpart("up", system=host)
    if damaged_path == STATE:
        shutil.rmtree(host.resolve_path(STATE))
    else:
        for path in (damaged_path, get_backup_path(damaged_path)):
            host.put_file(path, "{")
    status = rtpart("status", "--json", system=host)
    assert (status.code, status.codes) == (0, ["not-applied" if damaged_path == STATE else "state-unreadable"])
    assert {name: (vm["role"], vm["state"]) for name, vm in status.json["vms"].items()} == {
        "hmi": ("best-effort", "running"),
        "plc": ("realtime", "running"),
    }
    assert "the applied plan is unknown" in rtpart("status", system=host).out
    assert rtpart("down", option, system=host).code == 0
    assert host.events[2:] == ["stop hmi", "stop plc"]
    # A host's shutdown clears the record of started VMs, which is all that remains without a state directory.
    is_forgotten = (damaged_path, option) == (STATE, "--with-host")
    assert rtpart("status", system=host).code == (2 if is_forgotten else 0)


def test_down_without_state_ignores_unmanaged_domain(host, rtpart):
    connect_hypervisor(host).define_domain(
        "<domain type='test'><name>db</name><memory>1024</memory><os><type>hvm</type></os></domain>"
    )
    host.put_file("/run/libvirt/qemu/db.xml", "")
    host.put_file("/run/libvirt/qemu/db.pid", 1)
    shutil.rmtree(host.resolve_path(STATE))
    assert rtpart("down", "--force", "--json", system=host).codes == ["not-applied"]


def test_undo_after_lost_state_does_not_claim_units_and_domains_that_remain(host):
    kernel_args = read_current_plan(host).kernel_args
    host.remove_file(JOURNAL)
    shutil.rmtree(host.resolve_path(f"{STATE}/backup"))
    host.boot_kernel(kernel_args)
    assert get_codes(undo_plan(host)) == ["undo-leftover"]
    apply_plan(host, make_agentless_vms(), "spec.toml")
    changes = undo_plan(host)
    assert POOL in changes.restored
    assert [key for key in changes.restored if key.startswith(("domain:", "unit:rtpart"))] == []
    assert (get_codes(changes).count("undo-leftover"), connect_hypervisor(host).get_state("plc")) == (3, "off")


@pytest.mark.parametrize("prefix", ["/var/", "/"])
def test_reconcile_repairs_drift_on_full_disk(host, monkeypatch, prefix):
    host.add_irq(131, "eth", {3})
    fill_file_system(host, monkeypatch, prefix)
    (finding,) = reconcile_partition(host)[1].findings
    assert (finding.code, finding.severity, host.read_text(IRQ), audit_host(host).ok) == (
        "write-failed",
        "warning",
        "0",
        True,
    )


def test_boot_with_full_disk_enforces_plan_and_keeps_old_values(host, monkeypatch):
    host.boot_kernel(read_current_plan(host).kernel_args)
    with monkeypatch.context() as patch:
        fill_file_system(host, patch)
        reconcile_partition(host)
    assert (host.read_text(POOL), read_journal(host).boot) == ("256", host.read_boot_id())
    reconcile_partition(host)
    assert not host.exists(VOLATILE_JOURNAL)
    undo_plan(host)
    assert (host.read_text(POOL), host.read_text(IRQ)) == ("0", "0-3")


def test_new_generation_changes_nothing_when_journal_cannot_be_written(host, monkeypatch):
    before = host.capture_state()
    fill_file_system(host, monkeypatch, JOURNAL)
    assert get_failure_codes(CheckFailed, apply_plan, host, make_agentless_vms(name="other"), "spec.toml") == [
        "write-failed"
    ]
    assert (host.capture_state(), read_journal(host).current) == (before, 1)
