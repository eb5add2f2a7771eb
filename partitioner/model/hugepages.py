"""Huge pages that the kernel command line reserves at boot."""

import re
from collections.abc import Iterable, Sequence

from partitioner.model.cmdline import KernelArgument, find_last, parse_number
from partitioner.model.units import GIB, KIB, MIB

BOOT_PARAMETERS = frozenset({"default_hugepagesz", "hugepagesz", "hugepages"})
_PAGE_SIZES = (2 * MIB, GIB)

PoolId = tuple[int | None, int]
"""The NUMA node, which is None on a kernel without NUMA, and the page size in bytes."""


def get_pool_path(pool: PoolId) -> str:
    node, page_bytes = pool
    directory = "/sys/kernel/mm" if node is None else f"/sys/devices/system/node/node{node}"
    return f"{directory}/hugepages/hugepages-{page_bytes // KIB}kB/nr_hugepages"


def distribute_pages(page_count: int, nodes: Iterable[int]) -> dict[int | None, int]:
    """Divide `page_count` evenly among `nodes`. The lowest nodes get the remainder."""
    node_ids = sorted(nodes)
    per_node, remainder = divmod(page_count, len(node_ids) or 1)
    return {node: per_node + (index < remainder) for index, node in enumerate(node_ids)} or {None: per_node}


def parse_boot_reservations(arguments: Sequence[KernelArgument], memory_nodes: Sequence[int]) -> dict[PoolId, int]:
    """Return the requested page count of each pool, by the rules of `hugepages_setup` in mm/hugetlb.c.

    `hugepages=` applies to the preceding page size, or to the default size if none precedes it. The first count for a
    size is the effective one.
    """
    default = find_last(arguments, "default_hugepagesz")
    page_bytes = parse_number(default.value) if default else _PAGE_SIZES[0]
    counts: dict[int, str] = {}
    for argument in arguments:
        if argument.name == "hugepages" and page_bytes in _PAGE_SIZES:
            counts.setdefault(page_bytes, argument.value or "")
        elif argument.name in ("hugepagesz", "default_hugepagesz"):
            page_bytes = parse_number(argument.value)
    return {
        (node, size): count for size, text in counts.items() for node, count in _parse_count(text, memory_nodes).items()
    }


def _parse_count(text: str, memory_nodes: Sequence[int]) -> dict[int | None, int]:
    """Parse `COUNT` or `NODE:COUNT,...`."""
    if re.fullmatch(r"[0-9]{1,12}", text):
        return distribute_pages(int(text), memory_nodes)
    pairs = ((int(node), int(count)) for node, count in re.findall(r"\b([0-9]{1,4}):([0-9]{1,12})\b", text))
    return {node if memory_nodes else None: count for node, count in pairs if node in (memory_nodes or (0,))}
