"""The running kernel and its build configuration."""

import re
import zlib

from partitioner.machine.facts import Kernel
from partitioner.model.cmdline import KernelArgument, parse_cmdline
from partitioner.system.host import System

FEATURES = (
    "CPUSETS",
    "CPU_FREQ",
    "CPU_IDLE",
    "CPU_ISOLATION",
    "DEBUG_FS",
    "HIGH_RES_TIMERS",
    "HUGETLBFS",
    "HWLAT_TRACER",
    "KSM",
    "KVM",
    "NET_SCH_CBS",
    "NET_SCH_ETF",
    "NET_SCH_MQPRIO",
    "NET_SCH_TAPRIO",
    "NO_HZ_FULL",
    "NUMA",
    "NUMA_BALANCING",
    "OSNOISE_TRACER",
    "PCIE_PTM",
    "PREEMPT_RT",
    "PTP_1588_CLOCK",
    "RCU_NOCB_CPU",
    "RT_GROUP_SCHED",
    "TIMERLAT_TRACER",
    "TRANSPARENT_HUGEPAGE",
    "VFIO",
    "VFIO_PCI",
    "VHOST_NET",
    "X86_CPU_RESCTRL",
    "X86_MSR",
)


def read_kernel(system: System) -> Kernel:
    lockdown = re.search(r"\[(\w+)\]", system.read_text("/sys/kernel/security/lockdown") or "")
    return Kernel(
        read_release(system), is_preempt_rt(system), _read_features(system), lockdown[1] if lockdown else None
    )


def read_running_arguments(system: System) -> list[KernelArgument]:
    return parse_cmdline(system.read_text("/proc/cmdline") or "")


def read_release(system: System) -> str | None:
    return system.read_text("/proc/sys/kernel/osrelease") or _parse_banner(system, r"(\S+)")


def is_preempt_rt(system: System) -> bool | None:
    """Prefer the running kernel's build string, because a file in /boot may belong to another build."""
    if system.read_text("/sys/kernel/realtime") == "1":
        return True
    if build := system.read_text("/proc/sys/kernel/version") or _parse_banner(system, r"\S+[^#]*(#.*)"):
        return bool(re.search(r"\bPREEMPT[_ ]RT\b", build))  # before 5.4 the patch set wrote it with a space
    return _read_features(system).get("PREEMPT_RT")


def _parse_banner(system: System, pattern: str) -> str | None:
    found = re.match(f"Linux version {pattern}", system.read_text("/proc/version") or "")
    return found[1] if found else None


def _read_features(system: System) -> dict[str, bool]:
    config = "\n" + _read_config(system)
    built = set(re.findall(rf"\nCONFIG_({'|'.join(FEATURES)})=[ym]\b", config))
    return {name: name in built for name in FEATURES} if "\nCONFIG_" in config else {}


def _read_config(system: System) -> str:
    try:
        return zlib.decompress(system.read_bytes("/proc/config.gz") or b"", wbits=31).decode(errors="replace")
    except zlib.error:
        return system.read_text(f"/boot/config-{read_release(system)}") or ""
