from partitioner.machine.probe import probe_machine
from partitioner.model.units import GIB, MIB
from partitioner.system.host import System
from tests.support.machines import make_machine, write_tree


def test_kernel_without_numa_has_no_nodes_but_its_huge_pages(tmp_path):
    found = probe_machine(System(write_tree(make_machine(numa=False, hugepages={2 * MIB: 64}), tmp_path)))
    assert (found.nodes, found.memory_bytes, found.hugepages) == ((), 16 * GIB, {2 * MIB: 64, GIB: 0})


def test_single_node_gets_all_memory_without_its_meminfo(tmp_path):
    system = System(write_tree(make_machine(), tmp_path))
    system.remove_file("/sys/devices/system/node/node0/meminfo")
    found = probe_machine(system)
    assert (found.nodes[0].memory_bytes, set(found.inferred)) == (16 * GIB, {"nodes"})


def test_memory_of_one_node_among_several_is_not_guessed(tmp_path):
    system = System(write_tree(make_machine(sockets=2), tmp_path))
    system.remove_file("/sys/devices/system/node/node1/meminfo")
    system.remove_file("/proc/meminfo")
    found = probe_machine(system)
    assert ([node.memory_bytes for node in found.nodes], found.memory_bytes) == ([8 * GIB, None], None)
