import time
from threading import Event, Timer

from partitioner.system.waiting import wait_until


def test_wait_until_returns_first_truthy_result():
    results = iter([0, None, "ready", "later"])
    assert wait_until(lambda: next(results), 30, 0.001) == "ready"


def test_wait_until_polls_once_with_zero_timeout():
    results = iter([[], "later"])
    assert wait_until(lambda: next(results), 0, 1) == []


def test_wait_until_polls_once_if_stop_is_already_set():
    stop, results = Event(), iter([0, "later"])
    stop.set()
    assert wait_until(lambda: next(results), 30, 0.001, stop) == 0


def test_stop_event_interrupts_poll_interval():
    stop, start_time = Event(), time.monotonic()
    Timer(0.01, stop.set).start()
    assert wait_until(lambda: False, 30, 30, stop) is False
    assert time.monotonic() - start_time < 15
