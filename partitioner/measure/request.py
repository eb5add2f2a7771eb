"""The parameters of a measurement, and their machine-independent validation."""

from pathlib import Path
from typing import get_args

from msgspec import Struct

from partitioner.agent.messages import LoopConfig
from partitioner.model.cpus import Cpus
from partitioner.model.finding import Refused, make_error
from partitioner.model.plan import Wake
from partitioner.model.ptp import Fieldbus
from partitioner.model.units import GIB, KIB, SECOND, US, format_size, format_time
from partitioner.runs.format import Trial

HMI_REBOOT = "hmi-reboot"
LOADS = ("cpu", "cpu-pulsed", "cache", "memory", "disk", "network", "graphics", HMI_REBOOT)
COMMAND_LOADS = ("command", "guest-command")
_TASK_USAGE = "--task needs --bare-metal and --wake own"
BARE_METAL_LOOP = LoopConfig(250 * US, 250 * US, 64 * KIB, 1024, "sleep")
# The agent's limits: guest/protocol/config.c.
_MIN_PERIOD_NS, _MAX_PERIOD_NS = 10 * US, 10 * SECOND
_MAX_WORKING_SET_BYTES = 64 * GIB
_MAX_DURATION_NS = 366 * 86400 * SECOND
_SAMPLE_BYTES = 32


class Request(Struct, frozen=True, kw_only=True):
    """A loop parameter left as None keeps the value that the loop already has."""

    out: Path
    vm: str | None = None
    bare_metal: bool = False
    cpu: int | None = None
    duration_ns: int = 5 * SECOND
    period_ns: int | None = None
    deadline_ns: int | None = None
    working_set_bytes: int | None = None
    reads: int | None = None
    wake: Wake | None = None
    load: str | None = None
    stall_ns: int = 0
    raw: bool = False
    fieldbus: Fieldbus | None = None
    """For bare metal. A VM's is in its plan."""
    span_bytes: int | None = None
    warm_up_ns: int = 0
    load_command: str | None = None
    """For the load `command`."""
    load_cpus: Cpus | None = None
    """On bare metal. By default every other free CPU."""
    task: str | None = None
    """On bare metal: the shell command that runs the user's loop for this run."""
    pmu: bool = False
    trace_ns: int | None = None
    trial: Trial | None = None
    require_audit: bool = False
    """Do not start the run if the audit before it fails."""


def check_request(request: Request) -> None:
    checks = (
        (request.bare_metal and request.vm is not None, "pass --vm or --bare-metal, not both"),
        (request.cpu is not None and not request.bare_metal, "--cpu needs --bare-metal: the plan places a VM's loops"),
        (request.wake not in (None, *get_args(Wake)), f"--wake is one of {', '.join(get_args(Wake))}"),
        (request.load not in (None, *LOADS, *COMMAND_LOADS), f"--load is one of {', '.join(LOADS)}, guest-command"),
        (
            (request.load == "command") != bool(request.load_command),
            "set --load-command to a command, without --load",
        ),
        (request.task is not None and not (request.bare_metal and request.wake == "own"), _TASK_USAGE),
        (request.bare_metal and request.load == HMI_REBOOT, f"--load {HMI_REBOOT} needs VMs, and not --bare-metal"),
    )
    if errors := [
        make_error("usage", message, "see `rtpart measure --help`") for is_violated, message in checks if is_violated
    ]:
        raise Refused(*errors)


def get_raw_size(duration_ns: int, period_ns: int, pmu: bool) -> int:
    """Return the size in bytes of one loop's raw samples. Hardware counters double it."""
    return duration_ns // period_ns * _SAMPLE_BYTES * (1 + pmu)


def _check_user_task(request: Request, current: LoopConfig) -> None:
    """Raise Refused if `request` would change or replace a user task, which is only observed."""
    if "own" not in (request.wake, current.wake):
        return
    if request.wake not in (None, current.wake):
        message = f'--wake {request.wake} does not fit an agent that was started with `wake = "{current.wake}"`'
        raise Refused(make_error("measure-invalid", message, "change `wake` in the spec, or omit --wake"))
    changes = {
        "--period": request.period_ns,
        "--deadline": request.deadline_ns,
        "--working-set": request.working_set_bytes,
        "--span": request.span_bytes,
        "--reads": request.reads,
        "--inject-stall": request.stall_ns or None,
    }
    if options := ", ".join(option for option, value in changes.items() if value is not None):
        raise Refused(make_error("measure-invalid", "a user task is only observed", f"omit {options}"))


def configure_loop(request: Request, current: LoopConfig) -> LoopConfig:
    """Return `current` with the parameters of `request` applied. A new period is also the default deadline."""
    _check_user_task(request, current)
    period = _get_or_default(request.period_ns, current.period_ns)
    loop = LoopConfig(
        period_ns=period,
        deadline_ns=_get_or_default(
            request.deadline_ns, current.deadline_ns if period == current.period_ns else period
        ),
        working_set_bytes=_get_or_default(request.working_set_bytes, current.working_set_bytes),
        reads=_get_or_default(request.reads, current.reads),
        wake=request.wake or current.wake,
        span_bytes=request.span_bytes or 0,
    )
    limits = (
        ("--period", period, _MIN_PERIOD_NS, _MAX_PERIOD_NS, format_time),
        ("--deadline", loop.deadline_ns, 1, period, format_time),
        ("--duration", request.duration_ns, period, _MAX_DURATION_NS, format_time),
        ("--inject-stall", request.stall_ns, 0, request.duration_ns // 2, format_time),
        ("--working-set", loop.working_set_bytes, 0, _MAX_WORKING_SET_BYTES, format_size),
        (
            "--span",
            loop.span_bytes or loop.working_set_bytes,
            loop.working_set_bytes,
            _MAX_WORKING_SET_BYTES,
            format_size,
        ),
        ("--warm-up", request.warm_up_ns, 0, _MAX_DURATION_NS, format_time),
        ("--reads", loop.reads, 0, 2**24, str),
    )
    for option, value, low, high, format_value in limits:
        if not low <= value <= high:
            remedy = f"set {option} to a value from {format_value(low)} to {format_value(high)}"
            raise Refused(
                make_error("measure-invalid", f"{option} {format_value(value)} does not fit this run", remedy)
            )
    return loop


def _get_or_default(value: int | None, default: int) -> int:
    return default if value is None else value
