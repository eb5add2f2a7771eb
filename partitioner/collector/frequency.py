"""A guest's frequency request, passed from the unprivileged collector to root as a 32-bit number on a pipe."""

import os
import struct
import sys
import time
from contextlib import suppress

from partitioner.model.finding import Failure
from partitioner.system.host import System

# Most guests never request a frequency, so their collectors need not load the planning code.
lazy from partitioner.collector.grants import grant_frequency

INTERVAL_S = 1.0
_KILOHERTZ = struct.Struct("<I")
_PIPE_SIZE = 65536


class FrequencyRequester:
    """The unprivileged end of the pipe. It never blocks."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self._pipe = pipe
        self._sent_khz: int | None = None

    def request_frequency(self, khz: int) -> None:
        """Send `khz` if it has changed. If the pipe is full, the guest's next status repeats the request."""
        if khz != self._sent_khz:
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(self._pipe, _KILOHERTZ.pack(khz))
                self._sent_khz = khz


class FrequencyGranter:
    """Root's end of the pipe. It reads any bytes as numbers, and applies at most one in each `INTERVAL_S`."""

    def __init__(self, system: System, vm_name: str) -> None:
        self._system, self._vm_name = system, vm_name
        self._last_khz = 0

    def serve_requests(self, pipe: int) -> None:
        """Apply the requests from `pipe` until the collector closes it."""
        while data := os.read(pipe, _PIPE_SIZE):
            request_count = len(data) // _KILOHERTZ.size
            khz = (
                _KILOHERTZ.unpack_from(data, (request_count - 1) * _KILOHERTZ.size)[0]
                if request_count
                else self._last_khz
            )
            if khz != self._last_khz:
                self._grant_request(khz)
                time.sleep(INTERVAL_S)
            else:
                time.sleep(INTERVAL_S / 100)

    def _grant_request(self, khz: int) -> None:
        self._last_khz = khz
        try:
            grant_frequency(self._system, self._vm_name, khz)
        except (Failure, OSError) as exception:
            print(f"frequency request refused: {exception}", file=sys.stderr, flush=True)
