import pytest

from partitioner.enforce.audit import audit_host
from partitioner.machine.facts import Allocation
from tests.support.cpu_models import add_cpu_features
from tests.support.machines import make_machine
from tests.support.processor import GPU_MASK, L3_MASK, UNCORE_LIMIT, ProcessorHost, make_tcc_machine, make_tuned_host
from tests.support.specs import make_realtime_vm, make_spec

pytestmark = pytest.mark.slow

SERVER = add_cpu_features(
    make_machine(3), resources={"L3": Allocation(12, 1, 0xC00)}, bandwidth=True, uncore=(800, 2500)
)


def get_failed_states(result):
    return {control["name"]: control["state"] for control in result.json["controls"] if control["state"] != "ok"}


@pytest.mark.parametrize(
    ("machine", "absent"),
    [
        (SERVER, "GPU frequency"),
        (make_tcc_machine(cores=3, modules=1, resources={"L2": Allocation(16)}, gpu=(100, 1400)), "memory bandwidth"),
    ],
    ids=["resctrl", "mixed"],
)
def test_proof_tests_every_control_and_restores_applied_plan(rtpart, tmp_path, machine, absent):
    host, _ = make_tuned_host(tmp_path, make_spec({"plc": make_realtime_vm(cache="25%", frequency="2GHz")}), machine)
    before = host.capture_state()
    result = rtpart("prove", "controls", "--json", system=host)
    assert (result.code, get_failed_states(result)) == (0, {absent: "absent"})
    assert (host.capture_state(), audit_host(host, deep=True).ok) == (before, True)


@pytest.mark.parametrize("machine", [SERVER, make_tcc_machine(cores=2)], ids=["resctrl", "msr"])
def test_control_fails_if_register_ignores_write(rtpart, tmp_path, machine):
    host = ProcessorHost(tmp_path / "host", machine)
    host.read_only_registers, before = {L3_MASK + 1}, host.capture_state()
    result = rtpart("prove", "controls", "--json", system=host)
    assert (result.code, result.codes, get_failed_states(result)["cache ways"]) == (1, ["control-failed"], "failed")
    assert host.capture_state() == before


def test_control_is_absent_if_its_register_faults(rtpart, tmp_path):
    host = ProcessorHost(tmp_path / "host", make_tcc_machine(cores=2))
    host.absent_registers = {UNCORE_LIMIT, GPU_MASK}
    result = rtpart("prove", "controls", "--json", system=host)
    assert (result.code, get_failed_states(result)["uncore frequency"], "cache ways" in get_failed_states(result)) == (
        0,
        "absent",
        False,
    )
    assert "confine_gpu = false" in result.json["controls"][0]["detail"]
