"""igc's receive rules, which select the queue of an incoming frame.

The NIC tries its MAC address filters first, then its ethertype filters, then its one filter for each VLAN priority.
Each rule matches a single field: the driver drops the VLAN match from a rule that also has an ethertype.
"""

from collections.abc import Iterator

from msgspec import Struct

from partitioner.model.finding import Finding, make_error, make_note, make_warning
from partitioner.model.tsn import (
    DEFAULT_RECEIVE_QUEUE,
    FIELDBUS_ETHERTYPE,
    PTP_ETHERTYPE,
    RULE_SLOTS,
    PortPlan,
    ReceivedStream,
    Stream,
)
from partitioner.spec.types import Spec

STEERING_DRIVER = "igc"
_ETHERTYPE_FILTER_COUNT = 8
# IPv4, ARP and IPv6. Every VM receives these, so a rule for one would steer other VMs' frames too.
_COMMON_ETHERTYPES = (0x0800, 0x0806, 0x86DD)

AnyStream = Stream | ReceivedStream


class ReceiveRule(Struct, frozen=True):
    slot: int
    match: str
    queue: int

    @property
    def arguments(self) -> str:
        """The arguments that follow `ethtool -N DEVICE flow-type ether`, without the slot."""
        return f"{self.match} action {self.queue}"


def plan_receive_rules(port: PortPlan, fieldbus_vm: str | None = None) -> list[ReceiveRule]:
    """If two streams need one filter, the more urgent gets it. `check_steering` refuses that on a shared port."""
    queues = _map_matches_to_queues(port, fieldbus_vm)
    return [ReceiveRule(slot, match, queue) for slot, (match, queue) in zip(RULE_SLOTS, queues.items(), strict=False)]


def format_address_match(port: PortPlan, vm: str) -> str:
    return f"dst {port.attached[vm].mac}"


def check_steering(key: str, port: PortPlan, fieldbus_vm: str | None, spec: Spec) -> Iterator[Finding]:
    matches = _map_matches_to_queues(port, fieldbus_vm)
    ethertype_count = sum(match.startswith("proto") for match in matches)
    if len(matches) > len(RULE_SLOTS) or ethertype_count > _ETHERTYPE_FILTER_COUNT:
        message = (
            f"{key}: the streams and PTP need {len(matches)} receive rules, {ethertype_count} of them by ethertype; "
            f"the limits are {len(RULE_SLOTS)} and {_ETHERTYPE_FILTER_COUNT}"
        )
        yield make_error("receive-rule-conflict", message, "use fewer priorities or ethertypes, or a second port")
    if not matches or port.vm:
        return
    yield from _check_conflicts(key, port)
    urgent = [stream for stream in port.schedule.all_streams if is_urgent(stream) and spec.vms[stream.vm].realtime]
    for vm in sorted({stream.vm for stream in urgent if stream.queue == DEFAULT_RECEIVE_QUEUE}):
        message = (
            f"{key}: {vm} receives in queue {DEFAULT_RECEIVE_QUEUE}, as does every non-IP frame that matches no rule, "
            "so an ARP flood delays its frames"
        )
        remedy = "set its stream's `queue` to 1 or 2 and adapt any `gates`, or move a stream to another port"
        yield make_warning("receive-queue-shared", message, remedy)
    for vm in sorted({stream.vm for stream in urgent if _is_matched_by_address(stream)}):
        message = f"{key}: a stream of {vm} is steered by its MAC address, so multicast frames arrive as best effort"
        yield make_note(
            "stream-unicast-only", message, "to steer those too, set the stream's `vlan` or a non-IP `ethertype`"
        )


def is_urgent(stream: AnyStream) -> bool:
    """Return whether the frames of `stream` have a deadline, unlike those of a shaped stream."""
    return bool(stream.period_ns) or stream.direction == "receive"


def _map_matches_to_queues(port: PortPlan, fieldbus_vm: str | None) -> dict[str, int]:
    schedule = port.schedule
    if port.driver != STEERING_DRIVER or not schedule.all_streams:
        return {}
    queues = {_format_ethertype_match(PTP_ETHERTYPE): schedule.ptp_queue}
    if port.vm and fieldbus_vm:
        # An AF_XDP socket receives from one queue only, whether or not the frames are tagged.
        stream = next(stream for stream in schedule.streams if stream.vm == fieldbus_vm and stream.period_ns)
        queues[_format_ethertype_match(FIELDBUS_ETHERTYPE)] = stream.queue
    for candidate in sorted(schedule.all_streams, key=is_urgent, reverse=True):
        if (match := _format_match(port, candidate)) and candidate.queue is not None:
            queues.setdefault(match, candidate.queue)
    return queues


def _is_matched_by_address(stream: AnyStream) -> bool:
    return stream.vlan is None and stream.ethertype in (None, *_COMMON_ETHERTYPES)


def _format_ethertype_match(ethertype: int) -> str:
    return f"proto {ethertype:#x}"


def _format_match(port: PortPlan, stream: AnyStream) -> str | None:
    if stream.vlan is not None:
        return f"vlan {stream.priority << 13:#x} m 0x1fff"
    if stream.ethertype and not _is_matched_by_address(stream):
        return _format_ethertype_match(stream.ethertype)
    # An address rule overrides the VM's other rules for unicast frames, so it must not lead to a less urgent queue.
    has_urgent_stream = any(other.vm == stream.vm and is_urgent(other) for other in port.schedule.all_streams)
    if port.vm or (has_urgent_stream and not is_urgent(stream)):
        return None
    return format_address_match(port, stream.vm)


def _check_conflicts(key: str, port: PortPlan) -> Iterator[Finding]:
    """Report each stream whose frames the rule of another stream steers into a different queue."""
    owners: dict[str, AnyStream] = {}
    for stream in port.schedule.all_streams:
        if match := _format_match(port, stream):
            owners.setdefault(match, stream)
    conflicts = {}
    for stream in port.schedule.all_streams:
        # An ethertype filter also matches tagged frames.
        for match in (_format_match(port, stream), _format_ethertype_match(stream.ethertype or 0)):
            if (owner := owners.get(match or "")) and owner.queue != stream.queue:
                conflicts[match] = owner, stream
    for owner, stream in conflicts.values():
        if owner.vlan is not None:
            field = f"VLAN priority {owner.priority}, and igc steers by priority whatever the VLAN"
            remedy = "set a different `priority` on one of them (the default is 5)"
        else:
            field = "one MAC address" if _is_matched_by_address(owner) else f"ethertype {owner.ethertype:#06x}"
            remedy = "set a `vlan` on both, each with a different `priority`"
        message = (
            f"{key}: the frames for a stream of {stream.vm} (queue {stream.queue}) would arrive in queue "
            f"{owner.queue} of {owner.vm}: both streams have {field}"
        )
        yield make_error("receive-rule-conflict", message, remedy)
