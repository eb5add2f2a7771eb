import os
from threading import Event

import pytest

from partitioner.agent.messages import LoopConfig, RunState, Samples
from partitioner.model.finding import CheckFailed, Refused
from partitioner.model.units import KIB, MS
from partitioner.prove.harness import Harness, _Cycles
from partitioner.system.host import System
from tests.support import agents
from tests.support.agents import LOOP_CPU, needs_fifo

LOOP = LoopConfig(MS, MS, 16 * KIB, 1000, "sleep")
OTHERS = frozenset(os.sched_getaffinity(0)) - {LOOP_CPU}


@pytest.fixture
def harness():
    """A chase alone changes no setting, like `measure --bare-metal`."""
    return Harness(System(), lambda _: None, Event())


@needs_fifo
@pytest.mark.skipif(not OTHERS, reason="this process has only one CPU")
def test_chase_returns_every_cycle_and_stops_background_task(harness):
    ended = []
    cycles = harness.run_chase(LOOP_CPU, LOOP, 50 * MS, OTHERS, None, lambda done: ended.append(done.wait(60)))
    assert (len(cycles) + cycles["skipped"].sum(), ended) == (50, [True])


def test_chase_fails_if_samples_were_lost():
    collector, records = _Cycles(), agents.make_cycles([1, 2, 3])
    collector.add_item(Samples(0, records.itemsize, records[:2].tobytes()))
    collector.add_item(RunState(1, "done", (agents.make_counters(records),)))
    with pytest.raises(CheckFailed, match="1 cycles were lost"):
        collector.get_records()


def test_chase_is_refused_without_second_cpu_or_after_interrupt(harness):
    with pytest.raises(Refused, match="no CPU beside"):
        harness.run_chase(LOOP_CPU, LOOP, MS, frozenset())
    harness.interrupt.set()
    with pytest.raises(CheckFailed, match="interrupted"):
        harness.run_chase(LOOP_CPU, LOOP, MS, frozenset({0}))
