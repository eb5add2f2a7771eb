"""The conditions of a run as flat text, so that any two runs can be compared."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from partitioner.machine.facts import Processor
from partitioner.model.cpus import format_cpus
from partitioner.model.identity import remove_identity
from partitioner.model.setting import Audit, format_value
from partitioner.model.units import format_size, format_time
from partitioner.report.importers.result import Source
from partitioner.runs.format import Audited, Run, read_document, read_inventory
lazy from partitioner.report.importers.text import normalise_options

_FORMAT_FACTS = ("measures", "threads", "resolution", "representative")
Facts = dict[str, str]


class _Machine(Struct, frozen=True):
    identity: str | None = None
    processor: Processor = Processor()


def replace_unprintable(text: str) -> str:
    """Replace the unprintable characters of `text`, which could control a terminal and are invalid in XML."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else "\ufffd" for character in text)
    )


def _read_optional_document[T: Struct](directory: Path, name: str, document_type: type[T]) -> T | None:
    return read_document(directory / name, document_type) if (directory / name).is_file() else None


def collect_run_facts(directory: Path, run: Run) -> Facts:
    machine = _read_optional_document(directory, "machine.json", _Machine) or _Machine()
    inventory = read_inventory(directory, run)
    agent, loop = run.agent, run.loop
    audits = f"{_format_verdict(run.audit_before)} before, {_format_verdict(run.audit_after)} after"
    user_tasks = [
        f"period {format_time(thread.period_ns)}, deadline {format_time(thread.deadline_ns or thread.period_ns)}"
        for thread in agent.threads
        if thread.period_ns
    ]
    facts = {
        "tool": run.tool,
        "measures": "wake-up latency",
        "state": "unfinished" if run.state == "running" else run.state,
        "placement": f"VM {run.vm}" if run.vm else "bare metal",
        "threads": len(agent.threads),
        "host CPUs": format_cpus(run.host_cpus),
        "duration": format_time(run.duration_ns),
        **{
            name.removesuffix("_ns").removesuffix("_bytes").replace("_", " "): _format_loop_parameter(name, value)
            for name, value in msgspec.structs.asdict(loop).items()
        },
        "own loops": "; ".join(user_tasks) or None,
        "injected stall": format_time(run.stall_ns) if run.stall_ns else "none",
        "warm-up": format_time(run.warm_up_ns) if run.warm_up_ns else None,
        "load": run.load_command or run.load or "none",
        "hardware counters": any(thread.pmu for thread in agent.threads) or None,
        "agent binary": agent.binary,
        "fieldbus": run.fieldbus or "not tested",
        "traced": run.intrusive,
        "representative": run.representative,
        "machine": machine.identity,
        "processor": machine.processor.brand,
        "microcode": machine.processor.microcode,
        "host kernel": run.host_kernel,
        "host clocksource": run.host_clocksource,
        "kernel": agent.kernel,
        "PREEMPT_RT": agent.preempt_rt,
        "clocksource": agent.clocksource,
        "isolated CPUs": agent.isolated or "none",
        "nohz_full CPUs": agent.nohz_full or "none",
        "priority": ", ".join(sorted({str(thread.priority) for thread in agent.threads})),
        "plan": f"{inventory.plan_name} {inventory.plan_hash}" if inventory else "none",
        "audit": audits if run.audit_before else "none",
    }
    versions = {**inventory.platform, **inventory.tools} if inventory else {}
    facts |= {name: value for name, value in versions.items() if name not in facts}
    factors = run.trial.factors if run.trial else {}
    # The experiment's placement is more specific: it distinguishes a partitioned VM from an unpartitioned one.
    facts |= {name.replace("_", " "): value for name, value in factors.items() if name == "placement"}
    facts |= {name: value for name, value in factors.items() if name.replace("_", " ") not in facts}
    return _format_facts(facts)


def collect_source_facts(source: Source, thread_count: int) -> Facts:
    facts = {
        "tool": " ".join(filter(None, (source.tool, source.version))),
        "measures": source.measures,
        "threads": thread_count,
        "period": source.period_ns and format_time(source.period_ns),
        "resolution": format_time(source.resolution_ns),
        "representative": source.representative,
        "kernel": source.kernel,
        "PREEMPT_RT": source.preempt_rt,
        "options": normalise_options(source.command or "") or None,
    }
    # An export's conditions replace those of the format, but not the facts that the importer determines.
    return _format_facts(
        facts | {name: value for name, value in source.conditions.items() if name not in _FORMAT_FACTS}
    )


def read_audited_settings(directory: Path) -> Facts:
    """Return each setting's expected value, with its state if it was not applied when the run started."""
    audit = _read_optional_document(directory, "audit-before.json", Audit)
    return _format_facts(
        {
            setting.key: remove_identity(format_value(setting.wanted))
            + ("" if setting.state == "ok" else f" ({setting.state})")
            for setting in (audit.settings if audit else ())
        }
    )


def _format_verdict(audit: Audited | None) -> str:
    return "none" if audit is None else "passed" if audit.ok else "FAILED"


def _format_loop_parameter(name: str, value: object) -> object:
    if isinstance(value, int) and name.endswith(("_ns", "_bytes")):
        return format_time(value) if name.endswith("_ns") else format_size(value)
    return value


def _format_facts(facts: Mapping[str, object]) -> Facts:
    def format_fact(value: object) -> str:
        return ("yes" if value else "no") if isinstance(value, bool) else replace_unprintable(str(value))

    return {replace_unprintable(name): format_fact(value) for name, value in facts.items() if value is not None}
