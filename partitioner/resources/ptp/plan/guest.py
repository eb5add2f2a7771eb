"""A real-time guest's reference clock, the phase of its loop in the gate cycle, and its fieldbus."""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from partitioner.model.finding import Finding, make_error, make_note, make_warning
from partitioner.model.plan import Loop, VmPlan
from partitioner.model.ptp import CLOCK_PREFIX, MIN_BUS_FRAME, Fieldbus, GuestTime
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan, Stream
from partitioner.model.units import SECOND, US, format_time
from partitioner.resources.common.layout import GuestFile, Layout, Planned
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.ptp.settings import FIELDBUS, GUEST_CLOCK
from partitioner.resources.tsn.settings import GuestQdiscTree
from partitioner.spec.types import FieldbusSpec, Spec
lazy from partitioner.resources.ptp.plan import linuxptp
lazy from partitioner.resources.tsn.plan.qdiscs import build_qdisc_tree, compute_launch_offset

_REFERENCE = "/run/rtpart-time/reference"  # guest/system/follow-time makes this link
_CONFIGURATION = "ptp4l.conf"
_LOCK_WAIT_SCRIPT = "wait-for-ptp-lock"  # without ".sh", which rtpart-tune would run itself
SHARED_PATH_ALLOWANCE = 50 * US
"""An estimate of a frame's time from the guest's send to the port's ring: a VM exit, vhost, macvtap and the qdisc."""


def add_guest_time(name: str, vm: VmPlan, spec: Spec, ports: dict[str, PortPlan]) -> VmPlan:
    """Return `vm` with its clock, its fieldbus, and the kernel arguments that configure both in its agent."""
    time = _select_guest_time(name, vm, spec, ports)
    bus_specs = _get_fieldbus_specs(name, spec, ports)
    bus = next((_make_fieldbus(ports[nic], bus_spec, vm.loop) for nic, bus_spec in bus_specs.items() if vm.loop), None)
    clock_arguments = {"clock": time.source, "tai": time.ptp.utc_offset_s, "phase": time.phase_ns} if time else {}
    values = (clock_arguments | (bus.get_agent_arguments() if bus else {})).items() if vm.agent else ()
    arguments = (f"rtpart.{key}={value}" for key, value in values if value is not None)
    return replace(vm, time=time, fieldbus=bus, kernel_args=(*vm.kernel_args, *arguments))


def _get_path_allowance(port: PortPlan) -> int:
    """Return 0 for a passed-through `port`, whose guest writes to the transmit ring within the cycle."""
    return 0 if port.vm else SHARED_PATH_ALLOWANCE


def _compute_release_lead(loop: Loop, stream: Stream, port: PortPlan) -> int:
    """Return how long before its window a loop is released.

    That is its deadline plus the path allowance, but never so long that the previous window is still open.
    """
    closed = loop.period_ns - (stream.window.length_ns if stream.window else 0)
    return min(loop.deadline_ns + _get_path_allowance(port), closed) if closed > 0 else loop.deadline_ns


def _compute_release_phase(loop: Loop, stream: Stream, port: PortPlan) -> int | None:
    """Return the phase of `loop`, or None if it is the user's task or its period does not align with the gate cycle."""
    cycle = port.schedule.cycle_ns
    if loop.wake == "own" or not cycle or not stream.window or (cycle % loop.period_ns and loop.period_ns % cycle):
        return None
    return (port.schedule.base_ns + stream.window.start_ns - _compute_release_lead(loop, stream, port)) % loop.period_ns


def plan_guest_time(layout: Layout) -> Planned:
    spec, ports = layout.spec, layout.ports
    for name, vm in layout.vms.items():
        yield from (*_check_clock(name, vm, spec, ports), *_check_fieldbus(name, vm, spec, ports))
        if vm.time:
            yield from _make_time_files(name, vm.time, ports[vm.time.nic])
        if vm.time and vm.agent:
            reason = (
                f"{name} follows {'the host through ptp_kvm' if vm.time.source == 'host' else 'PTP on its own port'}"
            )
            yield make_scalar_setting(
                GUEST_CLOCK, f"{CLOCK_PREFIX}vm.{name}", "locked", reason, "time", phase="vm-started", vm=name
            )
        if vm.fieldbus:
            reason = f"the loop of {name} is a fieldbus {vm.fieldbus.role}"
            yield make_scalar_setting(
                FIELDBUS, f"fieldbus:{name}", "open", reason, "network", phase="vm-started", vm=name
            )
    yield from _plan_guest_ports(layout)


