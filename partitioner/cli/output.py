"""Output that commands share: results go to stdout, progress and failures to stderr."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import click

from partitioner.model.codec import encode_json
from partitioner.model.finding import Finding

_COLOURS = frozendict({"error": "red", "warning": "yellow", "note": "cyan"})

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(data: object) -> None:
    click.echo(encode_json(data), nl=False)


def print_text(text: str, err: bool = False) -> None:
    """Print `text` without the trailing spaces that padding or an empty value leaves on a line."""
    click.echo("\n".join(line.rstrip(" ") for line in text.split("\n")), err=err)


def print_progress(message: str) -> None:
    # A closed terminal must not abort a change that is partly applied.
    with suppress(OSError):
        print_text(message, err=True)


def print_findings(findings: Iterable[Finding], err: bool = False) -> None:
    for finding in findings:
        indent = " " * (len(finding.severity) + 2)
        severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
        text = f"{severity}  {finding.code}  {finding.message}\nfix: {finding.remedy}"
        print_text(text.replace("\n", f"\n{indent}"), err)


def print_failure(findings: Sequence[Finding], as_json: bool) -> None:
    if as_json:
        print_json({"findings": findings})
    else:
        print_findings(findings, err=True)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
