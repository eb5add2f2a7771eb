"""The host settings of each port, and the devices that it adds to VMs."""

from collections.abc import Iterator
from typing import Unpack

from lxml import etree

from partitioner.model.codec import compute_digest, encode_json
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.model.tsn import DEFAULT_RECEIVE_QUEUE, ETHERCAT_ETHERTYPE, MTU, Attachment, PortPlan
from partitioner.model.xml import Element, add_element
from partitioner.resources.common.layout import Device, Layout, PassedDevice, Planned
from partitioner.resources.common.settings import UNITS, make_service_setting
from partitioner.resources.common.values import SettingOptions, SettingValue, make_scalar_setting, make_setting
from partitioner.resources.power.plan.io_cpus import select_port_cpu
from partitioner.resources.tsn.plan.ports import I225, KNOWN_DRIVERS
from partitioner.resources.tsn.settings import (
    ETHTOOL,
    UNSUPPORTED_ETHTOOL,
    ActivePreemption,
    AspmPolicy,
    DisabledIpv6,
    EthtoolParameter,
    LinkConfig,
    LinkSpeed,
    PauseFrames,
    PortIrqScheduling,
    QdiscTree,
    RssWeights,
    SteeringRule,
    SteeringRules,
    TapConfig,
    UnmanagedPort,
    VhostScheduling,
)
lazy from partitioner.resources.tsn.plan.guest import check_guest_queue_count, render_guest_scripts
lazy from partitioner.resources.tsn.plan.qdiscs import build_qdisc_tree, build_vm_filters
lazy from partitioner.resources.tsn.plan.steering import (
    ReceiveRule,
    format_address_match,
    is_urgent,
    plan_receive_rules,
)

# Above the kernel's other interrupt threads at 50. A frame's IRQ thread preempts the vhost thread that delivers it.
IRQ_PRIORITY, VHOST_PRIORITY = 80, 75
WATCHED_PORTS_FILE = "/etc/rtpart/ports.json"
_WATCHER_UNIT = """\
[Unit]
Description=Queue a reconcile of the partition when a port's interrupts or clock change
StartLimitIntervalSec=0

[Service]
ExecStart=/etc/rtpart/launch reconcile --watch
Restart=always
RestartSec=1
"""
_BROADCAST_CUTOFF_SINCE = (6, 4)


def plan_network(layout: Layout) -> Planned:
    for name, port in layout.ports.items():
        yield from _PortPlanner(layout, name, port).plan_port()
    nics = layout.spec.nics
    if watched := [port for name, port in layout.ports.items() if port.vm or port.schedule.gates or nics[name].ptp]:
        files = {f"{UNITS}/rtpart-ports.service": _WATCHER_UNIT}
        reason = "a reconcile is needed when a guest enables a port's IRQs, or the clock of its gates is stepped"
        yield make_service_setting(
            "rtpart-ports.service", files | {WATCHED_PORTS_FILE: encode_json(watched).decode()}, reason, "network"
        )


