"""Runs a scenario, and records how each step ended."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from threading import Event, Thread
from typing import Any, NamedTuple

from msgspec.structs import replace

from partitioner import __version__
from partitioner.images.tools import HEARTBEAT_S
from partitioner.lab.image import root as image_root
from partitioner.lab.result_writer import ResultWriter, to_utf8
from partitioner.lab.results import Check, Outcome, ScenarioResult, Verdict, Versions
from partitioner.lab.scenario import artifacts, steps
from partitioner.lab.scenario.checks import check_command, check_limits
from partitioner.lab.scenario.types import Scenario, Step
from partitioner.lab.vm import guests, session
from partitioner.lab.vm.accelerator import AcceleratorRequest
from partitioner.lab.vm.channel import Completed, Listener
from partitioner.lab.vm.host import Host
from partitioner.model.finding import CannotRun, CheckFailed, Failure, Finding, make_error
from partitioner.model.progress import Progress
from partitioner.model.units import SECOND
lazy from partitioner.report.summary import summarise_paths
lazy from partitioner.report.types import Limits, RunReport

_INTERRUPTED = make_error("interrupted", "the job ended before this step finished", "run the scenario again")
_CYCLE_COUNT = re.compile(rb": ([0-9,]+) cycles, ")
_AGAIN_S = 1
_PIPED_HEARTBEAT_S = 300  # only so that CI runners do not end a job that prints nothing for 10 minutes


class OutputHandlers(NamedTuple):
    progress: Progress
    on_out: Listener
    on_err: Listener


class StepResult(NamedTuple):
    outcome: Outcome
    done: Completed | None = None
    """None if the step did not finish."""
    run: RunReport | None = None


class Job:
    """One scenario on a dedicated lab host."""

    host: Host

    def __init__(self, scenario: Scenario, writer: ResultWriter, repeat: str, output: OutputHandlers) -> None:
        self.scenario, self._writer, self._output = scenario, writer, output
        self.reached = frozenset(step.vm for step in scenario.steps if step.vm and step.do != "fault")
        self.exit_code = 0
        self._step_count = 0
        software = scenario.software
        self.result = ScenarioResult(
            name=writer.choose_unique_name(scenario.name),
            timing="no-limits",
            repeat=to_utf8(repeat),
            versions=Versions(
                rtpart=__version__, flavour=software.flavour, image=image_root.locate_image(software).key
            ),
            steps=tuple(map(_make_skipped_outcome, scenario.steps)),
        )
        self.directory = writer.directory / self.result.name
        artifacts.save_inputs(scenario, repeat, self.directory)
        self._update_result()

    def run(self, requested_accelerator: AcceleratorRequest) -> None:
        with suppress(Failure), self.booted(requested_accelerator):
            self.run_steps()

    @contextmanager
    def booted(self, requested_accelerator: AcceleratorRequest) -> Iterator[None]:
        """Keep the host running for the block. A failure to boot is recorded and raised."""
        with ExitStack() as stack:
            self._boot_host(stack, requested_accelerator)
            try:
                yield
            except KeyboardInterrupt:
                self._collect_artifacts(interrupted=True)
                # A host that receives the interrupt saves no logs. Only a second interrupt should lose them.
                stack.close()
                raise
            self._collect_artifacts(interrupted=False)

    def run_steps(self) -> bool:
        """After the first failed step, only `get` steps still run, so that logs are collected."""
        passed = True
        for step in self.scenario.steps:
            if passed or step.do == "get":
                passed &= self.run_step(step).outcome.verdict == "passed"
            else:
                self._step_count += 1
        return passed

    def run_step(self, step: Step) -> StepResult:
        """Run and record `step`, which is the scenario's next step or an additional one after its last."""
        self._step_count += 1
        number, total = self._step_count, len(self.scenario.steps)
        title = f"step {number}" + (f" of {total}" if number <= total else "")
        label = f"{number:02}-{step.do}"
        outcome = replace(_make_skipped_outcome(step), started_s=self._writer.get_elapsed_s(), log=f"{label}.log")
        self._output.progress(f"\n{title}: {outcome.title}")
        self._update_step(replace(outcome, verdict="interrupted", findings=(_INTERRUPTED,)))
        try:
            with _report_elapsed_time(title, self._output.progress), _convert_os_error():
                result = self._execute_step(step, label, outcome)
        except KeyboardInterrupt:
            self._update_step(replace(self.result.steps[number - 1], ended_s=self._writer.get_elapsed_s()))
            raise
        except Failure as failure:
            self.exit_code = CheckFailed.exit_code
            result = StepResult(
                replace(
                    outcome,
                    verdict="failed",
                    findings=_prefix_findings(self._describe_position(title), failure.findings),
                )
            )
        else:
            remedy = f"see {to_utf8(self.directory)}/{label}.log"
            failed = [str(check) for check in result.outcome.checks if check.verdict == "failed"]
            findings = _prefix_findings(
                self._describe_position(title), [make_error("step-failed", message, remedy) for message in failed]
            )
            self.exit_code = CheckFailed.exit_code if failed else self.exit_code
            verdict: Verdict = "failed" if failed else "passed"
            result = result._replace(outcome=replace(result.outcome, verdict=verdict, findings=findings))
        result = result._replace(outcome=replace(result.outcome, ended_s=self._writer.get_elapsed_s()))
        self._update_step(result.outcome)
        return result

    def _execute_step(self, step: Step, label: str, outcome: Outcome) -> StepResult:
        counts: list[tuple[float, int]] = []
        deadline = time.monotonic() + step.within_s
        with (self.directory / f"{label}.log").open("wb", buffering=0) as log:

            def add_logging(listener: Listener) -> Listener:
                def handle_output(data: bytes) -> None:
                    log.write(data)
                    counts.extend(
                        (self._writer.get_elapsed_s(), int(n.replace(b",", b""))) for n in _CYCLE_COUNT.findall(data)
                    )
                    listener(data)

                return handle_output

            # JSON that only the lab requested would flood the job's log.
            quiet = step.do in steps.COMMANDS and step.expect.reads_findings
            listeners = (
                add_logging((lambda _: None) if quiet else self._output.on_out),
                add_logging(self._output.on_err),
            )
            context = steps.Context(self.host, self.scenario, label, *listeners, self.reached)
            while True:
                try:
                    done = steps.ACTIONS[step.do](context, step)
                except CheckFailed as failure:
                    if failure.findings[0].code not in guests.TRANSIENT_CODES or time.monotonic() >= deadline:
                        raise
                else:
                    checks = tuple(check_command(step.expect, done))
                    if all(check.verdict == "passed" for check in checks) or time.monotonic() >= deadline:
                        break
                time.sleep(_AGAIN_S)
            if step.do == "run" and done.code != 0 and step.expect.exit not in (None, done.code):
                checks = tuple(check_command(step.expect, done, steps.find_failing_line(context, step)))
        run = None
        if step.do == "measure" and (self.directory / label).is_dir():
            (run,) = summarise_paths([self.directory / label], Limits()).runs
            counts.append((self._writer.get_elapsed_s(), sum(loop.cycles for loop in run.loops)))
            outcome = replace(outcome, run=label, first_sample_s=_estimate_first_sample(run, counts))
        checks += tuple(check_limits(step.expect.limits, run.loops if run else ()))
        return StepResult(replace(outcome, exit=done.code, checks=checks), done, run)

    def _boot_host(self, stack: ExitStack, requested_accelerator: AcceleratorRequest) -> None:
        scenario = self.scenario
        boot = replace(self.result.boot, started_s=self._writer.get_elapsed_s(), log="host-console.log")
        self._update_result(boot=replace(boot, verdict="interrupted", findings=(_INTERRUPTED,)))
        try:
            with _convert_os_error():
                booting = session.boot_host(
                    scenario.spec,
                    self.directory,
                    scenario.machine_config,
                    software=scenario.software,
                    files=scenario.files,
                    disks=scenario.disks,
                    planned=scenario.planned,
                    kernel_args=scenario.kernel_args,
                    with_debian_disk=scenario.debian_disk,
                    requested_accelerator=requested_accelerator,
                    progress=self._output.progress,
                )
                self.host = stack.enter_context(booting)
        except Failure as failure:
            self.exit_code = failure.exit_code
            findings = _prefix_findings(self.result.name, failure.findings)
            self._update_result(
                boot=replace(boot, verdict="error", ended_s=self._writer.get_elapsed_s(), findings=findings)
            )
            raise
        boot = replace(boot, verdict="passed", ended_s=self._writer.get_elapsed_s())
        self._update_result(boot=boot, accelerator=self.host.hardware.accelerator)

    def _collect_artifacts(self, interrupted: bool) -> None:
        with_audit = self.result.functional == "failed" and not interrupted
        self._update_result(versions=artifacts.collect_artifacts(self.host, self.result.versions, with_audit))

    def _describe_position(self, title: str) -> str:
        return f"{self.result.name}, {title} ({self.result.steps[self._step_count - 1].title})"

    def _update_step(self, outcome: Outcome) -> None:
        outcomes = self.result.steps
        self._update_result(steps=(*outcomes[: self._step_count - 1], outcome, *outcomes[self._step_count :]))

    def _update_result(self, **changes: Any) -> None:
        result = replace(self.result, **changes)
        verdicts = [outcome.verdict for outcome in (result.boot, *result.steps)]
        functional = next((verdict for verdict in verdicts if verdict != "passed"), "passed")
        if functional == "skipped" and result.boot.verdict == "passed":
            functional = "interrupted"
        timed = any(check.kind == "timing" for outcome in result.steps for check in outcome.checks)
        self.result = replace(result, functional=functional, timing="not-judged" if timed else "no-limits")
        self._writer.write_result(self.result)


