"""Invariants over generated machines and specs, and over the captures of real machines."""

from itertools import combinations

import msgspec
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from partitioner.machine.load import load_machine
from partitioner.model.codec import encode_json
from partitioner.model.cpus import parse_cpus, union_cpus
from partitioner.model.finding import Refused
from partitioner.model.plan import Plan
from partitioner.planning.planner import make_plan
from partitioner.system.paths import get_shipped_path
from tests.support.golden import assert_golden
from tests.support.machines import draw_machine, load_capture_facts, make_machine, unpack_capture
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec, plan_spec

NO_OPS = ("intel.max_cstate", "processor_idle.", "noht", "art=", "i915.enable_rc6", "rcupdate.", "igb.", "rcu_nocbs")


@st.composite
def draw_spec(draw, machine):
    size = len(machine.cores)
    count = st.integers(1, max(1, size // 6))
    kinds = st.sampled_from([{}, {}, {"core_type": "efficiency"}] if machine.hybrid else [{}])
    named = st.sampled_from(sorted(machine.cpus)).map(lambda cpu: {"cpus": str(cpu)})
    vms = {}
    for index in range(draw(st.integers(1, min(5, max(1, size // 4))))):
        cores = draw(st.one_of(*[count.map(lambda n: {"cores": n})] * 3, named))
        near = {"near": machine.nics[0].name} if machine.nics and draw(st.booleans()) else {}
        housekeeping = draw(st.sampled_from(["dedicated", "shared"]))
        vms[f"rt{index}"] = make_realtime_vm(housekeeping=housekeeping, **cores, **draw(kinds), **near)
    for index in range(draw(st.integers(0, 2))):
        vms[f"be{index}"] = make_best_effort_vm(cores=draw(st.sampled_from(["rest", "shared"]) | count))
    return make_spec(vms, host={"cores": draw(st.sampled_from([1, 1, 2]))})


def assert_valid_plan(spec, machine, result):
    core_of = {cpu: core for core in machine.cores for cpu in core.cpus}
    allocations = [result.host.cpus, *(vm.cpus for vm in result.vms.values())]
    assert all(not a & b for a, b in combinations(allocations, 2))
    assert union_cpus(allocations) == machine.cpus
    assert all(core_of[cpu].cpus <= allocation for allocation in allocations for cpu in allocation)
    assert min(machine.cpus) in result.host.cpus
    assert len({core_of[cpu] for cpu in result.host.cpus}) >= spec.host.cores
    for name, vm in result.vms.items():
        vm_spec = spec.vms[name]
        assert all(vcpu.cpus and vcpu.cpus <= (vm.cpus | result.host.cpus) for vcpu in vm.vcpus)
        fifo = [vcpu.cpus for vcpu in vm.vcpus if vcpu.fifo_priority]
        assert all(len(cpus) == 1 and cpus <= vm.cpus for cpus in fifo)
        assert len({core_of[min(cpus)] for cpus in fifo}) == len(fifo)
        if not vm_spec.realtime:
            assert not fifo
            assert vm_spec.cores == "rest" or len({core_of[cpu] for cpu in vm.cpus}) == {"shared": 0}.get(
                vm_spec.cores, vm_spec.cores
            )
            continue
        assert vm.realtime_cpus <= union_cpus(fifo)
        assert vm.realtime_cpus == parse_cpus(vm_spec.cpus) if vm_spec.cpus else len(vm.realtime_cpus) == vm_spec.cores
        assert len({core_of[cpu] for cpu in vm.cpus}) == len(vm.realtime_cpus) + vm_spec.dedicated_housekeeping
        (core_type,) = {core_of[cpu].type for cpu in vm.realtime_cpus}
        assert vm_spec.cpus or core_type in (None, vm_spec.core_type or "performance")
        assert vm.nodes <= {node.id for node in machine.nodes}
        assert bool(vm.nodes) == bool(machine.nodes)
    arguments = dict(argument.partition("=")[::2] for argument in result.kernel_args)
    assert parse_cpus(arguments["nohz_full"]) == result.isolated
    assert arguments["isolcpus"] == f"managed_irq,domain,{arguments['nohz_full']}"
    assert parse_cpus(arguments["irqaffinity"]) == result.host.cpus
    assert not [argument for argument in result.kernel_args if argument.endswith("=") or argument.startswith(NO_OPS)]
    assert len({setting.key for setting in result.settings}) == len(result.settings)
    assert all(setting.why for setting in result.settings)


@settings(max_examples=150)
@given(st.data())
def test_plan_is_valid_and_stable_or_refused_with_remedy(data):
    machine = data.draw(draw_machine())
    spec = data.draw(draw_spec(machine))
    try:
        result = make_plan(spec, machine)
    except Refused as refusal:
        event("refused")
        assert refusal.findings[0].severity == "error"
        assert all(finding.remedy for finding in refusal.findings)
        return
    assert_valid_plan(spec, machine, result)
    stored = msgspec.json.decode(encode_json(result), type=Plan)
    assert encode_json(make_plan(spec, machine, stored)) == encode_json(result)


@settings(max_examples=60)
@given(st.data())
def test_previous_plan_never_makes_next_plan_invalid_or_refused(data):
    machine = data.draw(draw_machine(max_cpus=64))
    first, second = data.draw(draw_spec(machine)), data.draw(draw_spec(machine))
    try:
        previous = make_plan(first, machine)
        make_plan(second, machine)
    except Refused:
        return
    assert_valid_plan(second, machine, make_plan(second, machine, previous))


@settings(max_examples=60)
@given(draw_machine(), st.integers(1, 6))
def test_vm_uses_one_l3_cache_when_any_has_enough_cores(machine, cores):
    boot = min(machine.cpus)
    free = [
        [core for core in machine.cores if core.cpus <= group and boot not in core.cpus] for group in machine.l3_groups
    ]
    if any(len(group) > cores and sum(core.type != "efficiency" for core in group) >= cores for group in free):
        vm = plan_spec(machine, {"plc": make_realtime_vm(cores=cores)}).vms["plc"]
        assert any(vm.cpus <= group for group in machine.l3_groups)


@pytest.mark.parametrize("name", load_capture_facts())
def test_every_real_capture_can_be_planned(name):
    machine = load_machine(unpack_capture(name))
    small = len(machine.cores) < 4
    vms = (
        {"plc": make_realtime_vm(housekeeping="shared"), "hmi": make_best_effort_vm(cores="shared")} if small else None
    )
    assert_valid_plan(make_spec(vms), machine, plan_spec(machine, vms))


def test_server_with_512_cpus_fits_32_vms():
    machine = make_machine(
        8, smt=True, numbering="offset", sockets=2, nodes_per_socket=4, l3_per_node=4, memory=1 << 40
    )
    vms = {f"rt{n}": make_realtime_vm(cores=3) for n in range(24)} | {f"be{n}": make_best_effort_vm() for n in range(8)}
    result = plan_spec(machine, vms)
    assert_valid_plan(make_spec(vms), machine, result)
    assert result.findings == ()


def test_plan_schema_matches_plan_type():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(Plan)
    assert_golden(get_shipped_path("schemas/plan.json"), encode_json(schema))
