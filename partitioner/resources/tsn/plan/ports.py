"""Resolving each `[nic.NAME]` to a port and its VMs, and checking its mode."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from partitioner.machine.facts import Machine, Nic
from partitioner.model.cpus import parse_cpus
from partitioner.model.finding import Finding, Refused, make_error, make_note, make_warning
from partitioner.model.tsn import (
    ETHERCAT_ETHERTYPE,
    FULL_FRAME,
    IGC_UNPAIRED_QUEUES,
    TAP_PREFIX,
    Attachment,
    PortPlan,
    Schedule,
)
from partitioner.model.units import format_time
from partitioner.resources.common.addresses import derive_mac_address
from partitioner.spec.types import NicSpec, Spec, VmSpec
lazy from partitioner.resources.tsn.plan.gates import compile_schedule, compute_wire_time
lazy from partitioner.resources.tsn.plan.qdiscs import get_etf_delta
lazy from partitioner.resources.tsn.plan.steering import STEERING_DRIVER, check_steering

I225 = frozenset(f"8086:{device}" for device in ("15f2", "15f3", "15f8", "0d9f", "3100", "3101", "5502"))
_NOT_SOLD_FOR_TSN = frozenset(f"8086:{device}" for device in ("15f3", "125c", "15f7", "125e"))
_MAX_QUEUES = 4
KNOWN_DRIVERS = ("igb", "igc")
_I211 = "8086:1539"
_PREEMPTION_SINCE = (6, 17)
# The names under which the stmmac driver binds, on PCI and on platform buses.
_STMMAC = re.compile("stmmac|dwmac|st_gmac|^intel-eth-")


def find_nic(machine: Machine, device: str) -> Nic | None:
    """Return the NIC whose name or PCI address is `device`."""
    addresses = (device.lower(), f"0000:{device.lower()}")
    return next((nic for nic in machine.nics if nic.name == device or nic.pci_address in addresses), None)


def add_port_locality(spec: Spec, machine: Machine) -> Spec:
    """Default `near` to the port for each real-time VM that has a stream on it or owns it."""
    vms = dict(spec.vms)
    for nic_spec in spec.nics.values():
        if nic := find_nic(machine, nic_spec.device):
            for name in {nic_spec.vm, *(stream.vm for stream in nic_spec.streams)}:
                if name and vms[name].realtime and not vms[name].near:
                    vms[name] = replace(vms[name], near=nic.name)
    return replace(spec, vms=vms)


def resolve_ports(spec: Spec, machine: Machine, findings: list[Finding]) -> dict[str, PortPlan]:
    """Plan each port of `spec`. One that is absent or has no feasible schedule is omitted, and added to `findings`."""
    ports, claimed = {}, dict[str, str]()
    for name, nic_spec in spec.nics.items():
        key, nic = f"nic.{name}", find_nic(machine, nic_spec.device)
        if nic is None:
            known = ", ".join(candidate.name for candidate in machine.nics)
            remedy = f"name one of: {known}" if known else f"remove [{key}]"
            findings.append(
                make_error("nic-unknown", f"{key}.device: the machine has no interface {nic_spec.device}", remedy)
            )
        elif (first := claimed.setdefault(nic.name, key)) != key:
            message = f"{key}: {first} claims {nic.name} too"
            findings.append(make_error("nic-ownership-conflict", message, "keep one table for each port"))
        elif _STMMAC.search(nic.driver or ""):
            message = (
                f"{key}: {nic.name} uses the stmmac driver ({nic.driver}), which is not supported: it sends every "
                "GSO packet through queue 0 whatever its priority, so best-effort traffic can block a real-time "
                "queue, and it cannot disable interrupt moderation"
            )
            remedy = "use an i225, i226 or i210 port, or pass this one to a VM unconfigured, with that VM's `pci` key"
            findings.append(make_error("nic-unsupported", message, remedy))
        else:
            findings += (*_check_mode(key, nic_spec, nic), *_check_capabilities(key, nic_spec, nic, spec, machine))
            is_limited = _has_unpaired_queues(nic_spec, nic, spec, machine)
            queue_count = IGC_UNPAIRED_QUEUES if is_limited else _count_queues(nic)
            limit = (
                _make_queue_limit_note(key, nic_spec) if is_limited and (nic_spec.streams or nic_spec.gates) else None
            )
            findings += [limit] if limit else []
            try:
                port = ports[name] = _plan_port(name, nic_spec, nic, machine, queue_count)
            except Refused as refusal:
                findings += (
                    replace(finding, remedy=f"{finding.remedy}; {limit.remedy}") if limit else finding
                    for finding in refusal.findings
                )
            else:
                findings += (
                    *_check_schedule(key, port, spec, nic_spec.ptp is not None),
                    *_check_launch_times(key, port),
                )
                findings += check_steering(key, port, nic_spec.fieldbus.vm if nic_spec.fieldbus else None, spec)
    return ports


def _count_queues(nic: Nic) -> int:
    # The queue count that these drivers report depends on the CPUs, and on whether the port is up.
    known = (2 if nic.pci_id == _I211 else _MAX_QUEUES) if nic.driver in KNOWN_DRIVERS else None
    return known or min(_MAX_QUEUES, nic.tx_queues or _MAX_QUEUES)


def _has_unpaired_queues(nic_spec: NicSpec, nic: Nic, spec: Spec, machine: Machine) -> bool:
    """Return whether igc probes the port with too few CPUs for its queue count to be raised safely."""
    cpu_count = _estimate_vcpu_count(spec.vms[nic_spec.vm], machine) if nic_spec.vm else len(machine.cpus)
    return nic.driver == "igc" and cpu_count is not None and cpu_count <= IGC_UNPAIRED_QUEUES


def _estimate_vcpu_count(vm: VmSpec, machine: Machine) -> int | None:
    """Return None if the count depends on the placement, which `check_guest_queue_count` then covers."""
    if not vm.realtime:
        return vm.vcpus
    if vm.cpus is None:
        return 1 + vm.cores if isinstance(vm.cores, int) else None
    try:
        return 1 + len(parse_cpus(vm.cpus, max(machine.cpus)))
    except ValueError:
        return None


def _make_queue_limit_note(key: str, nic_spec: NicSpec) -> Finding:
    message = (
        f"{key}: {nic_spec.vm or 'the host'} has at most {IGC_UNPAIRED_QUEUES} CPUs, so the port is limited to "
        f"{IGC_UNPAIRED_QUEUES} queues: igc starts with one for each CPU, and corrupts the kernel heap if given more"
    )
    remedy = (
        f"assign [vm.{nic_spec.vm}] 3 vCPUs (`cores = 2` if it is real-time)" if nic_spec.vm else "use 3 or more CPUs"
    )
    return make_note("queue-count-limited", message, f"for {_MAX_QUEUES} queues, {remedy}")


def _check_launch_times(key: str, port: PortPlan) -> Iterator[Finding]:
    streams = {stream.queue: stream for stream in port.schedule.streams if stream.launch_time and port.offload}
    for queue, stream in streams.items():
        if stream.window and (delta_ns := get_etf_delta(port, stream)) > (start_ns := stream.window.start_ns):
            message = (
                f"{key}: queue {queue} opens {format_time(start_ns)} into the NIC's cycle and etf's delta is "
                f"{format_time(delta_ns)}, so igc may send an all-zero frame before each of its frames"
            )
            remedy = f"set `delta` to {start_ns}ns or less" if start_ns else "close that queue in one entry of `gates`"
            yield make_warning("launch-crosses-cycle", message, remedy)


def _plan_port(name: str, nic_spec: NicSpec, nic: Nic, machine: Machine, queues: int) -> PortPlan:
    offload = _is_offloaded(nic_spec, nic)
    macs = {vm: derive_mac_address(machine, vm, f"nic.{name}") for vm in nic_spec.attach}
    shared = {vm: Attachment(mac, TAP_PREFIX + mac.replace(":", "")[-9:]) for vm, mac in macs.items()}
    return PortPlan(
        device=nic.name,
        driver=nic.driver,
        pci_address=nic.pci_address,
        pci_id=nic.pci_id,
        mac=nic.mac,
        mode=nic_spec.mode,
        vm=nic_spec.vm,
        offload=offload,
        preemption=nic_spec.preemption and _can_preempt(nic_spec, nic, machine),
        schedule=compile_schedule(f"nic.{name}", nic_spec, queues, offload, nic.driver == STEERING_DRIVER),
        attached={nic_spec.vm: Attachment(nic.mac)} if nic_spec.vm else shared,
    )


def _is_offloaded(nic_spec: NicSpec, nic: Nic) -> bool:
    return nic.driver == "igc" and nic_spec.offload is not False


def _can_preempt(nic_spec: NicSpec, nic: Nic, machine: Machine) -> bool:
    """Require a shared port, because a guest's kernel is unknown, and no shaper, whose priority igc would invert."""
    periodic = {bool(stream.period_ns) for stream in nic_spec.streams if stream.direction == "send"} == {True}
    return (
        periodic
        and _is_offloaded(nic_spec, nic)
        and not nic_spec.vm
        and bool(machine.kernel.at_least(*_PREEMPTION_SINCE))
    )


