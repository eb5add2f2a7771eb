"""result.json. schemas/lab-result.json is generated from these types."""

from typing import Any, Literal, override

import msgspec
from msgspec import Struct, field

from partitioner.lab.vm.qemu import Accelerator
from partitioner.model.finding import Finding

Verdict = Literal["passed", "failed", "error", "interrupted", "skipped"]


class Check(Struct, frozen=True):
    """One expectation of a step. No lab host's timing is representative, so only functional ones are evaluated."""

    what: str
    expected: str = field(name="wanted")
    found: str
    verdict: Literal["passed", "failed", "not-judged"]
    kind: Literal["functional", "timing"] = "functional"
    detail: str | msgspec.UnsetType = msgspec.UNSET
    """For a failed exit code: the script's failing line, and the errors that the command reported."""

    @override
    def __str__(self) -> str:
        return f"{self.what}: wanted {self.expected}, found {self.found}" + (f"; {self.detail}" if self.detail else "")


class Outcome(Struct, frozen=True, kw_only=True):
    """The boot or one step. Times are seconds since the command began."""

    do: str
    title: str
    verdict: Verdict = "skipped"
    exit: int | None = None
    started_s: float | None = None
    ended_s: float | None = None
    first_sample_s: float | None = None
    """For a measure step: an upper bound on the time of the first sample."""
    log: str | None = None
    """Like `run`, a file name in the scenario's directory."""
    run: str | None = None
    checks: tuple[Check, ...] = ()
    findings: tuple[Finding, ...] = ()


class Versions(Struct, frozen=True, kw_only=True):
    """The software versions. A version is null if the host stopped before it was read."""

    rtpart: str
    flavour: str
    image: str
    kernel: str | None = None
    libvirt: str | None = None
    qemu: str | None = None
    linuxptp: str | None = None


class ScenarioResult(Struct, frozen=True, kw_only=True):
    """The result of one scenario. Its artifacts are in the directory `name`, beside result.json."""

    name: str
    functional: Verdict = "skipped"
    timing: Literal["no-limits", "not-judged"]
    accelerator: Accelerator | None = None
    representative: Literal[False] = False
    repeat: str
    """The shell command that repeats the scenario."""
    versions: Versions
    boot: Outcome = Outcome(do="boot", title="boot")
    steps: tuple[Outcome, ...]


class Results(Struct, frozen=True, kw_only=True):
    """The results of one `rtpart lab run`."""

    version: Literal[1] = 1
    ok: bool
    started: str
    directory: str = field(name="folder")
    cache_key: str
    scenarios: tuple[ScenarioResult, ...]
    findings: tuple[Finding, ...]
    """The findings of every boot and step."""


def make_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Results)}
