"""Intel's TCC Mode as a checklist, and the observed state of each line."""

from collections.abc import Iterator

from partitioner.machine.facts import Board, Machine
from partitioner.machine.tcc import Family, find_family
from partitioner.model.setting import FirmwareLine

_ATOM: set[Family] = {"Atom x6000E", "Atom x7000"}
_CORE: set[Family] = {"Core 11th", "Xeon W-11000E", "Core 12th and later"}
_SCALING: set[Family] = {"Core 12th and later", "Atom x7000"}
_BOOSTING = "for frequencies above base"
_INVISIBLE_SETTINGS: tuple[tuple[str, str, set[Family] | None], ...] = (
    ("Legacy IO Low Latency", "on", None),
    ("Multi-VC", "on where offered", None),
    ("Energy Efficient Turbo", f"off {_BOOSTING}", _SCALING),
    ("HWP Autonomous EPP Grouping", f"off {_BOOSTING}", _SCALING),
    ("D3Cold, S0 idle, DMI link ASPM", "off", _CORE | _ATOM),
    ("PCIe clock gating", "off", _CORE),
    ("GPU RC6", "off", _CORE | _ATOM),
    ("SA GV, memory power-down, page-close idle timeout", "off", _CORE | _ATOM),
    ("GT CLOS, IO Fabric Low Latency", "on", _CORE | _ATOM),
    ("PCH TSN Multi-VC", "on for an integrated MAC", _CORE | _ATOM),
    ("WRC", "on", {"Core 11th"}),
    ("OPIO Recentering", "off", {"Core 11th"}),
    ("MWAIT, DRAM RAPL, APD, PPD, Rlink ASPM", "off", {"Xeon D"}),
    ("Page policy", "adaptive", {"Xeon D"}),
    ("CKE throttling", "manual", {"Xeon D"}),
)
Observation = tuple[bool, str] | None
"""Whether the setting has the expected value, and the observed value. None if it is not visible."""


def build_firmware_checklist(machine: Machine) -> tuple[FirmwareLine, ...]:
    """Return the checklist of `machine`. A processor outside the TCC families gets only the general lines."""
    family = find_family(machine.processor)
    lines = []
    for setting, expected, observation in _list_observations(machine, family):
        # In a virtual machine these values come from the hypervisor.
        if observation is None or machine.virtual:
            lines.append(FirmwareLine(setting, expected, "not-visible"))
        else:
            lines.append(
                FirmwareLine(setting, expected, "seen-right" if observation[0] else "seen-wrong", observation[1])
            )
    invisible = (row for row in _INVISIBLE_SETTINGS if family and (row[2] is None or family in row[2]))
    return (*lines, *(FirmwareLine(setting, expected, "not-visible") for setting, expected, _ in invisible))


def _list_observations(machine: Machine, family: Family | None) -> Iterator[tuple[str, str, Observation]]:
    board = machine.board
    yield "C-states", "off", _check_idle_states(board)
    if family not in _ATOM:
        yield "Hyper-Threading (SMT)", "off", _check_switch(any(len(core.cpus) > 1 for core in machine.cores), False)
    aspm = {name: link.aspm for name, link in board.links.items()}
    yield "PCIe ASPM and L1 substates", "off", _check_ports(aspm, False, "on for", "off")
    ptm = {name: link.ptm for name, link in board.links.items()}
    yield "PCIe PTM", "on", _check_ports(ptm, True, "on for", "on for no network port")
    if family:
        scales = family in _SCALING
        yield "Speed Shift (HWP)", "on" if scales else "off", _check_switch(machine.processor.has("hwp"), scales)
        yield "SpeedStep", "on" if scales else "off", _check_switch(machine.processor.has("est"), scales)
    if family is None or family in _SCALING:
        yield "Turbo", f"on {_BOOSTING}", _check_switch(machine.frequencies.turbo, True)
    yield "Memory channels", "all filled", _check_channels(board.memory_channels)
    if family not in _ATOM:
        slots = {name: link.cpu_attached for name, link in board.links.items()}
        yield "NIC slot", "CPU-attached", _check_ports(slots, True, "CPU-attached:", "all are behind the chipset")


def _check_switch(found: bool | None, expected: bool) -> Observation:
    return None if found is None else (found == expected, "on" if found else "off")


def _check_idle_states(board: Board) -> Observation:
    states, overrides = board.idle_states or {}, board.idle_overrides
    if not states and not overrides:
        return None  # without an idle driver nothing lists them
    names = dict.fromkeys((*sorted(states, key=states.__getitem__), *overrides))
    deep = [name for name in names if not name.endswith(("C1", "C1E", "C1_ACPI"))]
    if offered := [name for name in deep if not overrides.get(name)]:
        return False, f"on: {', '.join(offered)}"
    return True, f"off in the firmware, but enabled in sysfs: {', '.join(deep)}" if deep else "none deeper than C1"


def _check_ports(found: dict[str, bool | None], expected: bool, present_text: str, absent_text: str) -> Observation:
    """If `expected` is true, one port must have the feature. Otherwise no port may have it."""
    if matching_ports := sorted(name for name, value in found.items() if value):
        return expected, f"{present_text} {', '.join(matching_ports)}"
    return (not expected, absent_text) if False in found.values() else None


def _check_channels(channels: dict[str, bool] | None) -> Observation:
    if not channels:
        return None
    return all(channels.values()), f"{sum(channels.values())} of {len(channels)} filled"
