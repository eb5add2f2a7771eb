import pytest

from partitioner.enforce.audit import audit_host
from partitioner.model.units import SECOND, US
from partitioner.operate.clocks import settle_clocks
from partitioner.operate.port_watch import ClockResetWatch, PortWatch
from partitioner.resources.tsn.kinds.qdiscs import QdiscsKind
from tests.support.clocks import PHC2SYS, PTP4L, make_synchronised_host
from tests.support.specs import get_codes

STEPPING, SLEWING = [(PTP4L, True), (PHC2SYS, True)], [(PTP4L, False), (PHC2SYS, False)]


@pytest.fixture
def applied(tmp_path):
    host, plan = make_synchronised_host(tmp_path)
    host.starts.clear()
    return host, plan


def run_settle_clocks(host, plan, vms=("plc", "hmi")):
    return [finding.code for finding in settle_clocks(host, plan, vms, lambda _: None)]


def test_locked_clock_switches_to_slewing_once(applied):
    assert run_settle_clocks(*applied) == run_settle_clocks(*applied) == []
    assert applied[0].starts == SLEWING


def test_clock_with_large_offset_steps_before_plc_starts(applied):
    host, plan = applied
    run_settle_clocks(host, plan)
    host.error_ns = 100 * SECOND
    assert run_settle_clocks(host, plan) == []
    assert host.starts == SLEWING + STEPPING + SLEWING
    assert host.wall == -100 * SECOND
    assert audit_host(host).ok


@pytest.fixture
def installs(applied, monkeypatch):
    """Records the sum of the clock's steps at each installation of the gates."""
    host, write, positions = applied[0], QdiscsKind.write_value, []
    monkeypatch.setattr(QdiscsKind, "write_value", lambda *arguments: (positions.append(host.wall), write(*arguments)))
    return positions


@pytest.mark.parametrize("error_ns", [SECOND, 30 * US])
def test_gates_are_reinstalled_once_after_a_large_or_small_step(applied, installs, error_ns):
    applied[0].error_ns = error_ns
    run_settle_clocks(*applied)
    assert installs == [-error_ns]


def test_gates_are_reinstalled_before_waiting_for_the_lock_only_after_an_earlier_step(applied, installs):
    host, plan = applied
    host.wall, host.error_ns = 37 * SECOND, SECOND
    run_settle_clocks(host, plan)
    assert installs == [37 * SECOND, 36 * SECOND]


def test_port_watch_keeps_gates_that_up_reinstalled_after_the_step(applied):
    host, plan = applied
    watch, port = PortWatch(host), plan.nics["field"]
    assert not watch.needs_reconcile(port)
    host.error_ns = 37 * SECOND
    run_settle_clocks(host, plan)
    assert not watch.needs_reconcile(port)
    assert audit_host(host).ok
    host.wall += SECOND
    assert watch.needs_reconcile(port)
    assert "schedule-stale" in get_codes(audit_host(host))


def test_port_clock_that_a_reset_sets_to_utc_is_restored(applied):
    host, plan = applied
    watch = ClockResetWatch(host, plan.nics["field"].device)
    for _ in range(2):
        watch.poll()
        host.reset_port_clock()
        assert not audit_host(host).ok
        watch.poll()
        assert audit_host(host).ok


@pytest.mark.parametrize("offsets_s", [(37, 37), (0, 100), (0, -37)])
def test_port_clock_is_unchanged_unless_it_jumps_from_tai_to_utc(applied, offsets_s):
    host, plan = applied
    watch = ClockResetWatch(host, plan.nics["field"].device)
    for offset_s in offsets_s:
        host.port_behind_ns = offset_s * SECOND
        watch.poll()
        assert host.port_behind_ns == offset_s * SECOND


def test_plc_starts_without_grandmaster_and_late_grandmaster_cannot_step_clock(applied):
    host, plan = applied
    host.fields["portState"], host.error_ns = "LISTENING", 100 * SECOND
    assert run_settle_clocks(host, plan) == ["ptp-not-locked"]
    host.start_vm(plan, "plc")
    host.fields["portState"] = "SLAVE"
    host.run_command("systemctl", "restart", PTP4L)
    assert run_settle_clocks(host, plan) == []
    assert host.wall == 0
    assert "ptp-not-locked" in get_codes(audit_host(host))


def test_best_effort_vm_does_not_wait_for_clock_lock(applied):
    host, plan = applied
    host.fields["portState"] = "LISTENING"
    assert (run_settle_clocks(host, plan, ["hmi"]), host.starts) == ([], [])


def test_status_shows_every_clock(applied, rtpart):
    host, _ = applied
    output = rtpart("status", system=host).out
    assert "clock of nic.field: locked (SLAVE), offset -12 ns, system clock 40 ns, TAI - UTC 37 s" in output
    host.fields["portState"] = "LISTENING"
    assert not rtpart("status", "--json", system=host).json["clocks"]["nic.field"]["locked"]
