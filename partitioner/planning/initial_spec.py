"""Generating the spec that `init` writes: one PLC and one HMI, as large as the machine allows."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

from partitioner.machine.facts import Machine
from partitioner.model.finding import Finding, Refused
from partitioner.model.units import GIB, MIB, format_frequency
from partitioner.planning.planner import make_plan
from partitioner.resources.memory.plan import HOST_RESERVE
from partitioner.resources.power.plan.frequency import BUS_KHZ
from partitioner.spec.load import parse_spec

_MEMORY_STEP_BYTES = 256 * MIB
_FREQUENCY_LINE = 'frequency = "base"'
_MIN_UNCORE_KHZ = 2_100_000  # the base frequency of a low-power processor would slow every L3 and memory access
_CAPACITY_CODES = ("not-enough-cores", "host-memory-starved", "core-type-unknown", "boot-cpu-realtime")


def generate_initial_spec(machine: Machine) -> str:
    """Return the first candidate that fits `machine`. Errors other than capacity are left for `plan` to report."""
    refusal = Refused()
    for text in _generate_candidates(machine):
        errors = _find_plan_errors(text, machine)
        if capacity_errors := [finding for finding in errors if finding.code in _CAPACITY_CODES]:
            refusal = Refused(capacity_errors[-1])
            continue
        with_fixed_frequency = text.replace(f"# {_FREQUENCY_LINE:28}", f"{_FREQUENCY_LINE:30}")
        return with_fixed_frequency if _find_plan_errors(with_fixed_frequency, machine) == errors else text
    raise refusal


def _find_plan_errors(text: str, machine: Machine) -> list[Finding]:
    try:
        make_plan(parse_spec(tomllib.loads(text), Path("spec.toml")), machine)
    except Refused as refusal:
        return [finding for finding in refusal.findings if finding.severity == "error"]
    return []


def _generate_candidates(machine: Machine) -> Iterator[str]:
    """Yield commented specs in order of decreasing resource requirements."""
    available_bytes = (machine.memory_bytes or 8 * GIB) - HOST_RESERVE
    plc_bytes, hmi_bytes = (
        max(
            _MEMORY_STEP_BYTES,
            min(maximum_bytes, available_bytes // divisor // _MEMORY_STEP_BYTES * _MEMORY_STEP_BYTES),
        )
        for maximum_bytes, divisor in ((GIB, 4), (4 * GIB, 2))
    )
    cores = "cores = 1                     # whole cores for loops, one FIFO vCPU each"
    last = f'cpus = "{min(machine.cores[-1].cpus)}"'
    for loop_lines in (cores, f'{cores}\ncore_type = "efficiency"', f"{last:30}# its loop CPU, by number"):
        for housekeeping, hmi_cores in (("dedicated", "rest"), ("dedicated", "shared"), ("shared", "shared")):
            for memory in dict.fromkeys(((plc_bytes, hmi_bytes), (_MEMORY_STEP_BYTES, _MEMORY_STEP_BYTES))):
                yield _format_spec(machine, loop_lines, housekeeping, hmi_cores, *memory)


def _format_spec(
    machine: Machine, loop_lines: str, housekeeping: str, hmi_cores: str, plc_bytes: int, hmi_bytes: int
) -> str:
    brand = "".join(filter(str.isprintable, machine.processor.brand or "this machine"))
    return f"""\
# For {brand}: {len(machine.cores)} cores.
# `rtpart plan` shows what this file would do, and `rtpart apply` does it.
version = 1
name = "my-machine"

[host]
cores = 1                     # for the host's own work; includes the boot core
{_format_uncore_line(machine)}
[vm.plc]
role = "realtime"
{loop_lines}
{f'housekeeping = "{housekeeping}"':30}# vCPU 0 has a "dedicated" core, or is "shared" with the host
memory = "{_format_size_literal(plc_bytes)}"
loop = {{ period = "1ms" }}
# {_FREQUENCY_LINE:28}# a fixed clock keeps execution times steady
# disk = "/srv/plc.qcow2"     # with no disk, the VM boots the built-in guest

[vm.hmi]
role = "best-effort"
{f'cores = "{hmi_cores}"':30}# "rest", a number, or "shared" with the host
memory = "{_format_size_literal(hmi_bytes)}"
"""


def _format_uncore_line(machine: Machine) -> str:
    """Return the line that fixes the uncore at a sustainable frequency, or "" without the uncore driver."""
    spans = machine.frequencies.uncores.values()
    if not spans:
        return ""
    lowest_khz, highest_khz = max(span.lowest_khz for span in spans), min(span.highest_khz for span in spans)
    # The maximum would take power from the cores, and a fanless machine may not sustain it.
    base_khz = max((scaling.base_khz or 0 for scaling in machine.frequencies.scaling), default=0)
    uncore_khz = min(max(base_khz // BUS_KHZ * BUS_KHZ, _MIN_UNCORE_KHZ, lowest_khz), highest_khz)
    assignment = f'uncore_frequency = "{format_frequency(uncore_khz).replace(" ", "")}"'
    return f"{assignment:30}# a fixed uncore frequency keeps L3 and memory latency constant\n"


def _format_size_literal(size: int) -> str:
    return f"{size // GIB}GiB" if size % GIB == 0 else f"{size // MIB}MiB"
