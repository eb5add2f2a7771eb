"""Divides the ways of one cache into contiguous masks."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from partitioner.machine.facts import Allocation


class Split(Struct, frozen=True):
    masks: dict[str, int]
    default: int


def make_full_mask(bits: int) -> int:
    return (1 << bits) - 1


def allocate_ways(cache: Allocation, way_counts: Mapping[str, int], claimed: int = 0, private: int = 0) -> Split | None:
    """Return contiguous, disjoint masks with the lengths in `way_counts`, or None if they do not fit.

    Each gets the lowest ways that are neither shareable nor `claimed`, because firmware assigns the highest to the GPU
    and to I/O. The default class gets the longest remaining run outside `private`, the ways of unmanaged groups.
    """
    free, masks = make_full_mask(cache.bits), {}
    # Allocate the longest first, since `claimed` can fragment the free ways.
    for name in sorted(way_counts, key=lambda name: (-way_counts[name], name) if claimed else (0, name)):
        runs = (run for run in _split_runs(free & ~cache.shareable & ~claimed) if run.bit_count() >= way_counts[name])
        if not (run := next(runs, 0)):
            return None
        masks[name] = make_full_mask(way_counts[name]) * (run & -run)
        free &= ~masks[name]
    default = max(_split_runs(free & ~private), key=lambda run: (run.bit_count(), run), default=0)
    return Split(masks, default) if default.bit_count() >= max(cache.min_bits, 1) else None


def _split_runs(mask: int) -> Iterator[int]:
    """Yield each run of set bits in `mask`, lowest first."""
    while mask:
        rest = mask & (mask + (mask & -mask))
        yield mask ^ rest
        mask = rest
