import pytest
from msgspec.structs import replace

from partitioner.model.units import GIB
from tests.support.machines import make_i226, make_machine
from tests.support.specs import get_codes, get_plan_errors, make_best_effort_vm, make_realtime_vm, plan_spec

HYBRID = make_machine(4, smt=True, modules=2)  # P-cores 0-7, modules 8-11 and 12-15


@pytest.mark.parametrize(("numbering", "reserved"), [("adjacent", {4, 5}), ("offset", {1, 5})])
def test_explicit_thread_claims_all_threads_of_its_core(numbering, reserved):
    vm = plan_spec(
        make_machine(4, smt=True, numbering=numbering), {"plc": make_realtime_vm(cpus="5", housekeeping="shared")}
    ).vms["plc"]
    assert (vm.cpus, vm.realtime_cpus) == (reserved, {5})


def test_plc_and_shared_hmi_fit_on_two_cores():
    result = plan_spec(
        make_machine(2), {"plc": make_realtime_vm(housekeeping="shared"), "hmi": make_best_effort_vm(cores="shared")}
    )
    assert [(vcpu.cpus, vcpu.fifo_priority) for vcpu in result.vms["plc"].vcpus] == [({0}, None), ({1}, 1)]
    assert [(vcpu.cpus, vcpu.fifo_priority) for vcpu in result.vms["hmi"].vcpus] == [({0}, None)]


def test_core_shortage_reports_sum_and_suggests_shared():
    finding = get_plan_errors(make_machine(2))["not-enough-cores"]
    assert "1 (host) + 1 (vm hmi) + 1 (plc loops) + 1 (plc housekeeping) = 4" in finding.message
    assert finding.remedy == 'set `cores = "shared"` in [vm.hmi] and `housekeeping = "shared"` in [vm.plc]'
    assert (
        "shared" not in get_plan_errors(make_machine(2), {"plc": make_realtime_vm(cores=9)})["not-enough-cores"].remedy
    )


def test_housekeeping_uses_efficiency_core_if_no_performance_core_is_free():
    vm = plan_spec(make_machine(2, smt=True, modules=2)).vms["plc"]
    assert (vm.realtime_cpus, vm.cpus) == ({2}, {2, 3, 11})


def test_housekeeping_leaves_p_cores_for_later_loops():
    result = plan_spec(make_machine(3, modules=1), {"a": make_realtime_vm(), "b": make_realtime_vm()})
    assert result.vms["a"].realtime_cpus | result.vms["b"].realtime_cpus == {1, 2}


def test_loops_use_efficiency_cores_only_on_request():
    assert "efficiency" in get_plan_errors(HYBRID, {"plc": make_realtime_vm(cores=4)})["not-enough-cores"].remedy


def test_vms_on_efficiency_cores_get_separate_l2_modules():
    vms = {name: make_realtime_vm(core_type="efficiency", cores=cores) for name, cores in (("a", 3), ("b", 1))}
    result = plan_spec(HYBRID, vms | {"hmi": make_best_effort_vm(cores=3)})
    assert (result.vms["a"].cpus, result.vms["b"].cpus) == ({12, 13, 14, 15}, {10, 11})
    assert result.vms["hmi"].cpus == set(range(2, 8))
    assert get_codes(result) == ["l2-shared"]


def test_placement_uses_numa_node_of_nic():
    machine = make_machine(4, sockets=2, nics=[make_i226(node=0)])
    vm = plan_spec(machine, {"plc": make_realtime_vm(near="enp3s0")}).vms["plc"]
    assert (vm.cpus, vm.nodes) == ({2, 3}, {0})
    assert plan_spec(machine).vms["plc"].nodes == {1}
    assert get_codes(plan_spec(machine, {"plc": make_realtime_vm(near="enp3s0", cpus="6")})) == ["nic-remote"]


def test_vms_are_packed_where_spreading_would_split_one():
    result = plan_spec(
        make_machine(4, l3_per_node=2),
        {"a": make_realtime_vm(cores=2), "b": make_realtime_vm(), "c": make_realtime_vm()},
    )
    assert (result.vms["a"].cpus, get_codes(result)) == ({1, 2, 3}, [])


def test_placement_warns_if_vm_spans_domains():
    assert get_codes(plan_spec(make_machine(3, l3_per_node=2), {"plc": make_realtime_vm(cores=3)})) == ["l3-split"]
    assert get_codes(plan_spec(make_machine(3, sockets=2), {"plc": make_realtime_vm(cores=3)})) == ["numa-split"]