def _make_skipped_outcome(step: Step) -> Outcome:
    timing: Iterator[Check] = (check for check in check_limits(step.expect.limits, ()) if check.kind == "timing")
    return Outcome(do=step.do, title=to_utf8(steps.describe_step(step)), checks=tuple(timing))


def _estimate_first_sample(run: RunReport, counts: Sequence[tuple[float, int]]) -> float | None:
    """Return the latest possible time of the first sample: N counted cycles began at least N - 1 periods earlier."""
    assert run.conditions
    period_s, loops = min(run.conditions.periods_ns) / SECOND, len(run.loops)
    return min(
        (round(time_s - (cycles - 1) // loops * period_s, 2) for time_s, cycles in counts if cycles), default=None
    )


def _prefix_findings(position: str, findings: Sequence[Finding]) -> tuple[Finding, ...]:
    return tuple(
        replace(finding, message=to_utf8(f"{position}: {finding.message}"), remedy=to_utf8(finding.remedy))
        for finding in findings
    )


@contextmanager
def _convert_os_error() -> Iterator[None]:
    try:
        yield
    except OSError as exception:
        raise CannotRun(
            make_error(
                "os-error",
                str(exception),
                "check the permissions and free space of that path, then run the command again",
            )
        ) from None


@contextmanager
def _report_elapsed_time(title: str, progress: Progress) -> Iterator[None]:
    started, is_finished = time.monotonic(), Event()

    def report_periodically() -> None:
        while not is_finished.wait(HEARTBEAT_S if sys.stderr.isatty() else _PIPED_HEARTBEAT_S):
            progress(f"{title}: {time.monotonic() - started:.0f} s")

    Thread(target=report_periodically, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()
