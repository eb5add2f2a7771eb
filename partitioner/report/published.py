"""Intel's published results. They are only context, because they come from another machine and tool, without a VM."""

import re

from msgspec import Struct

SOURCE = "Intel, TCC User Guide 2.1 (document 786715, June 2024)"
CONDITIONS = "bare metal, 24 hours, most of them under CPU and graphics load; not measured by rtpart"


class Pair(Struct, frozen=True):
    """Latencies in nanoseconds. A field is None if Intel does not publish it."""

    mean: int | None = None
    max: int | None = None


class Published(Struct, frozen=True):
    processor: str
    cyclictest: Pair
    """The wake-up latency at a period of 250 us."""
    rtcp_af_xdp: Pair
    """The time from a frame's arrival to the response's departure, at 125 us with AF_XDP zero-copy."""
    rtcp_dpdk: Pair
    """The same time at 100 us with DPDK."""

    def matches_brand(self, brand: str | None) -> bool:
        """Return whether `brand` contains the complete model name: an i9-14900K is not an i9-14900."""
        return self.processor.split()[-1].lower() in re.split(r"[\s,@]+", (brand or "").lower())


class Context(Struct, frozen=True):
    source: str
    conditions: str
    results: tuple[Published, ...]


def _make_result(processor: str, *microseconds: float | None) -> Published:
    values = [None if value is None else round(value * 1000) for value in microseconds]
    return Published(processor, Pair(*values[:2]), Pair(*values[2:4]), Pair(*values[4:]))


INTEL = Context(
    SOURCE,
    CONDITIONS,
    (
        _make_result("Xeon D-2896TER", 2, 6, 60, 80, 29, 47),
        _make_result("Xeon D-2752TER", 3, 15, 68, 99, 37, 72),
        _make_result("Core i9-14900", 1, 6, 64, 97, 37, 45),
        _make_result("Core i9-13900E", 2, 12, 47, 71, None, 59),
        _make_result("Core i7-13800HRE", 1, 11, 40, 65, 26, 54),
        _make_result("Core i7-12700E", None, 11, None, None, None, 49.7),
        _make_result("Core i7-1185GRE", None, 15),
        _make_result("Xeon W-11865MRE", None, 17),
        _make_result("Atom x7425E", 3, 12, 73, 96, 44, 61),
        _make_result("Atom x6427FE", None, 14),
    ),
)