def test_placement_skips_numa_node_with_insufficient_memory():
    machine = make_machine(8, sockets=2, memory=16 * GIB)
    result = plan_spec(machine, {"a": make_realtime_vm(memory="6GiB", cores=2), "b": make_realtime_vm(memory="6GiB")})
    assert {result.vms["a"].nodes, result.vms["b"].nodes} == {frozenset({0}), frozenset({1})}


def test_remaining_cores_are_divided_evenly():
    result = plan_spec(
        make_machine(10),
        {"plc": make_realtime_vm(), "a": make_best_effort_vm(), "b": make_best_effort_vm(), "c": make_best_effort_vm()},
    )
    assert [result.vms[name].cpus for name in "abc"] == [{1, 2}, {3, 4}, {5, 6, 7}]


def test_adding_vm_preserves_plc_placement_and_identity():
    first = plan_spec(make_machine(12, identity="one"))
    second = plan_spec(
        make_machine(12),
        {"plc": make_realtime_vm(), "axis": make_realtime_vm(cores=3), "hmi": make_best_effort_vm()},
        first,
    )
    assert second.vms["plc"] == first.vms["plc"]
    assert plan_spec(make_machine(12, identity="two")).vms["plc"].uuid != first.vms["plc"].uuid


@pytest.mark.parametrize("cpus", ["5", 5, [5], ["5"], " 5 ", "5-5", "5,5"])
def test_cpu_list_accepts_equivalent_spellings(cpus):
    assert plan_spec(make_machine(8), {"plc": make_realtime_vm(cpus=cpus)}).vms["plc"].realtime_cpus == {5}


def test_n_is_the_last_cpu():
    assert plan_spec(make_machine(8), {"plc": make_realtime_vm(cpus="6-N")}).vms["plc"].realtime_cpus == {6, 7}


@pytest.mark.parametrize(
    ("cpus", "reason"),
    [
        ("5-3", "backwards"),
        ("", "empty"),
        ([], "empty"),
        ("99", "not exist"),
        ("6", "offline"),
        ("two", "not a CPU list"),
    ],
)
def test_invalid_cpu_list_is_refused_with_reason(cpus, reason):
    assert (
        reason
        in get_plan_errors(make_machine(8, offline=[6]), {"plc": make_realtime_vm(cpus=cpus)})[
            "cpulist-invalid"
        ].message
    )


@pytest.mark.parametrize(
    ("vms", "code"),
    [
        ({"plc": make_realtime_vm(cpus="0")}, "boot-cpu-realtime"),
        ({"plc": make_realtime_vm(cpus="1")}, "boot-cpu-realtime"),
        ({"plc": make_realtime_vm(cpus="4-5")}, "smt-sibling-shared"),
        ({"plc": make_realtime_vm(cpus="4"), "hmi": make_best_effort_vm(cpus="5")}, "smt-sibling-shared"),
        ({"plc": make_realtime_vm(cpus="4"), "hmi": make_best_effort_vm(cpus="2-5")}, "cpu-assigned-twice"),
        ({"hmi": make_best_effort_vm(cpus="0-3")}, "cpu-assigned-twice"),
        ({"plc": make_realtime_vm(cpus="4,8")}, "core-types-mixed"),
        ({"plc": make_realtime_vm(cpus="4", core_type="efficiency")}, "core-types-mixed"),
        ({"plc": make_realtime_vm(near="eth9")}, "nic-unknown"),
    ],
)
def test_realtime_core_cannot_be_shared(vms, code):
    assert list(get_plan_errors(HYBRID, vms)) == [code]


def test_boot_core_contains_lowest_online_cpu():
    assert "boot-cpu-realtime" in get_plan_errors(make_machine(8, offline=[0, 1]), {"plc": make_realtime_vm(cpus="2")})


def test_core_types_are_never_guessed():
    untyped = replace(make_machine(8), hybrid=True)
    assert list(get_plan_errors(untyped)) == ["core-type-unknown"]
    assert plan_spec(untyped, {"plc": make_realtime_vm(cpus="3")}).vms["plc"].realtime_cpus == {3}
    assert list(get_plan_errors(make_machine(8), {"plc": make_realtime_vm(core_type="efficiency")})) == [
        "core-type-unknown"
    ]


def test_all_errors_are_reported_at_once():
    found = get_plan_errors(
        make_machine(4), {"a": make_realtime_vm(cpus="0", memory="99GiB"), "b": make_realtime_vm(cores=9)}
    )
    assert set(found) == {"boot-cpu-realtime", "not-enough-cores", "host-memory-starved"}
