"""PTM on each real port of this machine that can have it. It only reads clocks."""

import pytest

from partitioner.enforce.registry import get_kind
from partitioner.machine.devices import read_nics
from partitioner.model.setting import Setting
from partitioner.model.units import MS
from partitioner.resources.common.kind import Scope
from partitioner.resources.ptp.kinds.ptm import find_missing_requirement
from partitioner.resources.ptp.kinds.ptp import find_clock_device
from partitioner.resources.ptp.plan.host import I225_V
from partitioner.system.host import System

SYSTEM = System()
PORTS = [nic.name for nic in read_nics(SYSTEM, ()) if nic.driver == "igc" and nic.pci_id != I225_V]

pytestmark = [pytest.mark.hardware, pytest.mark.parametrize("port", PORTS)]


def test_every_precise_cross_timestamp_succeeds(port):
    result = get_kind("ptm").check_state(Scope(SYSTEM, None, ""), Setting("ptm", "ptm", port, "", "time"))
    assert (result.state, result.findings) == ("ok", ())


def test_ptm_path_has_no_missing_link(port):
    assert find_missing_requirement(SYSTEM, port) is None


def test_phc_can_be_compared_with_tai(port):
    assert SYSTEM.open_clocks().compare_clock(find_clock_device(SYSTEM, port))[1] < MS
