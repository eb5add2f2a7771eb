"""An experiment's output directory. `runs/` contains only accepted runs, so it also records the progress."""

import os
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from partitioner.experiment.design import Experiment, Slot
from partitioner.machine.facts import Machine
from partitioner.model.codec import compute_digest, encode_json
from partitioner.model.finding import Refused, make_error
from partitioner.runs.format import ATTEMPTS, EXPERIMENT, RUNS
from partitioner.system.inputs import read_stored
from partitioner.system.outputs import check_free, save_result

PAGE = "report.html"


class Manifest(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    name: str
    seed: int
    design: str
    """A digest of every input of the runs except `repeats`, which may be increased."""
    machine: dict[str, str | None]
    arms: dict[str, dict[str, str]]
    order: tuple[str, ...]


def build_manifest(experiment: Experiment, machine: Machine) -> Manifest:
    arms = [(arm.name, arm.spec, asdict(arm.request) | {"out": None}) for arm in experiment.arms]
    return Manifest(
        name=experiment.name,
        seed=experiment.seed,
        design=compute_digest([experiment.name, experiment.seed, sorted(arms, key=lambda arm: arm[0])]),
        machine={
            "identity": machine.identity,
            "kernel": machine.kernel.release,
            "microcode": machine.processor.microcode,
        },
        arms={arm.name: arm.factors for arm in experiment.arms},
        order=tuple(slot.directory_name for slot in experiment.order),
    )


def check_output_directory(output_directory: Path, expected: Manifest) -> None:
    """Raise Refused unless `output_directory` is unused, or contains earlier runs that match `expected`."""
    if not (output_directory / EXPERIMENT).is_file():
        check_free(output_directory)
        return
    found = read_stored(output_directory / EXPERIMENT, Manifest, "out-exists", "set --out to a new directory")
    if found.design != expected.design:
        message = (
            f"{output_directory} contains runs of another experiment, or of this one before it or its spec was changed"
        )
        raise Refused(make_error("experiment-changed", message, "revert the change, or set --out to a new directory"))
    if changed := [key for key, value in expected.machine.items() if found.machine.get(key) != value]:
        message = f"the machine's {' and '.join(changed)} changed since the runs in {output_directory} were made"
        raise Refused(make_error("stale", message, "restore the previous value, or set --out to a new directory"))


def write_manifest(output_directory: Path, manifest: Manifest) -> None:
    save_result(output_directory / EXPERIMENT, encode_json(manifest))


def get_run_path(output_directory: Path, slot: Slot) -> Path:
    return output_directory / RUNS / slot.directory_name


def find_attempt_path(output_directory: Path, slot: Slot) -> Path:
    """Return an unused path for an attempt at `slot`. An interrupted or rejected run stays there."""
    number = 1
    while os.path.lexists(path := output_directory / ATTEMPTS / f"{slot.directory_name}.{number}"):
        number += 1
    return path


def accept_attempt(output_directory: Path, slot: Slot, attempt: Path) -> None:
    (output_directory / RUNS).mkdir(exist_ok=True)
    attempt.rename(get_run_path(output_directory, slot))
