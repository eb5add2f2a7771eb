"""Deferring signals, so that a long operation can stop at a consistent point."""

import math
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Event
from typing import override

from partitioner.system.waiting import wait_until

GRACE_PERIOD_S = 5.0


class SignalFlag(Event):
    """An event without a lock: a signal handler runs in the main thread, which may be holding that lock.

    It also counts as set while `linked` is set.
    """

    def __init__(self, linked: Event | None = None) -> None:
        super().__init__()
        self._linked = linked
        self.set_time: float | None = None

    @override
    def set(self) -> None:
        if self.set_time is None:
            self.set_time = time.monotonic()

    @override
    def is_set(self) -> bool:
        return self.set_time is not None or (self._linked is not None and self._linked.is_set())

    @override
    def wait(self, timeout: float | None = None) -> bool:
        return wait_until(self.is_set, math.inf if timeout is None else timeout, 0.05)


@contextmanager
def defer_signals(numbers: Iterable[signal.Signals], linked: Event | None = None) -> Iterator[SignalFlag]:
    """Set the yielded flag on any signal in `numbers`.

    A further signal raises KeyboardInterrupt only if it arrives more than GRACE_PERIOD_S after the first, and is not
    SIGHUP: terminals, shells and service managers all send signals in pairs.
    """
    flag = SignalFlag(linked)

    def handle_signal(number: int, _: object) -> None:
        if flag.set_time is not None and number != signal.SIGHUP and time.monotonic() - flag.set_time > GRACE_PERIOD_S:
            raise KeyboardInterrupt
        flag.set()

    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield flag
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
