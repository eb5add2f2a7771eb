"""Waiting at start-up for the host's disks and interfaces. No systemd target covers a bridge or a `nofail` mount."""

from collections.abc import Iterable

from partitioner.machine.sysfs import NET
from partitioner.model.domain_devices import list_media
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.system.host import System
from partitioner.system.waiting import wait_until

_POLL_INTERVAL_S = 1.0
_INTERFACE_ATTRIBUTES = frozendict(bridge="bridge", direct="dev")


def find_missing_dependencies(system: System, plan: Plan, vm_names: Iterable[str]) -> list[str]:
    """Return the paths of the disks and host interfaces that `vm_names` need and that do not exist yet."""
    definitions, paths = get_domain_xml(plan), []
    for domain in (parse_domain(definitions[name]) for name in vm_names):
        # libvirt creates a missing NVRAM file.
        paths += [medium.path for medium in list_media(domain) if medium.role != "nvram"]
        for interface_type, attribute in _INTERFACE_ATTRIBUTES.items():
            sources = domain.findall(f"devices/interface[@type='{interface_type}']/source[@{attribute}]")
            paths += [f"{NET}/{source.get(attribute)}" for source in sources]
    return [path for path in dict.fromkeys(paths) if not system.exists(path)]


def wait_for_dependencies(
    system: System, plan: Plan, vm_names: list[str], timeout_s: float, progress: Progress
) -> None:
    """Return once all exist or `timeout_s` expires. Starting the VM reports a dependency that is still missing."""
    if missing_paths := find_missing_dependencies(system, plan, vm_names):
        progress(f"waiting for {', '.join(missing_paths)}")
        wait_until(lambda: not find_missing_dependencies(system, plan, vm_names), timeout_s, _POLL_INTERVAL_S)
