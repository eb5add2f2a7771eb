"""The result of a measurement, whether or not its run directory could be written."""

from pathlib import Path

from msgspec import Struct

from partitioner.model.finding import CannotRun
from partitioner.runs.format import Results, Run


class WriteFailed(CannotRun):
    """A file of the run directory cannot be written."""


class Measurement(Struct, frozen=True):
    path: Path
    """The run directory. It differs from the requested one if that was renamed during the run."""
    run: Run
    results: Results
    write_error: WriteFailed | None = None
    """If set, the directory may contain only an earlier checkpoint, and `results` is the only complete copy."""
