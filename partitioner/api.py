"""The Python API. Each function corresponds to the command of the same name.

Results are frozen and typed. No function prints or exits: an error raises a `Failure` with findings.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any, override

from msgspec import Struct
from msgspec.structs import replace
lazy import numpy as np

from partitioner.enforce import audit as auditing
from partitioner.enforce.baseline import select_machine
from partitioner.enforce.journal import read_latest_plan
from partitioner.machine.facts import Machine
from partitioner.machine.firmware import build_firmware_checklist
from partitioner.measure import measurement
from partitioner.measure.request import Request
from partitioner.model.finding import (
    CannotRun,
    CheckFailed,
    Failure,
    Finding,
    RebootPending,
    Refused,
    has_errors,
    make_error,
)
from partitioner.model.plan import Plan, Wake
from partitioner.model.setting import Audit
from partitioner.model.units import parse_size, parse_time
from partitioner.planning import planner
from partitioner.report.summary import summarise_run
from partitioner.report.types import Limits, LoopReport, RunReport
from partitioner.runs import format as runs_format
from partitioner.runs.format import Cause, Cycle, LoopResult, Run
from partitioner.spec.load import load_spec, parse_spec
from partitioner.spec.table import CODE as SPEC_CODE
from partitioner.system.documents import convert_document
from partitioner.system.host import System
from partitioner.system.notation import to_plain_data
from partitioner.system.signals import defer_signals
lazy from partitioner.runs.arrays import Records

__all__ = [
    "Audit",
    "CannotRun",
    "Cause",
    "CheckFailed",
    "Cycle",
    "Failure",
    "Finding",
    "LoopReport",
    "LoopResult",
    "Machine",
    "Plan",
    "RebootPending",
    "Refused",
    "Run",
    "RunFailed",
    "RunFolder",
    "RunReport",
    "audit",
    "inspect",
    "measure",
    "plan",
    "read_run",
]

StrPath = str | os.PathLike[str]


class RunFolder(Struct, frozen=True):
    """A run directory with verified checksums."""

    path: Path
    conditions: Run
    results: tuple[LoopResult, ...]
    """For each loop: exact counters, histograms, and the worst cycles with their causes."""
    report: RunReport
    """Percentiles and findings, as `rtpart report` computes them."""

    def series(self, loop: int = 0) -> Records:
        """Return one row for each second of the loop with index `loop`."""
        return self._load_array(f"series-{loop}.npy", f"it has {len(self.results)} loops, counted from 0")

    def samples(self, loop: int = 0) -> Records:
        """Return one row for each cycle of the loop with index `loop`, memory-mapped."""
        return self._load_array(f"samples-{loop}.npy", "measure with raw=True")

    def pmu(self, loop: int = 0) -> Records:
        """Return the hardware counters of each cycle of the loop with index `loop`."""
        return self._load_array(f"pmu-{loop}.npy", "measure with raw=True and pmu=True")

    def _load_array(self, name: str, remedy: str) -> Records:
        if not (self.path / name).is_file():
            raise Refused(make_error("run-invalid", f"{self.path} has no {name}", remedy))
        records: Records = np.load(self.path / name, mmap_mode="r")
        return records


class RunFailed(CheckFailed):
    """A measurement started, but its run is void or incomplete, could not be saved, or an audit around it failed."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__(*run.report.findings)
        self.run = run

    @override
    def __reduce__(self) -> tuple[type[RunFailed], tuple[RunFolder]]:
        return RunFailed, (self.run,)


def inspect(machine: StrPath | None = None) -> Machine:
    """Probe this machine, or read `machine`: a directory with sys/ and proc/, or saved `inspect --json` output."""
    probed_machine = select_machine(System(), None if machine is None else _parse_path("machine", machine))
    return replace(probed_machine, firmware=build_firmware_checklist(probed_machine))


def plan(spec: StrPath | Mapping[str, Any], machine: Machine | StrPath | None = None) -> Plan:
    """Plan `spec` for `machine`, without changing anything.

    `spec` is a file path or a mapping. Paths in a mapping are relative to the working directory.
    """
    if isinstance(spec, Mapping):
        parsed_spec = parse_spec(convert_document(spec, "spec", SPEC_CODE), Path("spec"))
    else:
        parsed_spec = load_spec(_parse_path("spec", spec))
    target_machine = machine if isinstance(machine, Machine) else inspect(machine)
    return planner.make_plan(parsed_spec, target_machine, read_latest_plan(System()) if machine is None else None)


def audit(*, deep: bool = False) -> Audit:
    """Audit this host. Drift does not raise: it returns a result with `ok` false. Requires root.

    `deep` also reads the registers of the real-time CPUs, which interrupts them.
    """
    return auditing.audit_host(System(), _parse_flag("deep", deep))


