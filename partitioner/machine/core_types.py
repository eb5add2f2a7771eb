"""Performance and efficiency cores. The maximum frequency does not identify them, as it differs among P-cores."""

from collections.abc import Sequence

from msgspec.structs import replace

from partitioner.machine.facts import Core, CoreType, Processor
from partitioner.machine.sysfs import read_cpu_set
from partitioner.machine.topology import find_cache_directory
from partitioner.model.cpus import Cpus
from partitioner.system.host import System

_PMUS: frozendict[str, CoreType] = frozendict(
    {"cpu_core": "performance", "cpu_atom": "efficiency", "cpu_lowpower": "efficiency"}
)
_Types = list[CoreType | None]


def detect_core_types(
    system: System,
    processor: Processor,
    cores: tuple[Core, ...],
    l2_groups: Sequence[Cpus],
    offline: Cpus,
    inferred: dict[str, str],
) -> tuple[tuple[Core, ...], bool | None]:
    """Return `cores` with their types, and whether the processor is hybrid. Every core gets a type, or none does."""
    listed = {
        cpu: kind for pmu, kind in _PMUS.items() for cpu in read_cpu_set(system, f"/sys/devices/{pmu}/cpus") or ()
    }
    types: _Types = [listed.get(min(core.cpus)) for core in cores]
    if None not in types:
        return _assign_types(cores, types)
    if processor.vendor not in ("GenuineIntel", None):
        return cores, False  # AMD's modules share an L2 between equal cores
    cache_sizes = [_read_cache_sizes(system, core) for core in cores]
    types = _infer_types(cores, l2_groups, cache_sizes, bool(offline))
    declared = all(system.exists(f"/sys/devices/{pmu}") for pmu in list(_PMUS)[:2])
    if None not in types and len(set(types)) > 1:
        inferred["core_types"] = "no cpu_core and cpu_atom lists: taken from SMT, L2 sharing and cache sizes"
        return _assign_types(cores, types)
    if declared:
        return cores, True
    if len(set(types) - {None}) > 1 or len(set(cache_sizes) - {None}) > 1:
        inferred["hybrid"] = "the cores differ in their caches, but nothing shows the type of each"
        return cores, True
    return cores, False if None not in types or None not in cache_sizes else None


def _assign_types(cores: tuple[Core, ...], types: _Types) -> tuple[tuple[Core, ...], bool]:
    if len(set(types)) == 1:
        return cores, False
    return tuple(replace(core, type=kind) for core, kind in zip(cores, types, strict=True)), True


def _read_cache_sizes(system: System, core: Core) -> str | None:
    """Return the L1 and L2 sizes of `core`. L2 alone is not enough: both of Meteor Lake's types have 2 MiB."""
    directories = (find_cache_directory(system, min(core.cpus), level) for level in (1, 2))
    sizes = [size for directory in directories if directory and (size := system.read_text(f"{directory}/size"))]
    return " ".join(sizes) if len(sizes) == 2 else None


def _infer_types(
    cores: Sequence[Core], l2_groups: Sequence[Cpus], cache_sizes: Sequence[str | None], some_offline: bool
) -> _Types:
    """Return the type of each core, or None. Only P-cores have SMT, and only E-cores share an L2."""
    l2_of = {cpu: group for group in l2_groups for cpu in group}
    direct_types: _Types = [
        "performance" if len(core.cpus) > 1 else "efficiency" if len(l2_of.get(min(core.cpus), ())) > 1 else None
        for core in cores
    ]
    observed = {kind for kind in direct_types if kind}
    type_by_sizes = {
        sizes_text: kind for sizes_text, kind in zip(cache_sizes, direct_types, strict=True) if sizes_text and kind
    }

    def infer_single_thread_type(core: Core, sizes_text: str | None) -> CoreType | None:
        """One thread with a private L2 is a P-core without SMT, or the only online core of an E-core module."""
        if sizes_text and type_by_sizes:
            other: CoreType = "efficiency" if "performance" in observed else "performance"
            return type_by_sizes.get(sizes_text, other if len(observed) == 1 else None)
        if some_offline:
            return None
        if min(core.cpus) in l2_of:
            return "performance"
        return "efficiency" if observed == {"performance"} else None

    return [
        kind or infer_single_thread_type(core, sizes_text)
        for core, kind, sizes_text in zip(cores, direct_types, cache_sizes, strict=True)
    ]
