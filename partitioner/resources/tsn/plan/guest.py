"""The scripts that configure a port inside a Linux guest. They require a POSIX shell, and not rtpart."""

from collections.abc import Iterator, Sequence

from partitioner.model.finding import Finding, make_error
from partitioner.model.tsn import IGC_UNPAIRED_QUEUES, MTU, PortPlan
from partitioner.resources.common.layout import GuestFile
from partitioner.resources.tsn.plan.qdiscs import build_qdisc_tree, format_tc_arguments
from partitioner.resources.tsn.plan.steering import ReceiveRule

# Absolute paths, because busybox's shell prefers its built-in tc, which does not support taprio.
_TC, _ETHTOOL = "/usr/sbin/tc", "/usr/sbin/ethtool"
_LATENCY_FEATURES = (
    ("-c", "^rx-usecs:[[:space:]]*[1-9]", "-C {} rx-usecs 0"),
    ("--show-eee", "status: enabled", "--set-eee {} eee off"),
)
_DISABLE_PAUSE = """\
! {ethtool} -a {name} 2>/dev/null | grep -Eq '^(Autonegotiate|RX|TX):[[:space:]]*on' ||
    {ethtool} -A {name} autoneg off rx off tx off || {ethtool} -A {name} rx off tx off"""
_GUARD_IGC = """\
[ -d /sys/class/net/{name}/queues/tx-{unpaired} ] || {{
    echo "{name} has too few queues, and adding any makes igc corrupt the heap: boot with {minimum} CPUs" >&2
    exit 1
}}"""
_FIND_INTERFACE = """\
found=$(grep -lx {value} /sys/class/net/*/{file} | cut -d/ -f5 | head -n 1)
[ -n "$found" ] || {{ echo "no interface has the {file} {value}" >&2; exit 1; }}
ip link set dev "$found" down
[ "$found" = {name} ] || ip link set dev "$found" name {name}
[ ! -d /proc/sys/net/ipv6 ] || echo 1 >/proc/sys/net/ipv6/conf/{name}/disable_ipv6"""
_INSTALL_QDISCS = """\
link=/sys/class/net/{name}
install() {{
    # Without a link the kernel refuses a short gate entry.
    for second in 1 2 3 4 5 6 7 8 9 10; do
        [ "$(cat $link/carrier)" = 0 ] || break
        sleep 1
    done
    seen=$(cat $link/carrier_changes)
    {commands}
}}
install"""
_KEEP_RUNNING = """\
# The kernel stops the timer of these gates when the link goes down.
while sleep 1; do
    [ "$(cat $link/carrier_changes)" = "$seen" ] || install || true
done </dev/null &"""


def check_guest_queue_count(name: str, port: PortPlan, vcpu_count: int) -> Iterator[Finding]:
    """Check the queue count of `port` against a `vcpu_count` that is known only after placement."""
    if _needs_paired_queues(port) and vcpu_count <= IGC_UNPAIRED_QUEUES:
        message = (
            f"nic.{name}: igc starts with one queue for each of the {vcpu_count} vCPUs of {port.vm}, "
            f"and raising that to {port.schedule.queues} corrupts the guest's kernel heap"
        )
        remedy = f"set `vcpus` in [vm.{port.vm}], or `cores` in place of `cpus` if it is a real-time VM"
        yield make_error("queue-count-unsafe", message, remedy)


def _needs_paired_queues(port: PortPlan) -> bool:
    return port.driver == "igc" and port.schedule.uses_queues and port.schedule.queues > IGC_UNPAIRED_QUEUES


def render_guest_scripts(name: str, port: PortPlan, vm: str, rules: Sequence[ReceiveRule]) -> Iterator[GuestFile]:
    mac = port.attached[vm].mac
    file, value = ("address", mac) if mac else ("device/device", f"0x{(port.pci_id or '').partition(':')[2]}")
    # The driver decides whether to advertise PAUSE frames when the link is set up, so they are disabled before that.
    pause = [_DISABLE_PAUSE.format(ethtool=_ETHTOOL, name=name)] if port.vm else []
    link = [_FIND_INTERFACE.format(name=name, file=file, value=value), *pause, f"ip link set dev {name} up"]
    yield GuestFile(
        vm, f"10-link-{name}.sh", _join_script(*link, *(_render_tuning_commands(name, port, rules) if port.vm else ()))
    )
    if port.vm and (tree := build_qdisc_tree(port)):
        uses_timer = tree[0].runs_on_a_timer
        commands = [f"{_TC} qdisc del dev {name} root 2>/dev/null || true"]
        repeated = tree[:1] if uses_timer and tree[1:] else []
        commands += (f"{_TC} qdisc replace dev {name} {format_tc_arguments(qdisc)}" for qdisc in (*tree, *repeated))
        install = _INSTALL_QDISCS.format(name=name, commands="\n    ".join(commands))
        yield GuestFile(vm, f"80-queues-{name}.sh", _join_script(install, *([_KEEP_RUNNING] if uses_timer else ())))


def _join_script(*lines: str) -> str:
    return "\n".join(("#!/bin/sh", "set -e", *lines, ""))


def _render_tuning_commands(name: str, port: PortPlan, rules: Sequence[ReceiveRule]) -> Iterator[str]:
    queues = port.schedule.queues
    if _needs_paired_queues(port):
        yield _GUARD_IGC.format(name=name, unpaired=IGC_UNPAIRED_QUEUES, minimum=IGC_UNPAIRED_QUEUES + 1)
    if port.schedule.uses_queues:
        yield "# A driver starts with no more queues than the guest has CPUs."
        yield f"[ -d /sys/class/net/{name}/queues/tx-{queues - 1} ] || {_ETHTOOL} -L {name} combined {queues}"
    if rules:
        yield f"{_ETHTOOL} -K {name} ntuple on"
        yield from (f"{_ETHTOOL} -N {name} flow-type ether {rule.arguments} loc {rule.slot}" for rule in rules)
    for show_option, enabled_pattern, disable_arguments in _LATENCY_FEATURES:
        is_enabled = f"{_ETHTOOL} {show_option} {name} 2>/dev/null | grep -q '{enabled_pattern}'"
        yield f"! {is_enabled} || {_ETHTOOL} {disable_arguments.format(name)}"
    yield f"ip link set dev {name} mtu {MTU}"
    if port.filters_vlans:
        yield f"ip link set dev {name} promisc on"
