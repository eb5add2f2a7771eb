"""The options of `measure` that connect a bare-metal loop to a fieldbus."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from partitioner.cli.options import SIZE
from partitioner.model.ptp import MIN_BUS_FRAME, Fieldbus
from partitioner.model.tsn import FULL_FRAME

_OPTIONS: Mapping[str, dict[str, Any]] = frozendict(
    fieldbus={
        "type": click.Choice(["controller", "device"], False),
        "help": "With --bare-metal, run the loop as a fieldbus controller or device.",
    },
    port={"metavar": "NAME", "help": "Use this network interface for the fieldbus."},
    socket={"type": click.Choice(["packet", "xdp"], False), "help": "Use this socket type. Default: packet."},
    trigger={
        "type": click.Choice(["cycle", "frame"], False),
        "help": "Release a controller on its cycle timer or on a received frame. Default: cycle.",
    },
    vlan={"type": click.IntRange(0, 4094), "metavar": "ID", "help": "Tag fieldbus frames with this VLAN ID."},
    priority={"type": click.IntRange(0, 7), "metavar": "N", "help": "Set this priority in the VLAN tag."},
    frame={"type": SIZE, "help": "Send fieldbus frames of this size. Default: 128B."},
)


def add_fieldbus_options[F: Callable[..., Any]](function: F) -> F:
    for name, attributes in reversed(list(_OPTIONS.items())):
        function = click.option(f"--{name}", **attributes)(function)
    return function


def pop_fieldbus(ctx: click.Context, parameters: dict[str, Any]) -> Fieldbus | None:
    """Remove the fieldbus options from `parameters`, and return their fieldbus, or None if none is set."""
    values = {name: value for name in _OPTIONS if (value := parameters.pop(name)) is not None}
    if not values:
        return None
    is_frame_triggered = values.get("trigger") == "frame"
    frame_bytes, port = values.get("frame", FULL_FRAME), values.get("port", "")
    checks = (
        (not parameters["bare_metal"], "the fieldbus options need --bare-metal; configure a VM's fieldbus in the spec"),
        (not {"fieldbus", "port"} <= set(values), "a fieldbus needs both --fieldbus and --port"),
        (not re.fullmatch(r'[^\s"]{1,17}', port), f"--port {port!r} is not an interface name or a MAC address"),
        (
            not MIN_BUS_FRAME <= frame_bytes <= FULL_FRAME,
            f"--frame {frame_bytes}B is outside the range {MIN_BUS_FRAME}B to {FULL_FRAME}B",
        ),
        (parameters["wake"] == "own", "with --wake own, the user task does the I/O; remove --fieldbus"),
        ("priority" in values and "vlan" not in values, "--priority needs --vlan"),
        (is_frame_triggered and values.get("fieldbus") == "device", "--trigger frame needs --fieldbus controller"),
        (
            is_frame_triggered and (parameters["wake"] == "spin" or parameters["stall_ns"]),
            "--trigger frame cannot be combined with --wake spin or --inject-stall",
        ),
    )
    for is_invalid, message in checks:
        if is_invalid:
            raise click.UsageError(message, ctx)
    return Fieldbus(role=values.pop("fieldbus"), **values)
