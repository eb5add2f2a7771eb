"""A checked spec, with defaults filled in and quantities in base units. schemas/spec.json describes each key."""

from ipaddress import IPv4Interface
from typing import Literal

from msgspec import Struct, field

from partitioner.model.address import Address
from partitioner.model.plan import FailedAudit, Loop, Role
from partitioner.model.ptp import BusRole, BusSocket, BusTrigger, Ptp
from partitioner.model.tsn import Gate, Mode, Traffic

Level = int | Literal["lowest", "base", "turbo"]
"""A frequency in kHz, or a name whose frequency depends on the machine."""


class Range(Struct, frozen=True):
    min: Level = "lowest"
    max: Level = "turbo"


FLOATING = Range()


class CacheAllocation(Struct, frozen=True):
    """A cache allocation."""

    amount: int
    unit: Literal["ppm", "ways", "bytes"]


class VmTuning(Struct, frozen=True):
    cache: CacheAllocation | None = None
    bandwidth_percent: int | None = None
    frequency: Range | None = None
    frequency_requests: Range | None = None
    idle_latency_ns: int | Literal["any"] | None = None


class HostTuning(Struct, frozen=True):
    frequency: Range | None = None
    uncore_frequency: Range | None = None
    gpu_khz: int | None = None
    cache_backend: Literal["auto", "resctrl", "msr"] = "auto"
    cache_ways: int | None = None
    confine_gpu: bool = True


class HostSpec(Struct, frozen=True):
    cores: int = 1
    cpus: str | None = None
    split_lock: Literal["throttle", "fatal", "off"] = "throttle"
    mitigations: Literal["keep", "off"] = "keep"
    kernel_args: tuple[str, ...] = ()
    tuning: HostTuning = field(default=HostTuning(), name="silicon")
    failed_audit: FailedAudit = "block-vital"


class Disk(Struct, frozen=True):
    path: str
    format: Literal["raw", "qcow2"]
    block: bool = False
    bus: Literal["virtio", "sata"] | None = None


class Display(Struct, frozen=True):
    listen: str = "127.0.0.1"
    """An address, `socket` or `none`."""
    port: int | None = None


class Hardware(Struct, frozen=True, kw_only=True):
    windows: bool = False
    uefi: bool = False
    isos: tuple[Disk, ...] = ()
    display: Display | None = None
    """None keeps the template's display."""
    gpu: str | None = None
    pci: tuple[str, ...] = ()
    usb: tuple[str, ...] = ()
    renew_identity: bool = False


class Network(Struct, frozen=True):
    vms: tuple[str, ...]
    mode: Literal["private", "host", "nat", "bridge"]
    address: IPv4Interface | None
    bridge: str | None


class SharedMemory(Struct, frozen=True):
    vms: tuple[str, ...]
    size_bytes: int


class VmSpec(Struct, frozen=True, kw_only=True):
    role: Role
    memory_bytes: int
    base_xml: str
    """The user's template, or the shipped one for the role."""
    template: str | None = None
    disk: Disk | None = None
    hardware: Hardware = Hardware()
    agent: bool = True
    watchdog: bool = False
    cores: int | Literal["rest", "shared"] = 1
    cpus: str | None = None
    """Kept as text, because the meaning of `N` depends on the machine."""
    vcpus: int | None = None
    housekeeping: Literal["dedicated", "shared"] = "dedicated"
    core_type: Literal["performance", "efficiency"] | None = None
    near: str | None = None
    hugepage_bytes: int | None = None
    guest_idle: Literal["halt", "cpu-pm", "poll"] = "halt"
    pmu: bool = False
    loop: Loop | None = None
    tuning: VmTuning = field(default=VmTuning(), name="silicon")

    @property
    def realtime(self) -> bool:
        return self.role == "realtime"

    @property
    def builtin(self) -> bool:
        return self.template is None and self.disk is None and not self.hardware.isos

    @property
    def dedicated_housekeeping(self) -> bool:
        return self.realtime and self.housekeeping == "dedicated"


class StreamSpec(Traffic, frozen=True, kw_only=True):
    window_ns: int | None = None
    queue: int | None = None

    @property
    def traffic_class(self) -> object:
        """Equal for streams that share a queue."""
        return self.vm, self.period_ns is None, self.launch_time, self.queue


class FieldbusSpec(Struct, frozen=True, kw_only=True):
    vm: str
    role: BusRole = "controller"
    socket: BusSocket = "packet"
    trigger: BusTrigger = "cycle"
    peer: str | None = None


class NicSpec(Struct, frozen=True, kw_only=True):
    device: str
    mode: Mode = "shared"
    vm: str | None = None
    attach: tuple[str, ...] = ()
    """Every VM on the port, those with a stream included."""
    speed_bps: int
    cycle_ns: int | None = None
    offset_ns: int = 0
    streams: tuple[StreamSpec, ...] = ()
    gates: tuple[Gate, ...] = ()
    offload: bool | None = None
    preemption: bool = False
    allow_management: bool = False
    ptp: Ptp | None = None
    fieldbus: FieldbusSpec | None = None


class MonitorSpec(Struct, frozen=True):
    listen: Address
    audit_interval_ns: int
    unit: str
    """The template of its systemd unit."""


class Spec(Struct, frozen=True):
    name: str
    optional: frozenset[str]
    host: HostSpec
    vms: dict[str, VmSpec]
    """Sorted by name, so that the order of tables in a file changes nothing."""
    nics: dict[str, NicSpec] = {}
    monitor: MonitorSpec | None = None
    without: frozenset[str] = frozenset()
    """Partition features that an experiment disables: see planning/ablation.py. A spec file cannot set this."""
    networks: dict[str, Network] = {}
    shared_memory: dict[str, SharedMemory] = {}


STARTUP = "startup"
