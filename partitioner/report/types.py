"""The statistics of runs, and the limits that they are evaluated against."""

import os
from pathlib import Path
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from partitioner.agent.messages import BusCounts
from partitioner.model.finding import Finding
from partitioner.report.conditions import (
    Facts,
)
from partitioner.report.importers.result import Source
from partitioner.runs.format import Cycle, Run
from partitioner.runs.histogram import Histogram


class Figures(Struct, frozen=True):
    """Statistics in nanoseconds. A field is None if the sample is too small for it."""

    min: int | None = None
    mean: float | None = None
    p50: int | None = None
    p99: int | None = None
    p99_9: int | None = None
    p99_99: int | None = None
    max: int | None = None


class Hardware(Struct, frozen=True):
    """Statistics from the performance counters, over the cycles' execution."""

    cache_misses: Figures
    """The cache misses per cycle."""
    ipc: float | None


class LoopReport(Struct, frozen=True, kw_only=True):
    """The statistics of one loop. A field is None if an imported result does not report it."""

    name: str
    cycles: int
    missed: int | None = None
    skipped: int | None = None
    lost_samples: int | None = None
    overflows: int | None = 0
    """The number of cycles beyond the last bucket of an imported histogram."""
    wakeup_ns: Figures
    execution_ns: Figures = Figures()
    period_ns: Figures = Figures()
    stages: dict[str, Figures] = {}
    """The latency at earlier stages of the same wake-ups."""
    last_stage: str | None = None
    """The stage that `wakeup_ns` measures, if the tool has several."""
    hardware: Hardware | None = None
    first_release_ns: int = 0
    worst: tuple[Cycle, ...] = ()
    wakeup_histogram: Histogram
    execution_histogram: Histogram = Histogram()


class BusReport(Struct, frozen=True):
    sensor: BusCounts | None
    exchanges: BusCounts
    turnaround_ns: Figures
    """The time from a sensor frame's arrival to its response's departure."""
    round_trip_ns: Figures
    timed: int
    hardware_stamped: int
    turnaround_histogram: Histogram
    round_trip_histogram: Histogram

    @property
    def measures(self) -> dict[str, tuple[Figures, Histogram]]:
        """The statistics and histogram of each measure. A field device measures only round trips."""
        turnaround = {"arrival to departure": (self.turnaround_ns, self.turnaround_histogram)} if self.sensor else {}
        return turnaround | {"round trip": (self.round_trip_ns, self.round_trip_histogram)}


class RunReport(Struct, frozen=True, kw_only=True):
    """The report of one run. A run directory has `conditions`, and an imported result has `source`."""

    path: str
    """The path argument, with unprintable characters replaced."""
    quoted_path: str
    """The exact bytes of the path, percent-encoded."""
    representative: bool | None
    complete: bool = True
    """False if the run did not end normally, or its results do not cover all of it."""
    loops: tuple[LoopReport, ...]
    conditions: Run | None = None
    source: Source | None = None
    facts: Facts
    """The conditions that must be equal for two runs to be repeats."""
    settings: Facts = {}
    """The settings of the plan that was applied."""
    loads_not_tried: tuple[str, ...] = ()
    findings: tuple[Finding, ...]
    fieldbus: BusReport | None = None

    @property
    def exact_path(self) -> Path:
        return Path(os.fsdecode(unquote_to_bytes(self.quoted_path)))

    @property
    def directory(self) -> Path | None:
        return self.exact_path if self.conditions else None


class Report(Struct, frozen=True):
    runs: tuple[RunReport, ...]
    findings: tuple[Finding, ...]
    """The findings of every run, and those about the inputs."""

    @property
    def input_findings(self) -> tuple[Finding, ...]:
        """The findings about runs that are missing, skipped or duplicated."""
        run_findings = {finding for run in self.runs for finding in run.findings}
        return tuple(finding for finding in self.findings if finding not in run_findings)


class Limits(Struct, frozen=True):
    """The limits for each loop. None disables a limit."""

    missed: int | None = None
    wakeup_ns: int | None = None
