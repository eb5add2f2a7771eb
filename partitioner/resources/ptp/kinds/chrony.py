"""Whether chrony is configured so that it may lead the system clock of a PTP grandmaster."""

import glob
import math
from collections.abc import Iterator
from pathlib import PurePosixPath

from partitioner.model.finding import Finding, make_error
from partitioner.resources.ptp.plan.linuxptp import SYSTEM_SLEW_PPB
from partitioner.system.host import System

_CONFIGURATION_PATHS = ("/etc/chrony/chrony.conf", "/etc/chrony.conf")
_DEFAULT_SLEW_PPM = 83_333.333
_MAX_SLEW_PPM = SYSTEM_SLEW_PPB // 1000
_MAX_INCLUDE_DEPTH = 10  # as in chrony


def check_chrony_configuration(system: System, key: str, unit: str) -> Iterator[Finding]:
    """Yield an error if chrony may step the system clock, or slew it faster than phc2sys can follow."""
    main_path = next(filter(system.exists, _CONFIGURATION_PATHS), _CONFIGURATION_PATHS[0])
    # Where a directive is repeated, chrony uses the last.
    directives = {name: (path, arguments) for path, name, arguments in _read_directives(system, main_path, 0)}
    reasons, steps = [], []
    for name in ("makestep", "initstepslew"):
        # The second argument of makestep is the number of updates that may step.
        if name in directives and (name != "makestep" or directives[name][1][1:] != ["0"]):
            reasons.append(f"may step the system clock (`{name}`)")
            steps.append(f"remove `{name}` from {directives[name][0]}")
    path, arguments = directives.get("maxslewrate", (main_path, [str(_DEFAULT_SLEW_PPM)]))
    if not (slew_ppm := _parse_rate(arguments)) < _MAX_SLEW_PPM:
        reasons.append(f"slews at up to {slew_ppm:.0f} ppm, but phc2sys follows at less than {_MAX_SLEW_PPM} ppm")
        steps.append(f"set `maxslewrate {_MAX_SLEW_PPM // 2}` in {path}")
    if reasons:
        remedy = f"{' and '.join(steps)}, then run: systemctl restart {unit}"
        yield make_error("clock-has-two-owners", f"{key}: {unit} {', and '.join(reasons)}", remedy)


def _parse_rate(arguments: list[str]) -> float:
    try:
        return float(arguments[0])
    except IndexError, ValueError:
        return math.inf


def _read_directives(system: System, path: str, depth: int) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the file, the lower-case name and the arguments of each directive, in the order that chrony reads them."""
    if depth > _MAX_INCLUDE_DEPTH:
        return
    for line in (system.read_text(path) or "").splitlines():
        name, *arguments = line.lower().split()[:1] + line.split()[1:] or [""]
        included_paths = []
        if name == "include":
            included_paths = [match for pattern in arguments for match in _expand_pattern(system, pattern)]
        elif name == "confdir":
            # Of files with the same name, only the one in the first directory is read.
            matches = (
                match for directory in reversed(arguments) for match in _expand_pattern(system, f"{directory}/*.conf")
            )
            included_paths = [
                match for _, match in sorted({PurePosixPath(match).name: match for match in matches}.items())
            ]
        yield path, name, arguments
        for included_path in included_paths:
            yield from _read_directives(system, included_path, depth + 1)


def _expand_pattern(system: System, pattern: str) -> list[str]:
    return sorted(f"/{match}" for match in glob.glob(pattern.lstrip("/"), root_dir=system.resolve_path("/")))
