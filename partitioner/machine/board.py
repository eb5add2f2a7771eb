"""The firmware settings and board properties that are visible to Linux."""

import re

from partitioner.machine import pcie
from partitioner.machine.facts import Board, Link, Processor
from partitioner.machine.intel_models import has_cpu_root_ports
from partitioner.machine.sysfs import CPU, NET
from partitioner.system.host import System

_SMBIOS = "/sys/firmware/dmi/entries"
# A client chipset has its root ports from device 0x1A. Those of Xeon D, Atom P and recent Xeon SP start at device 8
# of bus 0, where no processor has a root port.
_FIRST_CHIPSET_PORT, _FIRST_CHIPSET_PORT_ON_BUS_0 = 0x1A, 0x08
_CHANNEL = re.compile(r".*(?:CHANNEL[ _]?[A-Z0-9]|DIMM[ _]?[A-Z](?=[0-9]))")


def read_board(system: System, processor: Processor, cpu: int) -> Board:
    links = {name: _read_link(system, processor, name) for name in system.list_directory(NET)}
    idle_states, idle_overrides = _read_idle_states(system, cpu)
    return Board(
        idle_states=idle_states,
        idle_overrides=idle_overrides,
        links={name: link for name, link in links.items() if link != Link()},
        memory_channels=_read_channels(system),
    )


def _read_idle_states(system: System, cpu: int) -> tuple[dict[str, int] | None, dict[str, bool]]:
    """Return `Board.idle_states` and `Board.idle_overrides`."""
    directory = f"{CPU}/cpu{cpu}/cpuidle"
    if not (numbers := system.list_numbered(directory, "state")):
        return {} if system.read_text(f"{CPU}/cpuidle/current_driver") == "none" else None, {}
    latencies, overrides = {}, {}
    for number in numbers:
        state = f"{directory}/state{number}"
        if (name := system.read_text(f"{state}/name") or str(number)) in ("POLL", "C0"):
            continue
        # intel_idle also lists the states that the firmware does not offer, and disables them by default.
        is_enabled_by_default = system.read_text(f"{state}/default_status") != "disabled"
        is_enabled = {"0": True, "1": False}.get(system.read_text(f"{state}/disable") or "", is_enabled_by_default)
        if is_enabled:
            latencies[name] = system.read_int(f"{state}/latency") or 0
        if is_enabled != is_enabled_by_default:
            overrides[name] = is_enabled
    return latencies, overrides


def _read_link(system: System, processor: Processor, name: str) -> Link:
    port = f"{NET}/{name}"
    hops = re.findall(pcie.ADDRESS, path := system.read_link(port) or "")
    if not hops or "/usb" in path:
        return Link()
    attached = None
    if len(hops) > 1 and has_cpu_root_ports(processor):
        _, bus, device = hops[0].partition(".")[0].split(":")
        attached = int(device, 16) < (_FIRST_CHIPSET_PORT_ON_BUS_0 if bus == "00" else _FIRST_CHIPSET_PORT)
    config = system.read_bytes(f"{port}/device/config") or b""
    if (aspm := pcie.is_aspm_enabled(config)) is None:
        states = [system.read_text(f"{port}/device/link/{state}_aspm") for state in ("l0s", "l1")]
        aspm = "1" in states if any(states) else None
    # Linux enables PTM in a device only if every upstream port supports it.
    return Link(attached, aspm, bool(pcie.is_ptm_enabled(config)) if len(config) > 256 else None)


def _read_channels(system: System) -> dict[str, bool] | None:
    """Return whether each memory channel is populated. SMBIOS names a slot's channel only in free text."""
    slots = []
    for number in system.list_numbered(_SMBIOS, "17-"):
        entry = system.read_bytes(f"{_SMBIOS}/17-{number}/raw") or b""
        if len(entry) < 0x12:
            return None
        strings = dict(enumerate(entry[entry[1] :].decode(errors="replace").upper().split("\0"), start=1))
        slot, bank = strings.get(entry[0x10], ""), strings.get(entry[0x11], "")
        channel = _CHANNEL.match(slot) or _CHANNEL.match(bank)
        slots.append((channel[0] if channel else None, entry[0x0C:0x0E] != b"\0\0"))
    if not slots or not all(channel for channel, _ in slots):
        return None
    return {name: (name, True) in slots for name, _ in slots if name}
