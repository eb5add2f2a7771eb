"""Polling for conditions that send no event."""

import time
from collections.abc import Callable
lazy from threading import Event


def wait_until[T](condition: Callable[[], T], timeout_s: float, interval_s: float, stop: Event | None = None) -> T:
    """Poll `condition` until it is truthy, `timeout_s` expires or `stop` is set, and return its last result.

    `condition` is called immediately, even if `timeout_s` is 0 or `stop` is already set.
    """
    deadline = time.monotonic() + timeout_s
    while not (result := condition()) and (remaining_s := deadline - time.monotonic()) > 0:
        if stop is None:
            time.sleep(min(interval_s, remaining_s))
        elif stop.wait(min(interval_s, remaining_s)):
            break
    return result
