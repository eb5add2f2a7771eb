"""The map of a machine: nodes, L3 domains, L2 modules and cores, and each CPU's owner in a plan."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
lazy import shutil

import click

from partitioner.cli.output import format_count
from partitioner.machine.facts import Core, Machine
from partitioner.model.cpus import Cpus, format_cpus, union_cpus
from partitioner.model.plan import Plan, VmPlan
from partitioner.model.units import format_size

_MAX_WIDTH = 100
_ROW_LABELS = frozendict({"performance": "P-cores", "efficiency": "E-cores", None: "cores"})


def print_map(machine: Machine, plan: Plan | None = None) -> None:
    width = min(shutil.get_terminal_size().columns, _MAX_WIDTH) if sys.stdout.isatty() else _MAX_WIDTH
    lines = list(_draw_topology(machine, _map_cpu_owners(plan) if plan else None, width))
    if plan:
        lines += ["", *_summarise_allocations(machine, plan)]
    click.echo("\n".join(lines))


def _draw_topology(machine: Machine, owners: dict[int, str] | None, width: int) -> Iterator[str]:
    l2_by_cpu, l3_by_cpu = (
        {cpu: group for group in groups for cpu in group} for groups in (machine.l2_groups, machine.l3_groups)
    )
    memory: dict[int | None, int | None] = {node.id: node.memory_bytes for node in machine.nodes}
    memory = memory or {None: machine.memory_bytes}
    cores_by_node = _group_cores(machine.cores, lambda core: core.node)
    has_modules = False
    for node in [*memory, *(node for node in cores_by_node if node not in memory)]:
        cores = cores_by_node.get(node, [])
        yield _format_node_title(machine, node, cores, memory.get(node))
        for l3, domain in _group_cores(cores, lambda core: l3_by_cpu.get(min(core.cpus))).items():
            yield f"  L3 of {_describe_cpus(l3)}" if l3 else "  no L3" if machine.l2_groups else "  caches unknown"
            for core_type, row in _group_cores(domain, lambda core: core.type).items():
                modules = _group_cores(row, lambda core: l2_by_cpu.get(min(core.cpus), core.cpus)).values()
                has_modules |= len(modules) < len(row)
                yield from _wrap_modules(
                    f"    {_ROW_LABELS[core_type]:<7}", [_format_cells(module, owners) for module in modules], width
                )
    legend = ["[ ] a core and its CPUs"]
    if has_modules:
        legend.append("( ) cores that share an L2")
    if machine.offline_cpus:
        legend.append(f"offline: {_describe_cpus(machine.offline_cpus)}")
    yield click.style("   ".join(legend), dim=True)


def _group_cores[K: Hashable](cores: Iterable[Core], key: Callable[[Core], K]) -> dict[K, list[Core]]:
    groups: dict[K, list[Core]] = {}
    for core in cores:
        groups.setdefault(key(core), []).append(core)
    return groups


def _format_node_title(machine: Machine, node: int | None, cores: Sequence[Core], memory_bytes: int | None) -> str:
    name = f"node {node}" if node is not None else "no node" if machine.nodes else "machine"
    packages = {core.package for core in cores if core.package is not None}
    details = [f"socket {format_cpus(packages)}"] if packages else []
    details.append(format_count(len(cores), "core"))
    if memory_bytes is not None:
        details.append(format_size(memory_bytes))
    details += [nic.name for nic in machine.nics if node is not None and nic.node == node]
    return f"{click.style(name, bold=True)}: {', '.join(details)}"


def _format_cells(module: Sequence[Core], owners: dict[int, str] | None) -> list[str]:
    cells = []
    for core in module:
        threads: dict[str, list[str]] = {}
        for cpu in sorted(core.cpus):
            threads.setdefault("" if owners is None else f" {owners.get(cpu, 'unused')}", []).append(str(cpu))
        cells.append("[" + " | ".join(",".join(cpus) + owner for owner, cpus in threads.items()) + "]")
    if len(cells) > 1:
        cells[0], cells[-1] = f"({cells[0]}", f"{cells[-1]})"
    return cells


def _wrap_modules(title: str, modules: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """Yield lines of at most `width` columns, and split a module only if it does not fit on one line."""
    available_width = width - len(title) - 1
    line, used_width = title, 0
    for cells in modules:
        module_text = " ".join(cells)
        for piece in [module_text] if len(click.unstyle(module_text)) <= available_width else cells:
            length = len(click.unstyle(piece))
            if used_width and used_width + length > available_width:
                yield line
                line, used_width = " " * len(title), 0
            line, used_width = f"{line} {piece}", used_width + length + 1
    yield line


def _split_auxiliary_cpus(vm: VmPlan) -> tuple[Cpus, Cpus]:
    """Return the housekeeping CPUs of the real-time `vm`, and the SMT siblings that it keeps idle."""
    housekeeping = union_cpus(vcpu.cpus for vcpu in vm.vcpus) - vm.realtime_cpus
    return housekeeping, vm.cpus - vm.realtime_cpus - housekeeping


def _map_cpu_owners(plan: Plan) -> dict[int, str]:
    owners: dict[int, str] = {}
    for name, vm in plan.vms.items():
        if vm.role == "realtime":
            housekeeping, idle = _split_auxiliary_cpus(vm)
            owners |= dict.fromkeys(idle, click.style("idle", dim=True))
            owners |= dict.fromkeys(housekeeping, click.style(f"{name} housekeeping", fg="magenta"))
            owners |= dict.fromkeys(vm.realtime_cpus, click.style(f"{name} loop", fg="magenta", bold=True))
        else:
            label = click.style(name, fg="green")
            owners |= {cpu: f"{owners[cpu]}+{label}" if cpu in owners else label for cpu in vm.cpus}
    return owners | dict.fromkeys(plan.host.cpus, click.style("host", fg="cyan"))


def _summarise_allocations(machine: Machine, plan: Plan) -> Iterator[str]:
    def describe_placement(cpus: Cpus) -> str:
        return f"{_describe_cpus(cpus)}{' (shared with the host)' if cpus & plan.host.cpus else ''}"

    rows = [("host", _describe_cpus(plan.host.cpus))]
    for name, vm in plan.vms.items():
        if vm.role == "realtime":
            housekeeping, idle = _split_auxiliary_cpus(vm)
            cpus_by_use = {"loop on": vm.realtime_cpus, "housekeeping on": housekeeping, "idle": idle}
            details = [f"{use} {describe_placement(cpus)}" for use, cpus in cpus_by_use.items() if cpus]
        else:
            details = [describe_placement(vm.cpus | union_cpus(vcpu.cpus for vcpu in vm.vcpus))]
        node_suffix = f" on node {format_cpus(vm.nodes)}" if vm.nodes and len(machine.nodes) > 1 else ""
        details.append(format_size(vm.memory_bytes) + node_suffix)
        if vm.l3_mask:
            details.append(f"L3 mask {vm.l3_mask}")
        rows.append((name, f"{'real-time' if vm.role == 'realtime' else vm.role}: {'; '.join(details)}"))
    if unused := machine.cpus - plan.host.cpus - union_cpus(vm.cpus for vm in plan.vms.values()):
        rows.append(("unused", _describe_cpus(unused)))
    name_width = max(len(name) for name, _ in rows)
    for name, text in rows:
        yield f"{click.style(name.ljust(name_width), bold=True)}  {text}"


def _describe_cpus(cpus: Cpus) -> str:
    return f"CPU{'' if len(cpus) == 1 else 's'} {format_cpus(cpus)}"
