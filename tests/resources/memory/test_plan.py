from msgspec.structs import replace

from partitioner.model.units import GIB, MIB
from tests.support.machines import make_machine
from tests.support.specs import (
    get_codes,
    get_expected_values,
    get_plan_errors,
    make_best_effort_vm,
    make_realtime_vm,
    plan_spec,
)


def get_pool_sizes(result):
    return {key: count for key, count in get_expected_values(result).items() if key.endswith("nr_hugepages")}


def test_pool_adds_vm_pages_to_unmanaged_pages_on_its_node():
    result = plan_spec(make_machine(4, sockets=2, hugepages={2 * MIB: 10}), {"plc": make_realtime_vm(memory="1001MiB")})
    assert get_pool_sizes(result) == {"/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages": "511"}


def test_kernel_without_numa_uses_global_pool():
    result = plan_spec(make_machine(4, numa=False), {"plc": make_realtime_vm(memory="2GiB", hugepages="1G")})
    assert get_pool_sizes(result) == {"/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages": "2"}


def test_guests_qemu_and_the_host_must_all_fit():
    vms = {"plc": make_realtime_vm(memory="2GiB"), "hmi": make_best_effort_vm(memory="5.5GiB")}
    assert "7.5 GiB (guests)" in get_plan_errors(make_machine(4, memory=8 * GIB), vms)["host-memory-starved"].message


def test_plan_is_refused_when_vm_node_has_insufficient_memory():
    finding = get_plan_errors(
        make_machine(4, sockets=2, memory=16 * GIB), {"plc": make_realtime_vm(memory="8GiB", cpus="6")}
    )
    assert "node 1" in finding["host-memory-starved"].message


def test_unmanaged_huge_pages_count_in_memory_budget():
    assert "host-memory-starved" in get_plan_errors(make_machine(4, memory=8 * GIB, hugepages={GIB: 7}))


def test_unknown_memory_is_a_warning():
    assert get_codes(plan_spec(make_machine(4, memory=None))) == ["memory-unknown"]


def test_memoryless_node_uses_remote_memory_with_warning():
    machine = make_machine(4, sockets=2)
    machine = replace(machine, nodes=(machine.nodes[0], replace(machine.nodes[1], memory_bytes=0)))
    result = plan_spec(machine, {"plc": make_realtime_vm(cpus="7")})
    assert (result.vms["plc"].nodes, get_codes(result)) == ({0}, ["memory-remote"])
    assert get_codes(plan_spec(machine, {"plc": make_realtime_vm()})) == []


def test_best_effort_vm_has_huge_pages_only_on_request():
    plain = plan_spec(
        make_machine(4), {"plc": make_realtime_vm(memory="1GiB"), "hmi": make_best_effort_vm(memory="2GiB")}
    )
    with_hugepages = plan_spec(
        make_machine(4),
        {"plc": make_realtime_vm(memory="1GiB"), "hmi": make_best_effort_vm(memory="2GiB", hugepages="2M")},
    )
    assert (list(get_pool_sizes(plain).values()), plain.vms["hmi"].nodes) == (["512"], set())
    assert (list(get_pool_sizes(with_hugepages).values()), with_hugepages.vms["hmi"].nodes) == (["1536"], {0})


def test_best_effort_vm_spanning_nodes_uses_huge_pages_of_one_node():
    vms = {
        "plc": make_realtime_vm(memory="1GiB", cpus="7"),
        "hmi": make_best_effort_vm(memory="2GiB", cpus="2-4", hugepages="2MiB"),
    }
    result = plan_spec(make_machine(4, sockets=2), vms)
    assert {key.split("/")[5]: count for key, count in get_pool_sizes(result).items()} == {
        "node0": "1024",
        "node1": "512",
    }
    assert result.vms["hmi"].nodes == {0}


def test_plan_is_refused_when_best_effort_pages_exceed_node_memory():
    vms = {"plc": make_realtime_vm(cpus="7"), "hmi": make_best_effort_vm(memory="9GiB", hugepages="2MiB")}
    assert (
        "short for hmi"
        in get_plan_errors(make_machine(4, sockets=2, memory=16 * GIB), vms)["host-memory-starved"].message
    )
