"""Refusing a spec that needs more CPUs or memory than a lab host has, without booting one."""

from collections.abc import Iterator

from msgspec.structs import replace

from partitioner.lab.scenario.types import Scenario
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.machine.facts import Core, Machine, Node
from partitioner.model.finding import Finding, Refused
from partitioner.model.units import format_size
from partitioner.planning.planner import make_plan

# Any other finding may depend on facts that only a booted host has.
_HOST_KEYS = frozendict({"not-enough-cores": "cpus", "cpulist-invalid": "cpus", "host-memory-starved": "memory"})


def check_capacity(scenario: Scenario) -> Iterator[Finding]:
    """Only a host that boots with the plan's kernel arguments is checked: any other may exist to test the refusal."""
    machine_config = scenario.machine_config
    try:
        if scenario.planned:
            make_plan(scenario.loaded_spec, _make_machine_model(machine_config))
    except Refused as refusal:
        host = f"a lab host with {machine_config.cpus} CPUs and {format_size(machine_config.memory_bytes)}"
        for finding in refusal.findings:
            if key := _HOST_KEYS.get(finding.code):
                message = f"{scenario.spec} does not fit {host}: {finding.message}"
                remedy = f"raise `{key}` under [host] in a scenario, or {finding.remedy}"
                yield replace(finding, severity="error", message=message, remedy=remedy)


def _make_machine_model(machine_config: MachineConfig) -> Machine:
    """Return a model of the lab host. Its memory size is an upper bound, because the kernel reserves some."""
    cpus_per_node = machine_config.cpus // machine_config.nodes
    nodes = tuple(
        Node(
            index,
            frozenset(range(index * cpus_per_node, (index + 1) * cpus_per_node)),
            machine_config.memory_bytes // machine_config.nodes,
        )
        for index in range(machine_config.nodes)
    )
    return Machine(
        cpus=frozenset(range(machine_config.cpus)),
        cores=tuple(
            Core(frozenset({cpu}), package=node.id, node=node.id) for node in nodes for cpu in sorted(node.cpus)
        ),
        nodes=nodes,
        memory_bytes=machine_config.memory_bytes,
    )
