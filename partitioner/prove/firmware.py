"""Measures firmware latency with the hardware latency tracer and the SMI count."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from partitioner.enforce.transaction import apply_temporarily
from partitioner.machine.cpufreq import UNCORE
from partitioner.machine.firmware import build_firmware_checklist
from partitioner.measure.causes.counters import count_smis
from partitioner.model.finding import CannotRun, CheckFailed, Finding, Refused, make_error, make_warning
from partitioner.model.plan import HostPlan, Plan
from partitioner.model.setting import FirmwareLine, Setting
from partitioner.model.units import MS, SECOND, US, format_time
from partitioner.prove.harness import INTERRUPTED, Harness
from partitioner.resources.common.settings import FILE, MSR_DRIVER
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.power.plan.frequency import plan_base_frequencies
from partitioner.resources.power.settings import UncoreLimits
from partitioner.system.host import System
from partitioner.system.threads import list_all_threads

TRACING = "/sys/kernel/tracing"
WIDTH_NS, WINDOW_NS = 100 * MS, 200 * MS
_GAP = re.compile(r"\[(\d+)\].*inner/outer\(us\): *(\d+)/(\d+)(.*)")
_NMIS = re.compile(r" count:(\d+) nmi-total:(\d+) nmi-count:(\d+)")
_NMI_WATCHDOG = "/proc/sys/kernel/nmi_watchdog"


class FirmwareProof(Struct, frozen=True, kw_only=True):
    verdict: Literal["qualified", "not-qualified"]
    representative: bool
    duration_ns: int
    limit_ns: int
    gaps: int
    """The number of windows with a gap above the limit."""
    longest_gap_ns: dict[int, int]
    """By CPU, for those with a gap."""
    smis: int | None
    firmware: tuple[FirmwareLine, ...]
    findings: tuple[Finding, ...]


def prove_firmware(harness: Harness, duration_ns: int, limit_ns: int) -> FirmwareProof:
    """Run the tracer for `duration_ns`. It spins on each CPU in turn with interrupts disabled, and records gaps."""
    system, machine = harness.system, harness.machine
    _require_free_tracer(system)
    # Each CPU gets a window, and the first and the last window may be incomplete.
    if duration_ns < (min_duration_ns := (len(machine.cpus) + 2) * WINDOW_NS) or limit_ns < US:
        remedy = f"set --duration to {format_time(min_duration_ns)} or more, and --limit to 1us or more"
        raise Refused(
            make_error(
                "measure-invalid",
                f"--duration {format_time(duration_ns)} or --limit {format_time(limit_ns)} is too small for the tracer",
                remedy,
            )
        )
    limit_ns -= limit_ns % US
    files = {
        "hwlat_detector/width": WIDTH_NS // US,
        "hwlat_detector/window": WINDOW_NS // US,
        "tracing_thresh": limit_ns // US,
        "tracing_on": 1,
        "current_tracer": "hwlat",
    }
    reason = "the hardware latency tracer needs it"
    settings = list(_plan_quiet_kernel(harness))
    settings += (
        make_scalar_setting(FILE, f"{TRACING}/{name}", str(value), reason, "kernel") for name, value in files.items()
    )
    # In a VM the SMI count is emulated.
    has_smi_count = machine.processor.vendor == "GenuineIntel" and not machine.virtual
    if has_smi_count:
        settings.insert(
            0, make_scalar_setting(MSR_DRIVER, "msr-driver", "loaded", "for the SMI count", "kernel", required=False)
        )
    plan = Plan(name="", findings=(), host=HostPlan(machine.cpus), kernel_args=(), vms={}, settings=tuple(settings))
    with apply_temporarily(system, plan, lambda _: False):
        harness.progress(f"watching for gaps of more than {format_time(limit_ns)}, for {format_time(duration_ns)}")
        before = count_smis(system, min(machine.cpus)) if has_smi_count else None
        if harness.interrupt.wait(duration_ns / SECOND):
            raise CheckFailed(INTERRUPTED)
        after = None if before is None else count_smis(system, min(machine.cpus))
        _require_coverage(system)
        if not (trace := system.read_text(f"{TRACING}/trace")):
            raise CheckFailed(
                make_error("no-data", f"cannot read {TRACING}/trace", "read the kernel log (journalctl -k)")
            )
    smis = None if before is None or after is None else (after - before) % 2**32
    gaps, nmi_gaps = [], []
    for cpu, inner_us, outer_us, details in _GAP.findall(trace):
        gap_ns = max(int(inner_us), int(outer_us)) * US
        if _is_caused_by_nmi(gap_ns, details, limit_ns, smis):
            nmi_gaps.append(gap_ns)
        else:
            gaps.append((int(cpu), gap_ns))
    return FirmwareProof(
        verdict="not-qualified" if gaps else "qualified",
        representative=harness.representative,
        duration_ns=duration_ns,
        limit_ns=limit_ns,
        gaps=len(gaps),
        longest_gap_ns=dict(sorted(gaps)),
        smis=smis,
        firmware=build_firmware_checklist(machine),
        findings=(
            *_make_firmware_findings([gap for _, gap in gaps], limit_ns, smis),
            *_make_nmi_findings(nmi_gaps),
            *harness.list_warnings(),
        ),
    )


def _plan_quiet_kernel(harness: Harness) -> Iterator[Setting]:
    """Yield advisory settings that remove the gaps which Linux itself causes: frequency changes and watchdog NMIs."""
    yield from plan_base_frequencies(harness.machine)
    for name in harness.machine.frequencies.uncores:
        if uncore_khz := harness.system.read_int(f"{UNCORE}/{name}/max_freq_khz"):
            limits, reason = UncoreLimits(uncore_khz, uncore_khz), "a frequency change stalls the package"
            yield make_setting(limits, f"uncore:{name}", reason, "frequency", required=False)
    if harness.system.read_text(_NMI_WATCHDOG) == "1":
        yield make_scalar_setting(
            FILE, _NMI_WATCHDOG, "0", "the tracer counts an NMI as a gap", "kernel", required=False
        )


def _is_caused_by_nmi(gap_ns: int, details: str, limit_ns: int, smi_count: int | None) -> bool:
    """Return whether NMIs explain every gap of the window whose trace line ends in `details`.

    `nmi-total` is a sum over the whole window, so subtracting it alone could hide an unrelated SMI.
    """
    if not (match := _NMIS.search(details)):
        return False
    gap_count, nmi_total_ns, nmi_count = int(match[1]), int(match[2]) * US, int(match[3])
    if gap_count > nmi_count or gap_ns - nmi_total_ns > limit_ns:
        return False
    return smi_count == 0 or (nmi_count == 1 and nmi_total_ns >= limit_ns)


def _make_nmi_findings(gaps_ns: list[int]) -> Iterator[Finding]:
    if gaps_ns:
        message = f"NMIs caused {len(gaps_ns)} gaps of up to {format_time(max(gaps_ns))}, which delay a loop too"
        yield make_warning(
            "nmi-latency", message, "stop any profiler, and compare the NMI and PMI rows of /proc/interrupts"
        )


def _require_free_tracer(system: System) -> None:
    if "hwlat" not in (system.read_text(f"{TRACING}/available_tracers") or "").split():
        remedy = f"boot a kernel with CONFIG_HWLAT_TRACER, such as linux-image-rt-amd64, and mount tracefs on {TRACING}"
        raise CannotRun(make_error("kernel-feature-missing", "the hardware latency tracer is not available", remedy))
    # A change of tracer empties the buffer.
    if system.read_text(f"{TRACING}/current_tracer") != "nop" or system.read_text(f"{TRACING}/set_event"):
        raise CannotRun(make_error("busy", "another program is tracing this kernel", "wait until that trace has ended"))


def _require_coverage(system: System) -> None:
    """Raise CheckFailed unless the tracer ran on every CPU, since an empty trace is otherwise meaningless."""
    mode = f"{TRACING}/hwlat_detector/mode"
    if not any(thread.kernel and thread.name.startswith("hwlatd") for thread in list_all_threads(system)):
        raise CheckFailed(
            make_error("no-data", "the tracer's thread did not run", "read the kernel log (journalctl -k)")
        )
    if "[none]" in (system.read_text(mode) or ""):
        raise CheckFailed(make_error("no-data", "the tracer did not visit every CPU", f"echo round-robin > {mode}"))


def _make_firmware_findings(gaps: list[int], limit_ns: int, smis: int | None) -> Iterator[Finding]:
    remedy = "enable TCC Mode, disable legacy USB emulation, or ask the vendor for a firmware without SMIs"
    if gaps:
        message = f"the processor stalled for up to {format_time(max(gaps))}, and the limit is {format_time(limit_ns)}"
        yield make_error("firmware-latency", message, remedy)
    if smis:
        message = f"{smis} SMIs occurred, each of which stops every core; the tracer samples half of the time"
        yield make_warning("firmware-smi", message, remedy)
