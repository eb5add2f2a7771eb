"""Links, qdiscs and egress filters, through pyroute2. Each method raises OSError if the kernel rejects the request."""

import asyncio
import socket
from collections.abc import Iterator
from typing import Any

from pyroute2 import AsyncIPRoute
from pyroute2.netlink import (
    NLM_F_ACK,
    NLM_F_CREATE,
    NLM_F_DUMP,
    NLM_F_EXCL,
    NLM_F_REPLACE,
    NLM_F_REQUEST,
    nla,
    nlmsg,
    rtnl,
)
from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg
from pyroute2.netlink.rtnl.tcmsg import common_act, tcmsg

from partitioner.model.tsn import CLSACT, Filter, Qdisc
from partitioner.system.net.qdiscs import decode_options, encode_options, pack_attributes, unpack_attributes

_EGRESS = 0xFFFFFFF3
_ALL, _TAGGED = 0x0003, 0x8100
_TERMINAL = 1
_TAG_MASK = 0xEFFF  # priority and VLAN, without the drop-eligible bit
# A macvtap puts a frame's network header behind its tag, and u32 counts from there.
_TAG_OFFSET = -4
_ETHERTYPE_MASK = 0xFFFF  # the ethertype follows the tag, and precedes the network header of any frame
_DEFAULT_BROADCAST_CUTOFF = 1
_ACKED_REQUEST = NLM_F_REQUEST | NLM_F_ACK
_CREATE = _ACKED_REQUEST | NLM_F_CREATE | NLM_F_EXCL


class _Message(nlmsg):
    """pyroute2's tcmsg drops the options of a kind that it does not know."""

    fields = tcmsg.fields
    nla_map = ((1, "KIND", "asciiz"), (2, "OPTIONS", "cdata"))


class _MacvtapMessage(nlmsg):
    """pyroute2's ifinfmsg does not support IFLA_MACVLAN_BC_CUTOFF."""

    fields = ifinfmsg.fields
    nla_map = ((18, "LINKINFO", "LinkInfo"),)

    class LinkInfo(nla):
        nla_map = ((1, "KIND", "asciiz"), (2, "DATA", "Data"))

        class Data(nla):
            nla_map = ((9, "BC_CUTOFF", "int32"),)


class _U32(nla):
    nla_map = ((5, "SELECTOR", "Selector"), (7, "ACTIONS", "Actions"))
    Actions = common_act.tca_act_prio

    class Selector(nla):
        """struct tc_u32_sel with one key."""

        fields = (
            *(("flags", "B"), ("offshift", "B"), ("keys", "B"), ("pad", "B"), ("offsets", "Q"), ("hmask", "I")),
            *(("mask", ">I"), ("match", ">I"), ("offset", "i"), ("offmask", "i")),
        )


