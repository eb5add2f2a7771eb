"""The user's snapshots, checkpoints and saved images of managed domains."""

import shlex
from collections.abc import Iterator

from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.xml import parse_domain
from partitioner.resources.common.kind import Scope
from partitioner.resources.vm.kinds.definitions import is_managed
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor


def check_undefinable(system: System, name: str) -> Iterator[Finding]:
    """libvirt refuses to undefine a domain with any of these. They are the user's, so rtpart does not delete them."""
    libvirt = connect_hypervisor(system)
    if not (xml := libvirt.get_definition(name)) or not is_managed(parse_domain(xml)):
        return
    commands = [
        ["snapshot-delete", name, "--metadata", "--snapshotname", item] for item in libvirt.list_snapshots(name)
    ]
    commands += (
        ["checkpoint-delete", name, "--metadata", "--checkpointname", item] for item in libvirt.list_checkpoints(name)
    )
    if libvirt.has_managed_save(name):
        commands.append(["managedsave-remove", name])
    if commands:
        message = f"{name} must be undefined, and libvirt has snapshots, checkpoints or a saved image of it"
        lines = (shlex.join(["virsh", *command]) for command in commands)
        yield make_error(
            "domain-has-snapshots", message, "\n".join(["remove them from libvirt; the disk images stay:", *lines])
        )


def check_memory_snapshots(scope: Scope, name: str) -> Iterator[Finding]:
    """`virsh snapshot-revert` calls no hook that could refuse it."""
    if scope.plan.vms[name].role == "realtime":
        for snapshot in connect_hypervisor(scope.system).list_snapshots(name, with_memory=True):
            message = f"the snapshot {snapshot} contains the RAM of {name}: reverting to it resumes on stale inputs"
            delete = shlex.join(["virsh", "snapshot-delete", name, "--snapshotname", snapshot])
            yield make_warning("rt-memory-snapshot", message, f"use --disk-only snapshots, and run: {delete}")
