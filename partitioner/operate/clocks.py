"""Stepping the clocks before the first real-time VM starts, and reading their state."""

from collections.abc import Sequence

from partitioner.enforce.check import check_setting
from partitioner.enforce.registry import get_kind
from partitioner.model.finding import Finding, make_error
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.model.ptp import CLOCK_PREFIX, Clock, convert_clock
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan
from partitioner.model.units import MS, SECOND
from partitioner.resources.common.kind import Scope
from partitioner.resources.common.values import (
    find_scalar_settings,
    find_settings,
)
from partitioner.resources.ptp.settings import PPS, PtpPort, SlewOnlyUnits
from partitioner.resources.tsn.settings import QdiscTree
from partitioner.system.host import System
from partitioner.system.port_clocks import Reading, has_stepped, load_install_reading, read_gate_clock
from partitioner.system.vms.hypervisor import read_qemu_pid
from partitioner.system.waiting import wait_until
lazy from partitioner.resources.ptp.kinds import clocks
lazy from partitioner.resources.ptp.kinds.ptp import read_clock

_POLL_INTERVAL_S = 0.5
_MIN_STEP_NS = 20 * MS  # more than slewing and read latency can add between two polls


def read_clocks(system: System, plan: Plan) -> dict[str, Clock]:
    scope = Scope(system, plan, "")
    settings = (setting for setting in plan.settings if setting.key.startswith(CLOCK_PREFIX))
    return {
        setting.key.removeprefix(CLOCK_PREFIX): convert_clock(check_setting(scope, setting).found)
        for setting in settings
    }


def settle_clocks(system: System, plan: Plan, vms: Sequence[str], progress: Progress) -> list[Finding]:
    """Let the clocks step once before `vms` start, and restrict them to slewing afterwards.

    Return the errors of any clock that does not lock within its timeout. They block no VM.
    """
    slew_only = next(find_settings(plan.settings, SlewOnlyUnits), None)
    if slew_only is None:
        return []
    slew_setting, protected_vms = slew_only[0], set(slew_only[1].vms)
    if protected_vms.isdisjoint(vms) or any(read_qemu_pid(system, name) for name in protected_vms):
        return []
    monitor = _ClockMonitor(system, plan)
    try:
        lock_errors = monitor.poll_clocks()
        if not lock_errors and clocks.is_slew_only(system, slew_setting):
            return []
        if lock_errors:
            progress("waiting for the clock to lock")
            # An earlier step may have left the gates closed for PTP frames too.
            monitor.reinstall_stepped_gates()
            monitor.expect_step()
            clocks.allow_one_step(system, slew_setting)
            lock_errors = monitor.wait_for_lock()
        clocks.forbid_steps(system, slew_setting)
        monitor.finish_stepping()
        return lock_errors or monitor.wait_for_lock()
    except OSError as exception:
        return [
            make_error(
                "ptp-not-locked",
                f"cannot settle the clocks: {exception}",
                "read `journalctl -u 'rtpart-ptp4l*' -u 'rtpart-phc2sys*'`, then run: rtpart up",
            )
        ]


class _ClockMonitor:
    def __init__(self, system: System, plan: Plan) -> None:
        self._system, self._plan = system, plan
        self._ports = [port for _, port in find_settings(plan.settings, PtpPort)]
        self._wall_position: int | None = None
        self._readings: dict[str, Reading | None] = {}
        self._reinstalled: set[str] = set()
        """Devices whose gates were reinstalled after the one clock step that a daemon makes each time it starts."""

    def poll_clocks(self) -> list[Finding]:
        """Handle any step since the previous poll, and return the errors of the clocks that are not locked."""
        readings = [read_clock(self._system, port) for port in self._ports]
        previous, self._wall_position = self._wall_position, self._system.open_clocks().read_realtime_offset()
        if previous is not None:
            self.reinstall_stepped_gates()
            if abs(self._wall_position - previous) > _MIN_STEP_NS:
                self._restart_pps()
        return [finding for clock, findings in readings if not clock.locked for finding in findings]

    def wait_for_lock(self) -> list[Finding]:
        """Return the errors of the clocks that are still not locked after the longest `lock_timeout`."""
        lock_errors: list[Finding] = []

        def is_locked() -> bool:
            lock_errors[:] = self.poll_clocks()
            return not lock_errors

        wait_until(is_locked, max(port.ptp.lock_timeout_ns for port in self._ports) / SECOND, _POLL_INTERVAL_S)
        return lock_errors

    def reinstall_stepped_gates(self) -> None:
        """A gate schedule keeps the start time that it computed when it was installed."""
        for setting, port in self._get_gated_ports():
            # The smallest detectable step grows with the age of the reference, so the newest one is used.
            reference = self._readings.get(port.device) or load_install_reading(self._system, port.device)
            reading = self._readings[port.device] = read_gate_clock(self._system, port)
            if reference and reading and has_stepped(reference, reading, backwards_only=False):
                get_kind(setting.kind).write_value(self._system, setting)
                self._reinstalled.add(port.device)

    def expect_step(self) -> None:
        self._reinstalled.clear()

    def finish_stepping(self) -> None:
        """Reinstall the gates whose clock may have taken a step that is too small to detect."""
        self.reinstall_stepped_gates()
        for setting, port in self._get_gated_ports():
            if port.device not in self._reinstalled:
                get_kind(setting.kind).write_value(self._system, setting)
        self._restart_pps()

    def _get_gated_ports(self) -> list[tuple[Setting, PortPlan]]:
        ports = {port.device: port for port in self._plan.nics.values() if port.schedule.gates}
        trees = find_settings(self._plan.settings, QdiscTree)
        return [(setting, ports[tree.device]) for setting, tree in trees if setting.enforced and tree.device in ports]

    def _restart_pps(self) -> None:
        """A step of the system clock disables the PPS output."""
        for setting, _ in find_scalar_settings(self._plan.settings, PPS):
            if setting.enforced:
                get_kind(setting.kind).write_value(self._system, setting)
