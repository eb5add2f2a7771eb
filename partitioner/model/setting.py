"""The settings of a plan, and the results of an audit."""

from typing import Any, Literal

from msgspec import Struct

from partitioner.model.finding import Finding

Phase = Literal["boot", "host", "link-up", "vm-started"]
Resource = Literal[
    "kernel",
    "cpu",
    "memory",
    "cache",
    "frequency",
    "idle",
    "irq",
    "network",
    "time",
    "device",
    "vm",
    "monitor",
    "startup",
]
State = Literal["ok", "drift", "unknown", "reboot-pending", "not-enforced"]


class Setting(Struct, frozen=True):
    kind: str
    """Names the code that can snapshot, write, check and restore it."""
    key: str
    """Unique in a plan, and the same for the same parameter in every plan."""
    wanted: Any
    """Plain JSON data."""
    why: str
    resource: Resource
    phase: Phase = "host"
    required: bool = True
    """If false, the setting is advisory: it is shown, but cannot fail an apply or an audit."""
    enforced: bool = True
    """False if the machine does not support it and the spec lists it as optional."""
    vm: str | None = None
    """The VM that must be stopped before this setting may change."""


class Checked(Struct, frozen=True):
    key: str
    state: State
    wanted: Any
    found: Any
    why: str
    resource: Resource
    required: bool
    age_s: float | None = None
    """Set if `found` is a saved reading, because a new one would interrupt a real-time CPU."""

    @property
    def fails(self) -> bool:
        return self.required and self.state not in ("ok", "not-enforced")


class FirmwareLine(Struct, frozen=True, forbid_unknown_fields=True):
    setting: str
    wanted: str
    state: Literal["seen-right", "seen-wrong", "not-visible"]
    found: str | None = None


class Audit(Struct, frozen=True):
    ok: bool
    generation: int
    settings: tuple[Checked, ...]
    findings: tuple[Finding, ...]
    firmware: tuple[FirmwareLine, ...] = ()
    """Advice, which never fails an audit."""
    version: Literal[1] = 1


def format_value(value: Any) -> str:
    """Format an expected or found `value` on one line."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items() if item not in (None, {}))
    if isinstance(value, list | tuple):
        return f"[{'; '.join(map(format_value, value))}]"
    lines = ("nothing" if value is None else str(value)).splitlines() or [""]
    return lines[0] if len(lines) == 1 else f"({len(lines)} lines)"
