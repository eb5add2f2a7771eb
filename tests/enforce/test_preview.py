from contextlib import suppress

import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.boot.kinds import LAUNCHER
from partitioner.enforce.journal import read_journal, write_journal
from partitioner.enforce.preview import preview_apply
from partitioner.model.finding import RebootPending, Refused
from partitioner.resources.vm.kinds.platform import read_record, write_record
from partitioner.system.paths import STATE
from tests.support.boot_loaders import CUSTOM, GrubHost
from tests.support.hosts import apply_or_stage, boot_for_spec, make_partitioned_host
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, make_best_effort_vm, make_realtime_vm, make_spec, write_spec

OTHER_ARGUMENTS = make_spec(host={"kernel_args": ["pcie_aspm=off"]})


def read_stored_state(host):
    return {path: path.read_bytes() for path in host.resolve_path(STATE).rglob("*") if path.is_file()}


def apply_spec(host):
    apply_plan(host, make_spec(), "spec.toml")


def apply_and_drift(host):
    apply_spec(host)
    host.add_irq(131, "eth", {3})
    host.put_file("/proc/sys/vm/stat_interval", 7)


def stage_spec(host):
    apply_spec(host)
    with suppress(RebootPending):
        apply_plan(host, OTHER_ARGUMENTS, "spec.toml")


def interrupt_apply(host):
    with host.inject_failure(5):
        apply_spec(host)


def make_staged_edit(edit_host):
    return lambda host: (stage_spec(host), edit_host(host))


def make_journal_edit(**fields):
    return lambda host: (apply_spec(host), write_journal(host, replace(read_journal(host), **fields)))


CASES = {
    "a first apply": (lambda host: None, make_spec(), True),
    "a second apply": (apply_spec, make_spec(), False),
    "drift": (apply_and_drift, make_spec(), True),
    "a dropped VM": (apply_spec, make_spec({"plc": make_realtime_vm(), "panel": make_best_effort_vm()}), True),
    "a new name alone": (apply_spec, make_spec(name="other"), True),
    "new kernel arguments": (apply_spec, OTHER_ARGUMENTS, True),
    "a plan that is staged already": (stage_spec, OTHER_ARGUMENTS, False),
    "a staged plan's launcher": (
        make_staged_edit(lambda host: host.put_file(LAUNCHER, "older")),
        OTHER_ARGUMENTS,
        True,
    ),
    "a crash in an earlier boot": (make_journal_edit(crashed=(1, 1)), make_spec(), True),
    "an interrupted undo": (make_journal_edit(undoing=True), make_spec(), True),
    "taking a staged plan back": (stage_spec, make_spec(), True),
    "a crashed apply": (interrupt_apply, make_spec(), True),
}


@pytest.mark.parametrize("case", CASES)
def test_preview_changes_nothing_and_predicts_apply(tmp_path, case):
    prepare, spec, changes = CASES[case]
    host = boot_for_spec(ModelHost(tmp_path), make_spec())
    prepare(host)
    before, host.effects = (host.capture_state(), read_stored_state(host)), []
    output = preview_apply(host, spec, "spec.toml")
    assert ((host.capture_state(), read_stored_state(host)), host.effects) == (before, [])
    try:
        done = apply_plan(host, spec, "spec.toml")
    except RebootPending:
        assert output.reboot
    else:
        assert (output.reboot, output.restored) == (False, done.changes.restored)
        assert case == "a crashed apply" or (output.generation, output.written) == (
            done.generation.number,
            done.changes.written,
        )
    assert output.changed == changes == ((host.capture_state(), read_stored_state(host)) != before)


def test_staged_plans_lost_boot_entry_is_a_change(tmp_path):
    host = GrubHost(tmp_path)
    apply_or_stage(host, make_spec())
    assert not preview_apply(host, make_spec(), "spec.toml").changed
    host.remove_file(CUSTOM)
    output = preview_apply(host, make_spec(), "spec.toml")
    assert (output.changed, output.written) == (True, ("boot:entry",))


def test_acceptance_is_a_change_while_there_is_something_to_accept(tmp_path):
    host, spec = ModelHost(tmp_path), make_spec({"hmi": make_best_effort_vm(disk="/dev/sdb")})
    host.put_file("/etc/machine-id", "this machine")
    apply_plan(host, spec, "spec.toml")
    write_record(host, "hmi", replace(read_record(host, "hmi"), machine_identity="another machine"))
    assert [preview_apply(host, spec, "spec.toml", accepted).changed for accepted in ((), ("hmi",))] == [False, True]
    apply_plan(host, spec, "spec.toml", ["hmi"])
    assert not preview_apply(host, spec, "spec.toml", ("hmi",)).changed


def test_check_refuses_what_apply_refuses(tmp_path):
    host, plan = make_partitioned_host(tmp_path)
    host.start_vm(plan, "plc")
    with pytest.raises(Refused) as refusal:
        preview_apply(
            host, make_spec({"plc": make_realtime_vm(memory="1GiB"), "hmi": make_best_effort_vm()}), "spec.toml"
        )
    assert get_codes(refusal.value) == ["rt-vm-running"]


def test_preview_on_new_host_exits_4_and_writes_nothing(rtpart, tmp_path):
    host = ModelHost(tmp_path / "host")
    result = rtpart("apply", "--check", write_spec(tmp_path), system=host)
    assert (result.code, "would stage" in result.out) == (4, True)
    assert host.list_directory(STATE) == ["guest"] and not host.exists("/run/rtpart")


def test_draft_is_checked_instead_of_saved_spec_and_never_applied(rtpart, tmp_path):
    host, saved = boot_for_spec(ModelHost(tmp_path / "host"), make_spec()), write_spec(tmp_path)
    rtpart("apply", saved, system=host)
    draft = tmp_path / "draft"
    for text, changed in ((saved.read_text(), False), (saved.read_text().replace("512", "256"), True)):
        draft.write_text(text)
        assert rtpart("apply", saved, "--check", "--draft", draft, "--json", system=host).json["changed"] == changed
    assert rtpart("apply", saved, "--draft", draft, "--json", system=host).codes == ["usage"]
