"""A report without the machine's identity and the text of load commands, for files that are shared."""

from collections import defaultdict

from msgspec.structs import replace

from partitioner.measure.request import COMMAND_LOADS, LOADS
from partitioner.model.finding import Finding
from partitioner.report.comparison import Comparison
from partitioner.report.conditions import replace_unprintable
from partitioner.report.types import RunReport

_IDENTITY_FACTS = ("machine", "host name")
_PUBLIC_LOADS = frozenset((*LOADS, *COMMAND_LOADS, "none"))


def redact_report(report: Comparison) -> Comparison:
    """Replace each private value with a numbered placeholder, so that runs which differ in one still differ."""
    placeholders: dict[str, dict[str, str]] = defaultdict(dict)
    for run in report.runs:
        for name, value in run.facts.items():
            if name in _IDENTITY_FACTS or (name == "load" and value not in _PUBLIC_LOADS):
                known = placeholders[name]
                known.setdefault(value, f"{'command' if name == 'load' else name} {len(known) + 1} (omitted)")

    def redact_fact(name: str, value: str) -> str:
        return placeholders[name].get(value, value)

    def redact_findings(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        for command, placeholder in placeholders["load"].items():
            findings = tuple(
                replace(finding, message=finding.message.replace(command, placeholder)) for finding in findings
            )
        return findings

    def redact_run(run: RunReport) -> RunReport:
        facts = {name: redact_fact(name, value) for name, value in run.facts.items()}
        conditions = run.conditions
        if conditions:
            command = conditions.load_command and redact_fact("load", replace_unprintable(conditions.load_command))
            conditions = replace(conditions, host_name=None, load_command=command)
        source = run.source and replace(run.source, conditions={})
        return replace(run, facts=facts, conditions=conditions, source=source, findings=redact_findings(run.findings))

    differing = {
        name: tuple(redact_fact(name, value) for value in values)
        for name, values in report.differing_conditions.items()
    }
    runs = tuple(map(redact_run, report.runs))
    return replace(report, runs=runs, findings=redact_findings(report.findings), differing_conditions=differing)
