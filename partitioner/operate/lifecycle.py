"""Starting and stopping the VMs of the applied plan."""

import time
from collections.abc import Callable, Mapping, Sequence

from partitioner.collector import unit
from partitioner.enforce.apply import reconcile_partition
from partitioner.enforce.check import check_guest_ports, make_scope
from partitioner.enforce.guest_identity import check_start_preconditions
from partitioner.enforce.journal import NOT_APPLIED, Generation, has_journal, lock_host
from partitioner.images import guest_image
from partitioner.model.finding import CannotRun, CheckFailed, Finding, Refused, make_error, suggest_name
from partitioner.model.plan import VmPlan
from partitioner.model.progress import Progress
from partitioner.operate.clocks import settle_clocks
from partitioner.operate.managed_vms import ManagedVm, find_managed_vms
from partitioner.resources.memory.kinds.hugepages import check_pages_for_start
from partitioner.system.host import System
from partitioner.system.vms import vm_state
from partitioner.system.vms.hypervisor import connect_hypervisor
from partitioner.system.waiting import wait_until

_STOP_REQUEST_INTERVAL_S = 5
_STOP_POLL_INTERVAL_S = 0.2


def start_vms(system: System, names: Sequence[str], timeout_s: float, progress: Progress) -> list[Finding]:
    """Reconcile the partition, then start the VMs in `names` (all if empty), real-time VMs first.

    Return the findings that did not abort the command. `timeout_s` limits the wait for the guests' agents.
    """
    if not has_journal(system):
        raise Refused(NOT_APPLIED)
    system.require_root("start the VMs")
    with lock_host(system):
        generation, changes = reconcile_partition(system)
        plan, libvirt = generation.plan, connect_hypervisor(system)
        selected_names = _sort_by_start_order(plan.vms, names)
        if all(plan.vms[name].builtin for name in selected_names):
            guest_image.require_guest_image(system)
        findings = [*changes.findings, *settle_clocks(system, plan, selected_names, progress)]
        for name in selected_names:
            if libvirt.get_live_xml(name) is None and (errors := _start_vm(system, generation, name, progress)):
                vm_state.mark_failed(system, name)
                findings += errors
                continue
            vm_state.mark_started(system, name)
            if plan.vms[name].agent:
                unit.start_collector(system, name, plan.host.cpus)
        # Starting a VM creates threads and interrupts.
        findings += reconcile_partition(system)[1].findings
    deadline = time.monotonic() + timeout_s
    for name in selected_names:
        if plan.vms[name].agent and libvirt.get_live_xml(name):
            progress(f"waiting for the agent in {name}")
            try:
                unit.wait_for_agent(system, name, max(1.0, deadline - time.monotonic()))
            except CheckFailed as failure:
                findings += failure.findings
    with lock_host(system):
        # The guest's drivers have enabled further interrupts and threads by now.
        findings += reconcile_partition(system)[1].findings
        if any(port.vm for port in plan.nics.values()):
            findings += check_guest_ports(make_scope(system, generation), selected_names)
    return list(dict.fromkeys(findings))


def _start_vm(system: System, generation: Generation, name: str, progress: Progress) -> Sequence[Finding]:
    """Start VM `name`. Return its errors instead of raising them, so that the other VMs still start."""
    scope = make_scope(system, generation)
    if errors := [*check_start_preconditions(scope, name), *check_pages_for_start(scope, name)]:
        return errors
    try:
        if generation.plan.vms[name].builtin:
            guest_image.require_guest_image(system)
        progress(f"starting {name}")
        connect_hypervisor(system).start_domain(name)
    except CannotRun as failure:
        return failure.findings
    except OSError as exception:
        remedy = f"see /var/log/libvirt/qemu/{name}.log, then: rtpart up"
        return [make_error("vm-start-failed", f"{name} did not start: {exception}", remedy)]
    return ()


def stop_vms(system: System, names: Sequence[str], timeout_s: float, force: bool, progress: Progress) -> None:
    """Stop the VMs in `names` (all if empty). Real-time VMs stop only after the others have stopped.

    Each group has `timeout_s` to shut down. Only `force` powers a VM off.
    """
    vms = find_managed_vms(system).vms
    system.require_root("stop the VMs")
    with lock_host(system):
        libvirt = connect_hypervisor(system)
        selected_names = _sort_by_start_order(vms, names)
        for role in ("best-effort", "realtime"):
            group = [name for name in selected_names if vms[name].role == role]
            if active := [name for name in group if libvirt.get_live_xml(name)]:
                progress(f"stopping {', '.join(active)}")
            still_running = _stop_until_timeout(
                system, active, libvirt.destroy_domain if force else libvirt.shut_down_domain, timeout_s
            )
            for name in group:
                if name not in still_running:
                    vm_state.mark_stopped(system, name)
                    if vms[name].agent:
                        unit.stop_collector(system, name)
            if still_running:
                timeout_message = f"{', '.join(still_running)} did not shut down within {timeout_s:g} s"
                message = "; ".join([timeout_message, *filter(None, still_running.values())])
                raise CheckFailed(
                    make_error("vm-stop-timeout", message, "increase --timeout, or power it off with --force")
                )


def _stop_until_timeout(
    system: System, names: list[str], request_stop: Callable[[str], None], timeout_s: float
) -> dict[str, str]:
    """Return the VMs that still run after `timeout_s`, each with libvirt's last error.

    `request_stop` is repeated, because a guest that is still booting ignores it.
    """
    libvirt_errors = dict.fromkeys(names, "")

    def list_running() -> list[str]:
        return [name for name in names if connect_hypervisor(system).get_live_xml(name)]

    deadline = time.monotonic() + timeout_s
    while True:
        for name in list_running():
            try:
                request_stop(name)
            except OSError as exception:
                libvirt_errors[name] = str(exception)
        wait_s = min(_STOP_REQUEST_INTERVAL_S, deadline - time.monotonic())
        if wait_until(lambda: not list_running(), wait_s, _STOP_POLL_INTERVAL_S) or time.monotonic() >= deadline:
            return {name: libvirt_errors[name] for name in list_running()}


def _sort_by_start_order(vms: Mapping[str, VmPlan | ManagedVm], names: Sequence[str]) -> list[str]:
    unknown = [name for name in names if name not in vms]
    if unknown:
        raise Refused(
            *(make_error("vm-unknown", f"the plan has no VM {name}", suggest_name(name, vms)) for name in unknown)
        )
    return sorted(dict.fromkeys(names or vms), key=lambda name: vms[name].role != "realtime")
