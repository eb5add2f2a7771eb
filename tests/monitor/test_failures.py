"""The monitor continues after any one failure, and reports it."""

from partitioner.monitor import exporter
from partitioner.monitor import sampler as watch_module
from partitioner.monitor.sampler import Sampler
from partitioner.monitor.view import draw_current_snapshot
from tests.support.agents import wait_for_value
from tests.support.specs import get_codes


def raise_value_error(*_):
    raise ValueError("injected")


def test_unexpected_exception_fails_one_audit_and_audits_continue(host, monkeypatch):
    audit, calls, verdicts = watch_module.audit_host, [], []

    def fail_second_audit(system):
        calls.append(system)
        return raise_value_error() if len(calls) == 2 else audit(system)

    monkeypatch.setattr(watch_module, "audit_host", fail_second_audit)
    with Sampler(host).audit_periodically(0.001, verdicts.append):
        wait_for_value(lambda: len(verdicts) == 3)
    assert verdicts == ["the audit passes", "the audit fails: internal-error", "the audit passes"]


def test_audits_continue_when_log_cannot_be_written(host):
    attempts = []
    with Sampler(host).audit_periodically(0.001, lambda verdict: raise_value_error(attempts.append(verdict))):
        wait_for_value(lambda: len(attempts) > 1)
    assert set(attempts) == {"the audit passes"}


def test_clock_and_agent_failures_are_reported_with_remaining_data(host, rtpart, monkeypatch):
    for name in ("read_clocks", "read_agent_status"):
        monkeypatch.setattr(watch_module, name, raise_value_error)
    watch = Sampler(host)
    watch.read_clocks()
    snapshot = watch.take_snapshot()
    assert get_codes(snapshot) == ["internal-error", "internal-error"]
    assert (snapshot.vms["plc"].agent, snapshot.vms["hmi"].running) == (None, True)
    result = rtpart("monitor", "--once", system=host)
    assert (result.code, "cannot read the clocks: ValueError: injected" in result.out) == (1, True)


def test_snapshot_failure_fails_only_that_scrape_or_view(host, monkeypatch):
    watch = Sampler(host)
    with monkeypatch.context() as patch:
        patch.setattr(watch_module, "read_journal", raise_value_error)
        assert exporter._build_reply(watch) == b"-ValueError: injected\n"
        assert "ValueError: injected" in draw_current_snapshot(watch).plain
    assert exporter._build_reply(watch).startswith(b"+")
