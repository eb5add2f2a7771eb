"""Whether a port's PHC is locked, according to ptp4l and the kernel. It is only observed, so it fails no apply."""

import re
import time
from collections.abc import Iterator
from typing import override

import msgspec

from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.ptp import Clock
from partitioner.model.setting import Setting
from partitioner.model.units import SECOND, format_time
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.ptp.kinds.chrony import check_chrony_configuration
from partitioner.resources.ptp.plan import linuxptp
from partitioner.resources.ptp.plan.host import (
    CHRONY_UNITS,
    STEPPING_DAEMONS,
    TIME_DAEMONS,
    make_clock_conflict_error,
    make_stepping_daemon_error,
)
from partitioner.resources.ptp.settings import PtpPort
from partitioner.system.host import System
from partitioner.system.port_clocks import find_clock_device
from partitioner.system.systemd import is_active

# Each management request, and a field that only its response contains.
_REQUESTS = frozendict(
    {
        "PORT_DATA_SET": "portState",
        "PORT_DATA_SET_NP": "asCapable",
        "TIME_STATUS_NP": "master_offset",
        "TIME_PROPERTIES_DATA_SET": "ptpTimescale",
    }
)
_ATTEMPTS = 10  # pmc waits 100 ms, and ptp4l may wait longer than that for a gate
_MINOR_VERSION_HINT = (
    "; linuxptp 4 sends PTP 2.1 headers, which some hardware drops: from 4.2, set `options.ptp_minor_version = 0`"
)
_PROGRAM_DIRECTORIES = ("/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin")


class PtpLockKind(Kind[PtpPort]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: PtpPort) -> CheckResult:
        clock, findings = read_clock(scope.system, expected)
        label = f"locked within {format_time(expected.ptp.tolerance_ns)}"
        return evaluate_findings(
            msgspec.to_builtins(clock), (*findings, *_check_conflicting_units(scope.system, expected)), label
        )

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: PtpPort) -> Iterator[Finding]:
        if not any(system.exists(f"{directory}/ptp4l") for directory in _PROGRAM_DIRECTORIES):
            yield make_error("tool-missing", "ptp4l is not installed", "install linuxptp 3.1 or later")
        yield from _check_conflicting_units(system, expected)


def parse_pmc_fields(responses: str) -> dict[str, str]:
    return dict(re.findall(r"^\t\t(\w+) +(\S+)", responses, re.MULTILINE))


def query_ptp4l(system: System, port: PtpPort) -> dict[str, str] | None:
    """Return the fields of ptp4l's data sets for `port`, or None if ptp4l does not respond."""
    fields: dict[str, str] = {}
    for _ in range(_ATTEMPTS if system.exists(linuxptp.get_socket_path(port.nic)) else 0):
        missing = [f"GET {request}" for request, field in _REQUESTS.items() if field not in fields]
        fields |= parse_pmc_fields(system.run_command(*linuxptp.make_pmc_command(port.nic, port.ptp), *missing))
        if all(field in fields for field in _REQUESTS.values()):
            return fields
    return None


def read_clock(system: System, port: PtpPort) -> tuple[Clock, list[Finding]]:
    ptp, fields = port.ptp, query_ptp4l(system, port)
    findings = list(_check_port(port, fields))
    system_offset = None
    if ptp.hardware:
        system_offset, uncertainty = system.open_clocks().compare_clock(find_clock_device(system, port.device))
        # An unlocked client's port is the cause of any difference, and is reported already.
        if abs(system_offset) > ptp.tolerance_ns + uncertainty and not (findings and ptp.client):
            findings.append(_make_offset_error(port, system_offset))
    if fields and ptp.client and not findings:
        # ptp4l's timestamps are on the port's PHC, or on CLOCK_REALTIME if they are taken in software.
        clock_offset = 0 if system_offset is None else system.open_clocks().read_tai_offset() * SECOND - system_offset
        findings += _check_last_sync(port, fields, time.time_ns() + clock_offset)
    locked = not findings
    if fields and locked:
        findings += _check_timescale(port, fields)
    client_fields = fields if fields and fields["portState"] in ("SLAVE", "UNCALIBRATED") else None
    clock = Clock(
        locked=locked,
        state=fields["portState"] if fields else "no answer",
        offset_ns=int(client_fields["master_offset"]) if client_fields else None,
        system_offset_ns=system_offset,
        tai_offset_s=system.open_clocks().read_tai_offset(),
        grandmaster=client_fields["gmIdentity"] if client_fields else None,
    )
    return clock, findings


