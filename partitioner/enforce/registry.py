"""The kinds of setting, by the names that plans and journals store."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from partitioner.enforce.handler import KindHandler
from partitioner.resources.common.kind import Kind, UnknownKind
lazy from partitioner.enforce.applied_domains import read_applied_domain
lazy from partitioner.enforce.boot.cmdline_kind import KernelCmdline
lazy from partitioner.enforce.boot.kinds import BootEntry, StartUp
lazy from partitioner.enforce.boot.next_boot import NextBoot
lazy from partitioner.resources.cache.kinds import DefaultGroup, ManagedGroup, Mount
lazy from partitioner.resources.common.files import CpuMask, FileValue
lazy from partitioner.resources.common.msr import MsrDriver, Msrs
lazy from partitioner.resources.common.service import Service
lazy from partitioner.resources.common.units import StoppedUnit
lazy from partitioner.resources.cpu.kinds.cgroups import VmCgroups
lazy from partitioner.resources.cpu.kinds.diagnostics import Tracers, WatchdogCpus
lazy from partitioner.resources.cpu.kinds.irqs import Irqs
lazy from partitioner.resources.cpu.kinds.scheduler import FairServer, KernelThreadProgress
lazy from partitioner.resources.cpu.kinds.threads import CpuThreadsKind, TaskExclusionKind, VmThreadsKind
lazy from partitioner.resources.kernel.kinds import KernelArg, OnlineCpus, PreemptRt, SplitLocks
lazy from partitioner.resources.memory.kinds.apparmor import NumaRuleKind
lazy from partitioner.resources.memory.kinds.hugepages import BestEffortPages, HugePagePool
lazy from partitioner.resources.memory.kinds.hugetlbfs import Hugetlbfs
lazy from partitioner.resources.networks.kinds.networks import AttachmentKind, IpForwardingKind, NetworkKind
lazy from partitioner.resources.networks.kinds.shared_memory import SharedMemoryKind
lazy from partitioner.resources.passthrough.kinds.pci import PciDeviceKind
lazy from partitioner.resources.passthrough.kinds.usb import UsbDeviceKind
lazy from partitioner.resources.power.kinds.cpufreq import CpuPolicy, FrequencyFloor, Gpu, Uncore
lazy from partitioner.resources.power.kinds.throttling import Unthrottled
lazy from partitioner.resources.ptp.kinds.apparmor import PtpAppArmorKind
lazy from partitioner.resources.ptp.kinds.clocks import SlewOnlyKind, TaiOffsetKind
lazy from partitioner.resources.ptp.kinds.guest import FieldbusKind, GuestClockKind
lazy from partitioner.resources.ptp.kinds.pps import PpsKind
lazy from partitioner.resources.ptp.kinds.ptm import PtmKind
lazy from partitioner.resources.ptp.kinds.ptp import PtpLockKind
lazy from partitioner.resources.services.kinds.host_services import CompetingManagers, SleepDisabled
lazy from partitioner.resources.services.kinds.oom import OomScores
lazy from partitioner.resources.tsn.kinds.ethtool import (
    EthtoolKind,
    FlowControlKind,
    PreemptionKind,
    RssKind,
    SteeringKind,
)
lazy from partitioner.resources.tsn.kinds.guest_port import GuestPortKind
lazy from partitioner.resources.tsn.kinds.irqs import PortIrqsKind, VhostThreadsKind
lazy from partitioner.resources.tsn.kinds.link import AspmKind, CarrierKind, HostIpv6Kind, LinkStateKind
lazy from partitioner.resources.tsn.kinds.network_managers import UnmanagedKind
lazy from partitioner.resources.tsn.kinds.qdiscs import QdiscsKind, TapKind
lazy from partitioner.resources.vm.kinds.domain import Domain, Guest, GuestTuning
lazy from partitioner.resources.vm.kinds.platform import GuestPlatform
lazy from partitioner.resources.vm.kinds.storage import Storage

# A lambda defers its lazy import, so a plan loads only the libraries that its settings need.
KINDS: Mapping[str, Callable[[], Kind[Any, Any]]] = frozendict(
    {
        "file": lambda: FileValue(),
        "cpumask": lambda: CpuMask(),
        "hugepages": lambda: HugePagePool(),
        "best-effort-hugepages": lambda: BestEffortPages(),
        "kernel-cmdline": lambda: KernelCmdline(),
        "competing-managers": lambda: CompetingManagers(),
        "sleep-disabled": lambda: SleepDisabled(),
        "kernel-arg": lambda: KernelArg(),
        "preempt-rt": lambda: PreemptRt(),
        "online": lambda: OnlineCpus(),
        "split-locks": lambda: SplitLocks(),
        "stopped-unit": lambda: StoppedUnit(),
        "service": lambda: Service(),
        "resctrl": lambda: Mount(),
        "resctrl-default": lambda: DefaultGroup(),
        "resctrl-group": lambda: ManagedGroup(),
        "msr-driver": lambda: MsrDriver(),
        "msr": lambda: Msrs(),
        "cpufreq": lambda: CpuPolicy(),
        "cpufreq-floor": lambda: FrequencyFloor(),
        "fair-server": lambda: FairServer(),
        "kthread-progress": lambda: KernelThreadProgress(),
        "unthrottled": lambda: Unthrottled(),
        "uncore": lambda: Uncore(),
        "gpu-clock": lambda: Gpu(),
        "absent": lambda: Kind(),
        "start-up": lambda: StartUp(),
        "boot-entry": lambda: BootEntry(),
        "irqs": lambda: Irqs(),
        "vm-threads": lambda: VmThreadsKind(),
        "cpu-threads": lambda: CpuThreadsKind(),
        "tasks": lambda: TaskExclusionKind(),
        "vm-cgroups": lambda: VmCgroups(),
        "tracers": lambda: Tracers(),
        "watchdog-cpus": lambda: WatchdogCpus(),
        "oom-scores": lambda: OomScores(),
        "next-boot": lambda: NextBoot(),
        "ethtool": lambda: EthtoolKind(),
        "nic-pause": lambda: FlowControlKind(),
        "nic-preemption": lambda: PreemptionKind(),
        "nic-ipv6": lambda: HostIpv6Kind(),
        "nic-unmanaged": lambda: UnmanagedKind(),
        "nic-rss": lambda: RssKind(),
        "nic-steering": lambda: SteeringKind(),
        "nic-link": lambda: LinkStateKind(),
        "nic-carrier": lambda: CarrierKind(),
        "nic-aspm": lambda: AspmKind(),
        "qdiscs": lambda: QdiscsKind(),
        "nic-tap": lambda: TapKind(),
        "nic-irqs": lambda: PortIrqsKind(),
        "vhost-threads": lambda: VhostThreadsKind(),
        "pci-device": lambda: PciDeviceKind(),
        "tai-offset": lambda: TaiOffsetKind(),
        "slew-only": lambda: SlewOnlyKind(),
        "pps": lambda: PpsKind(),
        "ptp-lock": lambda: PtpLockKind(),
        "ptp-apparmor": lambda: PtpAppArmorKind(),
        "guest-port": lambda: GuestPortKind(),
        "ptm": lambda: PtmKind(),
        "guest-clock": lambda: GuestClockKind(),
        "fieldbus": lambda: FieldbusKind(),
        "domain": lambda: Domain(read_applied_domain),
        "guest": lambda: Guest(),
        "guest-platform": lambda: GuestPlatform(),
        "storage": lambda: Storage(read_applied_domain),
        "usb": lambda: UsbDeviceKind(),
        "network": lambda: NetworkKind(),
        "ip-forwarding": lambda: IpForwardingKind(),
        "apparmor-numa": lambda: NumaRuleKind(),
        "hugetlbfs": lambda: Hugetlbfs(),
        "attached": lambda: AttachmentKind(),
        "shmem": lambda: SharedMemoryKind(),
        "guest-tuning": lambda: GuestTuning(),
    }
)


@cache
def get_kind(name: str) -> KindHandler:
    return KindHandler(KINDS.get(name, UnknownKind)())
