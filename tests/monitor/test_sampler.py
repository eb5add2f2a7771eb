import os
import threading
from contextlib import closing

import pytest

from partitioner.agent.client import Client
from partitioner.agent.messages import BIN_BOUNDS_NS, StartRun
from partitioner.enforce.apply import apply_plan
from partitioner.enforce.undo import undo_plan
from partitioner.model.units import MS, SECOND
from partitioner.monitor import sampler as watching
from partitioner.monitor.sampler import Sampler
from tests.support.agents import LOOP, LOOP_CPU, needs_fifo, run_guest, wait_for_value
from tests.support.hosts import make_partitioned_host
from tests.support.kernel import ModelHost
from tests.support.specs import make_spec


def test_sampler_follows_apply_and_undo(tmp_path):
    host, _ = make_partitioned_host(tmp_path)
    watch = Sampler(host)
    first = watch.take_snapshot()
    apply_plan(host, make_spec(name="other"), "spec.toml")
    second = watch.take_snapshot()
    assert (first.generation, second.generation, second.name) == (1, 2, "other")
    assert first.plan_hash != second.plan_hash
    undo_plan(host)
    assert (watch.take_snapshot().generation, watch.take_snapshot().vms) == (None, {})


def test_audits_repeat_without_writes_and_log_only_changes(host):
    watch, messages, observed, host.effects = Sampler(host), [], [], []
    with watch.audit_periodically(0.01, messages.append):
        wait_for_value(
            lambda: observed.append(watch.take_snapshot().audit) or len({id(item) for item in observed if item}) > 2
        )
        host.start_unit("irqbalance")
        wait_for_value(lambda: len(messages) > 1)
    assert (messages, host.effects) == (["the audit passes", "the audit fails: irqbalance-conflict"], [])


def test_audits_stop_with_sampler(host):
    watch, before = Sampler(host), set(threading.enumerate())
    with watch.audit_periodically(60):
        pass
    assert (set(threading.enumerate()) - before, watch.take_snapshot().audit.ok) == (set(), True)


@needs_fifo
def test_bins_of_real_agent_match_extremes_during_run(tmp_path):
    host, plan = make_partitioned_host(tmp_path)
    host.start_vm(plan, "plc")
    watch = Sampler(host)

    def read_agent():
        return watch.take_snapshot().vms["plc"].agent

    with (
        run_guest(host, "plc", f"rtpart.cpus={LOOP_CPU} rtpart.period={2 * MS}"),
        closing(Client(host, "plc")) as client,
    ):
        assert not read_agent().measuring
        client.send(StartRun(1, LOOP, 60 * SECOND))
        status = wait_for_value(lambda: (now := read_agent()).measuring and now.loops[0].cycles and now)
    (loop,), (histograms,) = status.loops, status.spreads
    for extent, bins in ((loop.wakeup_ns, histograms.wakeup), (loop.execution_ns, histograms.execution)):
        assert sum(bins) >= loop.cycles
        assert all(bins[sum(value > bound for bound in BIN_BOUNDS_NS)] for value in (extent.min, extent.max))


def test_single_view_shows_loop_and_exits_with_audit_code(rtpart, host):
    result = rtpart("monitor", "--once", system=host)
    assert result.code == 0
    assert "plc/0 100 3 <= 5 us <= 50 us 200 ms <= 5 us 5 us" in " ".join(result.out.split())
    host.agent = None
    result = rtpart("monitor", "--once", system=host)
    assert (result.code, "running, no data" in result.out, "the audit fails: no-data" in result.out) == (1, True, True)
    assert rtpart("monitor", "--json", system=host).json["vms"]["hmi"]["running"]


@pytest.mark.parametrize("terminal", [False, True])
def test_view_is_redrawn_from_housekeeping_cpus(rtpart, host, monkeypatch, terminal):
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    allowed, affinities = os.sched_getaffinity(0), []

    def read_status(*_):
        affinities.append(os.sched_getaffinity(0))
        if len(affinities) == 3:
            raise KeyboardInterrupt
        return host.agent

    monkeypatch.setattr(watching, "read_agent_status", read_status)
    result = rtpart("monitor", "--interval", "100ms", system=host)
    assert (result.code, result.out.count("plc/0") >= 2, "\x1b[2K" in result.out) == (0, True, terminal)
    assert affinities == [allowed & {0} or allowed] * 3


def test_bad_options_no_plan_and_no_root_are_refused(rtpart, host, tmp_path):
    for options in (["--listen", "box"], ["--interval", "0s"], ["--serve"]):
        assert rtpart("monitor", "--json", *options, system=host).codes == ["usage"]
    assert rtpart("monitor", "--json", system=ModelHost(tmp_path / "new")).codes == ["not-applied"]
    host.root_user = False
    assert rtpart("monitor", "--json", system=host).codes == ["not-root"]