def _plan_guest_ports(layout: Layout) -> Iterator[Setting]:
    for nic, port in layout.ports.items():
        if port.vm in layout.vms:
            assert port.vm
            value = GuestQdiscTree(nic, build_qdisc_tree(port))
            reason = f"{port.vm} sets up the port itself, so the host cannot read its gates and shapers"
            yield make_setting(value, f"nic:{port.device}:guest", reason, "network", phase="vm-started", vm=port.vm)


def _find_periodic_stream(vm: str, port: PortPlan) -> Stream | None:
    return next((stream for stream in port.schedule.streams if stream.vm == vm and stream.period_ns), None)


def _list_owned_ptp_ports(name: str, spec: Spec, ports: dict[str, PortPlan]) -> list[str]:
    return [nic for nic, port in ports.items() if port.vm == name and spec.nics[nic].ptp]


def _get_fieldbus_specs(name: str, spec: Spec, ports: dict[str, PortPlan]) -> dict[str, FieldbusSpec]:
    return {nic: bus_spec for nic in ports if (bus_spec := spec.nics[nic].fieldbus) and bus_spec.vm == name}


def _select_guest_time(name: str, vm: VmPlan, spec: Spec, ports: dict[str, PortPlan]) -> GuestTime | None:
    owned = _list_owned_ptp_ports(name, spec, ports)
    shared = [nic for nic, port in ports.items() if not port.vm and spec.nics[nic].ptp and vm.loop]
    # One loop has one phase: that of its fieldbus, or else of its first window.
    buses = _get_fieldbus_specs(name, spec, ports)
    nics = sorted(owned or shared, key=lambda nic: (nic not in buses, not _find_periodic_stream(name, ports[nic])))
    if not nics or not (ptp := spec.nics[nics[0]].ptp):
        return None
    port = ports[nics[0]]
    stream = _find_periodic_stream(name, port)
    phase = _compute_release_phase(vm.loop, stream, port) if vm.loop and stream else None
    return GuestTime(source="port" if owned else "host", nic=nics[0], ptp=ptp, phase_ns=phase)


def _make_fieldbus(port: PortPlan, bus_spec: FieldbusSpec, loop: Loop) -> Fieldbus:
    stream = _find_periodic_stream(bus_spec.vm, port)
    assert stream
    return Fieldbus(
        role=bus_spec.role,
        port=port.attached[bus_spec.vm].mac or port.device,
        socket=bus_spec.socket,
        trigger=bus_spec.trigger,
        frame=stream.frame_bytes,
        vlan=stream.vlan,
        priority=stream.priority,
        socket_priority=stream.socket_priority,
        # A guest on a shared port has one dedicated queue.
        queue=stream.queue if port.vm and bus_spec.socket == "xdp" else None,
        launch=_compute_release_lead(loop, stream, port) + compute_launch_offset(port, stream)
        if stream.launch_time
        else None,
        peer=bus_spec.peer,
    )


def _check_clock(name: str, vm: VmPlan, spec: Spec, ports: dict[str, PortPlan]) -> Iterator[Finding]:
    if len(owned := _list_owned_ptp_ports(name, spec, ports)) > 1:
        message = f"{' and '.join(f'nic.{nic}.ptp' for nic in owned)} would both steer the clock of {name}"
        yield make_error("clock-has-two-owners", message, "keep `ptp` on one of its ports")
    if vm.time and not vm.agent:
        message = f"vm.{name} has no agent, so its clock and its loop's phase are neither set nor checked"
        yield make_note(
            "guest-time-unchecked", message, "configure them in the guest from the VM's `time` in `plan --json`"
        )
    for nic, port in ports.items():
        if not vm.loop or not (stream := _find_periodic_stream(name, port)):
            continue
        if not vm.time or vm.time.nic != nic or vm.time.phase_ns is None:
            message = f"nic.{nic}: the loop of {name} is not tied to the gates, so a frame may wait a whole cycle"
            remedy = (
                'add `ptp = {}`, or `ptp = { role = "grandmaster" }` if the network has no grandmaster'
                if not spec.nics[nic].ptp
                else "use the agent's loop, on one port, at its stream's period"
            )
            yield make_note("loop-not-phased", message, remedy)
        else:
            yield from _check_deadline(name, nic, vm.loop, stream, port)


