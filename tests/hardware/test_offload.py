"""An offloaded schedule on the real i225 or i226 port named in RTPART_TEST_PORT, which needs a link and no use."""

import json
import os
import socket
import time
from contextlib import ExitStack

import pytest

from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.check import check_setting
from partitioner.enforce.registry import get_kind
from partitioner.resources.common.kind import Scope
from partitioner.system.host import System
from partitioner.system.netdev import read_link
from tests.support.ports import make_shaped_stream, make_stream
from tests.support.specs import make_realtime_vm, plan_spec

PORT = os.environ.get("RTPART_TEST_PORT")
pytestmark = [pytest.mark.hardware, pytest.mark.skipif(not PORT, reason="RTPART_TEST_PORT names no igc port")]

SYSTEM = System()
# To a link-local address, so that no switch passes it on.
FRAME = bytes.fromhex("0180c200000e 020000000001 88b5").ljust(1500, b"\0")


def run_tc(*arguments):
    return json.loads(SYSTEM.run_command("tc", "-j", *arguments, "show", "dev", PORT))


def read_tx_count():
    return SYSTEM.read_int(f"/sys/class/net/{PORT}/statistics/tx_packets")


@pytest.fixture(scope="module")
def plan():
    """Apply only the port's settings, so that no reboot is needed."""
    streams = [make_stream(period="100ms", window="20us"), make_shaped_stream()]
    nic = {"field": {"device": PORT, "offload": True, "streams": streams}}
    result = plan_spec(
        probe_baseline(SYSTEM), {"plc": make_realtime_vm(housekeeping="shared")}, nic=nic, optional=["aspm"]
    )
    scope, before = Scope(SYSTEM, result, ""), run_tc("qdisc")
    with ExitStack() as undo:
        for setting in result.settings:
            if setting.key.startswith("nic:") and not setting.vm and (kind := get_kind(setting.kind)).writes:
                undo.callback(kind.restore_snapshot, SYSTEM, setting, kind.take_snapshot(SYSTEM, setting))
                if check_setting(scope, setting).state != "ok":
                    kind.write_value(SYSTEM, setting)
        # Entering TSN mode resets the port, a moment after the schedule was taken.
        time.sleep(2)
        limit = time.monotonic() + 20
        while not read_link(SYSTEM, PORT).carrier and time.monotonic() < limit:
            time.sleep(0.2)
        yield result
    assert [qdisc["kind"] for qdisc in run_tc("qdisc")] == [qdisc["kind"] for qdisc in before]


def test_igc_accepts_gates_and_shaper_and_every_setting_reads_back(plan):
    options = {qdisc["kind"]: qdisc["options"] for qdisc in run_tc("qdisc")}
    assert int(options["taprio"]["flags"], 16) == 2
    assert [entry["interval"] for entry in options["taprio"]["schedule"]] == [20_000, 99_980_000]
    assert options["cbs"]["offload"]
    # The reset has left the interrupts' threads to the next reconcile.
    settings = (
        setting
        for setting in plan.settings
        if setting.key.startswith("nic:") and setting.required and setting.kind != "nic-irqs"
    )
    assert [
        finding for setting in settings for finding in check_setting(Scope(SYSTEM, plan, ""), setting).findings
    ] == []


def test_nic_sends_one_full_frame_per_window_that_fits_one(plan):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        sender.bind((PORT, 0))
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, plan.nics["field"].schedule.streams[0].socket_priority)
        start, start_time = read_tx_count(), time.monotonic()
        for _ in range(60):
            sender.send(FRAME)
        time.sleep(1)
        count, cycles = read_tx_count() - start, (time.monotonic() - start_time) * 10
    # At 2.5 Gb/s a window holds four.
    assert 0 < count <= (cycles + 1) * max(1, 20_000 * read_link(SYSTEM, PORT).speed_bps // (1524 * 8 * 10**9)) + 5
