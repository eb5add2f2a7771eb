"""A port's qdisc tree, and the filters that classify each VM's frames."""

from collections.abc import Collection, Iterable, Iterator
from typing import override

from msgspec import Struct
from msgspec.structs import replace

from partitioner.model.failures import SettingError
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.model.tsn import CLSACT, LINK_DOWN_ENTRY, ROOT, Filter, Qdisc
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.tsn.kinds.ethtool import renew_rule
from partitioner.resources.tsn.settings import QdiscTree, TapConfig
from partitioner.system.host import System
from partitioner.system.net.max_sdu import remove_computed_max_sdu
from partitioner.system.netdev import (
    ALL_MULTICAST,
    get_attribute_path,
    get_gates_stamp_path,
    get_ipv6_switch_path,
    has_link,
    read_link,
)
from partitioner.system.port_clocks import save_install_reading
from partitioner.system.waiting import wait_until

# These can be recreated from their netlink dump. Other qdiscs have classes or rate tables.
_RESTORABLE_KINDS = (
    "taprio",
    "mqprio",
    "etf",
    "cbs",
    "mq",
    "pfifo",
    "bfifo",
    "pfifo_fast",
    "fq",
    "fq_codel",
    "codel",
    "sfq",
)
_LINK_TIMEOUT_S = 10
_NEVER_DEFER = -1  # as macvlan's broadcast cutoff
_FIRST_CYCLE_TIMEOUT_S = 5  # the maximum cycle is 1 s
_POLL_INTERVAL_S = 0.1


class QdiscSnapshot(Struct, frozen=True):
    tree: list[Qdisc]


class QdiscsKind(Kind[QdiscTree, QdiscSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: QdiscTree) -> CheckResult:
        device, tree = expected.device, expected.tree
        found = _read_qdiscs(scope.system, device)
        findings = list(compare_qdiscs(device, tree, found, scope.fix_command))
        if not findings and (reason := _find_stale_reason(scope.system, device, tree[0])):
            findings.append(
                make_error("schedule-stale", f"the gates of {device} are not running: {reason}", scope.fix_command)
            )
        return evaluate_findings(describe_qdiscs(found), findings, describe_qdiscs(tree))

    @override
    def check_preconditions(self, system: System, setting: Setting, expected: QdiscTree) -> Iterator[Finding]:
        device = expected.device
        for qdisc in _read_qdiscs(system, device) if has_link(system, device) else ():
            if qdisc.kind not in _RESTORABLE_KINDS or system.open_netlink().list_filters(device, qdisc.handle):
                message = f"{device} has an unmanaged {qdisc.kind} qdisc, which undo could not restore"
                yield make_error("nic-ownership-conflict", message, f"tc qdisc del dev {device} root")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: QdiscTree) -> QdiscSnapshot:
        return QdiscSnapshot(_read_qdiscs(system, expected.device))

    @override
    def write_value(self, system: System, setting: Setting, expected: QdiscTree) -> None:
        device, tree = expected.device, expected.tree
        in_place = expected.in_place and tree[0].kind == "taprio" and _read_qdiscs(system, device) == tree
        _install_qdiscs(system, device, tree, in_place)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: QdiscTree, snapshot: QdiscSnapshot) -> None:
        # A journal of an earlier release contains the max_sdu values that taprio computed.
        device, tree = expected.device, normalize_qdiscs(snapshot.tree)
        if has_link(system, device) and _read_qdiscs(system, device) != tree:
            _install_qdiscs(system, device, tree)


