import os
from itertools import chain, repeat
from threading import Event
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from partitioner.agent.messages import Busy, LoadState, RunState, Samples, Status
from partitioner.measure import agents, session
from partitioner.measure.writer import Writer
from partitioner.model.finding import Failure
from partitioner.model.units import SECOND
from partitioner.runs.format import LoadProof, read_run
from tests.support.agents import HELLO, LOOP, make_counters, make_cycles, make_manifest

RECORDS = make_cycles([1, 2, 3])
BATCH = Samples(0, 32, RECORDS.tobytes())


class ScriptedLink:
    """A fake link that returns one of `events` per `receive` call, and then stays silent."""

    def __init__(self, *events):
        self.events = list(events)
        self.output, self.input = os.pipe()
        os.write(self.input, b"." * len(events))

    def fileno(self):
        return self.output

    def send(self, command):
        pass

    def receive(self):
        os.read(self.output, 1)
        return [self.events.pop(0)]


def make_run_status(state, records=RECORDS[:0], id=7):
    return Status(0, (), RunState(id, state, (make_counters(records),)))


def make_load_status(state, cpu_ns, now_ns=0):
    return Status(now_ns, (), load=LoadState(7, state, cpu_ns, 2))


@pytest.fixture
def run_session(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_generate_run_id", lambda: 7)

    def run_session(subject, loader=()):
        loaders = [agents.Agent("hmi", ScriptedLink(*loader))] if loader else []
        agent_session = session.Session(agents.Agent("plc", ScriptedLink(*subject)), loaders, Event())
        agent_session.receive_hello()
        agent_session.start_load("cpu", SECOND)
        agent_session.start_run(LOOP, SECOND, 0)
        writer = Writer(tmp_path, make_manifest(), raw=False)
        try:
            agent_session.record_run(writer, SECOND, print)
            agent_session.stop_load()
        finally:
            writer.finish_run(make_manifest())
        return agent_session

    return run_session


def test_session_discards_samples_of_previous_run(run_session, tmp_path):
    run_session(
        [
            HELLO,
            BATCH,
            make_run_status("stopped", RECORDS, id=6),
            make_run_status("running"),
            BATCH,
            HELLO,
            make_run_status("done", RECORDS),
        ]
    )
    (loop,) = read_run(tmp_path)[1].loops
    assert loop.counters.cycles == loop.wakeup.total == 3


@pytest.mark.parametrize(
    ("event", "code", "expected_text"),
    [
        (replace(HELLO, clocksource="hpet"), "run-void", "from tsc to hpet"),
        (replace(HELLO, boot_id=2), "run-void", "restarted"),
        (Status(0, (), RunState(7, "done", ())), "run-void", "number of loops"),
        (make_run_status("stopped"), "run-incomplete", "did not finish"),
        (Busy(), "agent-busy", "another measurement"),
    ],
)
def test_run_fails_if_conditions_change(run_session, event, code, expected_text):
    with pytest.raises(Failure, match=expected_text) as failure:
        run_session([HELLO, make_run_status("running"), event, make_run_status("done")])
    assert failure.value.findings[0].code == code


def test_session_fails_if_agent_times_out(run_session, monkeypatch):
    class FastClock:
        now = 0

        def monotonic(self):
            self.now += 5
            return self.now

    monkeypatch.setattr(agents, "time", FastClock())
    monkeypatch.setattr(agents, "POLL_INTERVAL_S", 0)
    with pytest.raises(Failure, match="silent"):
        run_session([HELLO, make_run_status("running")])


def test_week_long_run_tolerates_clock_drift(monkeypatch):
    week = 7 * 86400
    monkeypatch.setattr(session, "_generate_run_id", lambda: 7)
    agent_session = session.Session(
        agents.Agent("plc", ScriptedLink(HELLO, make_run_status("running"), make_run_status("done"))), [], Event()
    )
    agent_session.receive_hello()
    agent_session.start_run(LOOP, week * SECOND, 0)
    times = chain([0], repeat(week * 1.0005))
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=times.__next__, monotonic_ns=int, time_ns=int))
    agent_session.record_run(SimpleNamespace(add_item=(taken := []).append), week * SECOND, print)
    assert taken[-1].state == "done"


def test_load_proof_contains_cpu_time_used_during_run(run_session):
    loader = [
        HELLO,
        make_load_status("running", 10, 100),
        make_load_status("running", 20, 150),
        make_load_status("stopped", 50, 200),
    ]
    assert run_session([HELLO, make_run_status("running"), make_run_status("done")], loader).get_load_proof() == (
        LoadProof("hmi", 40, 100),
    )


@pytest.mark.parametrize(
    ("after", "expected_text"),
    [(make_load_status("failed", 20), "ended before"), (make_load_status("running", 10), "no CPU")],
)
def test_run_fails_if_load_exits_early_or_is_idle(run_session, after, expected_text):
    with pytest.raises(Failure, match=expected_text):
        run_session(
            [HELLO, make_run_status("running"), make_run_status("done")],
            [HELLO, make_load_status("running", 10), after, make_load_status("stopped", 10)],
        )
