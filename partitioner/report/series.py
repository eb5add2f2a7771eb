"""A run's per-second series."""

from pathlib import Path

import numpy as np

from partitioner.measure.frequencies import FREQUENCIES_FILE, FREQUENCY_ROW, LOOP_CPUS, OTHER_CPUS
from partitioner.model.finding import Refused, make_error
from partitioner.report.types import RunReport
from partitioner.runs.arrays import SECOND_ROW, Records


def read_series(path: Path, row_type: np.dtype[np.void] = SECOND_ROW) -> Records:
    """Map the array at `path`, and check that it has `row_type`, because a killed run has no checksums."""
    try:
        series: Records = np.lib.format.open_memmap(path, "r")
        if series.ndim != 1 or series.dtype != row_type:
            raise ValueError("the array has unexpected columns")
    except (OSError, ValueError) as error:
        remedy = "copy the complete run directory again from its source"
        raise Refused(make_error("run-invalid", f"cannot read {path}: {error}", remedy)) from None
    return np.asarray(series)


def read_frequencies(run: RunReport) -> Records:
    is_recorded = run.directory and (run.directory / FREQUENCIES_FILE).exists()
    return read_series(run.exact_path / FREQUENCIES_FILE, FREQUENCY_ROW) if is_recorded else np.empty(0, FREQUENCY_ROW)


def describe_frequency_source(source: int) -> str:
    return {LOOP_CPUS: "loops' CPUs", OTHER_CPUS: "other CPUs"}.get(source, f"loop {source}")


def group_seconds(seconds: Records, step_s: int) -> tuple[Records, Records]:
    """Return the index at which each group of `step_s` seconds starts, and the time of each group's middle."""
    starts = np.flatnonzero(np.diff(seconds // step_s, prepend=-1))
    return starts, seconds[starts] // step_s * step_s + step_s / 2
