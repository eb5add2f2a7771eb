"""The control groups of a thread, in cgroup v2 or v1."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from msgspec import Struct

from partitioner.model.cpus import Cpus, parse_cpus
from partitioner.model.failures import SettingError
from partitioner.system.host import System

CGROUP_ROOT = "/sys/fs/cgroup"
_UNIT_SUFFIXES = (".service", ".scope", ".slice")


class Cgroup(Struct, frozen=True):
    path: str
    """As in /proc/PID/cgroup."""
    mount: str = CGROUP_ROOT

    @property
    def directory(self) -> str:
        return f"{self.mount}{self.path}"

    @property
    def unit(self) -> str | None:
        """The systemd unit whose cgroup this is."""
        name = PurePosixPath(self.path).name
        return name if name.endswith(_UNIT_SUFFIXES) else None


def list_cgroups(system: System, pid: int, tid: int) -> Iterator[Cgroup]:
    """Yield the thread's cgroup in each hierarchy, preceded by its ancestors. The root is omitted."""
    lines = (system.read_text(f"/proc/{pid}/task/{tid}/cgroup") or "").splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers.startswith("name="):
            continue
        mount = f"{CGROUP_ROOT}/{controllers or 'unified'}" if len(lines) > 1 else CGROUP_ROOT
        leaf = PurePosixPath(path)
        yield from (Cgroup(str(ancestor), mount) for ancestor in (*reversed(leaf.parents), leaf) if ancestor.name)


def read_cgroup_file(system: System, cgroup: Cgroup, *names: str) -> str | None:
    """Return the first of the files `names` that exists; None if its controller is not enabled for `cgroup`."""
    for path in (f"{cgroup.directory}/{name}" for name in names):
        if (text := system.read_text(path)) is not None:
            return text
        if system.exists(path):
            raise SettingError(f"{path} is unreadable")
    return None


def read_cpuset(system: System, cgroup: Cgroup, resource: str = "cpus") -> Cpus | None:
    """Return the effective `cpus` or `mems`; None if the cpuset controller is not enabled for `cgroup`."""
    text = read_cgroup_file(system, cgroup, f"cpuset.{resource}.effective", f"cpuset.effective_{resource}")
    return None if text is None else parse_cpus(text)
