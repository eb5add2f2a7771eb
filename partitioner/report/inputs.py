"""Finding the runs that the paths of a command line refer to. Every run that is skipped gets a finding."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct

from partitioner.model.finding import Finding, Refused, make_error, make_note, make_warning
from partitioner.report.conditions import replace_unprintable
from partitioner.runs.format import ATTEMPTS, EXPERIMENT, MANIFEST, RESULTS, RUNS, is_run_file, read_document
from partitioner.system.inputs import MAX_RESULT_BYTES, read_bytes
lazy from partitioner.report.importers.text import RESULT_MARKER

# Deep enough for a directory of experiments, without searching an entire disk.
_MAX_DEPTH = 4
# The limit of the search for runs below one directory that is not read.
_MAX_UNREAD_DIRECTORIES = 10_000
_HEADER_BYTES = 8192
_NAME_REMEDY = "pass its path on the command line, or move it out of the directory"


class _Experiment(Struct, frozen=True):
    order: tuple[str, ...]


def find_inputs(paths: Sequence[Path]) -> tuple[list[Path], list[Finding]]:
    """Return the run directories and files of `paths`, in order and deduplicated, and findings for skipped runs."""
    found: dict[str, Path] = {}
    search = _RunSearch()
    for path in paths:
        for input_path in search.expand_path(path):
            found.setdefault(os.path.realpath(input_path), input_path)
    return list(found.values()), [finding for path, finding in search.omissions.items() if path not in found]


class _RunSearch:
    def __init__(self) -> None:
        self.omissions: dict[str, Finding] = {}
        """Keyed by the real path of the skipped input, because another argument may include it."""

    def expand_path(self, path: Path) -> list[Path]:
        remedy = "pass a run directory, a directory of runs, or a file saved from cyclictest, oslat or rtla"
        if not path.exists():
            raise Refused(make_error("run-invalid", f"{path} does not exist", remedy))
        # Another tool's JSON may have a manifest's name.
        is_manifest = path.is_file() and path.name in (MANIFEST, EXPERIMENT)
        if is_manifest and b'"file_version"' not in read_bytes(path, "run-invalid", MAX_RESULT_BYTES):
            path = path.parent
        if not path.is_dir():
            return [path]
        if (path / MANIFEST).is_file():
            for nested in self._find_unread_runs(path):
                if nested != path:
                    self._add_omission(nested, make_warning("run-skipped", f"{nested} is inside {path}", _NAME_REMEDY))
            return [path]
        if not (runs := list(self._find_runs(path, _MAX_DEPTH))):
            missing = make_error(
                "run-invalid", f"{path} is not a run directory and contains none: no {MANIFEST}", remedy
            )
            raise Refused(missing, *self.omissions.values())
        return runs

    def _find_runs(self, directory: Path, depth: int) -> Iterator[Path]:
        try:
            entries = sorted(directory.iterdir(), key=lambda entry: make_natural_sort_key(entry.name))
            subdirectories = [entry for entry in entries if entry.is_dir()]
        except OSError as error:
            self._skip_run(directory, f"cannot be read: {error.strerror}", "make it readable, or move it away")
            return
        names = [entry.name for entry in entries]
        if (directory / MANIFEST).is_file():
            yield directory
        elif _has_run_data(names):
            self._skip_run(
                directory, f"has a run's data but no {MANIFEST}", "copy the complete run again from its source"
            )
        else:
            self._check_files(entries)
        if (directory / EXPERIMENT).is_file() and {RUNS, ATTEMPTS} & set(names):
            yield from self._find_experiment_runs(directory)
            subdirectories = [entry for entry in subdirectories if entry.name not in (RUNS, ATTEMPTS)]
        for subdirectory in subdirectories:
            if depth and not subdirectory.name.startswith("."):
                yield from self._find_runs(subdirectory, depth - 1)
                continue
            reason = (
                "is in a hidden directory" if depth else f"is more than {_MAX_DEPTH} levels below the path argument"
            )
            for run in self._find_unread_runs(subdirectory):
                self._skip_run(run, reason, _NAME_REMEDY)

    def _find_experiment_runs(self, directory: Path) -> list[Path]:
        runs = list(self._find_runs(directory / RUNS, 1)) if (directory / RUNS).is_dir() else []
        if len(runs) < (planned_count := len(read_document(directory / EXPERIMENT, _Experiment).order)):
            message = f"{directory} contains {len(runs)} of the experiment's {planned_count} runs"
            remedy = "run `rtpart experiment` again to resume it"
            self._add_omission(directory, make_error("experiment-incomplete", message, remedy))
        for attempt in self._find_unread_runs(directory / ATTEMPTS):
            message = f"{attempt} is an attempt that the experiment did not accept"
            self._add_omission(
                attempt, make_note("run-skipped", message, "pass its path on the command line to report it")
            )
        return runs

    def _find_unread_runs(self, root: Path) -> Iterator[Path]:
        walk = os.walk(root)
        for directory, subdirectories, names in islice(walk, _MAX_UNREAD_DIRECTORIES):
            subdirectories.sort()
            if MANIFEST in names or _has_run_data(names):
                yield Path(directory)
        if unsearched := next(walk, None):
            message = f"the search for runs in {root} stopped after {_MAX_UNREAD_DIRECTORIES:,} directories"
            self._add_omission(
                Path(unsearched[0]), make_warning("run-skipped", message, "pass only directories of runs")
            )

    def _check_files(self, entries: Sequence[Path]) -> None:
        for entry in entries:
            if entry.is_symlink() and not os.path.exists(entry):
                self._skip_run(entry, "is a broken symbolic link", "restore its target, or remove the link")
            elif _is_imported_result(entry):
                message = f"{entry} is another tool's output, which is read only if its path is passed"
                self._add_omission(entry, make_warning("run-skipped", message, _NAME_REMEDY))

    def _skip_run(self, path: Path, reason: str, remedy: str) -> None:
        self._add_omission(path, make_error("run-skipped", f"{path} {reason}", remedy))

    def _add_omission(self, path: Path, finding: Finding) -> None:
        finding = Finding(finding.code, finding.severity, replace_unprintable(finding.message), finding.remedy)
        self.omissions.setdefault(os.path.realpath(path), finding)


def _has_run_data(names: Sequence[str]) -> bool:
    """Return whether `names` include results. Other commands also write a plan or a machine, so those do not count."""
    return any(is_run_file(name) and (name == RESULTS or name.endswith(".npy")) for name in names)


def _is_imported_result(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES).decode(errors="replace")
    except OSError:
        return False
    return RESULT_MARKER.search(header) is not None and '"written_by": "rtpart ' not in header


def make_natural_sort_key(name: str) -> str:
    """Return a key that sorts run-9 before run-10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name)