def _check_mode(key: str, nic_spec: NicSpec, nic: Nic) -> Iterator[Finding]:
    if nic_spec.vm:
        if others := [vm for vm in nic_spec.attach if vm != nic_spec.vm]:
            message = (
                f"{key}: the port is passed through to {nic_spec.vm}, so the host has no queues for {', '.join(others)}"
            )
            yield make_error(
                "nic-ownership-conflict",
                message,
                'set `mode = "shared"`, or remove those VMs from `attach` and `streams`',
            )
        if nic.pci_address is None:
            yield make_error("nic-unsupported", f"{key}: {nic.name} is not a PCI device", 'set `mode = "shared"`')
        message = f"{key}: passthrough rules out PTM, the host's use of the PHC, and every other user of {nic.name}"
        yield make_note(
            "nic-mode", message, '`mode = "shared"` keeps those, but not launch times or hardware timestamps'
        )
        return
    if nic.master:
        message = f"{key}: {nic.name} is part of {nic.master}, so no VM can attach to it"
        yield make_error("nic-is-management", message, f"choose another port, or remove this one from {nic.master}")
    elif nic.default_route and not nic_spec.allow_management:
        message = (
            f"{key}: {nic.name} {' and '.join(nic.uses)}; its link would be reset, and VMs would join that network"
        )
        yield make_error("nic-is-management", message, "choose another port, or add `allow_management = true`")
    if len(nic_spec.attach) > 1 and any(stream.ethertype == ETHERCAT_ETHERTYPE for stream in nic_spec.streams):
        message = f"{key}: an EtherCAT segment has one master, but {' and '.join(nic_spec.attach)} would send into it"
        yield make_error("nic-ownership-conflict", message, "keep only the master's VM in `attach` and `streams`")
    if any(stream.launch_time for stream in nic_spec.streams):
        message = f"{key}: virtio carries no launch time, so that queue would drop every frame"
        yield make_error("schedule-infeasible", message, 'remove `launch_time`, or set `mode = "passthrough"`')
    message = f"{key}: guests of a shared port have no launch times or hardware timestamps, and send through vhost"
    yield make_note("nic-mode", message, '`mode = "passthrough"` gives one VM those, but loses PTM')