def _check_port(port: PtpPort, fields: dict[str, str] | None) -> Iterator[Finding]:
    def make_lock_error(reason: str, remedy: str) -> Finding:
        return make_error("ptp-not-locked", f"nic.{port.nic}: {reason}", remedy)

    ptp, log = port.ptp, f"`journalctl -u rtpart-ptp4l-{port.nic}`"
    if fields is None:
        yield make_lock_error("ptp4l does not answer", f"read {log}")
    elif fields["portState"] == "FAULTY":
        yield make_lock_error("the port is FAULTY", f"check the link of {port.device}, and read {log}")
    # A grandmaster keeps time with no neighbour too.
    elif ptp.client and ptp.profile == "gptp" and fields["asCapable"] != "1":
        delay, limit = int(fields["peerMeanPathDelay"]), format_time(ptp.max_peer_delay_ns)
        if delay > ptp.max_peer_delay_ns:
            reason = f"the neighbour is {format_time(delay)} away, over the limit of {limit}"
            yield make_lock_error(reason, "remove any switch without gPTP from the link, or raise `max_peer_delay`")
        else:
            yield make_lock_error(
                "no gPTP neighbour answers", "check the cable, and that the other end runs gPTP" + _MINOR_VERSION_HINT
            )
    # A port that is the grandmaster also reports an offset of 0.
    elif fields["portState"] != ("SLAVE" if ptp.client else "MASTER"):
        remedy = f"wait a few seconds, and check that a grandmaster serves domain {ptp.domain}{_MINOR_VERSION_HINT}"
        yield make_lock_error(f"the port is {fields['portState']}", remedy if ptp.client else f"read {log}")
    elif ptp.client and abs(offset := int(fields["master_offset"])) > ptp.tolerance_ns:
        reason = f"the clock is {format_time(offset)} from its grandmaster's, over {format_time(ptp.tolerance_ns)}"
        yield make_lock_error(reason, "wait while it slews, or let it step with `rtpart down && rtpart up`")


def _check_last_sync(port: PtpPort, fields: dict[str, str], now_ns: int) -> Iterator[Finding]:
    """Yield an error if the last Sync message is too old at `now_ns`.

    ptp4l stays SLAVE, and repeats its last offset, while Announce messages arrive without Sync messages.
    """
    ingress_ns = int(fields.get("ingress_time", now_ns))
    if abs(age_ns := now_ns - ingress_ns) > port.ptp.sync_timeout_ns:
        reason = f"the last Sync message was received {format_time(age_ns)} ago"
        if not ingress_ns or age_ns < 0:
            reason = "no Sync message was received since the clock was last stepped"
        remedy = (
            "check that the grandmaster's Sync and Follow_Up messages reach the port; "
            "if it sends them less often than every 4 s, set `options.logSyncInterval` to its value"
        )
        yield make_error("ptp-not-locked", f"nic.{port.nic}: {reason}, so the offset is stale", remedy)


def _make_offset_error(port: PtpPort, offset: int) -> Finding:
    message = f"nic.{port.nic}: CLOCK_TAI is {format_time(offset)} from the clock of {port.device}"
    remedy = f"see `journalctl -u rtpart-phc2sys-{port.nic}`; `rtpart down && rtpart up` lets the clock step"
    return make_error("timescale-mismatch" if abs(offset) > SECOND // 2 else "ptp-not-locked", message, remedy)


def _check_timescale(port: PtpPort, fields: dict[str, str]) -> Iterator[Finding]:
    ptp, announced = port.ptp, int(fields["currentUtcOffset"])
    if fields["ptpTimescale"] == "1" and announced != ptp.utc_offset_s:
        message = f"nic.{port.nic}: TAI - UTC is {announced} s at the grandmaster, not {ptp.utc_offset_s} s"
        yield make_error("timescale-mismatch", message, "correct the grandmaster, or `ptp.utc_offset`")
    elif fields["ptpTimescale"] != "1" and ptp.hardware:
        message = f"nic.{port.nic}: the grandmaster's time is not TAI, so the host's date may be wrong"
        yield make_warning("timescale-mismatch", message, "have the grandmaster use the PTP timescale")


def _check_conflicting_units(system: System, port: PtpPort) -> Iterator[Finding]:
    port_units = ("ptp4l", "timemaster", f"ptp4l@{port.device}.service", f"phc2sys@{port.device}.service")
    for unit in (*port_units, *(("phc2sys", *TIME_DAEMONS) if port.ptp.client else ())):
        if is_active(system, unit):
            yield make_clock_conflict_error(f"nic.{port.nic}.ptp", unit)
    if port.ptp.client:
        return
    key = f"nic.{port.nic}.ptp"
    yield from (make_stepping_daemon_error(key, unit) for unit in STEPPING_DAEMONS if is_active(system, unit))
    for unit in CHRONY_UNITS:
        if is_active(system, unit):
            yield from check_chrony_configuration(system, key, unit)
