"""The messages between an agent, its collector and the collector's clients. Every field is bounded."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from partitioner.model.plan import Wake
from partitioner.model.ptp import BusRole, BusSocket, BusTrigger, Timestamps

MAX_LOOPS = 256
MAX_QDISCS = 256

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# A guest's text is printed on root's terminal, so it must contain no control characters.
Text = Annotated[str, Meta(max_length=256, pattern=r"^[ -~]*$(?!\n)")]
Signed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
JobState = Literal["running", "done", "stopped", "failed"]


class LoopConfig(Struct, frozen=True):
    period_ns: Annotated[int, Meta(ge=1, le=2**40)]
    deadline_ns: Count
    working_set_bytes: Count
    reads: Count
    """Pointers followed in each cycle."""
    wake: Wake
    span_bytes: Count = 0
    """The size of the range that the working set is scattered over, if that is larger."""


class Thread(Struct, frozen=True):
    """The effective state of a loop's thread, with the CPU numbering of the kernel that it runs on."""

    cpu: Count
    pinned: bool
    policy: Literal["fifo", "rr", "other"]
    priority: Count
    locked: bool
    problem: Text | None = None
    tid: Count | None = None
    pmu: bool = False
    period_ns: Annotated[int, Meta(ge=1, le=2**40)] | None = None
    """Set only for a user's task, as is `deadline_ns`."""
    deadline_ns: Count | None = None
    fair_runtime_ns: Text = ""


class BusPort(Struct, frozen=True):
    """The effective configuration of the fieldbus port."""

    role: BusRole
    port: Text
    socket: BusSocket
    trigger: BusTrigger
    timestamps: Timestamps
    launch_times: bool
    frame_bytes: Count
    xdp_mode: Literal["zero-copy", "copy", "generic"] | None = None
    problem: Text | None = None


class Hello(Struct, frozen=True, tag=True):
    """The agent's configuration. It is sent first, and again whenever a field changes."""

    boot_id: Count
    """Differs each time the agent starts."""
    kernel: Text
    preempt_rt: bool
    threads: Annotated[tuple[Thread, ...], Meta(max_length=MAX_LOOPS)]
    clocksource: Text | None = None
    binary: Text | None = None
    """A hash of the agent's own file."""
    isolated: Text = ""
    nohz_full: Text = ""
    loop: LoopConfig | None = None
    problem: Text | None = None
    phase_ns: Count | None = None
    """The phase of the releases on CLOCK_TAI."""
    clock_steps: Count = 0
    fieldbus: BusPort | None = None
    irq_mask: Text = ""
    """This and the next fields are the contents of kernel files, or empty if a file is absent or unreadable."""
    rt_runtime_us: Text = ""
    idle_driver: Text = ""

    @property
    def first_error(self) -> str | None:
        return self.problem or next((thread.problem for thread in self.threads if thread.problem), None)


class Extent(Struct, frozen=True):
    min: Count = 0
    max: Count = 0
    sum: Count = 0


class Counters(Struct, frozen=True):
    """Maintained by the timed thread, so they include the cycles whose samples were lost."""

    cycles: Count = 0
    missed: Count = 0
    skipped: Count = 0
    first_release_ns: Count = 0
    wakeup_ns: Extent = Extent()
    execution_ns: Extent = Extent()

    @property
    def max_wakeup_ns(self) -> int:
        return self.wakeup_ns.max


Loops = Annotated[tuple[Counters, ...], Meta(max_length=MAX_LOOPS)]


# guest/probe/probe.c has the same bounds. An additional bin counts the values above the last bound.
BIN_BOUNDS_NS = (*(step * 10**power for power in range(3, 8) for step in (1, 2, 3, 5, 7)), 10**8)
Bins = Annotated[tuple[Count, ...], Meta(min_length=len(BIN_BOUNDS_NS) + 1, max_length=len(BIN_BOUNDS_NS) + 1)]


class LatencyBins(Struct, frozen=True):
    """The number of a loop's cycles in each bin since the agent started, including runs."""

    wakeup: Bins
    execution: Bins
    counted: Count = 0
    """The cycles that had hardware counters, over which `cache_misses` is the sum."""
    cache_misses: Count = 0


LatencyBinsByLoop = Annotated[tuple[LatencyBins, ...], Meta(max_length=MAX_LOOPS)]


class BusCounts(Struct, frozen=True):
    sent: Count
    received: Count
    lost: Count
    late: Count
    """The received frames that were answered after more than one period."""
    duplicate: Count

    def __post_init__(self) -> None:
        if self.sent != self.received + self.lost:
            raise ValueError("each frame that was sent is either received or lost")

    def describe(self) -> str:
        outcomes = f"{self.received:,} received + {self.lost:,} lost"
        return f"{self.sent:,} sent = {outcomes}; {self.late:,} late, {self.duplicate:,} duplicate"


class BusExtent(Extent, frozen=True):
    count: Count = 0


class BusTally(Struct, frozen=True):
    exchanges: BusCounts
    """Sensor frames and their answers, as the field device counts them."""
    turnaround_ns: BusExtent
    round_trip_ns: BusExtent
    unsent: Count
    hardware_stamped: Count
    """The number of local timestamps that were taken by the port's clock."""
    sensor: BusCounts | None = None
    """Sensor frames alone, as a controller counts them."""

    @property
    def local_counts(self) -> BusCounts:
        return self.sensor or self.exchanges


