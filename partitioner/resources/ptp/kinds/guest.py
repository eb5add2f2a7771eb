"""A guest's clock and fieldbus, as its agent reports them."""

import re
from collections.abc import Iterator
from typing import override

import msgspec

from partitioner.agent.client import read_agent_status
from partitioner.agent.messages import AgentStatus, GuestClock
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.ptp import Clock, GuestTime
from partitioner.model.setting import Setting
from partitioner.model.units import format_time
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.system.vms.hypervisor import read_qemu_pid

_REBOOT_REMEDY = "boot the guest with the kernel arguments that `rtpart plan` shows for it"


class GuestClockKind(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        assert setting.vm
        name, time = setting.vm, scope.plan.vms[setting.vm].time
        assert time
        label = f"locked within {format_time(time.ptp.tolerance_ns)}"
        if not read_qemu_pid(scope.system, name):
            return CheckResult("ok", msgspec.to_builtins(Clock(locked=False, state="not started")), expected=label)
        if not (status := _read_live_status(scope, name)):
            return CheckResult("unknown", None, expected=label)
        clock, findings = _evaluate_clock(name, time, status.clock)
        return evaluate_findings(msgspec.to_builtins(clock), (*findings, *_check_phase(name, time, status)), label)


class FieldbusKind(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        assert setting.vm
        name = setting.vm
        if not read_qemu_pid(scope.system, name):
            return CheckResult("ok", "not started", expected="open once started")
        if not (status := _read_live_status(scope, name)) or not status.hello:
            return CheckResult("unknown", None)
        if (bus := status.hello.fieldbus) is None:
            return evaluate_findings(
                "absent", [make_error("fieldbus-down", f"the agent in {name} runs no fieldbus", _REBOOT_REMEDY)]
            )
        if bus.problem:
            return evaluate_findings(
                "closed",
                [
                    make_error(
                        "fieldbus-down",
                        f"{name}: {bus.problem}",
                        f"set the port up in {name}: ip link set {bus.port} up",
                    )
                ],
            )
        # The peer is not part of this machine, so its absence is not drift.
        silent = make_warning("fieldbus-silent", f"{name} has received no fieldbus frame", "start the fieldbus peer")
        return evaluate_findings("open", [] if status.fieldbus and status.fieldbus.local_counts.received else [silent])


def _read_live_status(scope: Scope, name: str) -> AgentStatus | None:
    """Return the agent's status in VM `name`, or None if it is silent, which the VM's `guest` setting reports."""
    status = read_agent_status(scope.system, name)
    return status if status and status.connected and not status.silent else None


def _evaluate_clock(name: str, time: GuestTime, reported: GuestClock | None) -> tuple[Clock, list[Finding]]:
    if reported is None:
        error = make_error(
            "ptp-not-locked", f"{name} has no `rtpart.clock` kernel argument, so it follows no clock", _REBOOT_REMEDY
        )
        return Clock(locked=False, state="free"), [error]
    ptp, state, offset, reasons = time.ptp, "ptp_kvm", None, []
    if time.source == "port":
        match = re.fullmatch(r"(\w+) (-?\d{1,19})", reported.ptp)
        state = match[1] if match else "no answer"
        offset = int(match[2]) if match and state in ("SLAVE", "UNCALIBRATED") else None
        if state != ("SLAVE" if ptp.client else "MASTER"):
            reasons.append(f"its port's state is {state}")
        elif abs(offset or 0) > ptp.tolerance_ns:
            reasons.append(f"its port is {format_time(offset or 0)} from the grandmaster")
    if time.source == "host" or ptp.hardware:
        source = "the host's, through ptp_kvm" if time.source == "host" else "its port's"
        if reported.offset_ns is None:
            reasons.append(f"it cannot compare its clock with {source}")
        elif abs(reported.offset_ns) > ptp.tolerance_ns + reported.uncertainty_ns:
            reasons.append(f"its clock is {format_time(reported.offset_ns)} from {source}")
    remedy = f"wait a few seconds; then read its console log, and allow a step with `rtpart down {name} && rtpart up`"
    findings = [make_error("ptp-not-locked", f"{name}: {reason}", remedy) for reason in reasons]
    if reported.tai_offset_s != ptp.utc_offset_s:
        seconds = f"{ptp.utc_offset_s} s", f"{reported.tai_offset_s} s"
        findings.append(
            make_mismatch_error("timescale-mismatch", f"TAI - UTC in {name}", *seconds, "run `rtpart-agent tai` there")
        )
    clock = Clock(
        locked=not findings,
        state=state,
        offset_ns=offset,
        system_offset_ns=reported.offset_ns,
        tai_offset_s=reported.tai_offset_s,
    )
    return clock, findings


def _check_phase(name: str, time: GuestTime, status: AgentStatus) -> Iterator[Finding]:
    if not status.hello:
        return
    if status.hello.phase_ns != time.phase_ns:
        yield make_mismatch_error(
            "loop-not-phased", f"the phase of {name}, in ns", time.phase_ns, status.hello.phase_ns, _REBOOT_REMEDY
        )
    if steps := status.hello.clock_steps:
        message = f"the clock of {name} has stepped {steps} times under its loop"
        yield make_warning(
            "clock-stepped", message, "stop the NTP daemon or other program that sets the time in the guest"
        )
