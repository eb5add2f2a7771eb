"""The format of run directories, and reading one. schemas/run.json is generated from these types."""

import hashlib
import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from partitioner.agent.messages import Count, Counters, Extent, Hello, LoopConfig
from partitioner.model.finding import Finding, Refused, make_error
from partitioner.model.inventory import Inventory
from partitioner.model.ptp import Clock
from partitioner.runs.fieldbus import BusResult
from partitioner.runs.histogram import Histogram
from partitioner.system.inputs import read_stored

MANIFEST = "run.json"
RESULTS = "results.json"
INVENTORY_FILE = "box.json"
CONDITIONS = "conditions.json"
# An experiment's directory: its manifest, the accepted runs, and the other attempts.
EXPERIMENT, RUNS, ATTEMPTS = "experiment.json", "runs", "attempts"
# Every file that a writer lists in the manifest. A finished run must not contain one without its checksum.
_RUN_FILE = re.compile(
    r"(results|conditions|box|machine|plan|audit-before|audit-after)\.json|((series|samples|pmu)-\d+|frequency)\.npy"
)
_RESTORE_REMEDY = "copy the complete directory again from its source"

Placement = Literal["vm", "bare-metal"]
State = Literal["running", "complete", "incomplete", "void"]


class Stored(Struct, frozen=True):
    bytes: Count
    sha256: str


class LoadProof(Struct, frozen=True):
    """The CPU time that a load used on one machine, from just before the first cycle to just after the last."""

    where: str
    cpu_ns: Count
    elapsed_ns: Count
    bytes: Count | None = None
    """Written to disk, or sent."""
    reboots: Count | None = None


class Audited(Struct, frozen=True):
    """The summary of an audit. The complete audit is stored beside the manifest."""

    ok: bool
    generation: int
    failing: tuple[str, ...]
    not_enforced: tuple[str, ...]
    clocks: dict[str, Clock] = {}


class Trial(Struct, frozen=True, kw_only=True):
    """A run's position in an experiment. Runs with the same `experiment` and `arm` are repeats."""

    experiment: str
    arm: str
    """Short, and made of the factors that vary in this experiment."""
    repeat: Count
    """From 1."""
    factors: dict[str, str]
    """Every factor's value, varied or not."""
    seed: int
    arm_index: Count | None = None
    """The arm's position in the experiment file, from 0. None where the writer did not record it."""


class Run(Struct, frozen=True, kw_only=True):
    """run.json: the conditions of a run. It stays `running`, without checksums, where the writer was killed."""

    version: Literal[1] = 1
    tool: str
    state: State = "running"
    started: str
    placement: Placement
    vm: str | None
    host_cpus: tuple[int, ...]
    representative: bool
    host_kernel: str | None
    host_clocksource: str | None
    agent: Hello
    loop: LoopConfig
    duration_ns: Count
    stall_ns: Count = 0
    fieldbus: str | None = None
    load: str | None = None
    load_proof: tuple[LoadProof, ...] = ()
    load_command: str | None = None
    warm_up_ns: Count = 0
    host_name: str | None = None
    trace_ns: Count | None = None
    """A cycle that ended later than this after its release was looked up in the trace."""
    trial: Trial | None = None
    intrusive: bool = False
    """The host's kernel was traced, which itself delays the loop."""
    audit_before: Audited | None = None
    audit_after: Audited | None = None
    findings: tuple[Finding, ...] = ()
    files: dict[Annotated[str, Meta(pattern=r"^\w[\w.-]*$")], Stored] = {}

    def __post_init__(self) -> None:
        try:
            is_valid = 1970 <= datetime.fromisoformat(self.started).year < 9000
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError(f"`started` is {self.started[:40]!r}, which is not an ISO 8601 time since 1970")

    @property
    def periods_ns(self) -> list[int]:
        return [thread.period_ns or self.loop.period_ns for thread in self.agent.threads]


class _RecordedMachine(Struct, frozen=True):
    virtual: bool | None = None


class _RecordedAudit(Struct, frozen=True):
    ok: bool


class Evidence(Struct, frozen=True, kw_only=True):
    """What the host counted for the loop's CPU, in a window around a cycle. None where it has no such counter."""

    window_ns: Count
    waited_ns: Count | None = None
    """How long the loop's thread, or its vCPU's, was ready and not running."""
    tasks: dict[str, Count] = {}
    """Other tasks on that CPU, with their nanoseconds."""
    interrupts: dict[str, Count] = {}
    vm_exits: Count | None = None
    """Of all the VM's vCPUs."""
    smis: Count | None = None
    throttlings: Count | None = None


class Cause(Struct, frozen=True, kw_only=True):
    """Why a cycle was late, as far as the host can tell."""

    kind: Literal["preemption", "interrupts", "vm-exits", "smi", "throttling", "guest", "unexplained"]
    detail: str
    """One sentence."""
    method: Literal["counters", "trace"] = "counters"
    host_release_ns: int | None = None
    """The cycle's release on the host's CLOCK_MONOTONIC, to within `clock_error_ns`."""
    clock_error_ns: Count | None = None
    evidence: Evidence | None = None


