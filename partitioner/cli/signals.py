"""The signals that stop a long-running command."""

import signal
from contextlib import AbstractContextManager
from threading import Event

from partitioner.system.signals import defer_signals

INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT


def catch_interrupts() -> AbstractContextManager[Event]:
    """Return a context whose event is set on SIGINT, SIGTERM, or SIGHUP unless nohup ignores it."""
    hangup = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)
    return defer_signals((signal.SIGINT, signal.SIGTERM, *hangup))
