"""ptp4l's configuration and the linuxptp command lines, valid for versions 3.1 and 4."""

import shlex

from partitioner.model.ptp import Ptp
from partitioner.model.tsn import Schedule
from partitioner.model.units import MS

FIRST_STEP = "0.00002"  # seconds; linuxptp's default
# Unbounded slewing would change a cycle's length by 10%. Each clock's limit must exceed that of its source.
PTP_SLEW_PPB, SYSTEM_SLEW_PPB, GUEST_SLEW_PPB = 500_000, 1_000_000, 2_000_000

_GPTP = frozendict(
    {
        "transportSpecific": "0x1",
        "ptp_dst_mac": "01:80:C2:00:00:0E",
        "delay_mechanism": "P2P",
        "logAnnounceInterval": 0,
        "logSyncInterval": -3,
        "syncReceiptTimeout": 3,
        "follow_up_info": 1,
        "path_trace_enabled": 1,
        "assume_two_step": 1,
        "min_neighbor_prop_delay": -20_000_000,
        "priority1": 248,
        "priority2": 248,
    }
)
# The power utility profile: IEEE 1588 on layer 2, with peer delay and one message of each type per second.
_IEC_61850_9_3 = frozendict(
    {
        "transportSpecific": "0x0",
        "delay_mechanism": "P2P",
        "logAnnounceInterval": 0,
        "logSyncInterval": 0,
        "logMinPdelayReqInterval": 0,
        "announceReceiptTimeout": 3,
    }
)
_GRANDMASTER_PRIORITY = 100  # ahead of every profile's default


def get_socket_path(name: str) -> str:
    return f"/run/rtpart-ptp4l-{name}"


def render_configuration(name: str, ptp: Ptp, schedule: Schedule) -> str:
    # A frame gets its timestamp only once its gate has opened; in software, only once the driver has run too.
    timestamp_timeout_ms = (10 if ptp.hardware else 500) + 2 * -(-schedule.ptp_wait_ns // MS)
    options: dict[str, object] = {
        **({**_GPTP, "neighborPropDelayThresh": ptp.max_peer_delay_ns} if ptp.profile == "gptp" else {}),
        **(_IEC_61850_9_3 if ptp.profile == "iec61850-9-3" else {}),
        # Version 4 renames these two options, and still accepts the old names.
        **({"slaveOnly": 1} if ptp.client else {"masterOnly": 1, "priority1": _GRANDMASTER_PRIORITY}),
        "network_transport": "L2" if ptp.transport == "l2" else "UDPv4",
        "time_stamping": ptp.timestamps,
        # With software timestamps the PI servo takes half a minute to its first estimate.
        "clock_servo": "pi" if ptp.hardware else "linreg",
        "domainNumber": ptp.domain,
        "utc_offset": ptp.utc_offset_s,
        "uds_address": get_socket_path(name),
        "socket_priority": schedule.ptp_priority,
        "tx_timestamp_timeout": timestamp_timeout_ms,
        "fault_reset_interval": 0,
        "step_threshold": 0,
        "kernel_leap": 0,
        "max_frequency": PTP_SLEW_PPB,
        "summary_interval": 6,
        **ptp.options,
    }
    return "".join(["[global]\n", *(f"{key} {value}\n" for key, value in options.items())])


def make_pmc_command(name: str, ptp: Ptp) -> list[str]:
    """Return the pmc arguments for port `name`. With another transportSpecific or domain, pmc gets no reply."""
    transport_specific = str(ptp.transport_specific)
    return ["pmc", "-u", "-b", "0", "-t", transport_specific, "-d", str(ptp.domain), "-s", get_socket_path(name)]


def make_lock_wait_script(name: str, ptp: Ptp) -> str:
    """Return a shell command that executes its arguments once ptp4l has locked.

    It replaces `phc2sys -w`, because Ubuntu's AppArmor profile denies phc2sys access to ptp4l's socket.
    """
    request = shlex.join([*make_pmc_command(name, ptp), "GET PORT_DATA_SET"])
    return f'until {request} 2>/dev/null | grep -qw SLAVE; do sleep 1; done; exec "$@"'


def make_grandmaster_request(ptp: Ptp) -> str | None:
    """Return the pmc request that marks a grandmaster's UTC offset valid and traceable, or None for other ports.

    Clients set their kernel's TAI offset only if both flags are set.
    """
    if ptp.client or not ptp.hardware:
        return None
    return (
        "SET GRANDMASTER_SETTINGS_NP clockClass 248 clockAccuracy 0xfe offsetScaledLogVariance 0xffff "
        f"currentUtcOffset {ptp.utc_offset_s} leap61 0 leap59 0 currentUtcOffsetValid 1 ptpTimescale 1 "
        "timeTraceable 1 frequencyTraceable 0 timeSource 0xa0"
    )


def make_phc2sys_command(device: str, ptp: Ptp) -> list[str] | None:
    """Return the phc2sys arguments for `device`, or None with software timestamps.

    The fixed offset keeps CLOCK_TAI equal to the port's PHC, whatever a grandmaster announces. A client must run it
    through `make_lock_wait_script`, or it takes its initial step before the port's clock is locked.
    """
    if not ptp.hardware:
        return None
    if not ptp.client:
        return _make_phc2sys_arguments("CLOCK_REALTIME", device, ptp.utc_offset_s, SYSTEM_SLEW_PPB)
    return _make_phc2sys_arguments(device, "CLOCK_REALTIME", -ptp.utc_offset_s, SYSTEM_SLEW_PPB)


def make_guest_phc2sys_command(reference: str) -> list[str]:
    """Return the phc2sys arguments that follow `reference`, the ptp_kvm clock, which counts the host's UTC."""
    return _make_phc2sys_arguments(reference, "CLOCK_REALTIME", 0, GUEST_SLEW_PPB)


def _make_phc2sys_arguments(source: str, sink: str, offset_s: int, slew_ppb: int) -> list[str]:
    return ["phc2sys", "-s", source, "-c", sink, "-O", str(offset_s), f"--max_frequency={slew_ppb}"]
