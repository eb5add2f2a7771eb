"""Converting a schedule to qdiscs and filters, and to the equivalent `tc` arguments for a guest."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from partitioner.model.tsn import ROOT, Filter, PortPlan, Qdisc, Stream, get_queue_priority
from partitioner.model.units import US

_ROOT_HANDLE = 0x100 << 16
_CLOCK_TAI = 11
_OFFLOAD = 2  # in the flags of both taprio and etf
_PRIORITY_COUNT = 16
_MAX_DEFAULT_DELTA_NS = 300 * US


def build_qdisc_tree(port: PortPlan) -> list[Qdisc]:
    """Return the qdiscs of `port`, root first.

    Traffic class n is queue n, so the kernel and the driver interpret a gate mask identically.
    """
    schedule = port.schedule
    if not schedule.gates and not schedule.shapers:
        return []
    root: dict[str, Any] = {
        "map": _build_priority_map(port),
        "queues": [[1, queue] for queue in range(schedule.queues)],
    }
    if schedule.gates:
        root["gates"] = [[sum(1 << queue for queue in gate.open), gate.duration_ns] for gate in schedule.gates]
        root |= {"base_ns": schedule.base_ns, "cycle_ns": schedule.cycle_ns}
        root |= {"flags": _OFFLOAD} if port.offload else {"clockid": _CLOCK_TAI}
        root |= {"preemptible": [schedule.best_effort_queue]} if port.preemption else {}
    children: dict[int, tuple[str, dict[str, Any]]] = {}
    for shaper in schedule.shapers:
        options = asdict(shaper) | {"offload": int(port.offload)}
        children[options.pop("queue")] = "cbs", options
    for stream in schedule.streams:
        if stream.launch_time:
            options = {
                "delta": get_etf_delta(port, stream),
                "clockid": _CLOCK_TAI,
                "flags": _OFFLOAD if port.offload else 0,
            }
            children[stream.queue] = "etf", options
    return [
        Qdisc("taprio" if schedule.gates else "mqprio", _ROOT_HANDLE, ROOT, root),
        *(
            Qdisc(kind, _ROOT_HANDLE + (queue + 1 << 16), _ROOT_HANDLE + queue + 1, options)
            for queue, (kind, options) in sorted(children.items())
        ),
    ]


def get_etf_delta(port: PortPlan, stream: Stream) -> int:
    """Return how long before its launch time etf dequeues a frame. etf drops one that is still queued at that time."""
    assert port.schedule.cycle_ns and stream.window
    configured = (other.delta_ns for other in port.schedule.streams if other.queue == stream.queue)
    if delta_ns := next(filter(None, configured), None):
        return delta_ns
    if not port.offload:
        # In software, the delta is also the precision of the launch time.
        return stream.window.length_ns // 2
    # The NIC knows a launch time only as an offset into the cycle, so it must get the frame within that cycle.
    return min(_MAX_DEFAULT_DELTA_NS, port.schedule.cycle_ns // 2, stream.window.start_ns or _MAX_DEFAULT_DELTA_NS)


def compute_launch_offset(port: PortPlan, stream: Stream) -> int:
    """Return the offset of the first launch time in the window of `stream`.

    In software, a frame whose launch time is the start of the window expires before the gate opens.
    """
    return 0 if port.offload else get_etf_delta(port, stream)


def _compute_vlan_tag(stream: Stream) -> int | None:
    return None if stream.vlan is None else stream.priority << 13 | stream.vlan


def build_vm_filters(port: PortPlan, vm: str) -> list[Filter]:
    """Return the filters for the macvtap of `vm`. No tag or address can select another VM's queue."""
    queues = {
        (_compute_vlan_tag(stream), stream.ethertype): stream.queue
        for stream in port.schedule.streams
        if stream.vm == vm
    }
    queues.setdefault((None, None), port.schedule.best_effort_queue)
    filters = (Filter(tag, get_queue_priority(queue), ethertype) for (tag, ethertype), queue in queues.items())
    # The first match decides, so the most specific filters come first.
    return sorted(filters, key=lambda rule: (rule.ethertype is None, rule.tag is None))


def format_tc_arguments(qdisc: Qdisc) -> str:
    """Return the arguments that follow `tc qdisc replace dev NAME`."""
    parent = "root" if qdisc.parent == ROOT else f"parent {qdisc.parent >> 16:x}:{qdisc.parent & 0xFFFF:x}"
    return " ".join(
        [parent, f"handle {qdisc.handle >> 16:x}:", qdisc.kind, *_format_tc_options(qdisc.kind, qdisc.options)]
    )


def _format_tc_options(kind: str, options: dict[str, Any]) -> Iterator[str]:
    if kind == "cbs":
        yield from (f"{name} {value}" for name, value in options.items())
    elif kind == "etf":
        yield f"clockid CLOCK_TAI delta {options['delta']}" + (" offload" if options["flags"] else "")
    else:
        yield f"num_tc {len(options['queues'])} map {' '.join(map(str, options['map']))}"
        yield f"queues {' '.join(f'{count}@{offset}' for count, offset in options['queues'])}"
        if kind == "mqprio":
            yield "hw 0"
            return
        yield f"base-time {options['base_ns']} cycle-time {options['cycle_ns']}"
        yield from (f"sched-entry S {mask:02x} {interval}" for mask, interval in options["gates"])
        yield f"flags {options['flags']:#x}" if "flags" in options else "clockid CLOCK_TAI"


def _build_priority_map(port: PortPlan) -> list[int]:
    schedule = port.schedule
    # A guest that owns the port may also use a stream's VLAN priority. On a host, unrelated programs use those.
    queues = {stream.priority: stream.queue for stream in reversed(schedule.streams) if port.vm and stream.priority}
    queues |= {get_queue_priority(queue): queue for queue in range(schedule.queues)}
    return [queues.get(priority, schedule.best_effort_queue) for priority in range(_PRIORITY_COUNT)]
