"""A host whose grandmaster starts late, and one that is the grandmaster. test_tsn.py tests a normal start.

The tests share one host and run in order.
"""

import json
from pathlib import Path

import pytest

from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.units import MS
from tests.support.ntp import follow_ntp_remedy
from tests.support.peers import measure_clock_offset, measure_fieldbus, start_grandmaster, wait_for_lock

pytestmark = [pytest.mark.lab, pytest.mark.scenario]

SPEC = Path(__file__).parent / "ptp.toml"
TAI = "python3 -c 'import time; print(round(time.clock_gettime(time.CLOCK_TAI) - time.time()))'"
GRANDMASTER = 'role = "grandmaster"\nprofile = "default"\noptions = { logSyncInterval = -2, logAnnounceInterval = 0,'
CLIENT = "ptp4l -m -q -2 -S -s -i eth0 --clock_servo=linreg --tx_timestamp_timeout=2000 --sanity_freq_limit=0"
PROFILE_PATH = "/etc/apparmor.d/usr.sbin.ptp4l"
# Debian has no profile for ptp4l. This one denies what Ubuntu's is reported to deny: a configuration outside
# /etc/linuxptp, sockets other than the default ones, and adjusting the system clock.
PROFILE = """\
include <tunables/global>
profile ptp4l /usr/sbin/ptp4l flags=(attach_disconnected) {
  include <abstractions/base>
  capability net_bind_service,
  capability net_raw,
  network,
  /usr/sbin/ptp4l mr,
  /etc/linuxptp/** r,
  /dev/ptp[0-9]* rw,
  @{run}/ptp4l rw,
  @{run}/ptp4lro rw,
  @{sys}/** r,
  include if exists <local/usr.sbin.ptp4l>
}
"""


@pytest.fixture(scope="module")
def host(boot_lab):
    host = boot_lab(SPEC, MachineConfig(peer=True))
    host.put(PROFILE_PATH, PROFILE.encode())
    host.check_command(f"apparmor_parser --replace {PROFILE_PATH}")
    return host


def apply_spec(host, old="", new=""):
    host.put("/root/time.toml", SPEC.read_text().replace(old, new).encode())
    return get_error_codes(host, "apply time.toml")


def get_error_codes(host, arguments):
    findings = json.loads(host.run(f"rtpart {arguments} --json").out)["findings"]
    return {finding["code"] for finding in findings if finding["severity"] == "error"}


def test_spec_is_refused_beside_timesyncd_and_the_remedy_stops_it(host):
    follow_ntp_remedy(host, "spec.toml")
    assert host.run("systemctl is-enabled systemd-timesyncd").out.strip() == "disabled"


def test_without_a_grandmaster_the_apply_holds_and_the_plc_starts(host):
    assert not apply_spec(host)
    assert host.check_command(TAI) == "37\n"
    host.run("rtpart up --timeout 100s")
    assert wait_for_lock(host, "vm.plc")["nic.field"]["locked"] is False


def test_ptp4l_runs_under_an_enforcing_apparmor_profile(host):
    assert host.check_command("cat /proc/$(pgrep -x ptp4l)/attr/current").strip() == "ptp4l (enforce)"
    assert "rtpart-shutdown.service" in host.check_command("systemctl show --property=Before rtpart-ptp4l-field")


def test_grandmaster_that_comes_late_does_not_step_the_clock_under_the_plc(host):
    start_grandmaster(host.peer, ahead_s=100)
    state = "pmc -u -b 0 -t 1 -s /run/rtpart-ptp4l-field 'GET PORT_DATA_SET'"
    host.check_command(f"until {state} | grep SLAVE; do sleep 1; done", timeout=90)
    assert measure_clock_offset(host)[1] > 90
    assert get_error_codes(host, "audit") == {"ptp-not-locked"}


def test_guest_answers_through_af_xdp_at_its_phase(host):
    # The host's clock is still 100 s from the late grandmaster's, so both audits of the run fail.
    run = measure_fieldbus(host, "xdp", 200 * MS, expected_errors={"audit-failed"})["conditions"]
    assert run["audit_before"]["failing"] == run["audit_after"]["failing"] == ["clock:nic.field"]
    assert run["agent"]["fieldbus"]["xdp_mode"] in ("zero-copy", "copy", "generic")
    assert (run["agent"]["phase_ns"], run["agent"]["clock_steps"]) == (80 * MS, 0)
    assert run["audit_after"]["clocks"]["vm.plc"]["tai_offset_s"] == 37


def test_as_grandmaster_of_the_default_profile_the_host_brings_the_peer_to_its_time(host):
    host.check_command("rtpart down --force")
    host.peer.stop("grandmaster")
    host.peer.check_command("date -s @$(($(date +%s) + 100))")
    assert not apply_spec(host, "options = {", GRANDMASTER)
    host.peer.start("client", CLIENT)
    assert wait_for_lock(host, "nic.field")["nic.field"]["state"] == "MASTER"
    host.peer.check_command("until grep 'to SLAVE' jobs/client.log; do sleep 1; done", timeout=90)
    low, high = measure_clock_offset(host)
    assert low < 1 and high > -1


def test_undo_stops_ptp_and_restores_the_tai_offset(host):
    host.check_command("rtpart undo")
    assert host.check_command(TAI) == "0\n"
    assert host.run("pgrep ptp4l").code
    assert host.check_command("find /etc/apparmor.d/local -name '*ptp4l'") == ""
