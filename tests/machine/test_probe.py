import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from msgspec.structs import replace

from partitioner.machine.probe import probe_machine
from partitioner.machine.validate import find_contradictions
from partitioner.model.cpus import parse_cpus, union_cpus
from partitioner.model.units import GIB
from partitioner.system.host import System
from tests.support.data import needs_data
from tests.support.machines import (
    build_example_machines,
    draw_machine,
    load_capture_facts,
    make_machine,
    unpack_capture,
    write_tree,
)
from tests.support.scratch import SCRATCH


@settings(max_examples=40)
@given(draw_machine(max_cpus=32))
def test_probe_round_trips_generated_machine(machine):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as root:
        assert probe_machine(System(write_tree(machine, Path(root)))) == machine


@given(draw_machine())
def test_generated_machines_are_consistent(machine):
    assert 2 <= len(machine.cpus) <= 512
    assert not list(find_contradictions(machine))


@pytest.mark.parametrize("name", build_example_machines())
def test_probe_round_trips_example_machine(name, tmp_path):
    machine = build_example_machines()[name]
    assert probe_machine(System(write_tree(machine, tmp_path))) == replace(machine, modelled=None)


def test_probe_reads_sharing_lists_once_and_no_current_frequency(tmp_path):
    reads = Counter()

    class Counting(System):
        def read_bytes(self, path):
            reads[path] += 1
            return super().read_bytes(path)

    machine = make_machine(
        8, smt=True, numbering="offset", sockets=2, nodes_per_socket=4, l3_per_node=4, memory=512 * GIB
    )
    assert probe_machine(Counting(write_tree(machine, tmp_path))) == machine
    assert reads["/proc/cpuinfo"] == 1
    assert sum(count for path, count in reads.items() if path.endswith("_list")) == 256 + 256 + 32
    assert not [path for path in reads if "freq" in path or "msr" in path]


def test_identity_differs_between_machines_and_hides_machine_id(tmp_path):
    system = System(write_tree(make_machine(), tmp_path))

    def probe_identity(machine_id):
        system.save_file("/etc/machine-id", f"{machine_id}\n".encode())
        return probe_machine(system).identity

    assert probe_identity("a" * 32) == probe_identity("a" * 32) != probe_identity("b" * 32)
    assert "aaaaaa" not in probe_identity("a" * 32)
    assert probe_identity("") is probe_identity("uninitialized") is None


def test_managers_are_the_running_units_that_tune_the_machine(tmp_path):
    write_tree(make_machine(managers=frozenset({"tuned", "chrony", "ssh"})), tmp_path)
    assert probe_machine(System(tmp_path)).managers == {"tuned", "chrony"}


@needs_data
@pytest.mark.parametrize("name", load_capture_facts())
def test_real_capture_matches_known_facts(name):
    known, machine = load_capture_facts()[name], probe_machine(System(unpack_capture(name)))

    def parse_groups(key):
        return sorted(map(parse_cpus, known[key]), key=min)

    def select_cpus(field, value):
        return union_cpus(core.cpus for core in machine.cores if getattr(core, field) == value)

    assert not list(find_contradictions(machine))
    assert machine.processor.brand == known["model"]
    assert machine.cpus == parse_cpus(known["online_cpus"])
    assert machine.cpus | machine.offline_cpus == parse_cpus(known["present_cpus"])
    assert [core.cpus for core in machine.cores] == parse_groups("core_groups")
    assert list(machine.l2_groups) == parse_groups("l2_groups")
    assert list(machine.l3_groups) == parse_groups("l3_domains")
    assert machine.hybrid is (known["p_cpus"] is not None)
    assert select_cpus("type", "performance") == parse_cpus(known["p_cpus"] or "")
    assert select_cpus("type", "efficiency") == parse_cpus(known["e_cpus"] or "")
    assert ("core_types" in machine.inferred) == (known["hybrid_basis"] or "").startswith("inferred")
    assert ("cores" in machine.inferred) == ("l2_groups" in machine.inferred) == known["partial_sysfs"]
    assert ("cpus" in machine.inferred) != known["has"]["cpu_online_file"]
    assert all(select_cpus("package", int(number)) == parse_cpus(cpus) for number, cpus in known["sockets"].items())
    assert {node.id: node.cpus for node in machine.nodes} == {
        int(n): parse_cpus(c) for n, c in known["numa_nodes"].items()
    }
    assert select_cpus("node", None) == parse_cpus(known["cpus_without_numa_node"])
    assert (machine.memory_bytes is not None) == (known["has"]["meminfo"] or "memory_bytes" in machine.inferred)
    assert {nic.name for nic in machine.nics} == set(known["net_interfaces"]) - {"br0", "eth0.1015", "lo", "mic0"}
    assert machine.virtual is (name.startswith("kvm-guest") if known["has"]["cpuinfo"] else None)
    assert machine.kvm.state == "unknown"
