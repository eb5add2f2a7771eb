"""These only read this machine's clocks."""

import ctypes
import errno
import struct
import time

import pytest

from partitioner.model.finding import CannotRun
from partitioner.system.host import System
from partitioner.system.net import clocks


def test_timex_has_kernel_layout():
    assert (ctypes.sizeof(clocks._Timex), clocks._Timex.constant.offset, clocks._Timex.tai.offset) == (208, 48, 160)


def test_tai_offset_matches_kernel_clocks():
    before, tai, after = time.time(), time.clock_gettime(time.CLOCK_TAI), time.time()
    assert before <= tai - System().open_clocks().read_tai_offset() <= after


def test_cross_timestamp_fails_on_device_that_is_not_a_phc():
    with pytest.raises(OSError) as refusal:
        System().open_clocks().read_cross_timestamp("/dev/null")
    assert refusal.value.errno == errno.ENOTTY


def test_capture_has_no_clocks(tmp_path):
    with pytest.raises(CannotRun):
        System(tmp_path).open_clocks()


def test_step_request_has_the_offset_of_timex_time():
    assert (clocks._Timex.seconds.offset, clocks._Timex.nanoseconds.offset) == (72, 80)


def test_compare_returns_the_cross_timestamp_without_uncertainty(monkeypatch):
    def fill_cross_timestamp(descriptor, request, buffer):
        buffer[:32] = struct.pack("qIIqII", 1037, 999_999_900, 0, 1001, 500, 0)

    monkeypatch.setattr(clocks.fcntl, "ioctl", fill_cross_timestamp)
    monkeypatch.setattr(clocks.Clocks, "read_tai_offset", lambda _: 37)
    assert clocks.Clocks().compare_clock("/dev/null") == (600, 0)
