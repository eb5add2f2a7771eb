"""Evaluating a run against its limits, and checking that it is complete and audited."""

from collections.abc import Iterator, Sequence

from partitioner.model.finding import Finding, has_errors, make_error, make_note, make_warning
from partitioner.model.units import format_time
from partitioner.report.importers.result import Result
from partitioner.report.types import Limits, LoopReport
from partitioner.runs.format import Results, Run


def evaluate_loops(loops: Sequence[LoopReport], limits: Limits) -> Iterator[Finding]:
    if not loops or not all(loop.cycles for loop in loops):
        yield make_error(
            "no-data", "a loop reported no cycle", "check the agent with `rtpart status`, and measure again"
        )
    if limits.missed is not None and any(loop.missed is None for loop in loops):
        message = "this tool's output has no deadline, so --max-missed cannot be checked"
        yield make_error("limit-unchecked", message, "use --max-latency, or measure with rtpart")
    if limits.wakeup_ns is not None and any(loop.cycles and loop.wakeup_ns.max is None for loop in loops):
        message = "the file states no maximum, so --max-latency cannot be checked"
        yield make_error("limit-unchecked", message, "save the output with its summary")
    for loop in loops:
        name = loop.name if len(loops) > 1 else "the loop"
        yield from _evaluate_misses(name, loop, limits.missed)
        stage, max_wakeup_ns = get_worst_stage(loop)
        if limits.wakeup_ns is not None and max_wakeup_ns > limits.wakeup_ns:
            lateness = f"{format_time(max_wakeup_ns)} late" + (f" at the {stage} stage" if stage else "")
            message = f"{name} woke {lateness}, over the limit of {format_time(limits.wakeup_ns)}"
            yield make_error(
                "latency-exceeded", message, "check the partition with `rtpart audit`, or raise --max-latency"
            )
        if loop.lost_samples:
            message = f"{loop.lost_samples:,} samples of {name} were lost; counts, means and extremes include them"
            yield make_warning(
                "samples-lost", message, "reduce the load on the housekeeping CPUs, or increase the period"
            )
    if overflows := sum(loop.overflows or 0 for loop in loops):
        message = f"{overflows:,} cycles lie beyond the histogram; they count, but their percentiles are omitted"
        yield make_note("histogram-overflow", message, "measure again with a larger histogram, if that tail matters")


def _evaluate_misses(name: str, loop: LoopReport, max_missed: int | None) -> Iterator[Finding]:
    release_count = loop.cycles + (loop.skipped or 0)
    if loop.missed:
        message = f"{name} missed {loop.missed:,} of {release_count:,} deadlines"
        if max_missed is not None and loop.missed > max_missed:
            remedy = "check the partition with `rtpart audit`, increase the period, or allow it with --max-missed"
            yield make_error("deadline-missed", message, remedy)
        else:
            remedy = "see the causes of the worst cycles; `--max-missed 0` makes any miss an error"
            yield make_warning("deadline-missed", message, remedy)
    if loop.skipped:
        message = (
            f"{name} skipped {loop.skipped:,} of {release_count:,} releases; "
            "the mean and the percentiles omit them, and so understate the latency"
        )
        yield make_warning("releases-skipped", message, "evaluate this run by its maximum and its missed deadlines")


def get_worst_stage(loop: LoopReport) -> tuple[str | None, int]:
    """Return the stage of `loop` with the highest maximum latency, and that maximum.

    No wake-up precedes its interrupt, and rtla may stop tracing before it has timed the later stages.
    """
    stages = (*loop.stages.items(), (loop.last_stage, loop.wakeup_ns))
    return max(((name, statistics.max or 0) for name, statistics in stages), key=lambda pair: pair[1])


def check_completeness(run: Run, results: Results) -> Iterator[Finding]:
    """Yield an error unless the run ended normally and its counters cover every release of every loop."""
    remedy = "measure again for the full duration"
    if run.state == "running":
        message = "the run has not ended, or was killed; the statistics end at its last checkpoint"
        yield make_error("run-incomplete", message, "wait for the run to end, or measure again")
    elif run.state != "complete":
        # The writer normally records the reason, which the report already shows.
        if not has_errors(run.findings):
            yield make_error(
                "run-void" if run.state == "void" else "run-incomplete", f"the run's state is {run.state}", remedy
            )
    elif len(results.loops) != len(run.agent.threads):
        message = f"the run has results for {len(results.loops)} of its {len(run.agent.threads)} loops"
        yield make_error("run-incomplete", message, remedy)
    # A frame-triggered loop has no fixed number of releases.
    elif not (run.agent.fieldbus and run.agent.fieldbus.trigger == "frame"):
        for index, (loop, period_ns) in enumerate(zip(results.loops, run.periods_ns, strict=True)):
            expected = max(run.duration_ns // period_ns, 1)
            release_count = loop.counters.cycles + loop.counters.skipped
            # A user's task that cycles faster than its period has more releases within the duration.
            may_exceed = run.agent.threads[index].period_ns is not None
            if loop.counters.cycles and (release_count < expected or (release_count > expected and not may_exceed)):
                message = (
                    f"loop {index} has {release_count:,} cycles and skipped releases, "
                    f"but {format_time(run.duration_ns)} at a period of {format_time(period_ns)} has {expected:,}"
                )
                yield make_error("run-incomplete", message, "restore run.json if it was edited, or measure again")


def evaluate_omissions(result: Result, limits: Limits) -> Iterator[Finding]:
    """Yield a finding for each part of its run that an imported file does not cover."""
    if result.failure:
        yield make_error("run-incomplete", result.failure, "measure again, and save the output of a complete run")
    if result.truncation:
        remedy = "save all the output of a complete run"
        if limits.wakeup_ns is None and limits.missed is None:
            yield make_warning("run-incomplete", result.truncation, remedy)
        else:
            yield make_error("run-incomplete", f"{result.truncation}, so it cannot pass a limit", remedy)
    if lines := result.unread_lines:
        number, text = lines[0]
        suffix = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
        message = f"line {number} ({text[:80]!r}){suffix} may contain results, which were not read"
        yield make_warning("lines-skipped", message, "check those lines; save each tool's output in a separate file")


def evaluate_audits(run: Run) -> Iterator[Finding]:
    for phase, audit in (("before", run.audit_before), ("after", run.audit_after)):
        if audit and not audit.ok:
            message = f"the audit {phase} the run failed: {', '.join(audit.failing[:5])}"
            yield make_error(
                "audit-failed", message, f"see audit-{phase}.json in the run directory, and run `rtpart audit`"
            )
    if run.audit_before and not run.audit_after and run.state != "running":
        yield make_error("audit-failed", "the audit after the run could not be completed", "run `rtpart audit`")
    if run.audit_before and (keys := run.audit_before.not_enforced):
        yield make_note(
            "not-enforced",
            f"not enforced: {', '.join(keys)}",
            "use a machine that supports these settings, if they matter",
        )
