"""The fair server of a real-time CPU, and the kernel threads that starve without it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePosixPath
from typing import override

from partitioner.model.cpus import parse_cpus
from partitioner.model.finding import make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.files import FileValue
from partitioner.resources.common.kind import CheckResult, Kind, Scope, Snapshot, evaluate_findings
from partitioner.system.host import System
from partitioner.system.runqueue import STARVATION_TIMEOUT_S, find_starved_threads, occupy_cpu


class FairServer(FileValue):
    """The key is the path of `fair_server/cpuN/runtime`."""

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        with _activate_fair_server(system, setting.key, expected):
            super().write_value(system, setting, expected)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: Snapshot) -> None:
        with _activate_fair_server(system, setting.key, snapshot[setting.key]):
            super().restore_snapshot(system, setting, expected, snapshot)


class KernelThreadProgress(Kind[str]):
    """Expects that no per-CPU kernel thread of the listed CPUs starves."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        names_by_cpu: dict[int, list[str]] = {}
        for thread in find_starved_threads(scope.system, parse_cpus(expected)):
            names_by_cpu.setdefault(min(thread.cpus), []).append(thread.name)
        remedy = (
            'stop the task that keeps that vCPU busy; if it polls by design, set `guest_idle = "cpu-pm"` '
            "(before Linux 6.12, also run stalld)"
        )
        findings = [
            make_error(
                "host-starvation",
                f"CPU {cpu} of {scope.plan.owner(cpu)} has not run {', '.join(names)} for {STARVATION_TIMEOUT_S:g} s; "
                "any host process that waits for work on that CPU hangs",
                remedy,
            )
            for cpu, names in sorted(names_by_cpu.items())
        ]
        starved = [name for names in names_by_cpu.values() for name in names]
        return evaluate_findings(starved or "none", findings, f"none on CPUs {expected}")


@contextmanager
def _activate_fair_server(system: System, path: str, new_runtime: str) -> Iterator[None]:
    """Keep the server of `path` active while `new_runtime` is written.

    `sched_fair_server_write` stops the server even if it is inactive. That underflows `running_bw` and logs a
    WARNING, unless the current runtime is 0. A server is active while its CPU has a runnable SCHED_OTHER task.
    """
    with ExitStack() as stack:
        if system.is_live and system.read_text(path) not in (None, "0", new_runtime):
            try:
                stack.enter_context(occupy_cpu(system, int(PurePosixPath(path).parent.name.removeprefix("cpu"))))
            except OSError:
                # The cpuset of this process can exclude the CPU. The WARNING is harmless unless it causes a panic.
                if system.read_int("/proc/sys/kernel/panic_on_warn"):
                    raise
        yield
