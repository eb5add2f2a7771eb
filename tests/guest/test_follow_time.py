"""The guest's script, with stand-ins for linuxptp that note how they were started."""

import os
import signal
import subprocess

import pytest

from partitioner.system.paths import get_shipped_path
from tests.support.agents import wait_for_value
from tests.support.namespaces import needs_namespaces

pytestmark = [pytest.mark.slow, needs_namespaces]

PROGRAMS = {
    "rtpart-agent": 'echo "rtpart-agent $*" >>$LOG',
    "modprobe": 'echo "modprobe $*" >>$LOG',
    "ptp4l": 'echo "ptp4l $*" >>$LOG; exec sleep 60',
    "phc2sys": 'echo "phc2sys $*" >>$LOG; echo "CLOCK_REALTIME phc offset 68 $SERVO freq +64"; exec sleep 60',
    "pmc": 'echo "pmc $1" >>$LOG; printf "\t\tportState %s\n\t\tmaster_offset -5\n\t\tingress_time 7\n" $STATE',
}
GUEST = """
mount -t tmpfs run /run && mount -t tmpfs sys /sys && mkdir -p /sys/class/ptp/ptp3 &&
echo other >/sys/class/ptp/ptp3/clock_name && "$0" && echo returned >>$LOG
[ -z "$PTP4L" ] || until grep -qs "${EXPECTED_STATE:-.}" /run/rtpart-time/ptp; do sleep 0.1; done
readlink /run/rtpart-time/reference; cat /run/rtpart-time/ptp 2>&-; echo end
"""


def run_follow_time(tmp_path, daemon, **variables):
    """What it printed, and how it started `daemon`."""
    for name, text in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    log = tmp_path / "log"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOG": str(log), **variables}
    command = ["unshare", "--mount", "sh", "-c", GUEST, get_shipped_path("guest/system/follow-time")]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True) as guest:
        try:
            output = "".join(iter(guest.stdout.readline, "end\n"))
            wait_for_value(lambda: not daemon or f"{daemon} --first_step" in log.read_text())
        finally:
            os.killpg(guest.pid, signal.SIGKILL)
    lines = log.read_text().splitlines()
    assert (lines[0], "returned" in lines) == ("rtpart-agent tai", True)
    return output, lines


def test_port_may_step_until_it_locks_and_then_only_slews(tmp_path):
    output, lines = run_follow_time(
        tmp_path, "ptp4l", PORT="field", PTP4L="ptp4l", PMC="pmc", STATE="SLAVE", PATIENCE="50", ANNOUNCE="SET IT"
    )
    assert [line for line in lines if "ptp4l" in line][-1] == "ptp4l --first_step_threshold=0"
    assert "pmc SET IT" in lines
    assert output == "SLAVE -5\n"


def test_unlocked_clock_delays_the_loop_only_until_the_lock_timeout(tmp_path):
    output, _ = run_follow_time(
        tmp_path, "ptp4l", PORT="field", PTP4L="ptp4l", PMC="pmc", STATE="LISTENING", PATIENCE="1"
    )
    assert "did not lock within 1 s" in output
    assert output.endswith("LISTENING -5\n")


def test_guest_without_ptp_kvm_continues_with_a_message(tmp_path):
    output, lines = run_follow_time(tmp_path, None, PHC2SYS="phc2sys", PATIENCE="50")
    assert "no ptp_kvm clock" in output
    assert "modprobe ptp_kvm" in lines
    assert not [line for line in lines if "phc2sys" in line]


def test_slave_state_is_reported_as_no_sync_when_the_ingress_time_stops(tmp_path):
    variables = {"PORT": "field", "PTP4L": "ptp4l", "PMC": "pmc", "STATE": "SLAVE", "PATIENCE": "50"}
    output, _ = run_follow_time(tmp_path, "ptp4l", SYNC_TIMEOUT="1", EXPECTED_STATE="NO_SYNC", **variables)
    assert output == "NO_SYNC -5\n"
