"""The facts of a machine. None means unknown: the capture does not contain the fact, or this user may not read it."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from partitioner.model.cpus import Cpus
from partitioner.model.setting import FirmwareLine

CoreType = Literal["performance", "efficiency"]


class Core(Struct, frozen=True, forbid_unknown_fields=True):
    cpus: Cpus
    type: CoreType | None = None
    package: int | None = None
    node: int | None = None


class Node(Struct, frozen=True, forbid_unknown_fields=True):
    id: int
    cpus: Cpus
    memory_bytes: int | None = None
    hugepages: dict[int, int] = {}
    """Page size in bytes to the number of pages that other programs have reserved."""
    boot_hugepages: dict[int, int] = {}
    """How many of `hugepages` the kernel command line reserved and no program uses. VMs may use these."""


class Processor(Struct, frozen=True, forbid_unknown_fields=True):
    vendor: str | None = None
    brand: str | None = None
    family: int | None = None
    model: int | None = None
    microcode: str | None = None
    flags: frozenset[str] | None = None
    architecture: str | None = None
    """Set only if it is not x86-64."""

    def has(self, flag: str) -> bool | None:
        return None if self.flags is None else flag in self.flags


class Kernel(Struct, frozen=True, forbid_unknown_fields=True):
    release: str | None = None
    preempt_rt: bool | None = None
    features: dict[str, bool] = {}
    """Build options without CONFIG_, such as NO_HZ_FULL. One that is absent here is unknown."""
    lockdown: str | None = None

    def at_least(self, major: int, minor: int) -> bool | None:
        match = re.match(r"(\d+)\.(\d+)", self.release or "")
        return (int(match[1]), int(match[2])) >= (major, minor) if match else None


class Kvm(Struct, frozen=True, forbid_unknown_fields=True):
    state: Literal["usable", "absent", "denied", "unusable", "unknown"] = "unknown"
    reason: str = ""
    parameters: frozenset[str] | None = None
    """Names of the kvm module's parameters."""
    pmu: bool | None = None
    """The kvm module's `enable_pmu`: whether guests can use hardware counters."""


