"""Caches, and their allocation parameters in resctrl."""

import re
from collections.abc import Iterator, Sequence

from partitioner.machine.facts import Allocation, Bandwidth, Cache, Processor, Resctrl, ResctrlGroup
from partitioner.machine.kernel import read_running_arguments
from partitioner.machine.sysfs import make_capture_error, read_cpu_set
from partitioner.machine.topology import find_cache_directory
from partitioner.model.cpus import Cpus
from partitioner.model.units import KIB
from partitioner.system.host import System

RESCTRL = "/sys/fs/resctrl"
MANAGED_GROUP_PREFIX = "rtpart-"


INFO = f"{RESCTRL}/info"
_SKYLAKE_SERVER = 0x55


def read_caches(system: System, l2_groups: Sequence[Cpus], l3_groups: Sequence[Cpus]) -> tuple[Cache, ...]:
    caches = []
    for level, groups in ((2, l2_groups), (3, l3_groups)):
        for cpus in groups:
            directory = find_cache_directory(system, min(cpus), level)
            number, ways = (system.read_int(f"{directory}/{name}") for name in ("id", "ways_of_associativity"))
            size = re.fullmatch(r"([1-9][0-9]*)K", system.read_text(f"{directory}/size") or "")
            if number is not None or ways:
                usable = ways if ways and ways <= 64 else None
                caches.append(Cache(level, cpus, number, int(size[1]) * KIB if size else None, usable))
    return tuple(caches)


def map_domain_ids(caches: Sequence[Cache], level: int) -> dict[int, Cache]:
    """Return the caches of `level` by resctrl domain id. That is the cache id, and the ids are not consecutive."""
    of_level = (cache for cache in caches if cache.level == level)
    return {index if cache.id is None else cache.id: cache for index, cache in enumerate(of_level)}


def read_resctrl(
    system: System, processor: Processor, caches: Sequence[Cache], inferred: dict[str, str]
) -> Resctrl | None:
    if system.exists(INFO):
        return _read_mounted(system)
    if not any(map(processor.has, ("cat_l3", "cat_l2", "mba"))):
        return None
    inferred["resctrl"] = "it is not mounted: each mask is taken to have one bit for each way of its cache"
    return _infer_resctrl(system, processor, caches)


def read_schemata(system: System, directory: str) -> dict[str, dict[int, int]]:
    try:
        return parse_schemata(system.read_text(f"{directory}/schemata") or "")
    except ValueError:
        raise make_capture_error(f"{system.resolve_path(directory)}/schemata is not in resctrl's format") from None


def parse_schemata(text: str) -> dict[str, dict[int, int]]:
    schemata = {}
    for line in text.replace(" ", "").split():
        resource, _, domains = line.partition(":")
        # A group that is being pseudo-locked has no values yet.
        pairs = (domain.split("=") for domain in domains.split(";") if "=" in domain)
        schemata[resource] = {int(number): int(value, get_schemata_radix(resource)) for number, value in pairs}
    return schemata


def get_schemata_radix(resource: str) -> int:
    return 16 if resource.startswith("L") else 10


def read_groups(system: System) -> Iterator[tuple[str, ResctrlGroup]]:
    """Yield the name and the state of each group except the default one."""
    for name in system.list_directory(RESCTRL):
        directory = f"{RESCTRL}/{name}"
        if name != "info" and system.exists(f"{directory}/schemata"):
            cpus = read_cpu_set(system, f"{directory}/cpus_list", f"{directory}/cpus") or frozenset()
            claims = system.read_text(f"{directory}/tasks") or system.read_text(f"{directory}/mode") not in (
                "shareable",
                None,
            )
            yield name, ResctrlGroup(read_schemata(system, directory), cpus, bool(cpus or claims))


def _read_mounted(system: System) -> Resctrl:
    default = read_schemata(system, RESCTRL)
    caches = {}
    for name in default:
        if mask := system.read_int(f"{INFO}/{name}/cbm_mask", 16):
            minimum = system.read_int(f"{INFO}/{name}/min_cbm_bits") or 0
            caches[name] = Allocation(
                mask.bit_length(), minimum, system.read_int(f"{INFO}/{name}/shareable_bits", 16) or 0
            )
    # With `mba_MBps`, and on AMD, the same line contains a rate.
    percent = "MB" in default and max(default["MB"].values(), default=0) <= 100
    minimum, step = (system.read_int(f"{INFO}/MB/{name}") or 10 for name in ("min_bandwidth", "bandwidth_gran"))
    counts = [count for name in default if (count := system.read_int(f"{INFO}/{name}/num_closids"))]
    return Resctrl(
        mounted=True,
        caches=caches,
        bandwidth=Bandwidth(minimum, step) if percent else None,
        classes=min([*counts, 32]) if counts else None,
        default=default,
        groups={name: group for name, group in read_groups(system) if not name.startswith(MANAGED_GROUP_PREFIX)},
    )


def _infer_resctrl(system: System, processor: Processor, caches: Sequence[Cache]) -> Resctrl:
    intel = processor.vendor == "GenuineIntel"
    rdt_options = ",".join(item.value or "" for item in read_running_arguments(system) if item.name == "rdt").split(",")
    disabled = {option[1:] for option in rdt_options if option.startswith("!")}
    if intel and processor.model == _SKYLAKE_SERVER and "l3cat" not in rdt_options:
        disabled.add("l3cat")
    resources, default = {}, {}
    for level in (2, 3):
        domains = map_domain_ids(caches, level)
        # The kernel reads the width from one CPU, and uses it for every domain.
        bits = next((cache.ways for cache in domains.values()), None)
        if bits and processor.has(f"cat_l{level}"):
            # The top two ways of a Xeon's L3 receive the traffic of I/O devices.
            shareable = 3 << bits >> 2 if intel and level == 3 else 0
            resources[f"L{level}"] = Allocation(bits, 1, shareable)
            default[f"L{level}"] = dict.fromkeys(domains, (1 << bits) - 1)
    limits = intel and processor.has("mba") and "mba" not in disabled
    if limits:
        default["MB"] = dict.fromkeys(map_domain_ids(caches, 3), 100)
    bandwidth = Bandwidth() if limits else None
    return Resctrl(
        mounted=False, caches=resources, bandwidth=bandwidth, default=default, switched_off=frozenset(disabled)
    )
