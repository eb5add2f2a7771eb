"""A planned port: its queues, its gate schedule, and the VMs on it."""

from typing import Any, Literal

from msgspec import Struct

from partitioner.model.units import US

Mode = Literal["shared", "passthrough"]
Direction = Literal["send", "receive"]

ROOT, CLSACT = 0xFFFFFFFF, 0xFFFFFFF1  # as the parent of a qdisc
MTU = 1500
LINK_DOWN_ENTRY = 48 * US  # without a link the kernel assumes 10 Mb/s, and rejects a shorter gate entry
RULE_SLOTS = range(63, 51, -1)  # the last of igc's 64 receive rules
TAP_PREFIX = "rtpart"
FULL_FRAME = 1518  # header, tag and 1500 bytes
DEFAULT_RECEIVE_QUEUE = 0  # receives every non-IP frame that matches no rule, because RSS hashes only IP
IGC_UNPAIRED_QUEUES = 2  # raising igc's queue count from at most this to more corrupts the kernel heap
ETHERCAT_ETHERTYPE, FIELDBUS_ETHERTYPE, PTP_ETHERTYPE = 0x88A4, 0x88B5, 0x88F7
_FIRST_PRIVILEGED = 8  # no TOS byte, control protocol or unprivileged socket gives a frame a priority this high


def get_queue_priority(queue: int) -> int:
    """Return the socket priority (SO_PRIORITY) that selects `queue`."""
    return _FIRST_PRIVILEGED + queue


class Gate(Struct, frozen=True):
    """One entry of a gate list."""

    open: tuple[int, ...]
    duration_ns: int


class Window(Struct, frozen=True):
    """Measured from the start of a cycle."""

    start_ns: int
    end_ns: int

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns


class Traffic(Struct, frozen=True, kw_only=True):
    """Traffic that a VM sends, defined by a period or a bandwidth, or that it only receives."""

    vm: str
    period_ns: int | None = None
    bandwidth_bps: int | None = None
    frame_bytes: int
    frames: int = 1
    vlan: int | None = None
    priority: int = 5
    """The priority in its VLAN tag."""
    launch_time: bool = False
    """Its queue drops each frame that has no SO_TXTIME."""
    delta_ns: int | None = None
    """etf's `delta`, if the spec sets it."""
    ethertype: int | None = None
    direction: Direction = "send"


class Stream(Traffic, frozen=True, kw_only=True):
    """Traffic that is assigned to a transmit queue."""

    queue: int
    socket_priority: int
    """The SO_PRIORITY for a sender that owns the port."""
    window: Window | None = None


class ReceivedStream(Traffic, frozen=True, kw_only=True):
    """Traffic that a VM only receives. It has no window."""

    queue: int | None
    """The receive queue, or None on a port without receive steering."""


class Shaper(Struct, frozen=True):
    """A credit-based shaper. Slopes are in kbit/s and credits in bytes, as in the kernel's API."""

    queue: int
    idleslope: int
    sendslope: int
    hicredit: int
    locredit: int


class Schedule(Struct, frozen=True, kw_only=True):
    speed_bps: int
    queues: int
    cycle_ns: int | None
    """None if no stream is periodic, in which case there are no gates."""
    base_ns: int
    """A cycle starts whenever TAI minus `base_ns` is a multiple of `cycle_ns`."""
    gates: tuple[Gate, ...]
    windows: dict[int, Window]
    """By queue."""
    streams: tuple[Stream, ...]
    """The streams that VMs send."""
    shapers: tuple[Shaper, ...]
    ptp_queue: int
    best_effort_queue: int
    received_streams: tuple[ReceivedStream, ...] = ()

    @property
    def all_streams(self) -> tuple[Stream | ReceivedStream, ...]:
        return (*self.streams, *self.received_streams)

    @property
    def uses_queues(self) -> bool:
        """Whether any qdisc or receive rule depends on the number of queues."""
        return bool(self.gates or self.all_streams)

    @property
    def ptp_priority(self) -> int:
        """ptp4l's `socket_priority`."""
        return get_queue_priority(self.ptp_queue)

    @property
    def ptp_wait_ns(self) -> int:
        """The maximum time for which a closed gate delays a PTP frame."""
        return self.cycle_ns - self.windows[self.ptp_queue].length_ns if self.cycle_ns else 0


class Attachment(Struct, frozen=True):
    """A VM on a port."""

    mac: str | None
    """None only for a passed-through port of a capture without its MAC address."""
    tap: str | None = None
    """The host's macvtap, in shared mode."""


class PortPlan(Struct, frozen=True, kw_only=True):
    """In the built-in guest, the interface has the name of its `[nic.NAME]` table."""

    device: str
    """The interface's name on the host."""
    driver: str | None
    pci_address: str | None
    pci_id: str | None
    mac: str | None
    mode: Mode
    vm: str | None
    """The owner, in passthrough mode."""
    offload: bool
    """Whether the NIC itself, and not the kernel's timers, runs the gates and shapers."""
    preemption: bool
    schedule: Schedule
    attached: dict[str, Attachment]

    @property
    def filters_vlans(self) -> bool:
        """Whether the NIC would drop a stream's frames, as it does for a VLAN that its kernel has no interface on."""
        return self.driver != "igc" and any(stream.vlan for stream in self.schedule.all_streams)


class Qdisc(Struct, frozen=True):
    kind: str
    handle: int
    parent: int
    options: dict[str, Any]

    @property
    def runs_on_a_timer(self) -> bool:
        """Software taprio. A new child qdisc or a link loss stops its timer until the schedule is reinstalled."""
        return self.kind == "taprio" and not self.options.get("flags")


class Filter(Struct, frozen=True):
    """Sets the socket priority of outgoing frames that match `tag` and `ethertype`. With neither, it matches all."""

    tag: int | None
    priority: int
    ethertype: int | None = None
    """Without `tag`, it matches untagged frames only."""
