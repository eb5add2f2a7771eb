"""A scenario: a host, a spec, and steps with their expected results."""

from pathlib import Path

from msgspec import Struct

from partitioner.lab.image.root import Software
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.spec.types import Spec

STEP_TIMEOUT_S = 300.0
EXPERIMENT_TIMEOUT_S = 3600.0


class Expectation(Struct, frozen=True):
    exit: int | None = 0
    """None accepts any exit code."""
    finding: tuple[str, ...] = ()
    no_finding: tuple[str, ...] = ()
    output: tuple[str, ...] = ()
    no_output: tuple[str, ...] = ()
    output_matches: str | None = None
    limits: dict[str, int] = {}
    """Timing limits by name. Each value is a count or a time in nanoseconds."""

    @property
    def reads_findings(self) -> bool:
        return bool(self.finding or self.no_finding)


class Step(Struct, frozen=True):
    do: str
    name: str = ""
    args: tuple[str, ...] = ()
    command: str = ""
    vm: str | None = None
    file: Path | None = None
    to: str = ""
    source_path: str = ""
    """The value of the scenario key `from`."""
    kind: str = ""
    cpu: int | None = None
    nic: str | None = None
    planned: bool = True
    kernel_args: tuple[str, ...] = ()
    panics: bool = False
    expect: Expectation = Expectation()
    timeout_s: float = STEP_TIMEOUT_S
    within_s: float = 0


class Scenario(Struct, frozen=True, kw_only=True):
    name: str
    source: Path | None = None
    """None if the scenario was generated from a spec."""
    spec: Path
    loaded_spec: Spec
    machine_config: MachineConfig = MachineConfig()
    software: Software = Software()
    debian_disk: bool = False
    planned: bool = True
    kernel_args: tuple[str, ...] = ()
    files: dict[str, Path] = {}
    """Keyed by absolute path in the host. It includes the files that the spec refers to."""
    disks: dict[str, Path] = {}
    steps: tuple[Step, ...] = ()
