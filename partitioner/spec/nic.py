"""One `[nic.NAME]` table."""

import re
from collections.abc import Callable, Collection

from partitioner.model.tsn import ETHERCAT_ETHERTYPE, FIELDBUS_ETHERTYPE, FULL_FRAME, PTP_ETHERTYPE, Gate
from partitioner.model.units import GBIT, format_size, parse_rate, parse_size, parse_time
from partitioner.spec.ptp import read_fieldbus, read_ptp
from partitioner.spec.table import Table
from partitioner.spec.types import FieldbusSpec, NicSpec, StreamSpec

_PERIODIC_KEYS = ("frames", "window", "launch_time")
_TRANSMIT_KEYS = ("window", "queue", "launch_time", "delta")
_CHECKSUM = 4
_ETHERTYPES = range(0x0600, 0x10000)  # a lower value is the length of an IEEE 802.3 frame
_VLAN_ETHERTYPES = (0x8100, 0x88A8)


def read_nic(table: Table, vms: Collection[str]) -> NicSpec:
    data, passthrough = table.data, table.data.get("mode") == "passthrough"
    if passthrough and "vm" not in data:
        table.refuse_key("mode", "a passed-through port needs an owner", 'add `vm = "NAME"`')
    if "vm" in data and not passthrough:
        table.refuse_key("vm", "only a passed-through port has an owner", 'add `mode = "passthrough"`, or remove `vm`')
    if passthrough and "allow_management" in data:
        table.refuse_key("allow_management", "the host cannot use a passed-through port", 'set `mode = "shared"`')
    streams = tuple(_read_stream(item, vms) for item in table.get_table_list("streams"))
    table.check_vms("vm", vms)
    table.check_vms("attach", vms)
    _check_distinct(table, streams)
    # Any other VM would send its DHCP and ARP frames into an EtherCAT segment.
    is_ethercat = any(stream.ethertype == ETHERCAT_ETHERTYPE for stream in streams)
    attach = data.get("attach", () if passthrough or is_ethercat else vms)
    return NicSpec(
        speed_bps=_read_positive(table, "speed", parse_rate) or GBIT,
        cycle_ns=_read_positive(table, "cycle", parse_time),
        offset_ns=table.parse_value("offset", parse_time) or 0,
        streams=streams,
        gates=tuple(
            Gate(tuple(sorted(set(item.data["open"]))), _read_positive(item, "duration", parse_time) or 0)
            for item in table.get_table_list("gates")
        ),
        attach=tuple(sorted({*attach, *(stream.vm for stream in streams), *table.select_keys("vm").values()})),
        ptp=read_ptp(table),
        fieldbus=_read_fieldbus(table, streams),
        **table.select_keys("device", "mode", "vm", "offload", "preemption", "allow_management"),
    )


def _read_fieldbus(table: Table, streams: tuple[StreamSpec, ...]) -> FieldbusSpec | None:
    sent_streams = tuple(stream for stream in streams if stream.direction == "send")
    if fieldbus := read_fieldbus(table, sent_streams):
        stream = next(stream for stream in sent_streams if stream.vm == fieldbus.vm and stream.period_ns)
        if stream.ethertype not in (None, FIELDBUS_ETHERTYPE):
            reason = (
                f"the loop sends ethertype {FIELDBUS_ETHERTYPE:#06x}, but its stream selects {stream.ethertype:#06x}"
            )
            table.refuse_key("fieldbus", reason, f"remove `ethertype` from the first periodic stream of {stream.vm}")
    return fieldbus


def _read_stream(table: Table, vms: Collection[str]) -> StreamSpec:
    data = table.data
    table.check_vms("vm", vms)
    is_received = data.get("direction") == "receive"
    if is_received:
        for key in table.select_keys(*_TRANSMIT_KEYS):
            table.refuse_key(key, "it applies only to a stream that is sent", f"remove `{key}` or `direction`")
    elif "delta" in data and not data.get("launch_time"):
        table.refuse_key("delta", "it applies only to launch times", "add `launch_time = true`, or remove `delta`")
    if len(table.select_keys("period", "bandwidth")) not in ((0, 1) if is_received else (1,)):
        table.refuse_key("period", "a stream has either a `period` or a `bandwidth`", "set exactly one of them")
    elif "bandwidth" in data:
        for key in table.select_keys(*_PERIODIC_KEYS):
            table.refuse_key(key, "only a stream with a `period` has this", f"remove `{key}`")
    frame = _read_positive(table, "frame", parse_size) or FULL_FRAME
    if frame > FULL_FRAME + _CHECKSUM:
        table.refuse_key(
            "frame", f"{format_size(frame)} is a jumbo frame", "use 1522B or less, and count more `frames`"
        )
    return StreamSpec(
        period_ns=_read_positive(table, "period", parse_time),
        bandwidth_bps=_read_positive(table, "bandwidth", parse_rate),
        frame_bytes=min(frame, FULL_FRAME),
        window_ns=_read_positive(table, "window", parse_time),
        delta_ns=_read_positive(table, "delta", parse_time),
        ethertype=table.parse_value("ethertype", _parse_ethertype),
        **table.select_keys("vm", "frames", "vlan", "priority", "launch_time", "queue", "direction"),
    )


def _parse_ethertype(value: int | str) -> int:
    """Accept an integer, or hexadecimal text for file formats that have no hexadecimal integers."""
    if isinstance(value, str) and not re.fullmatch("0[xX][0-9A-Fa-f]{1,4}", value):
        raise ValueError(f"{value!r} is not a hexadecimal ethertype such as 0x88a4")
    ethertype = int(value, 16) if isinstance(value, str) else int(value)
    if ethertype not in _ETHERTYPES:
        raise ValueError(f"{ethertype:#x} is outside the range of ethertypes, 0x0600 to 0xffff")
    if ethertype in _VLAN_ETHERTYPES:
        raise ValueError(f"{ethertype:#x} marks a VLAN tag; select tagged frames with `vlan`")
    if ethertype == PTP_ETHERTYPE:
        raise ValueError(f"{ethertype:#x} is PTP, which has a reserved queue")
    return ethertype


def _read_positive(table: Table, key: str, parse: Callable[[str], int]) -> int | None:
    value = table.parse_value(key, parse)
    if value == 0:
        table.refuse_key(key, "it is zero", f"set `{key}` to a value above zero")
    return value


def _check_distinct(table: Table, streams: tuple[StreamSpec, ...]) -> None:
    """Within one VM, only the VLAN tag and the ethertype select a frame's transmit queue."""
    traffic_classes: dict[object, object] = {}
    deltas: dict[object, int] = {}
    for stream in streams:
        if stream.direction == "receive":
            continue
        selector = (stream.vm, stream.vlan, None if stream.vlan is None else stream.priority, stream.ethertype)
        if traffic_classes.setdefault(selector, stream.traffic_class) != stream.traffic_class:
            reason = f"two streams of {stream.vm} need separate queues, but have the same VLAN tag and ethertype"
            table.refuse_key("streams", reason, "set a different `vlan` and `priority`, or `ethertype`, on each")
        if stream.delta_ns and deltas.setdefault(stream.traffic_class, stream.delta_ns) != stream.delta_ns:
            reason = f"two streams of {stream.vm} share one etf qdisc, but have different values of `delta`"
            table.refuse_key("streams", reason, "set the same `delta`, or a different `queue`, on each")
