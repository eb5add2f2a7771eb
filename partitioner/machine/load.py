"""Loads another machine: a capture, saved `inspect --json` output, or a shipped example."""

from pathlib import Path

import msgspec

from partitioner.machine.facts import Machine
from partitioner.model.finding import Refused, make_error, suggest_name
from partitioner.model.finding_codes import FindingCode
from partitioner.system.host import System
from partitioner.system.inputs import MAX_SAVED_BYTES, Capture
from partitioner.system.paths import get_shipped_path
lazy from partitioner.machine.probe import probe_machine
lazy from partitioner.machine.validate import find_contradictions, normalise_machine
lazy from partitioner.system.documents import check_document, read_document

_CODE: FindingCode = "machine-invalid"
_SAVE_AGAIN = "save it again with `rtpart inspect --json > machine.json`"


def load_machine(path: Path) -> Machine:
    if path.is_dir():
        return probe_machine(Capture(_find_capture_root(path)))
    if path.name.endswith((".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".zip")):
        raise Refused(make_error(_CODE, f"{path} is an archive", "unpack it and pass the directory"))
    return _read_saved(path if path.exists() or len(path.parts) > 1 else _find_example(path.name))


def _find_capture_root(directory: Path) -> Path:
    if _is_capture(directory):
        return directory
    inner = [child for child in sorted(directory.iterdir()) if _is_capture(child)]
    if len(inner) == 1:
        return inner[0]
    if inner:
        raise Refused(
            make_error(_CODE, f"{directory} contains {len(inner)} captures", f"pass one of them, such as {inner[0]}")
        )
    raise Refused(
        make_error(_CODE, f"{directory} contains no sys/devices", "pass the directory that contains sys/ and proc/")
    )


def _is_capture(directory: Path) -> bool:
    return System(directory).exists("/sys/devices")


def _find_example(name: str) -> Path:
    examples = {path.stem: path for path in sorted(get_shipped_path("examples/machines").glob("*.json"))}
    if found := examples.get(name.lower().removesuffix(".json")):
        return found
    raise Refused(
        make_error(_CODE, f"{name} is not a file, a directory or an example machine", suggest_name(name, examples))
    )


def _read_saved(path: Path) -> Machine:
    """Read `path` as JSON regardless of its suffix, so that it can be a pipe."""
    return convert_machine(read_document(path, _CODE, always_json=True, limit=MAX_SAVED_BYTES), path)


def convert_machine(data: object, path: Path) -> Machine:
    """Convert and validate `data`. `path` names its source in errors."""
    try:
        machine = msgspec.convert(data, Machine, str_keys=True)
    except msgspec.ValidationError as exception:
        # The schema is slow to load, but names every error and the nearest key.
        findings = check_document(data, "machine", path, _CODE)
        raise Refused(*findings or [make_error(_CODE, f"{path}: {exception}", _SAVE_AGAIN)]) from None
    if errors := list(find_contradictions(machine)):
        raise Refused(
            *(make_error(_CODE, f"{path}: {message}", f"correct that, or {_SAVE_AGAIN}") for message in errors)
        )
    return normalise_machine(machine)
