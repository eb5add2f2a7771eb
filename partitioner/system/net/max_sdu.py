"""Separate the max_sdu limits that taprio computes from those that a user configured.

Since Linux 6.3, taprio dumps the lower of the two for each traffic class. It computes its limit from the longest open
gate and the link speed, and again on each link change.
"""

from collections.abc import Collection
from itertools import groupby

from msgspec.structs import replace

from partitioner.model.tsn import Qdisc
from partitioner.model.units import MBIT

_SPEEDS_MBPS = (10, 100, 1000, 2500, 5000, 10000, 20000, 25000, 40000, 50000, 100000, 200000, 400000)
_HEADER_BYTES = 14


def remove_computed_max_sdu(qdisc: Qdisc, speeds_bps: Collection[int] = ()) -> Qdisc:
    """Return `qdisc` without the limits that taprio computes at any of `speeds_bps`.

    Leave `speeds_bps` empty if the speed is unknown or the link is down: taprio then uses 10 Mb/s or the last speed.
    """
    if "max_sdu" not in qdisc.options:
        return qdisc
    options, speeds_mbps = dict(qdisc.options), [speed // MBIT for speed in speeds_bps] or _SPEEDS_MBPS
    configured = [
        [index, size]
        for index, size in options.pop("max_sdu")
        if all(size != _compute_max_sdu(options["gates"], index, speed) for speed in speeds_mbps)
    ]
    return replace(qdisc, options=options | ({"max_sdu": configured} if configured else {}))


def _compute_max_sdu(gates: list[list[int]], traffic_class: int, speed_mbps: int) -> int | None:
    """The arithmetic of taprio_update_queue_max_sdu(). None for a gate that never closes."""
    if all(mask >> traffic_class & 1 for mask, _ in gates):
        return None
    # The list is doubled because a window may wrap around the end of the cycle.
    runs = groupby(gates * 2, lambda gate: gate[0] >> traffic_class & 1)
    open_ns = max((sum(interval for _, interval in run) for is_open, run in runs if is_open), default=0)
    picoseconds_per_byte = 8_000_000 // speed_mbps
    return max(open_ns * 1000 // picoseconds_per_byte - _HEADER_BYTES, 1)