class Netlink:
    def set_link(self, device: str, flags: int, mask: int, mtu: int | None = None) -> None:
        fields = {"flags": flags, "change": mask, "attrs": [] if mtu is None else [("IFLA_MTU", mtu)]}
        _send_request(f"set {device}", device, rtnl.RTM_SETLINK, _ACKED_REQUEST, ifinfmsg, **fields)

    def read_broadcast_cutoff(self, tap: str) -> int:
        """Return the subscriber count above which macvlan defers a multicast frame to a work queue, or -1 for never."""
        replies = _send_request(f"read {tap}", tap, rtnl.RTM_GETLINK, NLM_F_REQUEST, _MacvtapMessage)
        cutoff = replies[0].get_nested("LINKINFO", "DATA", "BC_CUTOFF")
        return _DEFAULT_BROADCAST_CUTOFF if cutoff is None else int(cutoff)

    def set_broadcast_cutoff(self, tap: str, cutoff: int) -> None:
        """The value applies to every macvtap of the same port. Linux before 6.4 ignores it."""
        link_info = {"attrs": [("KIND", "macvtap"), ("DATA", {"attrs": [("BC_CUTOFF", cutoff)]})]}
        action = f"set the broadcast cutoff of {tap} to {cutoff}"
        _send_request(action, tap, rtnl.RTM_NEWLINK, _ACKED_REQUEST, _MacvtapMessage, attrs=[("LINKINFO", link_info)])

    def list_qdiscs(self, device: str) -> list[Qdisc]:
        """Return the qdiscs of `device`, parents before their children."""
        replies = _send_request(f"list the qdiscs of {device}", device, rtnl.RTM_GETQDISC, NLM_F_REQUEST | NLM_F_DUMP)
        return [
            Qdisc(kind, reply["handle"], reply["parent"], decode_options(kind, reply.get_attr("OPTIONS", b"")))
            for reply in replies
            for kind in [reply.get_attr("KIND")]
        ]

    def put_qdisc(self, device: str, qdisc: Qdisc) -> None:
        """Create `qdisc`, or change the existing qdisc with the same handle."""
        options = encode_options(qdisc.kind, qdisc.options)
        attributes = [("KIND", qdisc.kind), *([("OPTIONS", options)] if options else [])]
        action, flags = f"install {qdisc.kind} on {device}", _ACKED_REQUEST | NLM_F_CREATE | NLM_F_REPLACE
        _send_request(
            action, device, rtnl.RTM_NEWQDISC, flags, handle=qdisc.handle, parent=qdisc.parent, attrs=attributes
        )

    def delete_qdisc(self, device: str, parent: int) -> None:
        _send_request(f"remove a qdisc from {device}", device, rtnl.RTM_DELQDISC, _ACKED_REQUEST, parent=parent)

    def list_filters(self, device: str, parent: int = _EGRESS) -> list[Filter | None]:
        """Return the filters of `parent` in match order. None represents a filter that rtpart did not create."""
        flags = NLM_F_REQUEST | NLM_F_DUMP
        replies = _send_request(f"list the filters of {device}", device, rtnl.RTM_GETTFILTER, flags, parent=parent)
        return [rule for message in replies for rule in _read_filter(message)]

    def set_filters(self, device: str, filters: list[Filter]) -> None:
        if any(qdisc.parent == CLSACT for qdisc in self.list_qdiscs(device)):
            self.delete_qdisc(device, CLSACT)
        self.put_qdisc(device, Qdisc("clsact", CLSACT & 0xFFFF0000, CLSACT, {"raw": ""}))
        for rank, rule in enumerate(filters, start=1):
            info = rank << 16 | socket.htons((rule.ethertype or _ALL) if rule.tag is None else _TAGGED)
            attributes = [("KIND", "u32"), ("OPTIONS", encode_filter(rule))]
            action = f"add a filter to {device}"
            _send_request(action, device, rtnl.RTM_NEWTFILTER, _CREATE, parent=_EGRESS, info=info, attrs=attributes)


def encode_filter(rule: Filter) -> bytes:
    mask = (0 if rule.tag is None else _TAG_MASK << 16) | (_ETHERTYPE_MASK if rule.ethertype else 0)
    key = {"mask": mask, "match": (rule.tag or 0) << 16 | (rule.ethertype or 0), "offset": _TAG_OFFSET} if mask else {}
    actions = common_act.get_tca_action({"action": {"kind": "skbedit", "priority": rule.priority}})
    return pack_attributes(_U32, [("SELECTOR", {"flags": _TERMINAL, "keys": 1} | key), ("ACTIONS", actions)])


def decode_filter(data: bytes) -> Iterator[Filter | None]:
    """A dump also lists u32's hash tables, which have no selector."""
    options = unpack_attributes(_U32, data)
    if selector := options.get_attr("SELECTOR"):
        priority = options.get_nested("ACTIONS", "TCA_ACT_PRIO_1", "TCA_ACT_OPTIONS")
        priority = priority.get_attr("TCA_SKBEDIT_PRIORITY") if isinstance(priority, nla) else None
        tag = selector["match"] >> 16 if selector["mask"] >> 16 else None
        ethertype = selector["match"] & selector["mask"] & _ETHERTYPE_MASK or None
        yield None if priority is None else Filter(tag, priority, ethertype)


def _read_filter(message: Any) -> Iterator[Filter | None]:
    if options := message.get_attr("OPTIONS"):
        yield from decode_filter(options) if message.get_attr("KIND") == "u32" else [None]


def _send_request(
    action: str, device: str, kind: int, flags: int, layout: Any = _Message, /, **fields: Any
) -> list[Any]:
    message = layout()
    message.update(index=socket.if_nametoindex(device), **fields)

    async def collect_replies() -> list[Any]:
        async with AsyncIPRoute(ext_ack=True, groups=0) as routing:
            routing.marshal.msg_map = dict.fromkeys((rtnl.RTM_NEWQDISC, rtnl.RTM_NEWTFILTER), _Message)
            routing.marshal.msg_map[rtnl.RTM_NEWLINK] = _MacvtapMessage
            return [reply async for reply in await routing.nlm_request(message, kind, flags)]

    try:
        return [reply for reply in asyncio.run(collect_replies()) if reply.get("index") == message["index"]]
    except NetlinkError as exception:
        raise OSError(exception.code, f"cannot {action}: {exception.args[-1]}") from None
