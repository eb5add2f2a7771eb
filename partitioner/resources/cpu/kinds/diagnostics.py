"""The kernel's diagnostics that can occupy a real-time CPU: tracers and the lockup detector."""

import shlex
from collections.abc import Iterator
from typing import override

from partitioner.model.cpus import Cpus, format_cpus, parse_cpus, parse_mask
from partitioner.model.finding import Finding, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.resources.common.files import FileValue
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.cpu.kinds.threads import TRACER_THREADS, list_kernel_threads
from partitioner.system.host import System

_TRACING = "/sys/kernel/tracing"
_CODE: FindingCode = "foreign-task-on-rt-core"


class Tracers(Kind[str]):
    """Only observed, because changing the tracer discards the user's trace buffer."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        # The threads reveal a tracer that was started through another mount of tracefs.
        findings = list(_check_instances(scope)) or list(_check_threads(scope))
        return evaluate_findings("active" if findings else expected, findings)


class WatchdogCpus(FileValue):
    """The lockup detector's CPU list. It is absent from kernels without CONFIG_LOCKUP_DETECTOR."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        if not scope.system.exists(setting.key):
            return CheckResult("ok", "no lockup detector")
        return super().check_state(scope, setting, expected)

    @override
    def compare_value(self, scope: Scope, setting: Setting, found: str) -> CheckResult:
        """Any list without a real-time CPU is accepted, because a write interrupts every CPU in the old list."""
        return (
            super().compare_value(scope, setting, found)
            if parse_cpus(found) & scope.plan.isolated
            else CheckResult("ok", found)
        )

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> dict[str, str]:
        return super().take_snapshot(system, setting, expected) if system.exists(setting.key) else {}


def _check_instances(scope: Scope) -> Iterator[Finding]:
    system = scope.system
    for directory in (
        _TRACING,
        *(f"{_TRACING}/instances/{name}" for name in system.list_directory(f"{_TRACING}/instances")),
    ):
        tracer = system.read_text(f"{directory}/current_tracer")
        if tracer not in (None, "nop", "blk") and (cpus := _find_traced_cpus(scope, directory, tracer)):
            remedy = f"stop the program that traces, or run: echo nop > {shlex.quote(f'{directory}/current_tracer')}"
            yield make_error(_CODE, f"the {tracer} tracer delays the real-time CPUs {format_cpus(cpus)}", remedy)


def _find_traced_cpus(scope: Scope, directory: str, tracer: str | None) -> Cpus:
    system, isolated = scope.system, scope.plan.isolated
    if tracer == "hwlat":
        # It spins with interrupts disabled, which on any CPU also blocks IPIs and the real-time VMs' I/O.
        return isolated
    if tracer in ("osnoise", "timerlat"):
        cpus = system.read_text(f"{_TRACING}/osnoise/cpus")
        return isolated if cpus is None else isolated & parse_cpus(cpus)
    mask = system.read_text(f"{directory}/tracing_cpumask")
    return isolated if mask is None else isolated & parse_mask(mask)


def _check_threads(scope: Scope) -> Iterator[Finding]:
    for thread in list_kernel_threads(scope.system, scope, lambda name: name.startswith(TRACER_THREADS)):
        if (cpus := thread.cpus & scope.plan.isolated) or thread.name.startswith("hwlatd"):
            message = f"the tracer thread {thread.name} ({thread.tid}) runs on CPU {format_cpus(cpus or thread.cpus)}"
            yield make_error(_CODE, message, f"mount tracefs, then run: echo nop > {_TRACING}/current_tracer")