class _PortPlanner:
    def __init__(self, layout: Layout, name: str, port: PortPlan) -> None:
        self.layout, self.name, self.port = layout, name, port
        self.stream_vms = {stream.vm for stream in port.schedule.all_streams}
        self.nic_spec = layout.spec.nics[name]
        self.rules = plan_receive_rules(port, self.nic_spec.fieldbus.vm if self.nic_spec.fieldbus else None)
        self.nic = next(nic for nic in layout.machine.nics if nic.name == port.device)
        self.cpu = select_port_cpu(layout, port)

    def plan_port(self) -> Planned:
        port = self.port
        if port.pci_address:
            reason = "waking a PCIe link from a power-saving state delays a frame by tens of microseconds"
            required = "aspm" not in self.layout.spec.optional
            yield self._make_setting(AspmPolicy(port.pci_address, "off"), "aspm", reason, required=required)
        if not port.vm:
            yield from (*self._plan_host_isolation(), *self._plan_link(), *self._plan_queues(), *self._plan_vms())
        elif port.pci_address:
            yield PassedDevice(f"nic.{self.name}", port.pci_address, port.vm)
            yield from check_guest_queue_count(self.name, port, len(self.layout.vms[port.vm].vcpus))
        if port.pci_address and (port.vm or self.stream_vms):
            yield self._plan_irqs(port.pci_address)
        if self.nic_spec.preemption and not port.preemption:
            reason = "this port or kernel does not support frame preemption"
            yield make_scalar_setting(
                UNSUPPORTED_ETHTOOL, self._make_key("preemption"), "on", reason, "network", enforced=False
            )
        for vm in port.attached:
            yield from render_guest_scripts(self.name, port, vm, self.rules)

    def _make_key(self, suffix: str) -> str:
        return f"nic:{self.port.device}:{suffix}"

    def _make_setting(
        self, value: SettingValue, suffix: str, reason: str, **options: Unpack[SettingOptions]
    ) -> Setting:
        return make_setting(value, self._make_key(suffix), reason, "network", **options)

    def _make_ethtool_setting(self, name: str, value: str, reason: str) -> Setting:
        parameter = EthtoolParameter(self.port.device, name, value)
        return make_scalar_setting(ETHTOOL, self._make_key(name), parameter.to_stored(), reason, "network")

    def _plan_host_isolation(self) -> Iterator[Setting]:
        """Block the host's traffic on the field network, unless the host needs an address there."""
        ptp = self.nic_spec.ptp
        if self.nic.uses or self.nic_spec.allow_management or (ptp and ptp.transport == "udp"):
            return
        reason = "a DHCP client would send on the field network, and a lease would make it a management port"
        yield self._make_setting(UnmanagedPort(self.port.device), "unmanaged", reason, required=False)
        reason = "the host would solicit routers on the field network, and accept their routes"
        yield self._make_setting(DisabledIpv6(self.port.device), "ipv6", reason)

    def _plan_link(self) -> Iterator[Setting]:
        """These precede the qdiscs: several reset the port, and igc rejects a new queue count under a schedule."""
        port, schedule = self.port, self.port.schedule
        # Some other drivers cannot change PAUSE autonegotiation independently of the link's.
        parameters = dict.fromkeys(("autoneg", "rx", "tx") if port.driver in KNOWN_DRIVERS else ("rx", "tx"), "off")
        yield self._make_setting(
            PauseFrames(port.device, parameters), "pause", "one PAUSE frame stops every transmit queue"
        )
        if port.driver in KNOWN_DRIVERS and schedule.uses_queues:
            yield self._make_ethtool_setting(
                "combined", str(schedule.queues), "the driver starts with a queue for each CPU"
            )
        yield self._make_ethtool_setting("eee", "off", "a link in low-power idle takes microseconds to wake")
        yield self._make_ethtool_setting("rx-usecs", "0", "interrupt moderation delays received frames")
        if self.rules:
            yield self._make_ethtool_setting("ntuple", "on", "receive rules require ntuple filters")
        if port.preemption:
            yield self._make_ethtool_setting(
                "reverse-tsn-txq-prio", "on", "igc preempts under taprio only with this flag"
            )
            for name in ("pmac-enabled", "tx-enabled", "verify-enabled"):
                yield self._make_ethtool_setting(name, "on", "frames are preempted once the link partner has agreed")
        reason = "the port is up, and sends no frame that is longer than a window allows for"
        reason += "; its VLAN filter would drop the streams unless it is promiscuous" if port.filters_vlans else ""
        yield self._make_setting(LinkConfig(port.device, port.mac, MTU, port.filters_vlans), "link", reason)
        reason = "windows and shapers are sized for this speed"
        # igc's idle slope is an absolute rate, but a shaper in software depends on the link speed.
        exact = bool(schedule.shapers) and not port.offload
        yield self._make_setting(LinkSpeed(port.device, schedule.speed_bps, exact), "carrier", reason, phase="link-up")
        if port.preemption:
            reason = "without it, igc's reversed queue priorities rank best effort above PTP"
            required = "preemption" not in self.layout.spec.optional
            yield self._make_setting(
                ActivePreemption(port.device), "preemption", reason, phase="link-up", required=required
            )

    def _plan_queues(self) -> Iterator[Setting | Finding]:
        port, kernel = self.port, self.layout.machine.kernel
        if tree := build_qdisc_tree(port):
            for option in sorted({f"NET_SCH_{qdisc.kind.upper()}" for qdisc in tree}):
                if kernel.features.get(option) is False:
                    message = f"kernel {kernel.release} was built without CONFIG_{option}, which nic.{self.name} needs"
                    yield make_error(
                        "kernel-feature-missing", message, "boot a kernel with that option, such as Debian's RT kernel"
                    )
            reason = f"the gates and shapers, run {'by the NIC' if port.offload else 'in software'}"
            # Removing an offloaded schedule resets the port, but an i225 accepts a new one only after that.
            in_place = port.offload and port.pci_id not in I225
            yield self._make_setting(QdiscTree(port.device, tree, in_place), "queues", reason, phase="link-up")
        if self.rules:
            weights = " ".join(
                str(int(queue == port.schedule.best_effort_queue)) for queue in range(port.schedule.queues)
            )
            reason = "IP packets that match no rule arrive in the best-effort queue"
            yield self._make_setting(RssWeights(port.device, weights), "rss", reason)
            reason = "real-time and PTP frames arrive in dedicated queues"
            rules = [_convert_rule(rule) for rule in self.rules]
            yield self._make_setting(SteeringRules(port.device, rules), "steering", reason)

    def _plan_vms(self) -> Planned:
        port, kernel = self.port, self.layout.machine.kernel
        for vm, attachment in port.attached.items():
            yield Device(vm, _build_macvtap(port, attachment), f"interface/source[@dev='{port.device}']/..")
            address_rules = (rule for rule in self.rules if rule.match == format_address_match(port, vm))
            has_stream = vm in self.stream_vms
            has_realtime_stream = has_stream and vm in self.layout.realtime
            assert attachment.tap
            tap_config = TapConfig(
                device=port.device,
                tap=attachment.tap,
                filters=build_vm_filters(port, vm),
                address_rule=next(map(_convert_rule, address_rules), None),
                # The host does not learn which groups a guest joins.
                multicast=True,
                schedule_digest=compute_digest((port.schedule, port.offload, port.preemption)) if has_stream else None,
                inline_multicast=has_realtime_stream and kernel.at_least(*_BROADCAST_CUTOFF_SINCE) is not False,
            )
            if has_realtime_stream and not tap_config.inline_multicast:
                message = (
                    f"nic.{self.name}: Linux {kernel.release} delivers multicast and broadcast frames to {vm} "
                    "through a SCHED_OTHER worker, which load can delay"
                )
                yield make_warning(
                    "multicast-deferred", message, 'use Linux 6.4 or later, unicast, or `mode = "passthrough"`'
                )
            reason = f"the host decides which queues the frames of {vm} can reach"
            yield self._make_setting(tap_config, f"tap:{vm}", reason, phase="vm-started", vm=vm)
            if has_realtime_stream and self._is_first_port_of(vm):
                reason = f"the frames of {vm} pass through its vhost threads"
                scheduling = VhostScheduling(str(self.cpu), VHOST_PRIORITY)
                yield make_setting(scheduling, f"vhost:{vm}", reason, "network", phase="vm-started", vm=vm)

    def _is_first_port_of(self, vm: str) -> bool:
        """A vhost thread cannot be mapped to its port, so the first port of `vm` plans one setting for all."""
        shared = ((name, port.schedule.all_streams) for name, port in self.layout.ports.items() if not port.vm)
        return self.name == next(name for name, streams in shared if any(stream.vm == vm for stream in streams))

    def _plan_irqs(self, address: str) -> Setting:
        owner = self.port.vm
        scheduling = PortIrqScheduling(
            address=address,
            queues=sorted(self._select_urgent_queues()),
            cpus=str(self.cpu),
            fifo_priority=IRQ_PRIORITY,
            other_cpus=format_cpus(self.layout.host_cpus - {self.cpu} or {self.cpu}),
        )
        reason = "the IRQs of real-time queues preempt all other IRQ threads"
        if owner:
            reason = f"the port's IRQs appear when {owner} enables them, and preempt all other IRQ threads"
        return self._make_setting(scheduling, "irqs", reason, phase="vm-started" if owner else "link-up")

    def _select_urgent_queues(self) -> set[int]:
        schedule = self.port.schedule
        streams = [stream for stream in schedule.all_streams if stream.vm in self.layout.realtime]
        queues = {schedule.ptp_queue, *(stream.queue for stream in streams if stream.queue is not None)}
        queues.discard(schedule.best_effort_queue)
        if not self.rules:
            # Without receive rules, the non-IP frames of every stream arrive in the default queue.
            return queues | {DEFAULT_RECEIVE_QUEUE} if streams else queues
        # An ARP flood arrives in the default queue, so neither PTP nor a shaped stream raises its priority.
        is_needed = any(stream.queue == DEFAULT_RECEIVE_QUEUE and is_urgent(stream) for stream in streams)
        return queues if is_needed else queues - {DEFAULT_RECEIVE_QUEUE}


def _convert_rule(rule: ReceiveRule) -> SteeringRule:
    return SteeringRule(rule.slot, rule.arguments)


def _build_macvtap(port: PortPlan, attachment: Attachment) -> Element:
    interface = etree.Element("interface", type="direct")
    add_element(interface, "mac", address=attachment.mac)
    # In bridge mode one VM's frames would reach another without passing the gates. In VEPA mode a VM never receives a
    # broadcast from its own address, which is how EtherCAT frames return; in private mode it alone receives that.
    is_ethercat = any(stream.ethertype == ETHERCAT_ETHERTYPE for stream in port.schedule.all_streams)
    add_element(
        interface, "source", dev=port.device, mode="private" if is_ethercat or len(port.attached) == 1 else "vepa"
    )
    add_element(interface, "target", dev=attachment.tap)
    add_element(interface, "model", type="virtio")
    add_element(interface, "driver", name="vhost")
    add_element(interface, "rom", enabled="no")
    return interface