class TapKind(Kind[TapConfig]):
    """A macvtap exists only while its VM runs, so nothing is restored. Without filters, frames are best effort."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: TapConfig) -> CheckResult:
        system, tap = scope.system, expected.tap
        label = [_describe_filter(rule) for rule in expected.filters]
        if not has_link(system, tap):
            return CheckResult("ok", "not running", expected=label)
        found = [_describe_filter(rule) for rule in system.open_netlink().list_filters(tap)]
        if expected.multicast and not read_link(system, tap).flags & ALL_MULTICAST:
            found.append("no multicast")
        if expected.inline_multicast and system.open_netlink().read_broadcast_cutoff(tap) != _NEVER_DEFER:
            found.append("multicast deferred to a work queue")
        drift = make_mismatch_error("drift", f"the filters of {tap}: {setting.why}", label, found, scope.fix_command)
        return evaluate_findings(found, [] if found == label else [drift], label)

    @override
    def write_value(self, system: System, setting: Setting, expected: TapConfig) -> None:
        if not has_link(system, tap := expected.tap):
            return
        # The host's IPv6 stack would send from this interface, and so into the VM's queue.
        if system.exists(ipv6 := get_ipv6_switch_path(tap)):
            system.write_attribute(ipv6, "1")
        if expected.multicast:
            system.open_netlink().set_link(tap, ALL_MULTICAST, ALL_MULTICAST)
        if expected.inline_multicast:
            system.open_netlink().set_broadcast_cutoff(tap, _NEVER_DEFER)
        if expected.address_rule:
            # A new macvtap has added its address to igc's MAC table again, without a queue.
            renew_rule(system, expected.device, expected.address_rule)
        system.open_netlink().set_filters(tap, expected.filters)


def normalize_qdiscs(dump: Iterable[Qdisc], speeds_bps: Collection[int] = ()) -> list[Qdisc]:
    """Reduce a dump to what was configured, with the root first. See `remove_computed_max_sdu` for `speeds_bps`.

    The kernel's default qdiscs have no handle, and it recreates them itself.
    """
    configured = (
        remove_computed_max_sdu(qdisc, speeds_bps) for qdisc in dump if qdisc.handle and qdisc.parent != CLSACT
    )
    normalized = (
        replace(qdisc, options={name: value for name, value in qdisc.options.items() if name != "pending"})
        for qdisc in configured
    )
    return sorted(normalized, key=lambda qdisc: (qdisc.parent != ROOT, qdisc.parent))


def _read_qdiscs(system: System, device: str) -> list[Qdisc]:
    # The link may change during the dump, so it is read before and after.
    before, dump, after = (
        read_link(system, device),
        system.open_netlink().list_qdiscs(device),
        read_link(system, device),
    )
    is_stable = before == after and after.carrier
    return normalize_qdiscs(dump, [after.speed_bps] if is_stable and after.speed_bps else ())


def _install_qdiscs(system: System, device: str, tree: list[Qdisc], in_place: bool = False) -> None:
    netlink = system.open_netlink()
    system.remove_file(get_gates_stamp_path(device))
    # igc disables the shaper of queue 0 only after that of queue 1.
    for qdisc in () if in_place else reversed(_read_qdiscs(system, device)):
        if qdisc.parent == ROOT or qdisc.options.get("offload"):
            netlink.delete_qdisc(device, qdisc.parent)
    if not tree:
        return
    root, *children = tree
    has_short_entry = any(interval < LINK_DOWN_ENTRY for _, interval in root.options.get("gates", ()))
    if has_short_entry or root.runs_on_a_timer:
        has_carrier = wait_until(lambda: read_link(system, device).carrier, _LINK_TIMEOUT_S, _POLL_INTERVAL_S)
        if has_short_entry and not has_carrier:
            raise SettingError(f"{device} has no link, and without one the kernel rejects a gate entry under 48 us")
    stamp = _make_gates_stamp(system, device, root)
    save_install_reading(system, device, is_offloaded=not root.runs_on_a_timer)
    for qdisc in [root] if in_place else tree:
        netlink.put_qdisc(device, qdisc)
    if children and root.runs_on_a_timer:
        netlink.put_qdisc(device, root)
    system.save_file(get_gates_stamp_path(device), stamp.encode())


def _make_gates_stamp(system: System, device: str, root: Qdisc) -> str:
    changes = system.read_text(get_attribute_path(device, "carrier_changes"))
    return f"after {changes} changes of the link" if root.runs_on_a_timer else "started"


def _find_stale_reason(system: System, device: str, root: Qdisc) -> str | None:
    """Return why the schedule `root` is not running, or None. The dump of a stopped schedule looks unchanged."""
    if root.kind != "taprio":
        return None
    if (stamp := system.read_text(get_gates_stamp_path(device))) is None:
        return "their clock was stepped, or another program installed them"
    if not root.runs_on_a_timer or not read_link(system, device).carrier:
        return None
    if stamp != _make_gates_stamp(system, device, root):
        return "the kernel stopped their timer when the link went down"
    has_started = wait_until(
        lambda: not any("pending" in qdisc.options for qdisc in system.open_netlink().list_qdiscs(device)),
        _FIRST_CYCLE_TIMEOUT_S,
        _POLL_INTERVAL_S,
    )
    return None if has_started else "their first cycle never began"


def compare_qdiscs(device: str, expected: list[Qdisc], found: list[Qdisc], remedy: str) -> Iterator[Finding]:
    if [(qdisc.kind, qdisc.parent) for qdisc in expected] != [(qdisc.kind, qdisc.parent) for qdisc in found]:
        yield make_mismatch_error(
            "drift", f"the qdiscs of {device}", describe_qdiscs(expected), describe_qdiscs(found), remedy
        )
        return
    for expected_qdisc, found_qdisc in zip(expected, found, strict=True):
        for name in sorted(expected_qdisc.options.keys() | found_qdisc.options.keys()):
            if (values := (expected_qdisc.options.get(name), found_qdisc.options.get(name)))[0] != values[1]:
                yield make_mismatch_error("drift", f"`{name}` of {expected_qdisc.kind} on {device}", *values, remedy)


def describe_qdiscs(tree: list[Qdisc]) -> str:
    return ", ".join(map(_describe_qdisc, tree)) or "the default qdisc"


def _describe_qdisc(qdisc: Qdisc) -> str:
    if qdisc.kind not in ("taprio", "etf", "cbs"):
        return qdisc.kind
    is_offloaded = qdisc.options.get("offload") or qdisc.options.get("flags", 0) & 2
    return f"{qdisc.kind} {'offloaded' if is_offloaded else 'in software'}"


def _describe_filter(rule: Filter | None) -> str:
    if rule is None:
        return "an unmanaged filter"
    matches = [] if rule.tag is None else [f"VLAN {rule.tag & 0xFFF} priority {rule.tag >> 13}"]
    matches += [f"ethertype {rule.ethertype:#06x}"] if rule.ethertype else []
    return f"{' '.join(matches) or 'all else'} to socket priority {rule.priority}"
