"""Parses /proc/cpuinfo, and detects the architecture and virtualisation."""

import re

from msgspec.structs import replace

from partitioner.machine.facts import Processor
from partitioner.machine.sysfs import CPU
from partitioner.system.host import System

_CPUINFO_PATTERNS = frozendict(
    {
        "arm": r"^CPU architecture\s*: *[1-7]",
        "aarch64": r"^CPU (implementer|architecture)\s*:",
        "riscv": r"^(isa\s*: *rv|hart\s*:)",
        "powerpc": r"^(timebase\s*:|cpu\s*: *(POWER|PPC))",
        "s390": r"^vendor_id\s*: *IBM/S390",
        "loongarch": r"^CPU Family\s*: *Loongson",
        "mips": r"^(isa\s*: *mips|cpu model\s*:)",
    }
)
_RELEASE_SUFFIX = re.compile(r"[-.](arm64|aarch64|armmp|riscv64|ppc64(?:le|el)?|powerpc64le|s390x|loong64|i?686)\b")


def read_processor(system: System, cpuinfo: str) -> Processor:
    return replace(parse_processor(cpuinfo), architecture=_detect_architecture(system, cpuinfo))


def _detect_architecture(system: System, cpuinfo: str) -> str | None:
    """Return the kernel's architecture, or None if it is x86-64 or unknown. A capture can lack any of the sources."""
    if name := system.read_text("/proc/sys/kernel/arch"):
        return None if name == "x86_64" else name
    for name, pattern in _CPUINFO_PATTERNS.items():
        if re.search(pattern, cpuinfo, re.MULTILINE):
            return name
    if match := re.match(r"cpu:type:(?!x86)(\w+)", system.read_text(f"{CPU}/modalias") or ""):
        return match[1]
    if system.exists(f"{CPU}/cpu0/regs/identification/midr_el1"):
        return "aarch64"
    match = _RELEASE_SUFFIX.search(system.read_text("/proc/sys/kernel/osrelease") or "")
    return match[1] if match else None


def parse_processor(cpuinfo: str) -> Processor:
    fields = _parse_fields(cpuinfo.partition("\n\n")[0])
    return Processor(
        vendor=fields.get("vendor_id"),
        brand=" ".join(fields.get("model name", "").split()) or None,
        family=_parse_number(fields, "cpu family"),
        model=_parse_number(fields, "model"),
        microcode=fields.get("microcode"),
        flags=frozenset(fields["flags"].split()) if "flags" in fields else None,
    )


def parse_core_ids(cpuinfo: str) -> dict[int, tuple[int | None, int | None]]:
    """Return the package id and the core id of each online CPU."""
    return {
        cpu: (_parse_number(fields, "physical id"), _parse_number(fields, "core id"))
        for fields in map(_parse_fields, cpuinfo.split("\n\n"))
        if (cpu := _parse_number(fields, "processor")) is not None
    }


def is_virtual(system: System, processor: Processor) -> bool | None:
    # QEMU can hide the hypervisor flag, and then still names itself in the CPU's brand or the board's vendor.
    if "QEMU" in (processor.brand or "") or system.read_text("/sys/class/dmi/id/sys_vendor") == "QEMU":
        return True
    return processor.has("hypervisor")


def is_bare_metal(system: System) -> bool:
    """Whether timing measured here is representative."""
    return is_virtual(system, parse_processor(system.read_text("/proc/cpuinfo") or "")) is False


def _parse_fields(block: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in block.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _parse_number(fields: dict[str, str], key: str) -> int | None:
    return int(fields[key]) if fields.get(key, "").isdecimal() else None
