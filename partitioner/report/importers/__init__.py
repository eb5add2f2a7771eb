"""Importing the saved output of cyclictest, oslat and rtla timerlat. The content selects the parser, not the name."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from partitioner.model.finding import Refused, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.report.importers import cyclictest, oslat, rt_json, timerlat
from partitioner.report.importers.events import merge_events
from partitioner.report.importers.result import MULTIPLE_RUNS_MESSAGE, Result, Unit, UnitContradicted, UnitUnknown
from partitioner.report.importers.text import remove_line_prefix
from partitioner.report.importers.unread import find_unread_lines
from partitioner.system.inputs import MAX_RESULT_BYTES, read_text

_CODE: FindingCode = "import-invalid"
MAX_LINES = 10_000_000
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*\x07|\ufeff|\^C")
# Results that no parser accepts: more JSON, rtla's other tables, and hwlatdetect.
_UNSUPPORTED_RESULT = re.compile(
    r'"file_version"|^(?:Timer Latency$|Operating System Noise$|# RTLA osnoise|hwlatdetect: +test)', re.MULTILINE
)


def import_result(path: Path, unit: Unit | None = None) -> Result:
    """Parse the file at `path`. `unit` applies to cyclictest's text, and is refused if the text shows another unit."""
    text = read_text(path, _CODE, MAX_RESULT_BYTES)
    if text.count("\n") > MAX_LINES:
        message = f"{path} has more than the limit of {MAX_LINES:,} lines"
        raise Refused(make_error(_CODE, message, "save a histogram, as `cyclictest -h` prints it"))
    text = _TERMINAL_CODES.sub("", text).replace("\xa0", " ").replace("\u202f", " ")
    try:
        result = _parse_result(remove_line_prefix("\n".join(line.strip() for line in text.split("\n"))), unit)
    except UnitUnknown as error:
        remedy = "add `--unit ns` if cyclictest ran with -N, and `--unit us` if not"
        raise Refused(make_error("unit-ambiguous", f"{path}: {error}", remedy)) from None
    except UnitContradicted as error:
        remedy = "omit --unit; if the command line in the file is not that of its run, correct or remove it"
        raise Refused(make_error("unit-ambiguous", f"{path}: {error}", remedy)) from None
    except (ValueError, msgspec.ValidationError, OverflowError, RecursionError) as error:
        remedy = "save the complete output of one run, unchanged, in a separate file"
        raise Refused(make_error(_CODE, f"{path}: {error}", remedy)) from None
    if result is None:
        message = f"{path} is not the output of cyclictest, oslat or `rtla timerlat hist`"
        raise Refused(
            make_error(_CODE, message, "pass such a file with its headers, a run directory or a directory of runs")
        )
    return result


def _parse_result(text: str, unit: Unit | None) -> Result | None:
    """Run every parser on `text`, so that a second result in it is detected. Return None if it contains no result."""
    fingerprint = hashlib.sha256(text.strip().encode()).hexdigest()
    json_result = None
    if start := re.search(r'^\{\s*"', text, re.MULTILINE):
        document, end = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys).raw_decode(text, start.start())
        if json_result := rt_json.parse_document(document):
            # Blank lines keep the line numbers of what follows.
            text = text[: start.start()] + "\n" * text.count("\n", start.start(), end) + text[end:].lstrip(" \t")
    text_results = (
        timerlat.parse_output(text),
        oslat.parse_output(text, json_result),
        cyclictest.parse_output(text, unit, json_result),
    )
    found = [result for result in (json_result, *text_results) if result]
    if len(found) > 1 or (found and _UNSUPPORTED_RESULT.search(text)):
        raise ValueError(MULTIPLE_RUNS_MESSAGE)
    if not found:
        return None
    result = merge_events(found[0], text)
    return replace(result, unread_lines=tuple(find_unread_lines(result, text)), fingerprint=fingerprint)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("its JSON has an object with a repeated key")
    return members
