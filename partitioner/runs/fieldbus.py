"""The fieldbus results and preconditions of a measurement."""

from msgspec import Struct

from partitioner.agent.messages import BusPort, BusTally, Hello, LoopConfig
from partitioner.model.finding import CannotRun, Refused, make_error
from partitioner.model.units import format_size, format_time
from partitioner.runs.histogram import Histogram

_SOCKETS = {"packet": "AF_PACKET", "xdp": "AF_XDP"}


class BusResult(Struct, frozen=True):
    """The tally covers every frame; the histograms cover the samples that arrived."""

    tally: BusTally
    turnaround: Histogram
    round_trip: Histogram


def check_bus(agent_name: str, hello: Hello, loop: LoopConfig, planned: bool) -> None:
    """Raise if the fieldbus is `planned` but not running, has failed, or has another period than `loop`."""
    bus = hello.fieldbus
    if bus is None and planned:
        remedy = "boot the guest with the kernel arguments that `rtpart plan` shows for it"
        raise CannotRun(make_error("fieldbus-down", f"the agent in {agent_name} runs no fieldbus", remedy))
    if bus and bus.problem:
        raise CannotRun(
            make_error("fieldbus-down", f"{agent_name}: {bus.problem}", "name a port that is up, and run as root")
        )
    if bus and hello.loop and loop.period_ns != hello.loop.period_ns:
        message = f"the fieldbus of {agent_name} has a cycle of {format_time(hello.loop.period_ns)}"
        raise Refused(make_error("measure-invalid", message, "omit --period, or change the spec"))


def describe_bus(bus: BusPort | None) -> str | None:
    if bus is None:
        return None
    parts = (
        f"{bus.role} on {bus.port}",
        _SOCKETS[bus.socket] + (f" ({bus.xdp_mode})" if bus.xdp_mode else ""),
        f"{format_size(bus.frame_bytes)} frames",
        f"released by {'each frame' if bus.trigger == 'frame' else 'its cycle'}",
        f"{bus.timestamps} timestamps",
        *(["launch times"] if bus.launch_times else []),
    )
    return ", ".join(parts)
