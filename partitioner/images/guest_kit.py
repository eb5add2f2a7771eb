"""The guest kit: the files with which a user's Linux image runs a loop and reports on it."""

import re
from pathlib import Path

from partitioner.images.guest_image import find_agent
from partitioner.model.finding import Refused, make_error, suggest_name
from partitioner.model.plan import Plan
from partitioner.system.outputs import compute_checksums, read_previous_output, update_directory
from partitioner.system.paths import get_shipped_path

_SHIPPED = (
    "rtpart-agent.service",
    "rtpart-tune.service",
    "rtpart-tune",
    "install.sh",
    "apparmor-ptp4l",
    "needrestart.conf",
)
_PROGRAMS = ("rtpart-agent", "rtpart-follow-time", "rtpart-tune", "install.sh")
_CHECKSUM_FILE = "rtpart-kit.sha256"


def select_kit_vm(plan: Plan, name: str | None) -> str:
    """Return the VM `name`, or the only real-time VM if `name` is None."""
    if name is None:
        realtime = [vm_name for vm_name, vm in plan.vms.items() if vm.role == "realtime"]
        if len(candidates := realtime or list(plan.vms)) > 1:
            message = "each VM needs a separate kit"
            raise Refused(make_error("vm-unknown", message, f"choose with --vm: {', '.join(candidates)}"))
        name = candidates[0]
    if name not in plan.vms:
        raise Refused(make_error("vm-unknown", f"the plan has no VM {name}", suggest_name(name, plan.vms)))
    if not plan.vms[name].agent:
        message = f"{name} has no channel for an agent to report on"
        raise Refused(make_error("agent-off", message, f"set `agent = true` under [vm.{name}]"))
    return name


def read_kit_files() -> dict[str, bytes]:
    """Return, by file name, the part of a kit that is the same for every VM."""
    files = {file: get_shipped_path(f"guest/system/{file}").read_bytes() for file in _SHIPPED}
    files["rtpart-follow-time"] = get_shipped_path("guest/system/follow-time").read_bytes()
    files["rtpart-agent"] = find_agent().read_bytes()
    return files


def write_kit(plan: Plan, name: str, output_directory: Path) -> list[str]:
    """Write the kit of VM `name`, and return its file names. Its checksum list lets the next call detect edits."""
    files = read_kit_files()
    files["cmdline"] = f"{' '.join(plan.vms[name].kernel_args)}\n".encode()
    files[_CHECKSUM_FILE] = "".join(
        f"{checksum}  {file}\n" for file, checksum in compute_checksums(files).items()
    ).encode()
    checksum_list = read_previous_output(output_directory / _CHECKSUM_FILE) or b""
    previous = {
        file: checksum for checksum, file in re.findall(r"(\w{64})  (.+)", checksum_list.decode(errors="replace"))
    }
    update_directory(
        output_directory,
        files,
        previous | compute_checksums({_CHECKSUM_FILE: checksum_list}) if previous else {},
        _PROGRAMS,
    )
    return sorted(files)
