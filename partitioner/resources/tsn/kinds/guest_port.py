"""A passed-through port: whether its guest has enabled it, and installed the planned gates and shapers."""

from collections.abc import Iterable, Iterator
from typing import override

from msgspec import to_builtins

from partitioner.agent.client import read_agent_status
from partitioner.agent.messages import GuestQdisc
from partitioner.machine.devices import PCI
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.model.tsn import PortPlan, Qdisc
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings
from partitioner.resources.tsn.kinds.qdiscs import compare_qdiscs, describe_qdiscs, normalize_qdiscs
from partitioner.resources.tsn.settings import GuestQdiscTree
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import read_qemu_pid
from partitioner.system.waiting import wait_until

_FIRST_CYCLE_TIMEOUT_S = 3  # the maximum cycle is 1 s, and the agent reports twice a second


class GuestPortKind(Kind[GuestQdiscTree]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: GuestQdiscTree) -> CheckResult:
        assert setting.vm
        system, vm_name, nic = scope.system, setting.vm, expected.nic
        port, tree = scope.plan.nics[nic], expected.tree
        label = describe_qdiscs(tree) if tree else "enabled"
        if not read_qemu_pid(system, vm_name):
            return CheckResult("ok", "not started", expected=label)
        remedy = f"read /var/log/libvirt/qemu/{vm_name}-console.log, then run: rtpart down {vm_name} && rtpart up"
        findings = list(_check_interrupts(system, nic, port, bool(tree), remedy))
        if not tree:
            return evaluate_findings("no interrupts" if findings else "enabled", findings, label)
        if not scope.plan.vms[vm_name].agent:
            message = f"{vm_name} has no agent, so the gates and shapers of nic.{nic} cannot be read"
            unchecked = make_warning("guest-port-unchecked", message, f"install the guest kit in {vm_name}")
            if findings:
                return evaluate_findings("no interrupts", findings, label)
            return CheckResult("not-enforced", None, (unchecked,), label)
        status = read_agent_status(system, vm_name)
        if not status or not status.is_live:
            # The VM's `guest` setting reports a silent agent.
            return CheckResult("unknown", None, tuple(findings), label)
        if status.qdiscs is None:
            message = f"the agent in {vm_name} does not report the qdiscs of nic.{nic}"
            upgrade = "install this version's agent with `rtpart guest-image` or `rtpart guest-kit`, and restart the VM"
            return CheckResult("unknown", None, (*findings, make_error("state-unknown", message, upgrade)), label)
        found = normalize_qdiscs(convert_qdiscs(status.qdiscs, nic))
        findings += compare_qdiscs(f"nic.{nic} in {vm_name}", tree, found, remedy)
        is_waiting = not findings and tree[0].runs_on_a_timer and _is_pending(status.qdiscs, nic)
        if is_waiting and not wait_until(lambda: _has_started(system, vm_name, nic), _FIRST_CYCLE_TIMEOUT_S, 0.25):
            message = f"the gates of nic.{nic} in {vm_name} are not running: their first cycle never began"
            findings.append(make_error("schedule-stale", message, f"check the port's link; otherwise {remedy}"))
        return evaluate_findings(describe_qdiscs(found), findings, label)


def convert_qdiscs(reported: Iterable[GuestQdisc], device: str) -> Iterator[Qdisc]:
    """Yield the qdiscs of the guest's interface `device`, in the form that the host's netlink code returns."""
    for qdisc in reported:
        if qdisc.device == device:
            options = to_builtins(qdisc)
            # The kernel computes max_sdu from the running schedule, not from the pending one that is reported.
            for key in ("device", "kind", "handle", "parent", *(["max_sdu"] if qdisc.pending else [])):
                options.pop(key, None)
            yield Qdisc(qdisc.kind, qdisc.handle, qdisc.parent, options)


def _is_pending(reported: Iterable[GuestQdisc], device: str) -> bool:
    return any(qdisc.pending for qdisc in reported if qdisc.device == device)


def _has_started(system: System, vm_name: str, device: str) -> bool:
    status = read_agent_status(system, vm_name)
    return status is not None and status.qdiscs is not None and not _is_pending(status.qdiscs, device)


def _check_interrupts(system: System, nic: str, port: PortPlan, has_qdiscs: bool, remedy: str) -> Iterator[Finding]:
    numbers = system.list_numbered(f"{PCI}/{port.pci_address}/msi_irqs")
    if not port.pci_address or any(system.read_text(f"/sys/kernel/irq/{number}/actions") for number in numbers):
        return
    message = f"{port.vm} is running, but has enabled no interrupt of nic.{nic}"
    if has_qdiscs:
        yield make_error("guest-port-down", f"{message}, so its driver has not opened the port", remedy)
    else:
        # EtherCAT masters and DPDK poll the port.
        yield make_warning("guest-port-down", message, f"nothing if its driver polls; otherwise {remedy}")
