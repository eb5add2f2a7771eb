"""An imported result, independent of the tool that wrote it."""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from partitioner.runs.histogram import LARGEST, Histogram

Unit = Literal["us", "ns"]
SCALES: Mapping[Unit, int] = frozendict({"us": 1000, "ns": 1})
MULTIPLE_RUNS_MESSAGE = "it contains the results of several runs"
_MAX_CYCLES = 2**62


class Source(Struct, frozen=True, kw_only=True):
    """The conditions that a file states. A field is None if the file does not state it."""

    tool: Literal["cyclictest", "oslat", "timerlat"]
    layout: Literal["histogram", "json", "summary", "samples"]
    measures: str = "wake-up latency"
    resolution_ns: int
    version: str | None = None
    command: str | None = None
    kernel: str | None = None
    preempt_rt: bool | None = None
    period_ns: int | None = None
    representative: bool | None = None
    conditions: dict[str, str] = {}
    """Further conditions, by their names in a report."""


class Column(Struct, frozen=True, kw_only=True):
    """The statistics of one thread, in nanoseconds."""

    name: str
    cycles: int
    min: int | None
    mean: float | None
    max: int | None
    histogram: Histogram = Histogram()
    overflows: int | None = None
    """The number of cycles beyond the histogram's last bucket, or None without a histogram."""
    lost: int = 0
    """The number of cycles in neither `histogram` nor `overflows`."""
    stages: tuple[Column, ...] = ()
    """The latency at earlier stages of the same wake-ups."""
    last_stage: str | None = None
    """The stage that this column measures, if the tool has several."""
    missed: int | None = None
    skipped: int | None = None
    """Only rtpart's export states `missed` and `skipped`."""

    def __post_init__(self) -> None:
        stated = [value for value in (self.min, self.mean, self.max) if value is not None]
        if not all(0 <= value <= LARGEST for value in (*stated, *self.histogram.upper_ns)):
            raise ValueError(f"{self.name} has a latency that is negative or impossibly long")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"the minimum of {self.name} is above its maximum")
        counted = self.histogram.total + (self.overflows or 0) + self.lost
        if self.cycles > _MAX_CYCLES or (self.overflows is not None and counted != self.cycles):
            raise ValueError(f"the rows of {self.name} add up to {counted:,} cycles, but it states {self.cycles:,}")


class Result(Struct, frozen=True):
    source: Source
    columns: tuple[Column, ...]
    failure: str | None = None
    """Set if the file states that its run failed."""
    truncation: str | None = None
    """Set if the file shows that the run stopped early, or that threads are missing from it."""
    unread_lines: tuple[tuple[int, str], ...] = ()
    """The number and text of each line that resembles a result, and that no parser accepted."""
    fingerprint: str = ""
    """Equal for two copies of one output."""


class UnitUnknown(ValueError):
    pass


class UnitContradicted(ValueError):
    pass


def make_column(
    name: str,
    scale: int,
    cycles: int,
    stated: Iterable[float | None],
    buckets: Iterable[tuple[float, int]],
    overflows: int | None,
    lost: int = 0,
    rounding_ns: int = 0,
) -> Column:
    """Build a column from `stated` (minimum, mean, maximum) and `buckets` (end, count), in units of `scale` ns.

    A bucket's end or the mean may exceed the maximum by `rounding_ns`; the mean by one unit in any case.
    """
    # A thread that never woke states its initial values.
    minimum, mean, maximum = (value * scale if cycles and value is not None else None for value in stated)
    nonempty_buckets = sorted((round(end * scale), count) for end, count in buckets if count)
    if maximum is not None and nonempty_buckets and nonempty_buckets[-1][0] > round(maximum) + rounding_ns:
        raise ValueError(f"{name} has cycles in a bucket above its maximum, {maximum / scale:g}")
    if maximum is not None and mean is not None and mean > maximum + max(scale, rounding_ns):
        raise ValueError(f"the mean of {name} is above its maximum")
    return Column(
        name=name,
        cycles=cycles,
        min=None if minimum is None else round(minimum),
        mean=None if mean is None else round(mean, 1),
        max=None if maximum is None else round(maximum),
        histogram=Histogram(tuple(end for end, _ in nonempty_buckets), tuple(count for _, count in nonempty_buckets)),
        overflows=overflows,
        lost=lost,
    )
