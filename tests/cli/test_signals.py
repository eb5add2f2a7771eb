import signal
import subprocess
import sys

import pytest

from partitioner.cli.signals import catch_interrupts
from partitioner.system import signals

SCRIPT = """
import os, signal, sys
from partitioner.cli.signals import catch_interrupts

def send_sighup_at_every_line(frame, event, _):
    if frame.f_code.co_name in ("wait", "set"):
        os.kill(os.getpid(), signal.SIGHUP)
    return send_sighup_at_every_line

signal.signal(signal.SIGHUP, signal.SIG_DFL)
with catch_interrupts() as interrupt:
    assert not interrupt.wait(0)
    sys.settrace(send_sighup_at_every_line)
    assert interrupt.wait(30) and interrupt.is_set()
"""


def test_signal_ends_wait_at_any_line():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=30).returncode == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_repeated_signal_raises_only_after_grace_period(monkeypatch, signal_number):
    with catch_interrupts() as interrupt:
        signal.raise_signal(signal_number)
        signal.raise_signal(signal_number)
        assert interrupt.is_set()
        monkeypatch.setattr(signals, "GRACE_PERIOD_S", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal_number)