def _check_capabilities(key: str, nic_spec: NicSpec, nic: Nic, spec: Spec, machine: Machine) -> Iterator[Finding]:
    if nic_spec.offload and nic.driver != "igc":
        message = (
            f"{key}.offload: only igc (i225, i226) is offloaded, and {nic.name} has {nic.driver or 'no known driver'}"
        )
        yield make_error("offload-unavailable", message, "remove `offload` to schedule in software")
    elif nic_spec.gates or any(stream.direction == "send" for stream in nic_spec.streams):
        if not _is_offloaded(nic_spec, nic):
            message = f"{key}: the queues of {nic.name} are scheduled in software, with the jitter of a kernel timer"
            yield make_warning("schedule-in-software", message, "use an i225 or i226 with offload for exact windows")
        elif nic.pci_id in _NOT_SOLD_FOR_TSN:
            message = f"{key}: the driver accepts a schedule for {nic.pci_id}, but Intel does not specify it for TSN"
            yield make_warning("nic-not-tsn", message, "check the windows with a capture, or use an LM or IT model")
    if nic_spec.vm and spec.vms[nic_spec.vm].builtin and nic.driver not in (None, *KNOWN_DRIVERS):
        message = (
            f"{key}: the built-in guest drives {' and '.join(KNOWN_DRIVERS)} ports, and {nic.name} needs {nic.driver}"
        )
        yield make_error("nic-unsupported", message, f'add a `disk` to [vm.{nic_spec.vm}], or set `mode = "shared"`')
    if nic_spec.preemption and not _can_preempt(nic_spec, nic, machine) and "preemption" not in spec.optional:
        message = (
            f"{key}.preemption needs a shared, offloaded igc port with periodic streams only, and Linux 6.17 or later"
        )
        yield make_error("preemption-unavailable", message, "remove `preemption`, or add it to `optional`")


def _check_schedule(key: str, port: PortPlan, spec: Spec, has_ptp: bool) -> Iterator[Finding]:
    schedule: Schedule = port.schedule
    if schedule.streams and has_ptp and schedule.ptp_queue == schedule.best_effort_queue:
        message = f"{key}: no queue is left for PTP, so a flood of best-effort frames can delay it"
        remedy = f"leave one of the first {schedule.queues - 1} queues free and open"
        yield make_warning("ptp-queue-shared", message, remedy if schedule.queues > 2 else "use a port with 4 queues")
    for stream in schedule.streams:
        loop = spec.vms[stream.vm].loop
        if loop and stream.period_ns and stream.period_ns % loop.period_ns:
            periods = f"{format_time(stream.period_ns)} is not a multiple of its loop's {format_time(loop.period_ns)}"
            message = f"{key}: {stream.vm}'s stream period of {periods}"
            yield make_warning(
                "stream-period-differs", message, f"set the `loop` of [vm.{stream.vm}] to the stream's period"
            )
    owners = {stream.queue: stream.vm for stream in schedule.streams if stream.period_ns}
    for queue, vm in owners.items():
        if schedule.windows[queue].length_ns < compute_wire_time(FULL_FRAME, schedule.speed_bps):
            message = f"{key}: the window of queue {queue} is too short for a full frame, which would block it"
            yield make_warning(
                "window-tight", message, f"ensure that {vm} sends no frame larger than `frame` in that stream"
            )
        if other_queues := sorted(
            {other for gate in schedule.gates if queue in gate.open for other in gate.open} - {queue}
        ):
            message = f"{key}: queue {queue} of {vm} shares its window with queue {', '.join(map(str, other_queues))}"
            yield make_warning(
                "window-shared",
                message,
                "open only that queue in its entries of `gates`, or allow for one frame of delay",
            )
