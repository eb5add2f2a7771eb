"""The netlink options of taprio, mqprio, etf and cbs, which pyroute2 does not support, to and from plain data."""

import struct
from collections.abc import Callable
from typing import Any

from pyroute2.netlink import nla

Options = dict[str, Any]

_PRIOMAP = struct.Struct("=B16BB16H16H")
_HEADER = struct.Struct("=HH")
_PREEMPTIBLE = 2
_CODEL_TIMES = frozendict(codel=(1, 3, 5), fq_codel=(1, 3, 7))


class _Taprio(nla):
    prefix = ""
    nla_map = (
        (1, "PRIOMAP", "cdata"),
        (2, "ENTRIES", "Entries"),
        (3, "BASE_TIME", "int64"),
        (5, "CLOCKID", "int32"),
        (7, "PENDING", "cdata"),
        (8, "CYCLE_TIME", "int64"),
        (10, "FLAGS", "uint32"),
        (11, "TXTIME_DELAY", "uint32"),
        (12, "CLASS", "Class", 1 << 15),  # the kernel requires NLA_F_NESTED here
    )

    class Entries(nla):
        nla_map = ((1, "ENTRY", "Entry"),)

        class Entry(nla):
            nla_map = ((2, "COMMAND", "uint8"), (3, "MASK", "uint32"), (4, "INTERVAL", "uint32"))

    class Class(nla):
        nla_map = ((1, "INDEX", "uint32"), (2, "MAX_SDU", "uint32"), (3, "FP", "uint32"))


class _Etf(nla):
    nla_map = ((1, "PARMS", "Parms"),)

    class Parms(nla):
        fields = (("delta", "i"), ("clockid", "i"), ("flags", "I"))


class _Cbs(nla):
    nla_map = ((1, "PARMS", "Parms"),)

    class Parms(nla):
        # The first is a byte and its padding.
        fields = (("offload", "I"), ("hicredit", "i"), ("locredit", "i"), ("idleslope", "i"), ("sendslope", "i"))


_SIMPLE: frozendict[str, Any] = frozendict(etf=_Etf, cbs=_Cbs)
_SCALARS = frozendict(
    base_ns="BASE_TIME", cycle_ns="CYCLE_TIME", clockid="CLOCKID", flags="FLAGS", txtime_delay="TXTIME_DELAY"
)


def encode_options(kind: str, options: Options) -> bytes:
    """Return the payload of TCA_OPTIONS for a qdisc of `kind`."""
    if kind == "taprio":
        return pack_attributes(_Taprio, _build_taprio_attributes(options))
    if kind == "mqprio":
        return _pack_priomap(options) + b"\0\0"
    if kind in _SIMPLE:
        return pack_attributes(_SIMPLE[kind], [("PARMS", options)])
    data = bytes.fromhex(options["raw"])
    return _round_up(data, _CODEL_TIMES[kind]) if kind in _CODEL_TIMES else data


def decode_options(kind: str, data: bytes) -> Options:
    """Decode the payload of TCA_OPTIONS. That of an unknown `kind` is kept in hexadecimal, under `raw`."""
    if kind == "taprio":
        return _read_taprio(data)
    if kind == "mqprio":
        return _read_priomap(data)
    if kind in _SIMPLE:
        found = unpack_attributes(_SIMPLE[kind], data).get_attr("PARMS")
        return {name: found[name] for name, _ in _SIMPLE[kind].Parms.fields}
    return {"raw": data.hex()}


def pack_attributes(layout: Callable[..., Any], attributes: list[tuple[str, Any]]) -> bytes:
    message = layout()
    message["attrs"], message["header"]["type"] = attributes, 0
    message.encode()
    return bytes(message.data[_HEADER.size :])


def unpack_attributes(layout: Callable[..., Any], data: bytes) -> Any:
    message = layout(_HEADER.pack(_HEADER.size + len(data), 0) + data)
    message.decode()
    return message


def _round_up(data: bytes, times: tuple[int, ...]) -> bytes:
    """Add 1 us to each attribute in `times`: CoDel rounds down when it converts to and from its internal unit."""
    result, offset = bytearray(data), 0
    while offset < len(data):
        size, number = _HEADER.unpack_from(data, offset)
        if number in times:
            struct.pack_into(
                "=I", result, offset + _HEADER.size, struct.unpack_from("=I", data, offset + _HEADER.size)[0] + 1
            )
        offset += max(_HEADER.size, size + -size % 4)
    return bytes(result)


def _pack_priomap(options: Options) -> bytes:
    counts, offsets = ([*(pair[part] for pair in options["queues"]), *[0] * 16][:16] for part in (0, 1))
    return _PRIOMAP.pack(len(options["queues"]), *options["map"], options.get("hw", 0), *counts, *offsets)


def _read_priomap(data: bytes) -> Options:
    classes, *values = _PRIOMAP.unpack_from(data)
    queues = [list(pair) for pair in zip(values[17:33], values[33:], strict=True)][:classes]
    return {"map": values[:16], "queues": queues} | ({"hw": values[16]} if values[16] else {})


def _build_taprio_attributes(options: Options) -> list[tuple[str, Any]]:
    entries = [
        ("ENTRY", {"attrs": [("COMMAND", 0), ("MASK", mask), ("INTERVAL", interval)]})
        for mask, interval in options["gates"]
    ]
    attributes = [("PRIOMAP", _pack_priomap(options)), ("ENTRIES", {"attrs": entries})]
    attributes += ((name, options[key]) for key, name in _SCALARS.items() if key in options)
    for index in range(len(options["queues"])):
        class_attributes = [("FP", _PREEMPTIBLE)] if index in options.get("preemptible", ()) else []
        class_attributes += (("MAX_SDU", size) for number, size in options.get("max_sdu", ()) if number == index)
        if class_attributes:
            attributes.append(("CLASS", {"attrs": [("INDEX", index), *class_attributes]}))
    return attributes


def _read_taprio(data: bytes) -> Options:
    """A schedule that waits for its first cycle is read in place of the running one, and marked `pending`.

    The kernel computes the dumped max_sdu from the running schedule, so it is omitted if the pending gates differ.
    """
    top = unpack_attributes(_Taprio, data)
    schedule = unpack_attributes(_Taprio, pending) if (pending := top.get_attr("PENDING")) else top
    options = _read_priomap(top.get_attr("PRIOMAP"))
    options["gates"] = _read_gates(schedule)
    for key, name in _SCALARS.items():
        if (value := schedule.get_attr(name, top.get_attr(name))) is not None:
            options[key] = value
    classes = {entry.get_attr("INDEX"): entry for entry in top.get_attrs("CLASS")}
    extras = {
        "pending": bool(pending),
        "preemptible": [index for index, entry in classes.items() if entry.get_attr("FP") == _PREEMPTIBLE],
        "max_sdu": [[index, size] for index, entry in classes.items() if (size := entry.get_attr("MAX_SDU"))],
    }
    if options["gates"] != _read_gates(top):
        del extras["max_sdu"]
    return options | {key: value for key, value in extras.items() if value}


def _read_gates(schedule: Any) -> list[list[int]]:
    entries = entry_list.get_attrs("ENTRY") if (entry_list := schedule.get_attr("ENTRIES")) else ()
    return [[entry.get_attr("MASK"), entry.get_attr("INTERVAL")] for entry in entries]
