"""PCIe Precision Time Measurement: checked by requesting cross-timestamps, and diagnosed if they fail."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import override

from partitioner.machine import pcie
from partitioner.machine.devices import PCI
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.system.host import System
from partitioner.system.netdev import get_attribute_path
from partitioner.system.port_clocks import find_clock_device

TRIES = 100
_CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_FIRMWARE_REMEDY = "enable PTM for that port in the firmware, or move the NIC to a slot on the CPU"


class PtmKind(Kind[str]):
    """The value is the interface name. phc2sys silently falls back to PCIe reads, so its running proves nothing."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        failures = _count_failures(scope.system, expected)
        found = f"{TRIES - failures.total()} of {TRIES} cross-timestamps"
        return evaluate_findings(
            found, _diagnose_failures(scope.system, expected, failures), f"{TRIES} of {TRIES} cross-timestamps"
        )

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: str) -> Iterator[Finding]:
        """Refuse only for a missing requirement, because cross-timestamps may fail while the interface is down."""
        if setting.required and (requirement := find_missing_requirement(system, expected)):
            yield make_error("ptm-unavailable", f"{expected}: {requirement[0]}", f"{requirement[1]}; or remove `ptm`")


def _count_failures(system: System, device: str) -> Counter[str]:
    failures: Counter[str] = Counter()
    clocks, clock = system.open_clocks(), find_clock_device(system, device)
    for _ in range(TRIES):
        try:
            clocks.read_cross_timestamp(clock)
        except OSError as exception:
            failures[exception.strerror or str(exception)] += 1
    return failures


def _diagnose_failures(system: System, device: str, failures: Counter[str]) -> Iterator[Finding]:
    if not failures:
        return
    reasons = ", ".join(failures)
    if failures.total() < TRIES:
        message = f"{device}: {failures.total()} of {TRIES} cross-timestamps failed ({reasons})"
        yield make_error(
            "ptm-unreliable", message, "disable ASPM above the NIC, and update the kernel and the firmware"
        )
    else:
        unknown = f"every link has PTM, and the driver refuses ({reasons})", "use igc with Linux 5.15 or later"
        reason, remedy = find_missing_requirement(system, device) or unknown
        yield make_error("ptm-unavailable", f"{device}: {reason}", remedy)


def find_missing_requirement(system: System, device: str) -> tuple[str, str] | None:
    """Return the first requirement of PTM that `device` does not meet, and its remedy."""
    device_path = os.path.realpath(system.resolve_path(get_attribute_path(device, "device")))
    *bridges, nic = [part for part in device_path.split("/") if re.fullmatch(pcie.ADDRESS, part)] or [""]
    if pcie.is_ptm_enabled(_read_pci_config(system, nic)) is None:
        return f"the NIC {nic} has no PTM capability", "use an i226, or an i225 other than the V"
    # From the root down, since the kernel enables a device only under a port that is enabled.
    for bridge in bridges:
        config = _read_pci_config(system, bridge)
        # A switch has the capability on its upstream port alone.
        if not pcie.is_downstream_port(config) and not (enabled := pcie.is_ptm_enabled(config)):
            return (
                f"the bridge {bridge} above the NIC has {'no PTM' if enabled is None else 'PTM off'}",
                _FIRMWARE_REMEDY,
            )
    if not pcie.is_ptm_enabled(_read_pci_config(system, nic)):
        return f"the NIC {nic} has PTM off", "boot a kernel with CONFIG_PCIE_PTM"
    if not re.search(r"^flags\s*:.*\bart\b", system.read_text("/proc/cpuinfo") or "", re.MULTILINE):
        return "the CPU has no Always Running Timer (ART)", "use an Intel CPU that has one, and no hypervisor below"
    if (clocksource := system.read_text(_CLOCKSOURCE)) != "tsc":
        return (
            f"the clocksource is {clocksource}, not tsc",
            "read why the TSC was marked unstable: journalctl -k -g tsc",
        )
    return None


def _read_pci_config(system: System, address: str) -> bytes:
    return system.read_bytes(f"{PCI}/{address}/config") or b""
