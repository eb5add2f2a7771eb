"""Each VM's collector, as a transient systemd unit."""

from contextlib import suppress

from partitioner.agent.client import get_socket_path, read_agent_status
from partitioner.agent.messages import AgentStatus
from partitioner.model.cpus import Cpus, format_cpus
from partitioner.model.finding import CannotRun, CheckFailed, Finding, make_error
from partitioner.system.host import System
from partitioner.system.installation import build_python_command
from partitioner.system.systemd import SERVICE_OOM_SCORE, is_active
from partitioner.system.waiting import wait_until

_POLL_S = 0.1
_PROPERTIES = (
    "Restart=always",
    "RestartSec=1",
    "StartLimitIntervalSec=0",
    "NoNewPrivileges=yes",
    "RestrictAddressFamilies=AF_UNIX",
    "MemoryMax=256M",
    f"OOMScoreAdjust={SERVICE_OOM_SCORE}",
)


def format_unit_name(vm_name: str) -> str:
    """Return the unit name for `vm_name`, escaped as systemd-escape does, except that dashes are kept."""
    escaped = (
        chr(byte) if bytes([byte]).isalnum() or byte in b"-_." else f"\\x{byte:02x}" for byte in vm_name.encode()
    )
    return f"rtpart-collector-{''.join(escaped)}.service"


def start_collector(system: System, vm_name: str, cpus: Cpus) -> None:
    """Start the collector of `vm_name` on `cpus`, unless it already runs there."""
    unit, affinity = format_unit_name(vm_name), f"CPUAffinity={format_cpus(cpus)}"
    if not is_active(system, unit):
        # This avoids querying systemd. It fails if the unit is between two automatic restarts.
        with suppress(OSError):
            _start_unit(system, vm_name, affinity)
            return
    try:
        state = _read_unit_properties(system, unit)
        if {"ActiveState=active", "ActiveState=activating"} & state:
            if affinity.replace(",", " ") in state:
                return
            system.run_command("systemctl", "stop", unit)
        _start_unit(system, vm_name, affinity)
    except OSError as exception:
        message = f"cannot start the collector of {vm_name}: {exception}"
        raise CannotRun(
            make_error("collector-failed", message, "check that systemd runs, then run `rtpart up`")
        ) from None


def stop_collector(system: System, vm_name: str) -> None:
    unit = format_unit_name(vm_name)
    if "ActiveState=inactive" not in _read_unit_properties(system, unit):
        system.run_command("systemctl", "stop", unit)
    system.remove_file(get_socket_path(vm_name))


def wait_for_agent(system: System, vm_name: str, timeout_s: float) -> AgentStatus:
    def read_live_status() -> AgentStatus | None:
        status = read_agent_status(system, vm_name)
        return status if status and status.is_live else None

    status = wait_until(read_live_status, timeout_s, _POLL_S) or read_agent_status(system, vm_name)
    if not (status and status.is_live):
        raise CheckFailed(make_no_data_error(vm_name, status))
    return status


def make_no_data_error(vm_name: str, status: AgentStatus | None) -> Finding:
    if status is None:
        remedy = f"run `rtpart up`; `journalctl -u {format_unit_name(vm_name)}` shows why a collector ended"
        return make_error("no-data", f"no collector answers for {vm_name}", remedy)
    if not status.connected:
        return make_error("no-data", f"the collector cannot reach the channel of {vm_name}", "run `rtpart up`")
    if status.rejected_bytes and not status.hello:
        remedy = "install the agent of this version of rtpart in the guest"
        return make_error("no-data", f"{vm_name} sends nothing that this version of rtpart understands", remedy)
    remedy = "check on its console that the guest has booted and runs `rtpart-agent serve`, or set `agent = false`"
    return make_error("no-data", f"the agent in {vm_name} is silent", remedy)


def _start_unit(system: System, vm_name: str, affinity: str) -> None:
    variables, python = build_python_command()
    system.run_command(
        "systemd-run",
        "--quiet",
        "--collect",
        f"--unit={format_unit_name(vm_name)}",
        "--description=rtpart collector",
        *(f"--setenv={name}={value}" for name, value in variables.items()),
        *(f"--property={setting}" for setting in (*_PROPERTIES, affinity)),
        "--",
        *python,
        "-m",
        "partitioner",
        "collect",
        vm_name.replace("$", "$$"),
    )


def _read_unit_properties(system: System, unit: str) -> set[str]:
    return set(system.run_command("systemctl", "show", "--property=ActiveState,CPUAffinity", unit).splitlines())