def _check_deadline(name: str, nic: str, loop: Loop, stream: Stream, port: PortPlan) -> Iterator[Finding]:
    lead, allowance = _compute_release_lead(loop, stream, port), _get_path_allowance(port)
    is_gate_always_open = stream.window is not None and stream.window.length_ns >= loop.period_ns
    if is_gate_always_open or not lead - allowance < loop.deadline_ns < loop.period_ns:
        return
    message = f"nic.{nic}: the gate of {name} opens {format_time(lead)} after its release, before its deadline"
    if allowance:
        message += f" plus {format_time(allowance)} for the frame's path through the host"
    remedy = f"set `loop.deadline` to {lead - allowance}ns or less"
    if lead <= allowance:
        remedy = 'shorten the stream\'s `window`, lengthen its period, or set `mode = "passthrough"`'
    yield make_warning("deadline-after-gate", message, remedy)


def _check_fieldbus(name: str, vm: VmPlan, spec: Spec, ports: dict[str, PortPlan]) -> Iterator[Finding]:
    for index, (nic, bus_spec) in enumerate(_get_fieldbus_specs(name, spec, ports).items()):
        stream, loop = _find_periodic_stream(name, ports[nic]), vm.loop
        assert stream and stream.period_ns
        error = None
        if not loop or not vm.agent or loop.wake == "own":
            error = f"{name} is not a real-time VM with the agent's loop", "name such a VM, or remove `fieldbus`"
        elif index:
            error = f"{name} has a fieldbus on another port", "keep one `fieldbus` for each VM"
        elif loop.period_ns != stream.period_ns:
            periods = f"{format_time(loop.period_ns)}, and its stream {format_time(stream.period_ns)}"
            error = (
                f"the loop of {name} has a period of {periods}",
                "set `loop.period` and the stream's `period` to the same value",
            )
        elif stream.frame_bytes < MIN_BUS_FRAME:
            error = "its frames do not fit the stream", f"set the stream's `frame` to {MIN_BUS_FRAME}B or more"
        elif bus_spec.trigger == "frame" and loop.wake == "spin":
            error = "a loop that frames release cannot spin", "remove `trigger` or `wake`"
        elif stream.launch_time and (bus_spec.socket, bus_spec.trigger) != ("packet", "cycle"):
            error = "launch times need the packet socket and the cycle as trigger", "remove `socket` and `trigger`"
        elif stream.launch_time and not (vm.time and vm.time.nic == nic):
            error = "launch times need the guest's clock on the port's", "add `ptp = {}`"
        elif bus_spec.socket == "xdp" and ports[nic].vm and not ports[nic].offload:
            error = "AF_XDP would bypass gates that run in software", "remove `socket`, or use an offloaded igc"
        if error:
            yield make_error("fieldbus-invalid", f"nic.{nic}.fieldbus: {error[0]}", error[1])


def _make_time_files(name: str, time: GuestTime, port: PortPlan) -> Iterator[GuestFile]:
    ptp, nic = time.ptp, time.nic
    values = {"PATIENCE": str(-(-ptp.lock_timeout_ns // SECOND))}
    if time.source == "host":
        values["PHC2SYS"] = " ".join(linuxptp.make_guest_phc2sys_command(_REFERENCE))
    else:
        yield GuestFile(name, _CONFIGURATION, linuxptp.render_configuration(nic, ptp, port.schedule))
        phc2sys = linuxptp.make_phc2sys_command(nic, ptp) or []
        if phc2sys and ptp.client:
            yield GuestFile(name, _LOCK_WAIT_SCRIPT, f"{linuxptp.make_lock_wait_script(nic, ptp)}\n")
            phc2sys = ["sh", f"/run/rtpart/{_LOCK_WAIT_SCRIPT}", *phc2sys]
        values |= {
            "PORT": nic,
            "PTP4L": f"ptp4l -f /run/rtpart/{_CONFIGURATION} -i {nic}",
            "PHC2SYS": " ".join(phc2sys),
            "PMC": " ".join(linuxptp.make_pmc_command(nic, ptp)),
            "SYNC_TIMEOUT": str(ptp.sync_timeout_ns // SECOND),
            "ANNOUNCE": linuxptp.make_grandmaster_request(ptp) or "",
        }
    assignments = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in values.items())
    yield GuestFile(name, "50-time.sh", f"{assignments}rtpart-follow-time\n")
