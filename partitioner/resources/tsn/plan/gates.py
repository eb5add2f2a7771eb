"""Compiling streams into queues and a gate list that igc accepts: one window per queue, and no wrap-around.

A port that is scheduled in software keeps the same rules, so that a spec means the same on either.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, groupby
from math import gcd
from typing import Any

from msgspec.structs import asdict

from partitioner.model.finding import Refused, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.tsn import (
    DEFAULT_RECEIVE_QUEUE,
    FULL_FRAME,
    LINK_DOWN_ENTRY,
    Gate,
    ReceivedStream,
    Schedule,
    Shaper,
    Stream,
    Window,
    get_queue_priority,
)
from partitioner.model.units import SECOND, format_rate, format_time
from partitioner.spec.types import NicSpec, StreamSpec

_MAX_CYCLE_NS = SECOND
_MIN_FRAME_BYTES = 60
_TAG_BYTES = 4
_OVERHEAD_BYTES = 24  # preamble, checksum and the gap between frames
_SHAPED_QUEUES = 2
_MAX_SHAPED_FRACTION = 0.75  # IEEE 802.1Q's limit on reserved bandwidth

StreamsByQueue = dict[int, list[StreamSpec]]


def _compute_wire_bytes(frame_bytes: int) -> int:
    """Return the bytes that a frame occupies on the wire. A VLAN tag is always added to `frame_bytes`."""
    return min(max(frame_bytes, _MIN_FRAME_BYTES) + _TAG_BYTES, FULL_FRAME) + _OVERHEAD_BYTES


def compute_wire_time(frame_bytes: int, speed_bps: int) -> int:
    return -(-_compute_wire_bytes(frame_bytes) * 8 * SECOND // speed_bps)


def compile_schedule(key: str, nic: NicSpec, queues: int, offload: bool, has_steering: bool = False) -> Schedule:
    """Compile the streams of `nic` for a port with `queues` queues, or raise Refused if no schedule exists.

    `has_steering` is whether the driver accepts receive rules.
    """
    return _Compiler(key, nic, queues, offload, has_steering).compile_schedule()


class _Compiler:
    def __init__(self, key: str, nic: NicSpec, queues: int, offload: bool, has_steering: bool) -> None:
        self.key, self.nic, self.queues, self.offload = key, nic, queues, offload
        self.has_steering = has_steering
        self.streams = [stream for stream in nic.streams if stream.direction == "send"]
        self.best_effort = queues - 1
        self.full_frame_ns = compute_wire_time(FULL_FRAME, nic.speed_bps)
        self.streams_by_queue = self._assign_queues()
        self.periodic: StreamsByQueue = {
            queue: streams for queue, streams in self.streams_by_queue.items() if streams[0].period_ns
        }
        # PTP uses the last free queue that can send, so that a flood of best-effort frames does not delay it.
        opened = {queue for gate in nic.gates for queue in gate.open} if nic.gates else set(range(queues))
        self.received_streams = self._assign_receive_queues()
        assigned = {*self.streams_by_queue, *(stream.queue for stream in self.received_streams)}
        self.ptp = max(opened.intersection(range(self.best_effort)) - assigned, default=self.best_effort)

    def compile_schedule(self) -> Schedule:
        nic, cycle = self.nic, self._compute_cycle()
        gates: Sequence[Gate] = ()
        shift = 0
        if cycle:
            gates, shift = self._rotate_user_gates(cycle) if nic.gates else (self._build_gates(cycle), 0)
            self._check_deltas(cycle)
            gates, launch_shift = self._rotate_for_launch_times(gates)
            shift += launch_shift
        windows = {queue: runs[0] for queue in range(self.queues) if (runs := _find_windows(gates, queue))}
        if cycle:
            self._check_windows(windows)
        queue_of = {stream: queue for queue, streams in self.streams_by_queue.items() for stream in streams}
        return Schedule(
            speed_bps=nic.speed_bps,
            queues=self.queues,
            cycle_ns=cycle,
            # Less than one cycle after the epoch: an i225 rejects a base time in the future.
            base_ns=(nic.offset_ns + shift) % cycle if cycle else 0,
            gates=tuple(gates),
            windows=windows,
            streams=tuple(_make_stream(stream, queue_of[stream], windows) for stream in self.streams),
            shapers=self._compute_shapers(cycle, windows),
            ptp_queue=self.ptp,
            best_effort_queue=self.best_effort,
            received_streams=self.received_streams,
        )

    def _make_refusal(self, reason: str, remedy: str, code: FindingCode = "schedule-infeasible") -> Refused:
        return Refused(make_error(code, f"{self.key}: {reason}", remedy))

    def _assign_queues(self) -> StreamsByQueue:
        """Assign separate queues to VMs. Shaped streams get the first ones, because igc has shapers only there."""
        groups: dict[object, list[StreamSpec]] = {}
        for stream in self.streams:
            groups.setdefault(stream.traffic_class, []).append(stream)
        if len(groups) > self.best_effort:
            reason = (
                f"the streams need {len(groups)} queues (one for each VM and kind of stream) "
                f"and best effort needs one, but the port has {self.queues}"
            )
            raise self._make_refusal(reason, "move some streams to another port")
        streams_by_queue: StreamsByQueue = {}
        for streams in sorted(groups.values(), key=_get_sort_key):
            queue = streams[0].queue
            if queue is None:
                queue = self._list_free_queues(
                    streams_by_queue, bool(streams[0].period_ns) and self._should_reserve_default_queue()
                )[0]
            elif queue == self.best_effort and streams[0].launch_time:
                reason = f"queue {queue} carries PTP and best-effort frames, which launch times would drop"
                raise self._make_refusal(reason, "set a lower `queue` for the stream", "ptp-traffic-blocked")
            elif queue >= self.best_effort or queue in streams_by_queue:
                reason = f"queue {queue} is not free for the stream of {streams[0].vm}"
                raise self._make_refusal(
                    reason, f"assign each VM and kind of stream a separate `queue` below {self.best_effort}"
                )
            streams_by_queue[queue] = streams
        # Windows follow this order. A stream that overflowed into the default receive queue has the lowest priority.
        is_overflow = self._should_reserve_default_queue() and any(
            stream.period_ns and stream.queue is None for stream in streams_by_queue.get(DEFAULT_RECEIVE_QUEUE, ())
        )
        return dict(
            sorted(
                streams_by_queue.items(), key=lambda item: (is_overflow and item[0] == DEFAULT_RECEIVE_QUEUE, item[0])
            )
        )

    def _should_reserve_default_queue(self) -> bool:
        """Whether periodic streams avoid the queue that receives other VMs' non-IP frames.

        A user's `gates` refer to queues by number, so they keep the numbering from 0.
        """
        return self.has_steering and not self.nic.vm and not self.nic.gates

    def _list_free_queues(self, assigned: Collection[int], default_queue_last: bool) -> list[int]:
        free = (queue for queue in range(self.best_effort) if queue not in assigned)
        return sorted(free, key=lambda queue: default_queue_last and queue == DEFAULT_RECEIVE_QUEUE)

    def _assign_receive_queues(self) -> tuple[ReceivedStream, ...]:
        """A VM receives in the queue of its first periodic stream, or else in a free one."""
        streams = [stream for stream in self.nic.streams if stream.direction == "receive"]
        queues = {queue_streams[0].vm: queue for queue, queue_streams in reversed(self.periodic.items())}
        for stream in sorted(streams, key=lambda stream: (-stream.priority, stream.vm)) if self.has_steering else ():
            if stream.vm not in queues:
                if not (
                    free := self._list_free_queues({*self.streams_by_queue, *queues.values()}, default_queue_last=True)
                ):
                    reason = f"none of the port's {self.queues} queues is free for the stream that {stream.vm} receives"
                    raise self._make_refusal(reason, "move some streams to another port")
                queues[stream.vm] = free[0]
        return tuple(
            ReceivedStream(**_get_traffic_fields(stream), queue=queues[stream.vm] if self.has_steering else None)
            for stream in streams
        )

    def _check_deltas(self, cycle: int) -> None:
        for stream in self.streams:
            if stream.delta_ns and stream.delta_ns >= cycle:
                reason = (
                    f"a `delta` of {format_time(stream.delta_ns)} is not shorter than the cycle of "
                    f"{format_time(cycle)}, so the frames of {stream.vm} would leave a cycle early"
                )
                raise self._make_refusal(reason, f"set `delta` below {cycle}ns, or remove it")

    def _rotate_for_launch_times(self, gates: Sequence[Gate]) -> tuple[Sequence[Gate], int]:
        """Return the rotation in which the launch-time windows open latest, and how much later its cycle starts.

        igc inserts an all-zero frame before a frame that it gets in the cycle before that of its launch time.
        """
        queues = [
            queue for queue, queue_streams in self.periodic.items() if queue_streams[0].launch_time and self.offload
        ]
        return max(
            self._list_rotations(gates),
            key=lambda rotation: min(
                (run.start_ns for queue in queues for run in _find_windows(rotation[0], queue)), default=0
            ),
        )

    def _list_rotations(self, gates: Sequence[Gate]) -> Iterator[tuple[list[Gate], int]]:
        """Yield each rotation in which no window wraps around, and how much later its cycle starts."""
        for first in range(len(gates)):
            rotated = [*gates[first:], *gates[:first]]
            if all(len(_find_windows(rotated, queue)) <= 1 for queue in range(self.queues)):
                yield rotated, sum(gate.duration_ns for gate in gates[:first])

    def _compute_cycle(self) -> int | None:
        nic = self.nic
        periods = [stream.period_ns for stream in self.streams if stream.period_ns]
        gates_duration = sum(gate.duration_ns for gate in nic.gates)
        if nic.cycle_ns and gates_duration and gates_duration != nic.cycle_ns:
            reason = f"the entries of `gates` last {gates_duration} ns in total, but `cycle` is {nic.cycle_ns} ns"
            raise self._make_refusal(reason, "make them equal, or remove `cycle`")
        if not periods and not gates_duration:
            if nic.cycle_ns or nic.offset_ns:
                raise self._make_refusal("no stream has a period, so there are no gates", "remove `cycle` and `offset`")
            return None
        cycle = nic.cycle_ns or gates_duration or gcd(*periods)
        for period in periods:
            if period % cycle:
                reason = (
                    f"a queue opens once in a cycle of {format_time(cycle)}, "
                    f"so a stream with a period of {format_time(period)} cannot meet its window each time"
                )
                raise self._make_refusal(reason, f"use a cycle that divides every period, such as {gcd(*periods)}ns")
        if cycle > _MAX_CYCLE_NS:
            reason = f"a cycle of {format_time(cycle)} is longer than the NIC's limit of 1 s"
            raise self._make_refusal(reason, "set a shorter `cycle` that divides every period")
        return cycle

    def _compute_burst_time(self, queue: int) -> int:
        """Return the wire time of all frames that `queue` sends in one period."""
        return sum(
            stream.frames * compute_wire_time(stream.frame_bytes, self.nic.speed_bps) for stream in self.periodic[queue]
        )

    def _build_gates(self, cycle: int) -> list[Gate]:
        """Open each periodic queue alone, then all others together. Windows are widened within half of `cycle`."""
        configured = {
            queue: sum(stream.window_ns or 0 for stream in streams) for queue, streams in self.periodic.items()
        }
        # The NIC starts no frame that would overrun its window. In software, frames in the driver's ring overrun it.
        guard = 0 if self.offload else max(self.full_frame_ns, cycle // 20)
        preferred_minimums = [LINK_DOWN_ENTRY] if self.offload else [cycle // 4 // len(configured), LINK_DOWN_ENTRY]
        candidates = [(max(min_window, self.full_frame_ns), cycle // 2) for min_window in preferred_minimums]
        for min_window, min_remainder in (*candidates, (self.full_frame_ns, 0), (0, 0)):
            lengths = {
                queue: configured[queue] or max(min_window, self._compute_burst_time(queue)) for queue in configured
            }
            remainder = cycle - sum(lengths.values()) - guard
            if remainder >= max(min_remainder, self.full_frame_ns):
                others = tuple(queue for queue in range(self.queues) if queue not in lengths)
                gates = [*(Gate((queue,), length) for queue, length in lengths.items()), Gate(others, remainder)]
                return [*gates, Gate((), guard)] if guard else gates
        terms = {f"queue {queue} of {self.periodic[queue][0].vm}": length for queue, length in lengths.items()}
        terms |= {"one full frame of best effort or PTP": self.full_frame_ns, "guard band": guard}
        total = " + ".join(f"{format_time(length)} ({term})" for term, length in terms.items() if length)
        reason = (
            f"at {format_rate(self.nic.speed_bps)} a cycle needs {total} = {format_time(sum(terms.values()))}, "
            f"and the periods allow {format_time(cycle)}"
        )
        remedy = (
            "use longer periods that are multiples of the shortest, less data, or a faster link; "
            'a bus with one sender, such as EtherCAT, needs no gates: replace `period` with `direction = "receive"`'
        )
        raise self._make_refusal(reason, remedy)

    def _rotate_user_gates(self, cycle: int) -> tuple[list[Gate], int]:
        """Return the first rotation of the spec's `gates` in which no window wraps around, and its time offset."""
        gates, min_duration_ns = list(self.nic.gates), -(-_MIN_FRAME_BYTES * 8 * SECOND // self.nic.speed_bps)
        if any(stream.window_ns for stream in self.streams):
            raise self._make_refusal(
                "`gates` defines the windows, and a stream has a `window` too", "remove `gates` or `window`"
            )
        for index, gate in enumerate(gates):
            if gate.open and gate.open[-1] >= self.queues:
                reason = f"gates[{index}] opens queue {gate.open[-1]}, and the port has {self.queues} queues"
                raise self._make_refusal(reason, f"name queues from 0 to {self.best_effort}")
            if gate.duration_ns < min_duration_ns:
                reason = f"gates[{index}] is shorter than the {format_time(min_duration_ns)} of the smallest frame"
                raise self._make_refusal(reason, f"increase the `duration` of gates[{index}]")
        if rotation := next(self._list_rotations(gates), None):
            return rotation
        split = ", ".join(str(queue) for queue in range(self.queues) if len(_find_windows(gates, queue)) > 1)
        reason = f"queue {split} opens more than once in the list, in every rotation of it"
        raise self._make_refusal(reason, "open each queue in consecutive entries only")

    def _check_windows(self, windows: dict[int, Window]) -> None:
        def get_window_length(queue: int) -> int:
            return windows[queue].length_ns if queue in windows else 0

        for queue in sorted({*self.streams_by_queue, self.ptp, self.best_effort}):
            needed = self._compute_burst_time(queue) if queue in self.periodic else self.full_frame_ns
            if get_window_length(queue) < needed:
                state = (
                    f"is open for {format_time(get_window_length(queue))}"
                    if get_window_length(queue)
                    else "never opens"
                )
                user = (
                    self.streams_by_queue[queue][0].vm
                    if queue in self.streams_by_queue
                    else "PTP"
                    if queue == self.ptp
                    else "best effort"
                )
                reason = (
                    f"queue {queue} ({user}) {state}, and its frames take {format_time(needed)} "
                    f"at {format_rate(self.nic.speed_bps)}"
                )
                code: FindingCode = "ptp-traffic-blocked" if queue == self.ptp else "schedule-infeasible"
                raise self._make_refusal(reason, f"open it for {needed}ns or more", code)

    def _compute_shapers(self, cycle: int | None, windows: dict[int, Window]) -> tuple[Shaper, ...]:
        shaped = {queue: streams for queue, streams in self.streams_by_queue.items() if queue not in self.periodic}
        if list(shaped) != list(range(min(len(shaped), _SHAPED_QUEUES))):
            reason = "only queues 0 and 1 have a shaper, and queue 1 only together with queue 0"
            raise self._make_refusal(
                reason, "set a `bandwidth` on streams of at most two VMs, and leave them those queues"
            )
        link_kbps, reserved, shapers = self.nic.speed_bps // 1000, 0, []
        interference_bytes = _compute_wire_bytes(FULL_FRAME)
        for queue, streams in shaped.items():
            # Credit is earned only while the gate is open, so the slope is steeper by that much.
            cycle_ns, open_ns = (cycle, windows[queue].length_ns) if cycle else (1, 1)
            idle_slope = -(-sum(stream.bandwidth_bps or 0 for stream in streams) * cycle_ns // (open_ns * 1000))
            if reserved + idle_slope > link_kbps * _MAX_SHAPED_FRACTION:
                reason = (
                    f"the shaped streams need {format_rate((reserved + idle_slope) * 1000)} "
                    f"while their gates are open, which is over 75% of {format_rate(self.nic.speed_bps)}"
                )
                raise self._make_refusal(reason, "lower `bandwidth`, or use a faster link")
            frame = max(_compute_wire_bytes(stream.frame_bytes) for stream in streams)
            # IEEE 802.1Q annex L: the credit earned while waiting, and that spent on one frame.
            shapers.append(
                Shaper(
                    queue,
                    idle_slope,
                    idle_slope - link_kbps,
                    -(-idle_slope * interference_bytes // (link_kbps - reserved)),
                    frame * (idle_slope - link_kbps) // link_kbps,
                )
            )
            reserved, interference_bytes = reserved + idle_slope, interference_bytes + frame
        return tuple(shapers)


def _get_sort_key(streams: list[StreamSpec]) -> tuple[bool, bool, int, str, bool]:
    first = streams[0]
    return (
        first.queue is None,
        bool(first.period_ns),
        -max(stream.priority for stream in streams),
        first.vm,
        first.launch_time,
    )


def _find_windows(gates: Sequence[Gate], queue: int) -> list[Window]:
    times = list(accumulate((gate.duration_ns for gate in gates), initial=0))
    runs = (
        list(run) for is_open, run in groupby(range(len(gates)), lambda index: queue in gates[index].open) if is_open
    )
    return [Window(times[run[0]], times[run[-1] + 1]) for run in runs]


def _get_traffic_fields(stream: StreamSpec) -> dict[str, Any]:
    return {name: value for name, value in asdict(stream).items() if name not in ("queue", "window_ns")}


def _make_stream(stream: StreamSpec, queue: int, windows: dict[int, Window]) -> Stream:
    fields = _get_traffic_fields(stream)
    return Stream(**fields, queue=queue, socket_priority=get_queue_priority(queue), window=windows.get(queue))
