"""Comparing a step's result with its expectation."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Literal

import msgspec
from msgspec.structs import replace

from partitioner.lab.results import Check
from partitioner.lab.scenario.types import Expectation
from partitioner.lab.vm.channel import Completed
from partitioner.model.finding import Finding
from partitioner.model.units import format_time
lazy from partitioner.report.types import LoopReport

_EXCERPT_LENGTH = 200
_MAX_ERRORS = 10
_ERROR_LINE = re.compile(r"^error  ([a-z0-9-]+)  (.*)", re.MULTILINE)  # the format of cli/output.py


class Limit(msgspec.Struct, frozen=True):
    what: str
    read: Callable[[LoopReport], int | None]
    kind: Literal["functional", "timing"]
    is_time: bool = False


LIMITS = {
    "min_cycles": Limit("cycles", attrgetter("cycles"), "functional"),
    "max_lost_samples": Limit("lost samples", attrgetter("lost_samples"), "functional"),
    "max_missed": Limit("missed deadlines", attrgetter("missed"), "timing"),
    "max_wakeup": Limit("latest wake-up", attrgetter("wakeup_ns.max"), "timing", True),
    "max_wakeup_p99": Limit("p99 wake-up", attrgetter("wakeup_ns.p99"), "timing", True),
    "max_execution": Limit("longest execution", attrgetter("execution_ns.max"), "timing", True),
}


class _Findings(msgspec.Struct, frozen=True):
    findings: tuple[Finding, ...]


def describe_errors(findings: Sequence[Finding]) -> str:
    return _join_errors([f"{finding.code}: {finding.message}" for finding in findings if finding.severity == "error"])


def _join_errors(errors: Sequence[str]) -> str:
    omitted_count = len(errors) - _MAX_ERRORS
    return "; ".join([*errors[:_MAX_ERRORS], *([f"and {omitted_count} more errors"] if omitted_count > 0 else [])])


def _find_errors(completed: Completed) -> str:
    """Return the error findings that an rtpart command printed, as JSON or as text."""
    try:
        return describe_errors(msgspec.json.decode(completed.out, type=_Findings).findings)
    except msgspec.DecodeError:
        return _join_errors(
            [f"{code}: {message}" for code, message in _ERROR_LINE.findall(f"{completed.out}\n{completed.err}")]
        )


def check_command(expect: Expectation, completed: Completed, failing_line: str = "") -> Iterator[Check]:
    if expect.exit is not None:
        check = _make_check("exit code", str(expect.exit), str(completed.code), completed.code == expect.exit)
        details = (failing_line, _find_errors(completed)) if check.verdict == "failed" else ()
        yield replace(check, detail="; ".join(filter(None, details)) or msgspec.UNSET)
    if expect.reads_findings:
        yield from _check_findings(expect, completed.out)
    # Joined so that no match spans the two streams.
    output = "\n".join(filter(None, (completed.out, completed.err)))
    for text in expect.output:
        yield _make_check("output", repr(text), _format_excerpt(output, output.find(text)), text in output)
    for text in expect.no_output:
        yield _make_check("output", f"no {text!r}", _format_excerpt(output, output.find(text)), text not in output)
    if pattern := expect.output_matches:
        match = re.search(pattern, output, re.MULTILINE)
        yield _make_check(
            "output", f"a match of {pattern}", _format_excerpt(output, match.start() if match else -1), bool(match)
        )


def check_limits(limits: Mapping[str, int], loops: Sequence[LoopReport]) -> Iterator[Check]:
    """Yield a check of each of `limits` against the worst of `loops`."""
    for key, bound in limits.items():
        limit, is_minimum = LIMITS[key], key.startswith("min_")
        format_value: Callable[[int], str] = format_time if limit.is_time else str
        values = [value for loop in loops if (value := limit.read(loop)) is not None]
        worst = (min if is_minimum else max)(values) if values and len(values) == len(loops) else None
        expected = f"at {'least' if is_minimum else 'most'} {format_value(bound)}"
        found = format_value(worst) if worst is not None else "too few samples" if loops else "no run"
        if limit.kind == "timing":
            yield Check(limit.what, expected, found, "not-judged", "timing")
        else:
            is_met = worst is not None and (worst >= bound if is_minimum else worst <= bound)
            yield _make_check(limit.what, expected, found, is_met)


def _check_findings(expect: Expectation, out: str) -> Iterator[Check]:
    try:
        codes = dict.fromkeys(finding.code for finding in msgspec.json.decode(out, type=_Findings).findings)
    except msgspec.DecodeError:
        yield _make_check("output", "a JSON object with findings", _format_excerpt(out, -1), False)
        return
    found = ", ".join(codes) or "none"
    yield from (_make_check("findings", code, found, code in codes) for code in expect.finding)
    yield from (_make_check("findings", f"no {code}", found, code not in codes) for code in expect.no_finding)


def _make_check(what: str, expected: str, found: str, is_met: bool) -> Check:
    return Check(what, expected, found, "passed" if is_met else "failed")


def _format_excerpt(text: str, offset: int) -> str:
    """Return the line of `text` at `offset`, or the end of `text` if `offset` is -1."""
    if offset >= 0:
        start = max(text.rfind("\n", 0, offset) + 1, offset - _EXCERPT_LENGTH // 2)
        return repr(text[start : start + _EXCERPT_LENGTH].partition("\n")[0])
    end = text.strip()
    return ("..." if len(end) > _EXCERPT_LENGTH else "") + repr(end[-_EXCERPT_LENGTH:]) if end else "nothing"
