"""sysfs paths, and the CPU sets in its files."""

from partitioner.model.cpus import Cpus, parse_cpus, parse_mask
from partitioner.model.finding import Refused, make_error
from partitioner.system.host import System

CPU = "/sys/devices/system/cpu"
NET = "/sys/class/net"
NODE = "/sys/devices/system/node"


def read_cpu_set(system: System, as_list: str, as_mask: str | None = None) -> Cpus | None:
    """Read the list in `as_list`, or else the mask in `as_mask`, which is all that old kernels have."""
    for path, parse in ((as_list, parse_cpus), (as_mask, parse_mask)):
        if path and (text := system.read_text(path)) is not None:
            try:
                return parse(text)
            except ValueError:
                raise make_capture_error(
                    f"{system.resolve_path(path)} contains {text[:40]!r}, which is not a set of CPUs"
                ) from None
    return None


def make_capture_error(message: str) -> Refused:
    return Refused(
        make_error("machine-invalid", message, "run `rtpart inspect --json` on that machine and use its output")
    )
