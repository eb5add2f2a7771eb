"""Findings, and the exceptions that carry them to an exit code."""

from collections.abc import Iterable
from typing import ClassVar, Literal
lazy from difflib import get_close_matches

from msgspec import Struct

from partitioner.model.finding_codes import FindingCode

Severity = Literal["error", "warning", "note"]


class Finding(Struct, frozen=True):
    code: str
    severity: Severity
    message: str
    remedy: str


def _make_finding(code: FindingCode, severity: Severity, *texts: str) -> Finding:
    """Escape the surrogates in `texts`: a file name need not be UTF-8, but JSON must be."""
    message, remedy = (text.encode(errors="backslashreplace").decode() for text in texts)
    return Finding(code, severity, message, remedy)


def make_error(code: FindingCode, message: str, remedy: str) -> Finding:
    return _make_finding(code, "error", message, remedy)


def make_warning(code: FindingCode, message: str, remedy: str) -> Finding:
    return _make_finding(code, "warning", message, remedy)


def make_note(code: FindingCode, message: str, remedy: str) -> Finding:
    return _make_finding(code, "note", message, remedy)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


class Failure(Exception):
    """A command cannot continue. Library code raises a subclass; only the command line exits."""

    exit_code: ClassVar[int]

    def __init__(self, *findings: Finding) -> None:
        super().__init__("; ".join(finding.message for finding in findings))
        self.findings = findings


class CheckFailed(Failure):
    """Drift, a missed deadline or no data."""

    exit_code = 1


class Refused(Failure):
    """Bad input or a refused plan, absent hardware included."""

    exit_code = 2


class CannotRun(Failure):
    """This machine or user cannot run the command."""

    exit_code = 3


class RebootPending(Failure):
    exit_code = 4


def suggest_name(name: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return a remedy for a `name` that is not in `choices`. `otherwise` replaces a list that would be too long."""
    known = list(choices)
    nearest = get_close_matches(name[:100].lower(), known, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else otherwise or f"use one of: {', '.join(known)}"
