import pytest

from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.prove.cache import Statistics, compare_arms
from tests.support.kernel import Killed
from tests.support.processor import L3_MASK, ProcessorHost, make_tcc_machine, make_tuned_host
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec, write_spec

VMS = {"plc": make_realtime_vm(cache="50%"), "hmi": make_best_effort_vm()}


def make_repeats(*times):
    return [Statistics(time, 2 * time, 9 * time) for time in times]


def test_arms_differ_only_if_repeats_do_not_overlap():
    assert compare_arms(make_repeats(200, 210, 190), make_repeats(100, 110, 105)) == "helped"
    assert compare_arms(make_repeats(200, 210, 100), make_repeats(100, 110, 105)) == "did-nothing"
    assert compare_arms(make_repeats(100, 100, 100), make_repeats(97, 97, 97)) == "did-nothing"
    assert compare_arms([Statistics(200, 300, 300)] * 3, [Statistics(100, 400, 400)] * 3) == "hurt"


@pytest.mark.parametrize(
    ("partitioned_ns", "verdict", "code", "codes"),
    [(110, "helped", 0, []), (300, "did-nothing", 1, ["partition-ineffective"]), (400, "hurt", 1, ["partition-hurt"])],
)
@pytest.mark.slow
def test_proof_disables_applied_partition_for_two_arms_and_restores_it(
    rtpart, tmp_path, fake_chase, partitioned_ns, verdict, code, codes
):
    host, _ = make_tuned_host(tmp_path, make_spec(VMS), make_tcc_machine())
    before = host.capture_state()
    times = {(0xFFF, None): 100, (0xFFF, "memory"): 300, (0x3F, "memory"): partitioned_ns}
    fake_chase(lambda load, _: [times[host.get_l3_mask(3), load]] * 8)
    result = rtpart("prove", "cache", "--repeats", 3, "--json", system=host)
    assert (result.json["verdict"], result.code, result.codes) == (verdict, code, codes)
    assert {name: arm["execution_ns"]["p50"] for name, arm in result.json["arms"].items()} == {
        "alone": 100,
        "neighbour": 300,
        "partitioned": partitioned_ns,
    }
    assert result.json["working_set_bytes"] == 6 << 20
    assert (host.capture_state(), audit_host(host).ok) == (before, True)


@pytest.mark.slow
def test_proof_runs_unapplied_spec_and_is_rolled_back_after_kill(rtpart, tmp_path, fake_chase):
    host, path = ProcessorHost(tmp_path / "host", make_tcc_machine()), write_spec(tmp_path, VMS)
    before = host.capture_state()
    fake_chase(lambda *_: [100] * 8)
    result = rtpart("prove", "cache", path, "--repeats", 3, system=host)
    assert (result.code, "the partition did nothing" in result.out, "neighbour-harmless" in result.out) == (
        0,
        True,
        True,
    )
    assert host.capture_state() == before
    with host.inject_failure(6, Killed(), lambda _: True):
        rtpart("prove", "cache", path, system=host)
    assert host.capture_state() != before
    assert "`rtpart prove` was interrupted" in rtpart("audit", system=host).err
    undo_plan(host)
    assert host.capture_state() == before


def test_verdict_is_not_enforced_if_registers_ignore_writes(rtpart, tmp_path, fake_chase):
    host = ProcessorHost(tmp_path / "host", make_tcc_machine())
    host.read_only_registers = {L3_MASK + 1}
    fake_chase(lambda *_: [100] * 8)
    assert "cat-write-ignored" in rtpart("prove", "cache", write_spec(tmp_path, VMS), "--json", system=host).codes
    result = rtpart("prove", "cache", write_spec(tmp_path, VMS, optional=["cache"]), "--json", system=host)
    assert (result.code, result.json["verdict"], list(result.json["arms"])) == (
        1,
        "not-enforced",
        ["alone", "neighbour"],
    )


def test_proof_requires_cache_allocation_and_stopped_vms(rtpart, tmp_path):
    host, plan = make_tuned_host(tmp_path, make_spec(), make_tcc_machine())
    assert rtpart("prove", "cache", "--json", system=host).codes == ["nothing-to-prove"]
    host.start_vm(plan, "plc")
    for what in ("cache", "frequency", "firmware", "controls"):
        result = rtpart("prove", what, "--json", system=host)
        assert (result.code, result.codes) == (2, ["rt-vm-running"])
