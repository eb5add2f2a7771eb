"""The .npy files of a run, which are appended to during the run."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

Records = NDArray[Any]

# The agent's record: guest/probe/sample.h.
SAMPLE = np.dtype(
    [("release_ns", "<i8"), ("wakeup_ns", "<i8"), ("execution_ns", "<i8"), ("skipped", "<u4"), ("flags", "<u4")]
)
MISSED, INJECTED = 1, 2

SUMS = ("cycles", "missed", "skipped", "wakeup_sum_ns", "execution_sum_ns")
MAXIMA = ("wakeup_max_ns", "execution_max_ns")
SECOND_ROW = np.dtype([(name, "<i8") for name in ("second", *SUMS, *MAXIMA)])


class GrowingArray:
    """`numpy.load` sees what was there at the last `sync`, whatever happens afterwards.

    A write error in `append` is raised by every later `sync`, so that the caller's statistics stay consistent.
    """

    def __init__(self, path: Path, dtype: np.dtype[Any]) -> None:
        self._file = path.open("xb")
        self._dtype = dtype
        self._length = 0
        self._write_error: OSError | None = None
        self._write_header()
        self._file.flush()

    def append(self, records: Records) -> None:
        if self._write_error:
            return
        try:
            self._file.write(records.tobytes())
        except OSError as write_error:
            self._write_error = write_error
        else:
            self._length += len(records)

    def sync(self) -> None:
        if self._write_error:
            raise self._write_error
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.seek(0)
        self._write_header()
        self._file.seek(0, os.SEEK_END)
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Records that were appended after the last successful `sync` are not part of the array."""
        with suppress(OSError):
            self._file.close()

    def _write_header(self) -> None:
        # numpy pads the header so that the length can grow in place.
        header = {"descr": self._dtype.descr, "fortran_order": False, "shape": (self._length,)}
        npy.write_array_header_1_0(self._file, header)
