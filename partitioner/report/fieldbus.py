"""Evaluating the frame counters of a run's fieldbus."""

from collections.abc import Iterator

from partitioner.agent.messages import BusCounts, BusTally
from partitioner.model.finding import Finding, make_error, make_warning

_REMEDY = "check the peer, the cable and `rtpart audit`"


def get_counts_by_direction(sensor: BusCounts | None, exchanges: BusCounts) -> dict[str, BusCounts]:
    """Return the counts by name. A field device has no `sensor` counts, only complete exchanges."""
    return ({"sensor frames": sensor} if sensor else {}) | {"round trips": exchanges}


def evaluate_fieldbus(counters: BusTally, max_missed: int | None) -> Iterator[Finding]:
    if not counters.local_counts.received:
        yield make_error("no-data", "the fieldbus received no frame", "start the peer; check the cable and the VLAN")
        return
    for name, counts in get_counts_by_direction(counters.sensor, counters.exchanges).items():
        if counts.lost or counts.late:
            message = f"of {counts.sent:,} {name}, {counts.lost:,} were lost and {counts.late:,} late"
            if max_missed is not None and counts.lost + counts.late > max_missed:
                yield make_error("frames-missed", message, f"{_REMEDY}, or allow it with --max-missed")
            else:
                yield make_warning("frames-missed", message, _REMEDY)
        if counts.duplicate:
            message = f"{counts.duplicate:,} {name} were received twice"
            yield make_warning("frames-duplicated", message, "check the network for a loop or a second controller")
    if counters.unsent:
        message = f"the kernel refused {counters.unsent:,} frames, or dropped them at their launch time"
        yield make_warning("frames-unsent", message, "check the link, and that the loop meets its deadline")
