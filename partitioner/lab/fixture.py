"""The object behind the pytest fixture `rtpart_host`. Each call is a scenario step, and writes the same artifacts."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from partitioner.lab import doctor
from partitioner.lab.result_writer import ResultWriter, compute_cache_key, open_results_directory
from partitioner.lab.results import Outcome
from partitioner.lab.runner import Job, OutputHandlers, StepResult
from partitioner.lab.scenario.checks import describe_errors
from partitioner.lab.scenario.load import read_step
from partitioner.lab.scenario.types import STEP_TIMEOUT_S, Scenario, Step
from partitioner.lab.vm import guests
from partitioner.lab.vm.accelerator import AcceleratorRequest
from partitioner.lab.vm.channel import Completed
from partitioner.model.finding import CheckFailed, Refused, make_error, suggest_name
from partitioner.model.setting import Audit
from partitioner.system.host import System
from partitioner.system.notation import to_plain_data
lazy from partitioner.report.types import RunReport

# pytest then reports a failure at the calling line of the user's test.
__tracebackhide__ = True


class TimingNotJudgedWarning(UserWarning):
    """Warns of a timing limit in a test. A lab host's timing is not representative, so it is not evaluated."""


class PartitionedHost:
    """A step raises CheckFailed if its expectation is not met, and Refused if its arguments are invalid."""

    def __init__(self, job: Job, module: Path) -> None:
        self._job, self._module = job, module
        self.evidence = job.directory
        # The pytest plugin appends these two lists to the test report, and then clears them.
        self.failed_audits: list[str] = []
        self.unjudged_limits = [limit for outcome in job.result.steps for limit in _list_unjudged_limits(outcome)]

    def step(self, do: str, **keys: Any) -> Completed:
        """Run the scenario step `do`, with the same `keys` as in a scenario file."""
        completed = self._run_step(do, **keys).done
        assert completed
        return completed

    def run(self, command: str, vm: str | None = None, **keys: Any) -> Completed:
        """Run a shell command on the host, or in the guest `vm`. It must succeed, unless `exit` expects otherwise."""
        return self.step("run", command=command, vm=vm, **keys)

    def put(self, path: str, data: bytes, vm: str | None = None, mode: int = 0o644) -> None:
        if vm is None:
            self._job.host.put(path, data, mode)
        else:
            guests.put_file(self._job.host, self._require_vm(vm), path, data, mode, STEP_TIMEOUT_S)

    def get(self, path: str, vm: str | None = None) -> bytes:
        return (
            self._job.host.get(path)
            if vm is None
            else guests.get_file(self._job.host, self._require_vm(vm), path, STEP_TIMEOUT_S)
        )

    def audit(self) -> Audit:
        """Return the audit, whether it passes or fails."""
        outcome, completed, _ = self._run_step("audit", args=["--json"], exit="any")
        assert completed
        try:
            audit = msgspec.json.decode(completed.out, type=Audit)
        except msgspec.DecodeError:
            message = f"there was no audit: {completed.out}{completed.err}"
            raise CheckFailed(make_error("step-failed", message, f"see {self.evidence}")) from None
        if not audit.ok:
            self.failed_audits.append(f"the audit failed: {describe_errors(audit.findings)}{self._format_log(outcome)}")
        return audit

    def measure(self, *args: str, **keys: Any) -> RunReport:
        """Run `rtpart measure` with the options `args`, and return its run."""
        result = self._run_step("measure", args=list(args), **keys)
        if result.run is None:
            raise CheckFailed(make_error("no-data", "the measurement left no run", f"see {self.evidence}"))
        return result.run

    def fault(self, kind: str, **keys: Any) -> None:
        self.step("fault", kind=kind, **keys)

    def reboot(self, cut_power: bool = False) -> None:
        """Reboot the host, and return when its VMs run again."""
        self.step("cut-power" if cut_power else "reboot")
        self.step("up")

    def _run_step(self, do: str, **keys: Any) -> StepResult:
        data = {key: value for key, value in to_plain_data(keys).items() if value is not None}
        result = self._job.run_step(read_step({"do": do, **data}, self._job.scenario, self._module))
        if result.outcome.findings:
            *findings, last = result.outcome.findings
            raise CheckFailed(*findings, replace(last, message=last.message + self._format_log(result.outcome)))
        for limit in _list_unjudged_limits(result.outcome):
            self.unjudged_limits.append(limit)
            warnings.warn(limit, TimingNotJudgedWarning, stacklevel=3)
        return result

    def _format_log(self, outcome: Outcome) -> str:
        return f" (log: {self.evidence}/{outcome.log})"

    def _require_vm(self, vm: str) -> str:
        if vm not in (vms := self._job.scenario.loaded_spec.vms):
            raise Refused(make_error("vm-unknown", f"the spec has no VM {vm}", suggest_name(vm, vms)))
        return vm


def _list_unjudged_limits(outcome: Outcome) -> list[str]:
    unjudged = (check for check in outcome.checks if check.verdict == "not-judged")
    return [f"not judged, because the lab's timing is not representative: {check}" for check in unjudged]


def get_setup_steps(scenario: Scenario) -> tuple[Step, ...]:
    """Return the steps before the first `down` or `undo`, followed by `apply` and `up` if they are missing."""
    steps = tuple(takewhile(lambda step: step.do not in ("down", "undo"), scenario.steps))
    return steps + tuple(Step(do) for do in ("apply", "up") if do not in {step.do for step in steps})


@contextmanager
def open_partitioned_host(
    scenario: Scenario, module: Path, out: Path, requested_accelerator: AcceleratorRequest, repeat: str
) -> Iterator[PartitionedHost]:
    """Boot and partition a host for `scenario`. Paths in steps are relative to the directory of `module`."""
    doctor.require_accelerator(System(), requested_accelerator)
    with open_results_directory(module.stem, None, out) as directory:
        writer = ResultWriter(directory, compute_cache_key([scenario]), time.monotonic())
        job = Job(
            replace(scenario, steps=get_setup_steps(scenario)),
            writer,
            repeat,
            OutputHandlers(print, _print_output, _print_output),
        )
        job.reached = frozenset(name for name, vm in scenario.loaded_spec.vms.items() if not vm.hardware.windows)
        with job.booted(requested_accelerator):
            if job.run_steps():
                yield PartitionedHost(job, module)
                return
        raise CheckFailed(*writer.results.findings)


def _print_output(data: bytes) -> None:
    sys.stdout.write(data.decode(errors="replace"))