class Nic(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    driver: str | None = None
    pci_address: str | None = None
    pci_id: str | None = None
    """Vendor and device, as in 8086:125b."""
    node: int | None = None
    iommu_group: int | None = None
    tx_queues: int | None = None
    ptp_clock: int | None = None
    mac: str | None = None
    master: str | None = None
    """The bridge or bond that it is part of."""
    uses: tuple[str, ...] = ()
    """How the host relies on it, directly or through a bridge, bond or VLAN. Each is a predicate of the port."""
    default_route: bool = False


class PciDevice(Struct, frozen=True, forbid_unknown_fields=True):
    address: str
    id: str | None = None
    """Vendor and device, as in 8086:125b."""
    class_code: str | None = None
    """Class and subclass, as in 0200."""

    @property
    def bridge(self) -> bool:
        """A PCI bridge or port, which may stay with the host when the rest of its IOMMU group goes to a VM."""
        return self.class_code == "0604"


Positive = Annotated[int, Meta(ge=1)]
Width = Annotated[int, Meta(ge=1, le=64)]
Unsigned = Annotated[int, Meta(ge=0)]


class Cache(Struct, frozen=True, forbid_unknown_fields=True):
    level: int
    cpus: Cpus
    id: Unsigned | None = None
    size_bytes: Positive | None = None
    ways: Width | None = None


class Allocation(Struct, frozen=True, forbid_unknown_fields=True):
    """One cache resource of resctrl."""

    bits: Width
    min_bits: Unsigned = 1
    shareable: Unsigned = 0


class Bandwidth(Struct, frozen=True, forbid_unknown_fields=True):
    least: Unsigned = 10
    step: Positive = 10


class ResctrlGroup(Struct, frozen=True, forbid_unknown_fields=True):
    schemata: dict[str, dict[int, Unsigned]]
    cpus: Cpus = frozenset()
    in_use: bool = False
    """It has CPUs or tasks, or reserves its ways exclusively."""


class Resctrl(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    mounted: bool
    """If it is not, the rest is inferred from the CPU's flags and its caches' ways."""
    caches: dict[str, Allocation] = {}
    """By resctrl's names: L3, or L3CODE and L3DATA, and the same for L2."""
    bandwidth: Bandwidth | None = None
    """Only if limits are percentages."""
    classes: Positive | None = None
    default: dict[str, dict[int, Unsigned]] = {}
    """The schemata of the default group."""
    groups: dict[str, ResctrlGroup] = {}
    """The groups that rtpart does not manage."""
    switched_off: frozenset[str] = frozenset()
    """The options of `rdt=` that are disabled in the running kernel."""


class Scaling(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """CPUs whose frequency is set in the same way, within the same range."""

    cpus: Cpus
    driver: str
    lowest_khz: Positive
    base_khz: Positive | None = None
    highest_khz: Positive
    steps_khz: tuple[Positive, ...] = ()
    """Ascending. Only for a driver that has a table."""
    governors: tuple[str, ...] = ()
    epp: bool = False


class Span(Struct, frozen=True, forbid_unknown_fields=True):
    lowest_khz: Positive
    highest_khz: Positive


class Frequencies(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    scaling: tuple[Scaling, ...] = ()
    shared_policies: tuple[Cpus, ...] = ()
    shared_clocks: tuple[Cpus, ...] = ()
    """As the driver reports them. Siblings and the cores of one L2 module share a clock too."""
    turbo: bool | None = None
    uncores: dict[str, Span] = {}
    """By the name of the driver's sysfs directory."""
    gpu: Span | None = None


class Link(Struct, frozen=True, forbid_unknown_fields=True):
    """The PCIe path from the processor to one network port."""

    cpu_attached: bool | None = None
    aspm: bool | None = None
    ptm: bool | None = None


class Board(Struct, frozen=True, forbid_unknown_fields=True):
    idle_states: dict[str, Unsigned] | None = None
    """Name to exit latency in microseconds, of the enabled states other than polling."""
    links: dict[str, Link] = {}
    memory_channels: dict[str, bool] | None = None
    """Whether each channel has a memory module."""
    idle_overrides: dict[str, bool] = {}
    """The states that were enabled (true) or disabled (false) in sysfs, contrary to the firmware's default."""


class Machine(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: Literal[1] = 1
    modelled: str | None = None
    """A description of the modelled machine, if this was not read from a real one."""
    identity: str | None = None
    """A hash that differs between machines and reveals nothing about one."""
    virtual: bool | None = None
    processor: Processor = Processor()
    cpus: Cpus
    offline_cpus: Cpus = frozenset()
    cores: tuple[Core, ...]
    hybrid: bool | None = None
    l2_groups: tuple[Cpus, ...] = ()
    l3_groups: tuple[Cpus, ...] = ()
    caches: tuple[Cache, ...] = ()
    resctrl: Resctrl | None = None
    frequencies: Frequencies = Frequencies()
    board: Board = Board()
    firmware: tuple[FirmwareLine, ...] = ()
    """The checklist that follows from the other facts. Only `inspect` fills it in, and nothing reads it."""
    nodes: tuple[Node, ...] = ()
    memory_bytes: int | None = None
    hugepages: dict[int, int] = {}
    """As in a node, for the whole machine. A kernel without NUMA has only this, and no nodes."""
    boot_hugepages: dict[int, int] = {}
    """As in a node, on a kernel without NUMA."""
    kernel: Kernel = Kernel()
    kvm: Kvm = Kvm()
    nics: tuple[Nic, ...] = ()
    pci: tuple[PciDevice, ...] = ()
    iommu_groups: dict[int, tuple[str, ...]] | None = None
    iommu_address_bits: int | None = None
    """The width of the addresses that every IOMMU can map."""
    timed_gpio: bool = False
    """The kernel can output a pulse per second through Timed-GPIO."""
    managers: frozenset[str] = frozenset()
    """Running systemd units that tune the machine themselves."""
    inferred: dict[str, str] = {}
    """Each fact that was inferred and not read, with the reason."""
