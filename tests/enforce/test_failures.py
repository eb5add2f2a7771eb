"""A rollback, an undo and an audit continue after any one failure, and report it."""

import errno

import pytest
from msgspec.structs import replace

from partitioner.enforce import audit as audit_module
from partitioner.enforce import inventory
from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.journal import Attempt, Entry, read_journal, write_journal
from partitioner.enforce.registry import KINDS
from partitioner.enforce.transaction import apply_temporarily, restore_entries
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CannotRun, CheckFailed, make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.cached_reads import delete_reading
from tests.support.hosts import boot_for_spec, make_partitioned_host
from tests.support.kernel import WORKQUEUE_MASK, ModelHost
from tests.support.specs import get_codes, get_failure_codes, make_spec, write_spec

STAT_INTERVAL = "/proc/sys/vm/stat_interval"
FILE_SETTING = Setting("file", STAT_INTERVAL, "7", "", "cpu")
READ_ONLY = OSError(errno.EROFS, "Read-only file system")


def make_raiser(exception):
    def raise_exception(*_):
        raise exception

    return raise_exception


def inject_exception(monkeypatch, kind_name, method, exception):
    monkeypatch.setattr(type(KINDS[kind_name]()), method, make_raiser(exception))


@pytest.fixture
def host(tmp_path):
    return make_partitioned_host(tmp_path)[0]


@pytest.fixture
def fresh_host(tmp_path):
    return boot_for_spec(ModelHost(tmp_path / "host"), make_spec())


@pytest.mark.parametrize(
    ("kind_name", "reason"), [("stopped-unit", "missing required field `active`"), ("novelty", "unknown kind")]
)
def test_restore_entries_continues_after_malformed_entry(host, kind_name, reason):
    malformed = Entry(Setting(kind_name, "unit:other", "stopped", "", "irq"), {}, None)
    failures = restore_entries(host, [Entry(FILE_SETTING, {STAT_INTERVAL: "3"}, None), malformed])
    assert (list(failures), host.read_text(STAT_INTERVAL)) == (["unit:other"], "3")
    assert reason in failures["unit:other"].message


@pytest.mark.parametrize("restore_exception", [READ_ONLY, KeyboardInterrupt()])
@pytest.mark.parametrize(("exception", "code"), [(KeyboardInterrupt(), "interrupted"), (TypeError(), "write-failed")])
def test_apply_reports_failed_rollback(fresh_host, rtpart, tmp_path, monkeypatch, exception, code, restore_exception):
    inject_exception(monkeypatch, "domain", "write_value", exception)
    inject_exception(monkeypatch, "irqs", "restore_snapshot", restore_exception)
    result = rtpart("apply", write_spec(tmp_path), "--json", system=fresh_host)
    assert (result.code, result.codes) == (1, [code, "restore-failed"])
    assert fresh_host.read_text(STAT_INTERVAL) == "1"


def test_interrupted_apply_exits_130_after_complete_rollback(fresh_host, rtpart, tmp_path, monkeypatch):
    before = fresh_host.capture_state()
    inject_exception(monkeypatch, "domain", "write_value", KeyboardInterrupt())
    assert rtpart("apply", write_spec(tmp_path), system=fresh_host).code == 130
    assert fresh_host.capture_state() == before


def test_trial_reports_both_its_failure_and_failed_rollback(tmp_path, monkeypatch):
    host, plan = make_partitioned_host(tmp_path)
    inject_exception(monkeypatch, "file", "restore_snapshot", READ_ONLY)
    with (
        pytest.raises(CannotRun) as caught,
        apply_temporarily(host, replace(plan, settings=(FILE_SETTING,)), lambda _: False),
    ):
        raise CannotRun(make_error("no-data", "message", "remedy"))
    assert get_codes(caught.value) == ["no-data", "restore-failed"]


def test_undo_restores_other_settings_when_recovery_fails(host):
    step = Entry(Setting("novelty", "other", "", "", "cpu"), {}, None)
    write_journal(host, replace(read_journal(host), attempt=Attempt(1, (step,), host.read_boot_id())))
    assert get_failure_codes(CheckFailed, undo_plan, host) == ["restore-failed"]
    assert (host.read_text(STAT_INTERVAL), read_journal(host).originals) == ("1", (step,))


def test_unparsable_value_is_unknown_and_audit_checks_other_settings(host):
    host.put_file(WORKQUEUE_MASK, "zz")
    host.start_unit("irqbalance")
    result = audit_host(host)
    assert {row.key: row.state for row in result.settings if row.fails} == {
        WORKQUEUE_MASK: "unknown",
        "unit:irqbalance": "drift",
    }
    assert get_codes(result) == ["state-unknown", "irqbalance-conflict"]


def test_audit_reports_unreachable_libvirt_once(host, monkeypatch):
    inject_exception(
        monkeypatch, "domain", "check_state", CannotRun(make_error("libvirt-unreachable", "message", "remedy"))
    )
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (False, ["libvirt-unreachable"])
    assert [row.state for row in result.settings if row.fails] == ["unknown", "unknown"]


def test_audit_prints_settings_when_machine_probe_raises(host, rtpart, monkeypatch):
    delete_reading(host, "firmware")
    for module in (audit_module, inventory):
        monkeypatch.setattr(module, "probe_baseline", make_raiser(ValueError("zz")))
    result = rtpart("audit", "--json", system=host)
    assert (result.code, result.codes) == (1, ["internal-error"])
    assert {row["state"] for row in result.json["settings"]} == {"ok"}


def test_failed_repair_of_vital_setting_does_not_revert_other_repairs(host):
    host.add_irq(131, "eth", {3})
    host.put_file(WORKQUEUE_MASK, "f")
    host.put_file(STAT_INTERVAL, 1)
    host.ignored.add(WORKQUEUE_MASK)
    assert "write-failed" in get_failure_codes(CheckFailed, reconcile_partition, host)
    assert (host.read_text("/proc/irq/131/smp_affinity_list"), host.read_text(STAT_INTERVAL)) == ("0", "10")
    host.ignored.clear()
    assert apply_plan(host, make_spec(), "spec.toml").changes.written == (WORKQUEUE_MASK,)