def measure(
    out: StrPath,
    *,
    vm: str | None = None,
    bare_metal: bool = False,
    cpu: int | None = None,
    duration: str = "5s",
    warm_up: str = "0s",
    period: str | None = None,
    deadline: str | None = None,
    wake: Wake | None = None,
    working_set: str | None = None,
    span: str | None = None,
    reads: int | None = None,
    load: str | None = None,
    load_command: str | None = None,
    task: str | None = None,
    inject_stall: str = "0s",
    raw: bool = False,
    pmu: bool = False,
    trace: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
    stop: Event | None = None,
) -> RunFolder:
    """Measure latency and write the run to the directory `out`. Quantities include their unit, as in "250us".

    Setting `stop` ends the run early and keeps its data. A failure before the first cycle leaves no directory. A later
    one, or `stop`, raises RunFailed with the run. On Ctrl-C the run is saved before KeyboardInterrupt is raised.
    """
    if not callable(progress):
        raise _make_type_error("progress", "a callable", progress)
    if stop is not None and not hasattr(stop, "is_set"):
        raise _make_type_error("stop", "a threading.Event", stop)
    load, load_command = _parse_optional("load", load, str), _parse_optional("load_command", load_command, str)
    request = Request(
        out=_parse_path("out", out),
        vm=_parse_optional("vm", vm, str),
        bare_metal=_parse_flag("bare_metal", bare_metal),
        cpu=_parse_optional("cpu", cpu, int),
        duration_ns=_parse_quantity("duration", duration, parse_time) or 0,
        warm_up_ns=_parse_quantity("warm_up", warm_up, parse_time) or 0,
        period_ns=_parse_quantity("period", period, parse_time),
        deadline_ns=_parse_quantity("deadline", deadline, parse_time),
        wake=wake,
        working_set_bytes=_parse_quantity("working_set", working_set, parse_size),
        span_bytes=_parse_quantity("span", span, parse_size),
        reads=_parse_optional("reads", reads, int),
        load=(None if load == "none" else load) or (None if load_command is None else "command"),
        load_command=load_command,
        stall_ns=_parse_quantity("inject_stall", inject_stall, parse_time) or 0,
        task=_parse_optional("task", task, str),
        raw=_parse_flag("raw", raw),
        pmu=_parse_flag("pmu", pmu),
        trace_ns=_parse_quantity("trace", trace, parse_time),
    )
    with _defer_keyboard_interrupt(stop) as interrupt:
        measured = measurement.run_measurement(System(), request, progress, interrupt)
    run = _make_run_result(measured.path, measured.run, measured.results)
    if run.conditions.state != "complete" or has_errors(run.report.findings):
        raise RunFailed(run) from measured.write_error
    return run


def read_run(path: StrPath) -> RunFolder:
    """Verify and read the run at `path`, which is a run directory or its run.json."""
    directory = runs_format.get_run_directory(_parse_path("path", path))
    return _make_run_result(directory, *runs_format.read_run(directory))


def _make_run_result(path: Path, run: Run, results: runs_format.Results) -> RunFolder:
    return RunFolder(path, run, results.loops, summarise_run(path, run, results, Limits()))


@contextmanager
def _defer_keyboard_interrupt(stop: Event | None) -> Iterator[Event]:
    """Yield an event that `stop` or Ctrl-C sets. A SIGINT handler that the caller has installed is left in place."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with defer_signals([signal.SIGINT] if is_main_thread and has_default_handler else [], stop) as interrupt:
        try:
            yield interrupt
        finally:
            if interrupt.set_time is not None:
                raise KeyboardInterrupt from None


def _parse_optional[T](name: str, value: object, expected_type: type[T]) -> T | None:
    try:
        value = to_plain_data(value, (name,))
    except ValueError as error:
        raise Refused(make_error("usage", str(error), f"correct `{name}`")) from None
    if isinstance(value, str) and "\0" in value:
        raise Refused(make_error("usage", f"{name} contains a NUL character", f"correct `{name}`"))
    if value is None or type(value) is expected_type:
        return value
    raise _make_type_error(name, expected_type.__name__, value)


def _parse_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise _make_type_error(name, "str or os.PathLike", value)
    return Path(_parse_optional(name, value, str) or "")


def _parse_flag(name: str, value: object) -> bool:
    """A string is refused, because "false" is truthy."""
    if isinstance(value, str):
        raise _make_type_error(name, "bool", value)
    return bool(value)


def _make_type_error(name: str, expected: str, value: object) -> Refused:
    message = f"{name} must be {expected}, not {type(value).__name__}"
    return Refused(make_error("usage", message, f"pass {expected} as `{name}`"))


def _parse_quantity(name: str, text: str | None, parse: Callable[[str], int]) -> int | None:
    try:
        return None if text is None else parse(str(text))
    except ValueError as error:
        raise Refused(make_error("usage", f"{name}: {error}", f"correct `{name}`")) from None
