"""The host's clocks: ptp4l and phc2sys on each shared port that has `ptp`, the TAI offset, PTM and the pulse output."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from partitioner.machine.facts import Machine
from partitioner.model.cpus import format_cpus
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.ptp import CLOCK_PREFIX, Ptp
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import UNITS, make_service_setting
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.ptp.settings import PPS, PTM, PTP_APPARMOR, KernelTaiOffset, PtpPort, SlewOnlyUnits
from partitioner.resources.tsn.plan.ports import find_nic
from partitioner.system.paths import RUN
lazy from partitioner.resources.ptp.plan import linuxptp

CHRONY_UNITS = ("chrony", "chronyd")
"""chrony is the only NTP daemon that can be configured never to step and to slew more slowly than phc2sys."""
STEPPING_DAEMONS = ("ntp", "ntpd", "ntpsec", "systemd-timesyncd")
TIME_DAEMONS = (*CHRONY_UNITS, *STEPPING_DAEMONS)
SLEW_ONLY = f"{RUN}/slew-only.env"
"""While this file exists, the units start without their initial step."""
I225_V = "8086:15f3"
# ptp4l opens its socket some time after it starts, and pmc succeeds whether or not it was answered.
_WAIT_FOR_RESPONSE = 'until "$@" | grep -q RESPONSE; do kill -0 $MAINPID || exit; sleep 0.2; done'


def plan_timescale(layout: Layout) -> Planned:
    """Plan the TAI offset. This must precede every qdisc, because it steps CLOCK_TAI."""
    ports = _get_shared_ptp_ports(layout)
    for name, nic_spec in layout.spec.nics.items():
        if nic_spec.ptp and name in layout.ports:
            yield from _check_port(f"nic.{name}.ptp", nic_spec.ptp, layout.ports[name], layout.machine)
    yield from _check_clock_conflicts({name: ptp for name, (_, ptp) in ports.items()}, layout.machine)
    if ports:
        seconds = next(iter(ports.values()))[1].utc_offset_s
        reason = "the kernel starts with 0, and CLOCK_TAI would then trail the network's time and the gates"
        yield make_setting(KernelTaiOffset(seconds, list(layout.realtime)), "tai-offset", reason, "time")


def plan_timesync(layout: Layout) -> Planned:
    ports = _get_shared_ptp_ports(layout)
    if not ports:
        return
    services = [service for name, (port, ptp) in ports.items() for service in _plan_services(name, port, ptp, layout)]
    units = [service.key.removeprefix("unit:") for service in services]
    reason = "no clock steps while a real-time VM runs"
    yield make_setting(SlewOnlyUnits(units, list(layout.realtime)), "slew-only", reason, "time", phase="vm-started")
    reason = "an AppArmor profile for ptp4l, if there is one, must allow rtpart's management socket"
    yield make_scalar_setting(PTP_APPARMOR, "apparmor:ptp4l", "allowed", reason, "time")
    yield from services
    for name, (port, ptp) in ports.items():
        # The options are sorted so that their order in the spec does not change the plan.
        value = PtpPort(name, port.device, replace(ptp, options=dict(sorted(ptp.options.items()))))
        reason = "ptp4l can run without its clock being locked"
        yield make_setting(value, f"{CLOCK_PREFIX}nic.{name}", reason, "time")
        if ptp.hardware:
            yield from _plan_ptm(name, port, ptp, layout)
    if pps_nics := [name for name, (_, ptp) in ports.items() if ptp.pps]:
        yield from _plan_pps(pps_nics[0], layout)


def make_clock_conflict_error(key: str, unit: str) -> Finding:
    message = f"{key}: {unit} is running, and would steer the same clock"
    return make_error("clock-has-two-owners", message, f"systemctl disable --now {unit}")


def make_stepping_daemon_error(key: str, unit: str) -> Finding:
    message = (
        f"{key}: {unit} is running, and may step the system clock while a real-time VM runs; "
        "a grandmaster can take NTP time only from chrony"
    )
    return make_error("clock-has-two-owners", message, f"systemctl disable --now {unit}")


def _get_shared_ptp_ports(layout: Layout) -> dict[str, tuple[PortPlan, Ptp]]:
    shared = ((name, port, layout.spec.nics[name].ptp) for name, port in layout.ports.items() if not port.vm)
    return {name: (port, ptp) for name, port, ptp in shared if ptp}


def _check_port(key: str, ptp: Ptp, port: PortPlan, machine: Machine) -> Iterator[Finding]:
    for feature in ("ptm", "pps"):
        if port.vm and getattr(ptp, feature):
            message = (
                f"{key}.{feature}: it needs the port's clock on the host, but the port is passed through to {port.vm}"
            )
            yield make_error("nic-ownership-conflict", message, f'remove `{feature}`, or set `mode = "shared"`')
    nic = find_nic(machine, port.device)
    if ptp.hardware and nic and nic.ptp_clock is None and nic.driver != "igc":
        message = f"{key}: {port.device} has no PTP clock"
        yield make_error("ptp-clock-missing", message, 'choose another port, or set `timestamps = "software"`')
    if not ptp.hardware and port.offload and port.schedule.cycle_ns:
        message = (
            f"{key}: the gates run on the port's clock, which is not synchronised when timestamps are taken in software"
        )
        yield make_error("timescale-mismatch", message, "remove `timestamps`, or set `offload = false`")
    elif not ptp.hardware:
        message = f"{key}: software timestamps include the latency of the kernel's network stack"
        yield make_warning("ptp-in-software", message, "use a port with a PTP clock, and remove `timestamps`")
    if ptp.transport == "udp" and port.schedule.streams:
        message = f"{key}: ptp4l sets no priority on UDP, so its frames wait among best-effort ones"
        yield make_warning("ptp-queue-shared", message, "remove `transport` where the network has PTP on layer 2")


def _check_clock_conflicts(ports: dict[str, Ptp], machine: Machine) -> Iterator[Finding]:
    clients = [f"nic.{name}.ptp" for name, ptp in ports.items() if ptp.client]
    if len(clients) > 1:
        message = f"{' and '.join(clients)} would both steer the host's clock"
        yield make_error("clock-has-two-owners", message, 'keep one client, and set `role = "grandmaster"` on the rest')
    for daemon in sorted(machine.managers.intersection(TIME_DAEMONS)) if clients else ():
        yield make_clock_conflict_error(clients[0], daemon)
    for daemon in sorted(machine.managers.intersection(STEPPING_DAEMONS)) if ports and not clients else ():
        yield make_stepping_daemon_error(f"nic.{next(iter(ports))}.ptp", daemon)
    if len({ptp.utc_offset_s for ptp in ports.values()}) > 1:
        message = "the shared ports differ in `ptp.utc_offset`, and the host has one CLOCK_TAI"
        yield make_error("timescale-mismatch", message, "set the same `ptp.utc_offset` on every shared port")


def _plan_services(name: str, port: PortPlan, ptp: Ptp, layout: Layout) -> Iterator[Setting]:
    def make_unit(program: str, description: str, command: Sequence[str], *extra_lines: str) -> tuple[str, str]:
        lines = (
            *("[Unit]", f"Description=rtpart: {description}", "StartLimitIntervalSec=0"),
            # Units stop in reverse order, so the clocks stay synchronised until the VMs have shut down.
            *("Before=rtpart-shutdown.service", "", "[Service]", "Type=exec"),
            *(f"Environment=STEP={linuxptp.FIRST_STEP}", f"EnvironmentFile=-{SLEW_ONLY}"),
            f"ExecStart={_format_exec_line(command)} --first_step_threshold=${{STEP}}",
            *extra_lines,
            *("Restart=always", "RestartSec=1", f"CPUAffinity={format_cpus(layout.host_cpus)}"),
        )
        return f"rtpart-{program}-{name}.service", "\n".join(lines) + "\n"

    # Ubuntu's AppArmor profile lets ptp4l read its configuration only in this directory.
    path = f"/etc/linuxptp/rtpart-{name}.conf"
    request = linuxptp.make_grandmaster_request(ptp) or "GET DEFAULT_DATA_SET"
    ready = _format_exec_line(["sh", "-c", _WAIT_FOR_RESPONSE, "sh", *linuxptp.make_pmc_command(name, ptp), request])
    ptp4l, text = make_unit(
        "ptp4l", f"PTP on nic.{name}", ["ptp4l", "-f", path, "-i", port.device], f"ExecStartPost={ready}"
    )
    files = {path: linuxptp.render_configuration(name, ptp, port.schedule), f"{UNITS}/{ptp4l}": text}
    yield make_service_setting(ptp4l, files, f"{port.device} is a PTP {ptp.role} ({ptp.profile} profile)", "time")
    if command := linuxptp.make_phc2sys_command(port.device, ptp):
        if ptp.client:
            # Not in ExecStartPre, where a missing grandmaster would block `systemctl restart`.
            command = ["sh", "-c", linuxptp.make_lock_wait_script(name, ptp), "sh", *command]
        phc2sys, text = make_unit("phc2sys", f"the system clock and the clock of nic.{name}", [*command, "-u", "64"])
        yield make_service_setting(
            phc2sys, {f"{UNITS}/{phc2sys}": text}, f"CLOCK_TAI and the clock of {port.device} agree", "time"
        )


def _format_exec_line(arguments: Sequence[str]) -> str:
    """Quote `arguments` for systemd, so that none is split and no specifier or variable is expanded."""

    def quote_argument(argument: str) -> str:
        escaped = argument.replace("%", "%%").replace("$", "$$")
        return argument if re.fullmatch(r"[\w./=-]+", argument) else '"' + re.sub(r'(["\\])', r"\\\1", escaped) + '"'

    return " ".join(map(quote_argument, arguments))


def _plan_ptm(name: str, port: PortPlan, ptp: Ptp, layout: Layout) -> Planned:
    missing_feature = None
    if port.pci_id == I225_V or port.pci_address is None:
        missing_feature = f"the NIC ({port.pci_id or port.device}) has no PTM"
    elif layout.machine.processor.has("art") is False:
        missing_feature = "the CPU has no Always Running Timer (ART)"
    if missing_feature and ptp.ptm and "ptm" not in layout.spec.optional:
        yield make_error(
            "ptm-unavailable", f"nic.{name}.ptp.ptm: {missing_feature}", "remove `ptm`, or add it to `optional`"
        )
    reason = (
        missing_feature or "with PTM the system clock is compared with the port's in hardware, not across a PCIe read"
    )
    yield make_scalar_setting(
        PTM, f"ptm:{name}", port.device, reason, "time", required=ptp.ptm, enforced=not missing_feature
    )


def _plan_pps(name: str, layout: Layout) -> Planned:
    has_generator = layout.machine.timed_gpio
    if not has_generator and "pps" not in layout.spec.optional:
        message = f"nic.{name}.ptp.pps: there is no Timed-GPIO generator; it needs Linux 6.15 and the firmware's device"
        yield make_error("pps-unavailable", message, "load pps_gen_tio, remove `pps`, or add it to `optional`")
    reason = "a pulse on each second of the system clock, to compare with the network's on a scope"
    yield make_scalar_setting(PPS, "pps", "on", reason, "time", enforced=has_generator)