class GuestClock(Struct, frozen=True):
    tai_offset_s: Signed
    offset_ns: Signed | None = None
    """The offset from ptp_kvm, or from the clock of a passed-through port."""
    uncertainty_ns: Count = 0
    ptp: Text = ""
    """The port's state and offset, where the guest runs ptp4l."""


Pair = Annotated[list[Count], Meta(min_length=2, max_length=2)]


class GuestQdisc(Struct, frozen=True, omit_defaults=True):
    """A qdisc in the guest. The fields after `parent` are the options of taprio, mqprio, etf and cbs."""

    device: Text
    kind: Text
    handle: Count
    parent: Count
    map: Annotated[list[Count], Meta(max_length=16)] | None = None
    queues: Annotated[list[Pair], Meta(max_length=16)] | None = None
    hw: Count = 0
    gates: Annotated[list[Pair], Meta(max_length=2048)] | None = None
    pending: bool = False
    base_ns: Signed | None = None
    cycle_ns: Signed | None = None
    clockid: Signed | None = None
    flags: Count | None = None
    txtime_delay: Count | None = None
    max_sdu: Annotated[list[Pair], Meta(max_length=16)] = []
    preemptible: Annotated[list[Count], Meta(max_length=16)] = []
    delta: Signed | None = None
    offload: Count | None = None
    hicredit: Signed | None = None
    locredit: Signed | None = None
    idleslope: Signed | None = None
    sendslope: Signed | None = None


GuestQdiscs = Annotated[tuple[GuestQdisc, ...], Meta(max_length=MAX_QDISCS)]


class RunState(Struct, frozen=True):
    id: Count
    state: JobState
    loops: Loops
    problem: Text | None = None
    fieldbus: BusTally | None = None


class LoadState(Struct, frozen=True):
    id: Count
    state: JobState
    cpu_ns: Count
    processes: Count
    problem: Text | None = None
    bytes: Count | None = None
    """The bytes transferred by a disk or network load."""


class HostTime(Struct, frozen=True):
    """The host's CLOCK_REALTIME, read through ptp_kvm between two readings of the guest's clock."""

    before_ns: Count
    after_ns: Count
    realtime_ns: Count


class Status(Struct, frozen=True, tag=True):
    """The agent's counters. It is sent after the samples that it counts."""

    now_ns: Count
    loops: Loops
    """Since the agent started, runs included."""
    run: RunState | None = None
    load: LoadState | None = None
    frequency_khz: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """The CPU frequency that the guest requests, or 0 for the planned one."""
    host_time: HostTime | None = None
    fieldbus: BusTally | None = None
    clock: GuestClock | None = None
    spreads: LatencyBinsByLoop = ()
    qdiscs: GuestQdiscs | None = None
    """None if the agent does not report them."""


class Samples(Struct, frozen=True, tag=True):
    loop: Annotated[int, Meta(ge=0, lt=MAX_LOOPS)]
    stride: Annotated[int, Meta(ge=32, le=1024)]
    """Bytes in a record. A newer agent may add fields at the end."""
    records: bytes

    def __post_init__(self) -> None:
        if len(self.records) % self.stride:
            raise ValueError("the last record is truncated")


class BusSamples(Struct, frozen=True, tag=True):
    records: bytes

    def __post_init__(self) -> None:
        if len(self.records) % 16:
            raise ValueError("the last record is truncated")


class AgentStatus(Struct, frozen=True, tag=True):
    """The collector's first message to every client."""

    connected: bool
    """The collector is connected to the VM's channel."""
    silent: bool = False
    """The channel is connected, but no status has arrived recently."""
    hello: Hello | None = None
    loops: Loops = ()
    rejected_bytes: Count = 0
    lost_frames: Count = 0
    fieldbus: BusTally | None = None
    clock: GuestClock | None = None
    spreads: LatencyBinsByLoop = ()
    measuring: bool = False
    """A run has replaced the planned loop."""
    qdiscs: GuestQdiscs | None = None

    @property
    def is_live(self) -> bool:
        return self.connected and not self.silent

    @property
    def kernel(self) -> str | None:
        return self.hello.kernel if self.hello else None

    @property
    def preempt_rt(self) -> bool | None:
        return self.hello.preempt_rt if self.hello else None

    @property
    def problem(self) -> str | None:
        return self.hello.first_error if self.hello else None


class Busy(Struct, frozen=True, tag=True):
    """Another client controls the agent."""


class StartRun(Struct, frozen=True, tag=True):
    id: Count
    loop: LoopConfig
    duration_ns: Count
    stall_ns: Count = 0
    warm_up_ns: Count = 0


class StartLoad(Struct, frozen=True, tag=True):
    id: Count
    kind: Annotated[str, Meta(pattern=r"^[a-z-]{1,15}$(?!\n)")]
    duration_ns: Count


class Stop(Struct, frozen=True, tag=True):
    """Ends the run and the load."""


class HelloRequest(Struct, frozen=True, tag="Greet"):
    """Requests a `Hello`."""


FromAgent = Hello | Status | Samples | BusSamples
Event = Hello | Status | Samples | BusSamples | AgentStatus | Busy
Command = StartRun | StartLoad | Stop | HelloRequest
