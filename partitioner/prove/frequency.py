"""Tests a fixed frequency under pulsed load, and measures the stall of a frequency change and the package power."""

import time
from collections.abc import Iterator, Sequence
from threading import Event
from typing import Literal

import numpy as np
from msgspec import Struct

from partitioner.agent.messages import LoopConfig
from partitioner.machine.cpufreq import read_steps
from partitioner.model.finding import Finding, make_error
from partitioner.model.plan import Plan
from partitioner.model.setting import Setting
from partitioner.model.units import KIB, MS, SECOND, US, format_frequency
from partitioner.prove.harness import Harness, is_tuning
from partitioner.resources.common.msr import has_msr_driver
from partitioner.resources.common.values import find_settings
from partitioner.resources.power.kinds.cpufreq import get_setting_directory, write_limits
from partitioner.resources.power.plan.frequency import BUS_KHZ
from partitioner.resources.power.settings import Policy
from partitioner.runs.arrays import Records
from partitioner.spec.types import Spec
from partitioner.system.host import System

TOLERANCE = 0.03
_POWERCAP = "/sys/class/powercap"
_TSC, _MPERF, _APERF = 0x10, 0xE7, 0xE8
# Within the L1 a chase takes a fixed number of clock cycles, so its time depends only on the frequency.
_IN_L1, _CLOCKS_PER_READ = 16 * KIB, 5
_SLICE_NS, _DWELL_NS, _STALL_PERIOD_NS = 250 * MS, 40 * MS, 100 * US


class FrequencyProof(Struct, frozen=True, kw_only=True):
    verdict: Literal["held", "not-held", "not-enforced"]
    representative: bool
    vm: str
    cpu: int
    planned_khz: int | None
    measured_khz: int | None
    """The mean while the CPU was awake, from its APERF and MPERF counters."""
    slowdown: float
    """How much longer the same work took in the slowest quarter second than in the fastest, as a fraction."""
    changes: int
    stall_ns: int | None
    package_watts: dict[str, float] | None
    """The minimum, mean and maximum of the per-second readings, summed over all packages."""
    findings: tuple[Finding, ...]


def prove_frequency(harness: Harness, spec: Spec | None, vm: str | None, duration_ns: int) -> FrequencyProof:
    plan, vm = harness.select_plan_and_vm(spec, vm, "frequency", _has_fixed_frequency)
    system, cpu, other_cpus = harness.system, min(plan.vms[vm].realtime_cpus), harness.machine.cpus - plan.isolated
    policies = _find_vm_policies(plan, vm)
    planned = min((policy.min_khz for _, policy in policies), default=None)
    sampler, toggler = _CounterSampler(system, cpu), _FrequencyToggler(system, policies)
    with harness.apply_tuning(plan, filter(is_tuning, plan.settings)):
        harness.progress(f"timing a fixed workload on CPU {cpu} under pulsed load")
        steady = harness.run_chase(
            cpu, LoopConfig(MS, MS, _IN_L1, 50_000, "sleep"), duration_ns, other_cpus, "cpu-pulsed", sampler
        )
    stall = None
    if planned and toggler.steps:
        # The policies are journalled even if they are already applied, so that they are restored after a kill.
        with harness.apply_tuning(
            plan, filter(is_tuning, plan.settings), disturbed=[setting for setting, _ in policies]
        ):
            harness.progress("timing the workload across frequency changes")
            # The work fills about 60 % of each period, so most stalls fall into it.
            reads = _STALL_PERIOD_NS * 6 // 10 * planned // 1_000_000 // _CLOCKS_PER_READ
            loop = LoopConfig(_STALL_PERIOD_NS, _STALL_PERIOD_NS, _IN_L1, reads, "sleep")
            stall = compute_stall(
                harness.run_chase(cpu, loop, min(duration_ns, 5 * SECOND), other_cpus, None, toggler),
                toggler.drop_times_ns,
            )
    slowdown = compute_slowdown(steady)
    errors = list(_check_frequency(cpu, planned, sampler.khz, slowdown))
    watts = sampler.watts
    return FrequencyProof(
        verdict="not-enforced" if planned is None else "not-held" if errors else "held",
        representative=harness.representative,
        vm=vm,
        cpu=cpu,
        planned_khz=planned,
        measured_khz=sampler.khz,
        slowdown=round(slowdown, 4),
        changes=len(toggler.drop_times_ns),
        stall_ns=stall,
        package_watts={statistic.__name__: round(float(statistic(watts)), 1) for statistic in (min, np.mean, max)}
        if watts
        else None,
        findings=(*errors, *harness.list_warnings()),
    )


def compute_slowdown(cycles: Records) -> float:
    """Return the relative difference between the slowest and fastest slice. Medians exclude single interrupts."""
    slices = (cycles["release_ns"] - cycles["release_ns"][0]) // _SLICE_NS
    parts = np.split(cycles["execution_ns"], np.flatnonzero(np.diff(slices)) + 1)
    max_length = max(map(len, parts))
    medians = [float(np.median(part)) for part in parts if 4 * len(part) >= max_length]
    return max(medians) / max(min(medians), 1) - 1


