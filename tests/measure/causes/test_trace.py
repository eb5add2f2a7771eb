from contextlib import ExitStack
from itertools import chain, repeat

import pytest

from partitioner.measure.causes.classify import Baseline
from partitioner.measure.causes.time_breakdown import classify_trace, compute_breakdown
from partitioner.measure.causes.trace import Reader, parse_events, start_tracing
from partitioner.model.finding import CannotRun
from partitioner.model.units import SECOND, US
from partitioner.runs.format import Cause
from tests.support.kernel import ModelHost
from tests.support.processor import add_runnable_kworker

START, VCPU = 100 * SECOND + 100 * US, "CPU 1/KVM-11"
ENTER = (VCPU, "kvm_entry: vcpu 1, rip 0xffffffff81000000")
HALT = (VCPU, "kvm_exit: vcpu 1 reason HLT rip 0xffffffff81000000 info1 0x0")
PREEMPTED = "prev_comm=CPU 1/KVM prev_pid=11 prev_prio=98 prev_state=R+"
TO_HOG = (VCPU, f"sched_switch: {PREEMPTED} ==> next_comm=a-hog next_pid=12 next_prio=39")


def format_line(microsecond, task, event):
    return f"{task:>24}     [002] d..2.   100.{microsecond:06}: {event}\n"


@pytest.mark.parametrize(
    ("event", "waited", "kind", "expected_text"),
    [
        (TO_HOG, 900 * US, "preemption", "a-hog (12, FIFO 60)"),
        (TO_HOG, 0, "unexplained", ""),
        ((VCPU, "irq_handler_entry: irq=131 name=enp3s0"), 0, "interrupts", "IRQ 131 (enp3s0)"),
        (("<idle>-0", "call_function_entry: vector=252"), 0, "interrupts", "call_function"),
        ((VCPU, "kvm_exit: vcpu 1 reason EPT_VIOLATION rip 0x1"), 0, "vm-exits", "EPT_VIOLATION"),
        (ENTER, 0, "guest", "in the guest for 900 us"),
        (HALT, 0, "unexplained", ""),
    ],
)
def test_breakdown_attributes_time_to_traced_activity(event, waited, kind, expected_text):
    events = parse_events(format_line(0, *HALT) + format_line(200, *event))
    breakdown = compute_breakdown(events, START, START + 1000 * US, 11)
    cause = classify_trace(breakdown, Cause(kind="unexplained", detail=""), waited, 1000 * US, Baseline(30 * US))
    assert (cause.kind, cause.method) == (kind, "trace")
    assert expected_text in cause.detail


def test_breakdown_reports_priority_acquired_while_running():
    leaves = "prev_comm=a-hog prev_pid=12 prev_prio=39 prev_state=S ==> next_comm=CPU 1/KVM next_pid=11 next_prio=98"
    events = parse_events(
        format_line(0, "a-hog-12", "local_timer_exit: vector=236")
        + format_line(900, "a-hog-12", f"sched_switch: {leaves}")
    )
    assert compute_breakdown(events, START, START + 1000 * US, 11).tasks == {"a-hog (12, FIFO 60)": 800 * US}


def list_microseconds(events):
    return events and [event.at_ns % SECOND // US for event in events]


def test_reader_returns_later_window_after_earlier_one():
    reader = Reader(
        chain((format_line(n, *ENTER) + format_line(n + 50, *HALT) for n in range(0, 1000, 100)), repeat(""))
    )
    assert list_microseconds(reader.read_window(START + 10 * US, START + 120 * US))[-3:] == [100, 150, 200]
    assert list_microseconds(reader.read_window(START + 160 * US, START + 220 * US))[-2:] == [250, 300]
    assert list_microseconds(reader.read_window(START + 2000 * US, START + 3000 * US))[-1] == 950


def test_reader_returns_none_if_window_start_was_overwritten():
    chunks = [format_line(0, *ENTER), "CPU:2 [LOST 70 EVENTS]\n" + format_line(300, *HALT)]
    assert Reader(chain(chunks, repeat(""))).read_window(START, START + 500 * US) is None


def test_start_refuses_while_kernel_thread_is_starved(tmp_path, monkeypatch):
    monkeypatch.setattr("partitioner.system.runqueue.STARVATION_TIMEOUT_S", 0.02)
    host = ModelHost(tmp_path)
    add_runnable_kworker(host, 3)
    with ExitStack() as stack, pytest.raises(CannotRun, match="kworker/3:0"):
        start_tracing(host, frozenset({3}), stack)
