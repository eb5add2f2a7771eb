"""The `ptp` and `fieldbus` tables of a `[nic.NAME]`."""

from partitioner.model.ptp import Ptp
from partitioner.model.units import MS, SECOND, US, format_time, parse_time
from partitioner.spec.table import Table
from partitioner.spec.types import FieldbusSpec, StreamSpec

_GPTP_PEER_DELAY = 800  # ns; IEEE 802.1AS's limit for copper
_NEVER_STEPS = "rtpart lets a clock step only before a real-time VM starts"
_MANAGED_OPTIONS = frozendict(
    {
        **dict.fromkeys(("step_threshold", "first_step_threshold", "free_running", "clock_servo"), _NEVER_STEPS),
        **dict.fromkeys(("slaveOnly", "clientOnly", "masterOnly", "serverOnly"), "use `role`"),
        "transportSpecific": "use `profile`",
        "delay_mechanism": 'only `profile = "default"` has a choice, which is "E2E" or "P2P"',
        "network_transport": "use `transport`",
        "time_stamping": "use `timestamps`",
        "domainNumber": "use `domain`",
        "utc_offset": "use `utc_offset` in the table itself",
        "neighborPropDelayThresh": "use `max_peer_delay`",
        "uds_address": "rtpart queries ptp4l through that socket",
        "socket_priority": "the gate schedule decides PTP's queue",
    }
)


def read_ptp(nic: Table) -> Ptp | None:
    if "ptp" not in nic.data:
        return None
    table = nic.get_table("ptp")
    data, options = table.data, table.get_table("options")
    software = data.get("timestamps") == "software"
    if data.get("transport") == "udp" and (profile := data.get("profile", "gptp")) != "default":
        message = f"the profile {profile} runs on layer 2 only"
        table.refuse_key("transport", message, 'remove `transport`, or set `profile = "default"`')
    if software and data.get("ptm"):
        table.refuse_key("ptm", "software timestamps do not use the port's clock", "remove `ptm` or `timestamps`")
    tolerance = _read_time(table, "tolerance", SECOND // 2) or (MS if software else 10 * US)
    ptp = Ptp(
        utc_offset_s=data.get("utc_offset", 37),
        tolerance_ns=tolerance,
        # A software timestamp counts the drivers at both ends as cable.
        max_peer_delay_ns=_read_time(table, "max_peer_delay", 2 * SECOND)
        or (tolerance if software else _GPTP_PEER_DELAY),
        lock_timeout_ns=_read_time(table, "lock_timeout", 600 * SECOND) or 30 * SECOND,
        options={key: str(int(value) if isinstance(value, bool) else value) for key, value in options.data.items()},
        **table.select_keys("profile", "role", "transport", "timestamps", "domain", "ptm", "pps"),
    )
    accepted_values = _get_accepted_values(ptp)
    for key in options.select_keys(*_MANAGED_OPTIONS):
        if ptp.options[key].lower() not in accepted_values.get(key, ()):
            options.refuse_key(key, "rtpart sets this option", f"remove it: {_MANAGED_OPTIONS[key]}")
    return ptp


def _get_accepted_values(ptp: Ptp) -> dict[str, tuple[str, ...]]:
    """Return the values of `_MANAGED_OPTIONS` that agree with `ptp`, in lower case, as ptp4l ignores their case."""
    return {
        "delay_mechanism": ("e2e", "p2p") if ptp.profile == "default" else ("p2p",),
        "transportSpecific": (str(ptp.transport_specific), hex(ptp.transport_specific)),
        "network_transport": ("l2" if ptp.transport == "l2" else "udpv4",),
        "time_stamping": (ptp.timestamps,),
        "domainNumber": (str(ptp.domain),),
        "utc_offset": (str(ptp.utc_offset_s),),
    }


def read_fieldbus(nic: Table, streams: tuple[StreamSpec, ...]) -> FieldbusSpec | None:
    if "fieldbus" not in nic.data:
        return None
    table = nic.get_table("fieldbus")
    senders = sorted({stream.vm for stream in streams if stream.period_ns and stream.direction == "send"})
    vm = table.data.get("vm", senders[0] if len(senders) == 1 else None)
    if vm not in senders:
        remedy = f"set `vm` to one of: {', '.join(senders)}" if senders else "add a stream with a `period`"
        table.refuse_key("vm", "the loop needs one VM that has a stream with a `period` on this port", remedy)
        return None
    if table.data.get("trigger") == "frame" and table.data.get("role") == "device":
        table.refuse_key("trigger", "a field device is released by its cycle", "remove `trigger`")
    peer = table.data.get("peer")
    return FieldbusSpec(
        vm=vm, peer=peer and peer.lower().replace("-", ":"), **table.select_keys("role", "socket", "trigger")
    )


def _read_time(table: Table, key: str, maximum_ns: int) -> int | None:
    value = table.parse_value(key, parse_time)
    if value is not None and not 0 < value <= maximum_ns:
        table.refuse_key(
            key, f"{format_time(value)} is out of range", f"use a time above zero, up to {format_time(maximum_ns)}"
        )
    return value