def compute_stall(cycles: Records, drop_times_ns: Sequence[int]) -> int | None:
    """Return how many nanoseconds later the worst cycle ends just after a step down than in the following interval.

    Only steps down count: the work is faster before one, so no cycle at the other frequency is mistaken for a stall.
    """
    response = cycles["wakeup_ns"] + cycles["execution_ns"]
    worst = []
    for drop in drop_times_ns:
        start, middle, end = np.searchsorted(cycles["release_ns"], [drop + _DWELL_NS * n // 2 for n in range(3)])
        if 0 < start < middle < end < len(cycles):
            worst.append((response[start - 1 : middle].max(), response[middle:end].max()))
    if len(worst) < 4:
        return None
    after, quiet = np.percentile(worst, 75, axis=0)
    return max(round(float(after - quiet)), 0)


def _find_vm_policies(plan: Plan, vm_name: str) -> list[tuple[Setting, Policy]]:
    return [(setting, policy) for setting, policy in find_settings(plan.settings, Policy) if setting.vm == vm_name]


def _has_fixed_frequency(plan: Plan, name: str) -> bool:
    policies = [policy for _, policy in _find_vm_policies(plan, name)]
    is_not_enforced = any(setting.key == f"frequency:{name}" for setting in plan.settings)
    return is_not_enforced or (bool(policies) and all(policy.min_khz == policy.max_khz for policy in policies))


def _check_frequency(cpu: int, planned: int | None, measured: int | None, slowdown: float) -> Iterator[Finding]:
    remedy = "improve the cooling, lower `frequency`, or follow the firmware checklist of `rtpart inspect`"
    if planned is None:
        message = "this machine does not enforce the frequency, so only the load's effect was measured"
        yield make_error("frequency-unavailable", message, "read the reason in the output of `rtpart plan`")
        return
    if measured is not None and abs(measured / planned - 1) > TOLERANCE:
        message = f"CPU {cpu} is set to {format_frequency(planned)}, and ran at {format_frequency(measured)}"
        yield make_error("frequency-not-held", message, remedy)
    if slowdown > TOLERANCE:
        yield make_error("frequency-not-held", f"the same work on CPU {cpu} took up to {slowdown:.0%} longer", remedy)


class _CounterSampler:
    """Reads the energy counters each second, and the CPU's cycle counters at the start and the end."""

    def __init__(self, system: System, cpu: int) -> None:
        self._system, self._cpu = system, cpu
        zones = (f"{_POWERCAP}/{name}" for name in system.list_directory(_POWERCAP) if name.startswith("intel-rapl:"))
        self._zones = [zone for zone in zones if (system.read_text(f"{zone}/name") or "").startswith("package")]
        self.khz: int | None = None
        self.watts: list[float] = []

    def __call__(self, done: Event) -> None:
        first, last = self._read_cycle_counters(), self._read_energy()
        while not done.wait(1):
            now = self._read_energy()
            if self._zones and len(last[1]) == len(now[1]) == len(self._zones):
                spent = (
                    (after - before) % (self._system.read_int(f"{zone}/max_energy_range_uj") or 2**63)
                    for zone, before, after in zip(self._zones, last[1], now[1], strict=True)
                )
                self.watts.append(sum(spent) * US / (now[0] - last[0]))
            last = now
        if first and (final := self._read_cycle_counters()):
            elapsed, ticks, nominal, actual = (after - before for before, after in zip(first, final, strict=True))
            if min(elapsed, ticks, nominal, actual) > 0:
                self.khz = round(ticks * MS / elapsed * actual / nominal)

    def _read_energy(self) -> tuple[int, list[int]]:
        """Return the time and the energy counters. An unreadable counter is omitted, and not reported as zero."""
        readings = (self._system.read_int(f"{zone}/energy_uj") for zone in self._zones)
        return time.monotonic_ns(), [reading for reading in readings if reading is not None]

    def _read_cycle_counters(self) -> tuple[int, ...] | None:
        if not has_msr_driver(self._system):
            return None
        try:
            return time.monotonic_ns(), *(self._system.read_msr(self._cpu, msr) for msr in (_TSC, _MPERF, _APERF))
        except OSError:
            return None  # the processor has no such counters


class _FrequencyToggler:
    """Alternates between the planned frequency and the next lower step."""

    def __init__(self, system: System, policies: Sequence[tuple[Setting, Policy]]) -> None:
        self._system = system
        self.drop_times_ns: list[int] = []
        self.steps: dict[str, tuple[int, int]] = {}
        for setting, policy in policies:
            directory, khz = get_setting_directory(setting), policy.min_khz
            below = [step for step in read_steps(system, directory) or (khz - BUS_KHZ,) if step < khz]
            if below and below[-1] >= (system.read_int(f"{directory}/cpuinfo_min_freq") or 0):
                self.steps[directory] = below[-1], khz

    def __call__(self, done: Event) -> None:
        down = True
        while not done.wait(_DWELL_NS / SECOND):
            if down:
                self.drop_times_ns.append(time.monotonic_ns())
            for directory, (low, high) in self.steps.items():
                khz = low if down else high
                write_limits(self._system, directory, khz, khz)
            down = not down
