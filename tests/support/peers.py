"""The lab's peer as PTP grandmaster and field device, and the clock checks that lab modules share."""

import json
import time
from contextlib import contextmanager

from partitioner.lab.vm.peer import PORT
from partitioner.model.units import SECOND

# Independent of rtpart's profile. The limits are wide because emulation causes long stalls.
GRANDMASTER = f"""[global]
masterOnly 1
time_stamping software
network_transport L2
delay_mechanism P2P
transportSpecific 1
ptp_dst_mac 01:80:C2:00:00:0E
logSyncInterval -2
logAnnounceInterval 0
follow_up_info 1
path_trace_enabled 1
assume_two_step 1
neighborPropDelayThresh 500000000
tx_timestamp_timeout 2000
fault_reset_interval 0
[{PORT}]
"""


def start_grandmaster(peer, ahead_s=0):
    """Start ptp4l on `peer`, after advancing its clock by `ahead_s` so that a client has to step."""
    peer.check_command(f"date -s @$(($(date +%s) + {ahead_s}))")
    peer.put("/root/ptp4l.conf", GRANDMASTER.encode())
    peer.start("grandmaster", "ptp4l -m -q -f /root/ptp4l.conf")


@contextmanager
def run_field_device(peer, period_ns, vlan=100):
    """Run a field device on `peer`. The yielded dict is filled with its counters on exit."""
    arguments = (
        f"cpus=0 period={period_ns} duration={600 * SECOND} bus=device bus_port={PORT} bus_vlan={vlan} bus_priority=5"
    )
    peer.start("device", f"rtpart-agent fieldbus '{' '.join(f'rtpart.{argument}' for argument in arguments.split())}'")
    counts = {}
    try:
        yield counts
    finally:
        output = peer.stop("device")
    counts |= json.loads(output)["fieldbus"]


def wait_for_lock(host, *names):
    """Wait until the clocks `names` are locked, and return the clocks of `rtpart status`."""
    limit = time.monotonic() + 120
    while True:
        clocks = json.loads(host.check_command("rtpart status --json"))["clocks"]
        if all(clocks[name]["locked"] for name in names):
            return clocks
        assert time.monotonic() < limit, clocks


def measure_clock_offset(host):
    """Return the lower and upper bound, in seconds, of the offset of the peer's clock from that of `host`."""
    before, peer_time, after = (float(machine.check_command("date +%s.%N")) for machine in (host, host.peer, host))
    return peer_time - after, peer_time - before


def measure_fieldbus(host, out, period_ns, expected_errors=frozenset()):
    """Measure the PLC against the field device, and assert that the counters of both ends agree."""
    with run_field_device(host.peer, period_ns) as device:
        code, text, err = host.run(f"rtpart measure --duration {20 * period_ns}ns --max-missed any --out {out} --json")
    assert code == (1 if expected_errors else 0), text + err
    findings = json.loads(text)["findings"]
    assert {finding["code"] for finding in findings if finding["severity"] == "error"} == expected_errors, text
    run = json.loads(text)["runs"][0]
    bus = run["fieldbus"]
    for counts in (bus["sensor"], bus["exchanges"], device["exchanges"]):
        assert counts["sent"] == counts["received"] + counts["lost"]
        assert counts["received"] > 0
        assert counts["duplicate"] == 0
    assert bus["exchanges"]["received"] <= device["exchanges"]["received"]
    assert bus["turnaround_ns"]["min"] > 0
    assert bus["round_trip_ns"]["min"] > 0
    return run
