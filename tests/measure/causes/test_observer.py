"""Tests on this host's kernel. The disturbances are much longer than the noise of a busy machine."""

import subprocess
import sys

import pytest

from partitioner import api
from partitioner.measure.writer import Writer
from tests.support.agents import LOOP_CPU, needs_fifo

pytestmark = [needs_fifo, pytest.mark.slow]

HOG = f"""
import os, sys, time
open("/proc/self/comm", "w").write("planted-hog")
sys.stdin.readline()
os.sched_setaffinity(0, {{{LOOP_CPU}}})
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(90))
end = time.monotonic() + 0.6
while time.monotonic() < end:
    pass
sys.stdin.read()
"""


def test_observer_names_fifo_task_on_loop_cpu(tmp_path, monkeypatch):
    update_counters = Writer.update_counters
    with subprocess.Popen([sys.executable, "-c", HOG], stdin=subprocess.PIPE, bufsize=0) as hog:

        def release_hog(writer, counters):
            if counters[0].cycles:
                hog.stdin.write(b"\n")
            update_counters(writer, counters)

        monkeypatch.setattr(Writer, "update_counters", release_hog)
        run = api.measure(tmp_path, bare_metal=True, cpu=LOOP_CPU, duration="2s", period="1ms")
    cause = run.results[0].worst[0].cause
    assert cause.kind == "preemption"
    assert f"planted-hog ({hog.pid}, FIFO 90)" in cause.detail


def test_observer_does_not_attribute_injected_stall_to_host(tmp_path, monkeypatch):
    # Disk interrupts on the loop's CPU would be a valid cause, so they are hidden. The lab test keeps them.
    monkeypatch.setattr(
        "partitioner.measure.causes.counters.read_interrupts", lambda _, cpus: {cpu: {} for cpu in cpus}
    )
    run = api.measure(tmp_path, bare_metal=True, duration="2s", period="1ms", inject_stall="1s")
    worst = run.results[0].worst[0]
    assert (worst.injected, worst.cause.kind) == (True, "unexplained")
