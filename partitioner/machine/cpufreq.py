"""The capabilities of the frequency drivers. The current frequency is never read, since that can interrupt a CPU."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from partitioner.machine.facts import Frequencies, Processor, Scaling, Span
from partitioner.machine.sysfs import CPU, read_cpu_set
from partitioner.model.cpus import Cpus
from partitioner.model.units import parse_frequency
from partitioner.system.host import System

UNCORE = f"{CPU}/intel_uncore_frequency"
MHZ = 1000
_DRM = "/sys/class/drm"
_INTEGRATED = "0000:00:02.0"


def get_policy_directory(cpu: int) -> str:
    return f"{CPU}/cpu{cpu}/cpufreq"


def list_interrupting_files(cpu: int) -> tuple[str, ...]:
    """Return the probed files whose read interrupts `cpu`, because the kernel fills them from its registers."""
    return f"{get_policy_directory(cpu)}/base_frequency", f"{CPU}/cpu{cpu}/acpi_cppc/nominal_freq"


def read_frequencies(system: System, processor: Processor, cpus: Cpus) -> Frequencies:
    cpus_by_scaling: dict[Scaling, Cpus] = {}
    policies, clocks = set(), set()
    for cpu in sorted(cpus):
        directories = (get_policy_directory(cpu), f"{CPU}/cpufreq/policy{cpu}")
        directory = next((path for path in directories if system.exists(f"{path}/scaling_driver")), None)
        if directory and (scaling := _read_scaling(system, processor, cpu, directory)):
            policy, related, domain = (
                (read_cpu_set(system, f"{directory}/{name}_cpus") or frozenset()) & cpus | {cpu}
                for name in ("affected", "related", "freqdomain")
            )
            cpus_by_scaling[scaling] = cpus_by_scaling.get(scaling, frozenset()) | policy
            policies.add(policy)
            clocks.add(related | domain)
    return Frequencies(
        scaling=tuple(replace(scaling, cpus=members) for scaling, members in cpus_by_scaling.items()),
        shared_policies=tuple(sorted((group for group in policies if len(group) > 1), key=sorted)),
        shared_clocks=tuple(sorted((group for group in clocks if len(group) > 1), key=sorted)),
        turbo=_read_turbo(system) if cpus_by_scaling else None,
        uncores=dict(_read_uncores(system)),
        gpu=next((span for _, span in find_gpu_limits(system)), None),
    )


def read_steps(system: System, directory: str) -> tuple[int, ...]:
    tokens = (system.read_text(f"{directory}/scaling_available_frequencies") or "").split()
    return tuple(sorted({int(token) for token in tokens if token.isdecimal()} - {0}))


def find_gpu_limits(system: System) -> Iterator[tuple[tuple[str, ...], Span]]:
    """Yield, for each frequency domain of the integrated GPU, its limit files (the minimum first) and its range."""
    for card in (f"{_DRM}/card{number}" for number in system.list_numbered(_DRM, "card")):
        if not (system.read_link(f"{card}/device") or "").endswith(_INTEGRATED):
            continue
        clocks = [(f"{card}/gt_{{}}_freq_mhz", ("min", "max", "boost"), ("RPn", "RP0"))] + [
            (f"{card}/device/tile0/gt{gt}/freq0/{{}}_freq", ("min", "max"), ("rpn", "rp0"))
            for gt in system.list_numbered(f"{card}/device/tile0", "gt")
        ]
        for pattern, limits, ends in clocks:
            lowest, highest = (system.read_int(pattern.format(end)) for end in ends)
            if lowest and highest:
                yield tuple(map(pattern.format, limits)), Span(lowest * MHZ, highest * MHZ)


def _read_scaling(system: System, processor: Processor, cpu: int, directory: str) -> Scaling | None:
    lowest, highest = (system.read_int(f"{directory}/cpuinfo_{end}_freq") for end in ("min", "max"))
    if not lowest or not highest:
        return None
    steps = read_steps(system, directory)
    return Scaling(
        cpus=frozenset(),
        driver=system.read_text(f"{directory}/scaling_driver") or "",
        lowest_khz=lowest,
        base_khz=system.read_int(f"{directory}/base_frequency") or _infer_base_khz(system, processor, cpu, steps),
        highest_khz=steps[-1] if steps else highest,
        steps_khz=steps,
        governors=tuple(sorted((system.read_text(f"{directory}/scaling_available_governors") or "").split())),
        epp=system.exists(f"{directory}/energy_performance_preference"),
    )


def _infer_base_khz(system: System, processor: Processor, cpu: int, steps: tuple[int, ...]) -> int | None:
    if steps:
        # ACPI lists Intel's entire turbo range as one step, 1 MHz above base.
        return steps[-2] if steps[-1] - MHZ in steps else steps[-1]
    if nominal := system.read_int(f"{CPU}/cpu{cpu}/acpi_cppc/nominal_freq"):
        return nominal * MHZ
    branded = re.search(r"@ ([1-9]\.[0-9]{1,3}GHz)", processor.brand or "")
    return parse_frequency(branded[1]) if branded else None


def _read_turbo(system: System) -> bool | None:
    if (off := system.read_int(f"{CPU}/intel_pstate/no_turbo")) is not None:
        return not off
    boost = system.read_int(f"{CPU}/cpufreq/boost")
    return None if boost is None else bool(boost)


def _read_uncores(system: System) -> Iterator[tuple[str, Span]]:
    # Newer servers also list each fabric cluster, which the directory of its package covers.
    for name in (name for name in system.list_directory(UNCORE) if name.startswith("package_")):
        lowest, highest = (system.read_int(f"{UNCORE}/{name}/initial_{end}_freq_khz") for end in ("min", "max"))
        if lowest and highest:
            yield name, Span(lowest, highest)
