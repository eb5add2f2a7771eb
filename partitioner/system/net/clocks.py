"""The kernel's clocks: the TAI offset, and PTP hardware clocks. Each call raises the kernel's OSError."""

import ctypes
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from partitioner.model.units import SECOND

_ADJ_TAI, _ADJ_SETOFFSET, _ADJ_NANO = 0x80, 0x100, 0x2000
_PTP_SYS_OFFSET_PRECISE = 0xC0403D08
# struct ptp_sys_offset_precise: the device's time and CLOCK_REALTIME, then fields that are not used here.
_CROSS_TIMESTAMP = struct.Struct("=qI4xqI4x32x")
_READING_COUNT = 9


class _Timex(ctypes.Structure):
    _fields_ = (
        ("modes", ctypes.c_uint),
        ("_offset_to_status", ctypes.c_long * 5),
        ("constant", ctypes.c_long),
        ("_precision_and_tolerance", ctypes.c_long * 2),
        ("seconds", ctypes.c_long),
        ("nanoseconds", ctypes.c_long),
        ("_tick_to_stbcnt", ctypes.c_long * 9),
        ("tai", ctypes.c_int),
        ("_reserved", ctypes.c_int * 11),
    )


class Clocks:
    def read_tai_offset(self) -> int:
        """Return TAI minus UTC in seconds."""
        return _call_clock_adjtime(_Timex())

    def set_tai_offset(self, seconds: int) -> None:
        _call_clock_adjtime(_Timex(modes=_ADJ_TAI, constant=seconds))

    def read_realtime_offset(self) -> int:
        """Return CLOCK_REALTIME minus CLOCK_MONOTONIC, which only a step changes."""
        return time.time_ns() - time.monotonic_ns()

    def compare_clock(self, device: str) -> tuple[int, int]:
        """Return CLOCK_TAI minus the clock `device`, and the uncertainty of that, in nanoseconds.

        A cross-timestamp has no uncertainty. Without one, the device is read between two reads of CLOCK_TAI.
        """
        with suppress(OSError):
            return self.read_cross_timestamp(device), 0
        readings = []
        with _open_device(device) as descriptor:
            for _ in range(_READING_COUNT):
                before = time.clock_gettime_ns(time.CLOCK_TAI)
                device_time = time.clock_gettime_ns(_get_clock_id(descriptor))
                half_interval = (time.clock_gettime_ns(time.CLOCK_TAI) - before) // 2
                readings.append((before + half_interval - device_time, abs(half_interval)))
        return min(readings, key=lambda reading: reading[1])

    def read_cross_timestamp(self, device: str) -> int:
        """Return CLOCK_TAI minus the clock `device`, latched together in hardware. Success is the proof of PTM."""
        result = bytearray(_CROSS_TIMESTAMP.size)
        with _open_device(device) as descriptor:
            fcntl.ioctl(descriptor, _PTP_SYS_OFFSET_PRECISE, result)
        device_s, device_ns, realtime_s, realtime_ns = _CROSS_TIMESTAMP.unpack(result)
        return int((realtime_s + self.read_tai_offset() - device_s) * SECOND + realtime_ns - device_ns)

    def read_clock(self, device: str | None) -> int:
        """Return the time of the clock `device`, or of CLOCK_TAI for None, in nanoseconds."""
        if device is None:
            return time.clock_gettime_ns(time.CLOCK_TAI)
        with _open_device(device) as descriptor:
            return time.clock_gettime_ns(_get_clock_id(descriptor))

    def step_clock(self, device: str, offset_ns: int) -> None:
        """Add `offset_ns` to the clock `device`."""
        seconds, nanoseconds = divmod(offset_ns, SECOND)
        with _open_device(device, os.O_RDWR) as descriptor:
            request = _Timex(modes=_ADJ_SETOFFSET | _ADJ_NANO, seconds=seconds, nanoseconds=nanoseconds)
            _call_clock_adjtime(request, _get_clock_id(descriptor))


def _get_clock_id(descriptor: int) -> int:
    """The kernel's FD_TO_CLOCKID."""
    return ~descriptor << 3 | 3


def _call_clock_adjtime(request: _Timex, clock_id: int = time.CLOCK_REALTIME) -> int:
    if ctypes.CDLL(None, use_errno=True).clock_adjtime(clock_id, ctypes.byref(request)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(request.tai)


@contextmanager
def _open_device(device: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(device, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
