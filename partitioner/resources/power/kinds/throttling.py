"""Detection of thermal and power throttling."""

from typing import override

from msgspec.structs import replace

from partitioner.machine.sysfs import CPU
from partitioner.model.cpus import parse_cpus
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.common.cached_reads import load_reading, save_reading
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.common.msr import has_msr_driver
from partitioner.system.host import System

_THERM_STATUS = 0x19C
_THROTTLE_CAUSES = frozendict(
    {0: "its temperature", 2: "the board's PROCHOT signal", 10: "a power limit", 12: "a current limit"}
)
"""By bit of IA32_THERM_STATUS."""
_REMEDY = "improve the cooling or lower `frequency`; `rtpart audit --deep` then starts a new count"


class Unthrottled(Kind[str]):
    """Expects that the listed CPUs are not throttled, and have not been since the last reading."""

    interrupts = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        system, cpus = scope.system, sorted(parse_cpus(expected))
        if not system.exists(f"{CPU}/cpu{cpus[0]}/thermal_throttle"):
            return CheckResult("ok", "this kernel shows no throttling counters")
        results = [_check_cpu(system, cpu, cpu in scope.excluded_cpus) for cpu in cpus]
        findings = [finding for cpu_findings, _ in results for finding in cpu_findings]
        summary = "; ".join(finding.message for finding in findings) or "not throttled"
        age_s = max((age_s for _, age_s in results if age_s is not None), default=None)
        return replace(evaluate_findings(summary, findings, "not throttled"), age_s=age_s)


def _check_cpu(system: System, cpu: int, use_saved_status: bool) -> tuple[list[Finding], float | None]:
    """Return the findings of `cpu`, and the age of its thermal status if that is a saved reading."""
    total_name, package_name = f"cpu{cpu}-throttling", f"cpu{cpu}-package-throttling"
    package_count = _count_events(system, cpu, "package")
    total_count = package_count + _count_events(system, cpu, "core")
    (saved_total_count, status), age_s = load_reading(system, total_name) or ((total_count, 0), None)
    saved_package_count, _ = load_reading(system, package_name) or (package_count, None)
    if not use_saved_status:
        status, age_s = _read_thermal_status(system, cpu), None
        save_reading(system, total_name, (total_count, status))
        save_reading(system, package_name, package_count)
    messages = [f"CPU {cpu} is throttled by {cause}" for bit, cause in _THROTTLE_CAUSES.items() if status >> bit & 1]
    package_events = package_count - saved_package_count
    if (core_events := total_count - saved_total_count - package_events) > 0:
        messages.append(f"CPU {cpu} was throttled {core_events} times")
    findings = [make_error("frequency-not-held", message, _REMEDY) for message in messages]
    if package_events > 0:
        # The kernel counts every short temperature spike, including those of another core's turbo.
        message = f"the package of CPU {cpu} reached a thermal or power limit {package_events} times"
        remedy = "cap the other cores with `host.frequency` or improve the cooling, then run `rtpart prove frequency`"
        findings.append(make_warning("package-throttled", message, remedy))
    return findings, age_s


def _count_events(system: System, cpu: int, level: str) -> int:
    paths = (f"{CPU}/cpu{cpu}/thermal_throttle/{level}_{event}_count" for event in ("throttle", "power_limit"))
    return sum(system.read_int(path) or 0 for path in paths)


def _read_thermal_status(system: System, cpu: int) -> int:
    """Return IA32_THERM_STATUS of `cpu`, or 0. The kernel creates `thermal_throttle` only if the MSR exists."""
    is_readable = has_msr_driver(system) and system.exists(f"{CPU}/cpu{cpu}/thermal_throttle")
    return system.read_msr(cpu, _THERM_STATUS) if is_readable else 0
