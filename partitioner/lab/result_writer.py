"""The results directory. Its files are rewritten at each step, so that they are valid even if the job is killed."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from partitioner.lab import junit
from partitioner.lab.results import Results, ScenarioResult
from partitioner.lab.scenario.types import Scenario
from partitioner.lab.vm import session
from partitioner.model.codec import compute_digest, encode_json
from partitioner.system.outputs import check_free

RESULTS = Path("lab-results")


@contextmanager
def open_results_directory(name: str, out: Path | None, parent: Path = RESULTS) -> Iterator[Path]:
    """Yield `out`, or a new directory under `parent`. A directory created here is removed if it stays empty."""
    if out:
        check_free(out)
    is_new = not (out and out.exists())
    # Not mkdtemp, whose mode would prevent other users of a CI runner from reading it.
    directory = out or parent / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    directory.mkdir(parents=True, exist_ok=bool(out))
    try:
        yield directory
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def compute_cache_key(scenarios: Sequence[Scenario]) -> str:
    """Return a key that is equal for `scenarios` that build the same images, for use as a CI cache key."""
    digests = {
        compute_digest(
            [
                session.compute_image_key(scenario.software),
                scenario.machine_config,
                scenario.debian_disk,
                scenario.planned,
                scenario.kernel_args,
            ]
        )
        for scenario in scenarios
    }
    return f"rtpart-lab-{compute_digest(sorted(digests))}"


def to_utf8(path: object) -> str:
    """Return `path` as valid UTF-8, which JSON requires and a file name need not be."""
    return os.fsencode(str(path)).decode(errors="replace")


class ResultWriter:
    def __init__(self, directory: Path, key: str, start_time: float) -> None:
        """`start_time` is a value of `time.monotonic()`."""
        self.directory = directory
        self._key, self._start_time = key, start_time
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._scenarios: dict[str, ScenarioResult] = {}

    def get_elapsed_s(self) -> float:
        return round(time.monotonic() - self._start_time, 2)

    def choose_unique_name(self, name: str) -> str:
        """Return `name`, with a number appended if a scenario from another directory already has it."""
        name = to_utf8(name).strip(".") or "scenario"
        taken = {*self._scenarios, "result.json", "junit.xml"}
        names = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
        return next(candidate for candidate in names if candidate not in taken)

    @property
    def results(self) -> Results:
        scenarios = tuple(self._scenarios.values())
        return Results(
            ok=all(scenario.functional == "passed" for scenario in scenarios),
            started=self._started,
            directory=to_utf8(self.directory),
            cache_key=self._key,
            scenarios=scenarios,
            findings=tuple(
                finding for result in scenarios for step in (result.boot, *result.steps) for finding in step.findings
            ),
        )

    def write_result(self, result: ScenarioResult) -> None:
        self._scenarios[result.name] = result
        results, temporary_path = self.results, self.directory / ".draft"
        for name, data in (
            ("result.json", encode_json(results)),
            ("junit.xml", junit.render_junit(results, self.directory)),
        ):
            # No fsync: it would also wait for the lab host's dirty pages.
            temporary_path.write_bytes(data)
            temporary_path.replace(self.directory / name)
