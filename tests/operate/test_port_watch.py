import pytest

from partitioner.model.units import MS, SECOND
from partitioner.operate.port_watch import PortWatch
from partitioner.system.netdev import get_gates_stamp_path
from partitioner.system.port_clocks import Reading, has_stepped, read_gate_clock
from tests.support.kernel import ModelHost
from tests.support.ports import PASSTHROUGH, make_port_machine, plan_port

START = Reading(0, 1000 * SECOND, 10)


def make_next_reading(jump=0, delay=10):
    return Reading(SECOND, 1001 * SECOND + jump, SECOND + delay)


@pytest.mark.parametrize(
    ("reading", "stepped"),
    [
        (make_next_reading(), False),
        (make_next_reading(MS // 2), False),
        (make_next_reading(50 * MS, delay=60 * MS), False),
        (make_next_reading(37 * SECOND), True),
        (make_next_reading(-5 * MS), True),
    ],
)
def test_step_detection_ignores_slewing_and_delayed_readings(reading, stepped):
    assert has_stepped(START, reading, backwards_only=False) == stepped


@pytest.mark.parametrize(("offload", "jump", "stale"), [(True, 37, True), (False, 37, False), (False, -37, True)])
def test_clock_step_that_disrupts_gates_marks_them_stale(tmp_path, offload, jump, stale):
    host, port = ModelHost(tmp_path, make_port_machine()), plan_port(offload=offload).nics["field"]
    host.put_file(get_gates_stamp_path(port.device), "started")
    readings = iter([START, make_next_reading(jump * SECOND)])
    watch = PortWatch(host, lambda *_: next(readings))
    assert [watch.needs_reconcile(port), watch.needs_reconcile(port)] == [False, stale]
    assert host.exists(get_gates_stamp_path(port.device)) != stale


def test_interrupts_enabled_by_guest_trigger_one_reconcile(tmp_path):
    host, port = ModelHost(tmp_path, make_port_machine()), plan_port(**PASSTHROUGH).nics["field"]
    watch = PortWatch(host)
    assert not watch.needs_reconcile(port)
    host.ports.add_irqs(port.pci_address, ["vfio-msix[0]"])
    assert [watch.needs_reconcile(port), watch.needs_reconcile(port)] == [True, False]


def test_port_without_driver_has_no_clock_reading(tmp_path):
    assert read_gate_clock(ModelHost(tmp_path, make_port_machine()), plan_port().nics["field"]) is None