class Cycle(Struct, frozen=True):
    """One cycle. Its release time is on CLOCK_MONOTONIC of the kernel that ran the loop."""

    release_ns: int
    wakeup_ns: int
    execution_ns: int
    skipped: int
    injected: bool
    cause: Cause | None = None


class Pmu(Struct, frozen=True):
    """Hardware counters from the start to the end of each of `cycles` cycles. IPC is instructions / cpu_cycles."""

    cycles: Count
    cpu_cycles: Count
    instructions: Count
    cache_misses: Extent
    cache_miss_histogram: Histogram
    ipc_histogram: Histogram
    """In thousandths."""


class LoopResult(Struct, frozen=True):
    """The counters cover every cycle; all else covers the samples that arrived."""

    counters: Counters
    wakeup: Histogram
    execution: Histogram
    period: Histogram
    period_ns: Extent
    worst: tuple[Cycle, ...]
    pmu: Pmu | None = None


class Results(Struct, frozen=True):
    """results.json, which is replaced atomically at each checkpoint."""

    loops: tuple[LoopResult, ...] = ()
    fieldbus: BusResult | None = None


def describe_file(path: Path) -> Stored:
    with path.open("rb") as file:
        return Stored(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


def get_run_directory(path: Path) -> Path:
    """Return the parent directory if `path` is a manifest, and otherwise `path`."""
    return path.parent if path.name in (MANIFEST, EXPERIMENT) else path


def read_run(path: Path) -> tuple[Run, Results]:
    """Verify and read the run at `path`, which is a run directory or its manifest."""
    directory = get_run_directory(path)
    if not (directory / MANIFEST).is_file():
        reason = f"it has no {MANIFEST}" if directory.exists() else "it does not exist"
        remedy = "name a directory written by `rtpart measure --out`"
        raise Refused(make_error("run-invalid", f"{path} is not a run directory: {reason}", remedy))
    run = read_document(directory / MANIFEST, Run)
    if message := next(_find_integrity_errors(directory, run), None):
        raise Refused(make_error("run-corrupt", message, _RESTORE_REMEDY))
    return run, read_document(directory / RESULTS, Results)


def extract_conditions(run: Run) -> dict[str, Any]:
    """Return the manifest's values that decide a verdict.

    The manifest has no checksum, so the writer stores these in CONDITIONS, which has one.
    """
    return {
        "state": run.state,
        "representative": run.representative,
        "placement": run.placement,
        "duration_ns": run.duration_ns,
        "periods_ns": run.periods_ns,
        "deadline_ns": run.loop.deadline_ns,
        "wake": run.loop.wake,
        "working_set_bytes": run.loop.working_set_bytes,
        "reads": run.loop.reads,
        "stall_ns": run.stall_ns,
        "intrusive": run.intrusive,
        "load": run.load,
        "findings": [{"code": finding.code, "severity": finding.severity} for finding in run.findings],
        "audit_before": run.audit_before and run.audit_before.ok,
        "audit_after": run.audit_after and run.audit_after.ok,
    }


def is_run_file(name: str) -> bool:
    return _RUN_FILE.fullmatch(name) is not None


def read_inventory(directory: Path, run: Run) -> Inventory | None:
    """Return the inventory in `directory`, or None if `run` was measured without a plan."""
    return read_document(directory / INVENTORY_FILE, Inventory) if INVENTORY_FILE in run.files else None


def build_schema() -> dict[str, Any]:
    (run, _), definitions = msgspec.json.schema_components([Run, Results])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **run, "$defs": definitions}


def _find_integrity_errors(directory: Path, run: Run) -> Iterator[str]:
    """Yield each way in which the manifest and the files beside it disagree. Checksum errors come first."""
    for name, stored in run.files.items():
        if not _is_intact(directory / name, stored):
            yield f"{directory / name} is missing, or has changed since the run"
    if run.state == "running":
        return
    present = {RESULTS, *filter(is_run_file, os.listdir(directory))}
    if unlisted := sorted(present - run.files.keys()):
        yield f"{directory / MANIFEST} has no checksum for {', '.join(unlisted)}"
    conditions = extract_conditions(run)
    for name, key, recorded in _read_recorded_conditions(directory, run):
        if conditions.get(key, recorded) != recorded:
            yield f"{directory / MANIFEST} has changed since the run: its `{key}` contradicts {name}"


def _read_recorded_conditions(directory: Path, run: Run) -> Iterator[tuple[str, str, object]]:
    """Yield the file name, key and value of each condition that a checksummed file records."""
    if CONDITIONS in run.files:
        for key, value in read_document(directory / CONDITIONS, dict[str, object]).items():
            yield CONDITIONS, key, value
    if (name := "machine.json") in run.files:
        yield name, "representative", read_document(directory / name, _RecordedMachine).virtual is False
    for phase in ("before", "after"):
        if (name := f"audit-{phase}.json") in run.files:
            yield name, f"audit_{phase}", read_document(directory / name, _RecordedAudit).ok


def _is_intact(path: Path, stored: Stored) -> bool:
    return path.is_file() and path.stat().st_size == stored.bytes and describe_file(path) == stored


def read_document[T](path: Path, kind: type[T]) -> T:
    return read_stored(path, kind, "run-invalid", _RESTORE_REMEDY)
