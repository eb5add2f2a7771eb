"""The CPU affinity and scheduling policy of VM threads, per-CPU kernel threads and unmanaged threads."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import override

from partitioner.model.cpus import Cpus, format_cpus, parse_cpus, union_cpus
from partitioner.model.failures import run_for_all
from partitioner.model.finding import Finding
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.cpu.kinds.irqs import read_irqs
from partitioner.resources.cpu.settings import (
    CpuThreads,
    TaskExclusion,
    VmThreads,
)
from partitioner.system.cgroups import Cgroup, list_cgroups, read_cpuset
from partitioner.system.host import System
from partitioner.system.threads import Thread, list_movable_threads, list_process_threads, read_thread
from partitioner.system.vms.hypervisor import read_qemu_pid

_VCPU = re.compile(r"CPU (\d+)/KVM")
_PER_CPU = ("irq_work/", "ksoftirqd/", "ktimers/", "rcuc/")
TRACER_THREADS = ("hwlatd", "osnoise/", "timerlat/")
_IRQ_THREAD = re.compile(r"irq/(\d+)-")
_VM_KERNEL_THREAD = re.compile(r"(?:vhost-|kvm-pit/|kvm-nx-lpage-recovery-)(\d+)")


class VmThreadsKind(Kind[VmThreads]):
    """The threads end with the VM, so there is nothing to restore."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: VmThreads) -> CheckResult:
        vcpus, others = list_vm_threads(scope.system, setting, scope)
        if not vcpus and not others:
            return CheckResult("ok", "not running")
        found = [{"cpus": format_cpus(thread.cpus), "fifo": thread.fifo} for _, thread in sorted(vcpus.items())]
        findings = [*_check_vcpus(scope, setting, expected, vcpus), *_check_others(scope, setting, expected, others)]
        return evaluate_findings(
            {"vcpus": found, "others": format_cpus(union_cpus(thread.cpus for thread in others))}, findings
        )

    @override
    def write_value(self, system: System, setting: Setting, expected: VmThreads) -> None:
        vcpus, others = list_vm_threads(system, setting)
        housekeeping_cpus = parse_cpus(expected.other_cpus)
        for number, vcpu in enumerate(expected.vcpus):
            if thread := vcpus.get(number):
                system.set_affinity(thread.tid, parse_cpus(vcpu.cpus))
                system.set_fifo(thread.tid, vcpu.fifo_priority)
        for thread in others:
            if not thread.cpus <= housekeeping_cpus:
                with suppress(ProcessLookupError):
                    _move_to_emulator_cgroup(system, thread)
                    system.set_affinity(thread.tid, housekeeping_cpus)
                    system.set_fifo(thread.tid, None)


class CpuThreadsKind(Kind[CpuThreads, dict[str, int | None]]):
    """Which per-CPU threads exist depends on the kernel's configuration, so they are found by name."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: CpuThreads) -> CheckResult:
        priority, threads = expected.fifo_priority, _list_cpu_threads(scope.system, expected.cpu, scope)
        findings = [
            make_mismatch_error(
                "drift", f"the SCHED_FIFO priority of {thread.name}", priority, thread.fifo, scope.fix_command
            )
            for thread in threads
            if thread.fifo != priority
        ]
        return evaluate_findings({thread.name: thread.fifo for thread in threads}, findings)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: CpuThreads) -> dict[str, int | None]:
        return {thread.name: thread.fifo for thread in _list_cpu_threads(system, expected.cpu)}

    @override
    def write_value(self, system: System, setting: Setting, expected: CpuThreads) -> None:
        names = self.take_snapshot(system, setting, expected)
        self.restore_snapshot(system, setting, expected, dict.fromkeys(names, expected.fifo_priority))

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: CpuThreads, snapshot: dict[str, int | None]
    ) -> None:
        for thread in _list_cpu_threads(system, expected.cpu):
            if thread.fifo != (fifo := snapshot.get(thread.name, thread.fifo)):
                system.set_fifo(thread.tid, fifo)


class TaskExclusionKind(Kind[TaskExclusion, dict[str, str]]):
    """Moves unmanaged threads off the real-time CPUs. Those that the kernel binds (PF_NO_SETAFFINITY) are exempt."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: TaskExclusion) -> CheckResult:
        findings, found = [], []
        for thread in _list_unmanaged_threads(scope.system, expected):
            cpu = thread.last_cpu if thread.last_cpu in scope.plan.isolated else min(thread.cpus)
            found.append(f"{thread.name} ({thread.tid})")
            subject = f"{found[-1]} runs on CPU {cpu}, which belongs to {scope.plan.owner(cpu)}"
            destination, cpus = expected.destination_cpus, format_cpus(thread.cpus)
            remedy = scope.fix_command
            if cgroup := _find_confining_cgroup(scope.system, thread, scope.plan.isolated):
                subject += f"; the cpuset of {cgroup.unit or cgroup.path} allows no other CPU"
                remedy = f"{_make_cpuset_command(cgroup, destination)} && {scope.fix_command}"
            findings.append(make_mismatch_error("foreign-task-on-rt-core", subject, destination, cpus, remedy))
        return evaluate_findings(found or "none", findings, f"none on CPUs {expected.excluded_cpus}")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: TaskExclusion) -> dict[str, str]:
        threads = _list_unmanaged_threads(system, expected)
        return {f"{thread.pid} {thread.tid} {thread.started}": format_cpus(thread.cpus) for thread in threads}

    @override
    def write_value(self, system: System, setting: Setting, expected: TaskExclusion) -> None:
        excluded_cpus, housekeeping_cpus = parse_cpus(expected.excluded_cpus), parse_cpus(expected.destination_cpus)

        def move_thread(thread: Thread) -> None:
            # No affinity can exceed a cpuset. The check that follows this write names the cgroup.
            if _find_confining_cgroup(system, thread, excluded_cpus):
                return
            cpusets = (read_cpuset(system, cgroup) for cgroup in list_cgroups(system, thread.pid, thread.tid))
            allowed = next(filter(None, reversed(list(cpusets))), housekeeping_cpus)
            with suppress(ProcessLookupError):
                system.set_affinity(
                    thread.tid, thread.cpus - excluded_cpus or housekeeping_cpus & allowed or allowed - excluded_cpus
                )

        run_for_all(_list_unmanaged_threads(system, expected), move_thread)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: TaskExclusion, snapshot: dict[str, str]
    ) -> None:
        def restore_thread(identity: str) -> None:
            cpus = snapshot[identity]
            pid, tid, started = map(int, identity.split())
            thread = read_thread(system, pid, tid)
            if thread and thread.started == started and thread.cpus != parse_cpus(cpus):
                with suppress(ProcessLookupError):
                    system.set_affinity(tid, parse_cpus(cpus))

        run_for_all(snapshot, restore_thread)


def list_vm_threads(
    system: System, setting: Setting, scope: Scope | None = None
) -> tuple[dict[int, Thread], list[Thread]]:
    """Return the vCPU threads of `setting.vm` by index, and its other threads, including its kernel threads."""
    assert setting.vm
    vcpus: dict[int, Thread] = {}
    others: list[Thread] = []
    if pid := read_qemu_pid(system, setting.vm):
        for thread in list_process_threads(system, pid):
            # A thread that a vCPU spawns inherits its name until it is renamed, and has a higher id.
            if (match := _VCPU.fullmatch(thread.name)) and int(match[1]) not in vcpus:
                vcpus[int(match[1])] = thread
            else:
                others.append(thread)
        others += list_kernel_threads(system, scope, lambda name: _parse_qemu_pid(name) == pid)
    return vcpus, others


def list_kernel_threads(system: System, scope: Scope | None, is_selected: Callable[[str], bool]) -> Iterator[Thread]:
    """Yield the per-CPU, interrupt, tracer and VM kernel threads that `is_selected`. `scope` shares one scan."""
    for pid, name in (scope.scan_once(_scan_kernel_threads) if scope else _scan_kernel_threads(system)).items():
        if is_selected(name):
            yield from (thread for thread in list_process_threads(system, pid) if thread.kernel)


def _list_cpu_threads(system: System, cpu: int, scope: Scope | None = None) -> list[Thread]:
    names = {f"{prefix}{cpu}" for prefix in _PER_CPU}
    return list(list_kernel_threads(system, scope, names.__contains__))


def _scan_kernel_threads(system: System) -> dict[int, str]:
    names = ((pid, system.read_text(f"/proc/{pid}/comm") or "") for pid in system.list_numbered("/proc"))
    return {
        pid: name
        for pid, name in names
        if name.startswith(("irq/", *_PER_CPU, *TRACER_THREADS)) or _parse_qemu_pid(name)
    }


def _parse_qemu_pid(name: str) -> int | None:
    match = _VM_KERNEL_THREAD.fullmatch(name)
    return int(match[1]) if match else None


def _check_vcpus(scope: Scope, setting: Setting, expected: VmThreads, vcpus: dict[int, Thread]) -> Iterator[Finding]:
    if len(vcpus) != len(expected.vcpus):
        subject = f"the number of {setting.vm}'s vCPU threads"
        yield make_mismatch_error("drift", subject, len(expected.vcpus), len(vcpus), "rtpart down && rtpart up")
    for number, vcpu in enumerate(expected.vcpus):
        if (thread := vcpus.get(number)) is None:
            continue
        subject, found = f"vCPU {number} of {setting.vm}", format_cpus(thread.cpus)
        if thread.cpus & scope.plan.isolated and found != vcpu.cpus and len(thread.cpus) > 1:
            subject += " floats over isolated CPUs, among which the kernel does not balance"
            yield make_mismatch_error("floating-on-isolated", subject, vcpu.cpus, found, scope.fix_command)
        elif found != vcpu.cpus:
            yield make_mismatch_error("drift", f"{subject} is on the wrong CPU", vcpu.cpus, found, scope.fix_command)
        if thread.fifo != vcpu.fifo_priority or thread.policy not in (os.SCHED_OTHER, os.SCHED_FIFO):
            expected_policy = f"SCHED_FIFO priority {vcpu.fifo_priority}" if vcpu.fifo_priority else "SCHED_OTHER"
            found_policy = f"policy {thread.policy} at priority {thread.priority}"
            yield make_mismatch_error(
                "drift", f"{subject} has the wrong scheduling policy", expected_policy, found_policy, scope.fix_command
            )


def _check_others(scope: Scope, setting: Setting, expected: VmThreads, others: list[Thread]) -> Iterator[Finding]:
    housekeeping_cpus = parse_cpus(expected.other_cpus)
    for thread in others:
        if not thread.cpus <= housekeeping_cpus:
            code: FindingCode = "emulator-on-rt-core" if thread.cpus & scope.plan.isolated else "drift"
            subject = f"{setting.vm}'s thread {thread.name} ({thread.tid}) is not on the housekeeping CPUs"
            yield make_mismatch_error(code, subject, expected.other_cpus, format_cpus(thread.cpus), scope.fix_command)


def _move_to_emulator_cgroup(system: System, thread: Thread) -> None:
    """Move `thread` out of the cpuset of the vCPU that spawned it, which no affinity can exceed."""
    emulator = system.read_text(f"/proc/{thread.pid}/cgroup") or ""
    if emulator.startswith("0::") and system.read_text(f"/proc/{thread.pid}/task/{thread.tid}/cgroup") != emulator:
        system.write_attribute(f"/sys/fs/cgroup{emulator.removeprefix('0::')}/cgroup.threads", str(thread.tid))


def _list_unmanaged_threads(system: System, expected: TaskExclusion) -> Iterator[Thread]:
    excluded_cpus: Cpus = parse_cpus(expected.excluded_cpus)
    qemu_pids = {read_qemu_pid(system, name) for name in expected.vms} - {None}
    for thread in list_movable_threads(system):
        # Nothing is balanced onto an isolated CPU, so a wide mask matters only for a thread that is already there.
        present = thread.cpus <= excluded_cpus or (thread.last_cpu in excluded_cpus and thread.last_cpu in thread.cpus)
        if (
            present
            and not _is_checked_elsewhere(system, thread)
            and not qemu_pids & {thread.pid, _parse_qemu_pid(thread.name)}
        ):
            yield thread


def _is_checked_elsewhere(system: System, thread: Thread) -> bool:
    """Return whether it is a tracer's thread, or an interrupt's thread that runs where its interrupt does."""
    if not thread.kernel:
        return False
    if match := _IRQ_THREAD.match(thread.name):
        return all(thread.cpus <= irq.cpus | irq.effective for irq in read_irqs(system, [int(match[1])]))
    return thread.name.startswith(TRACER_THREADS)


def _find_confining_cgroup(system: System, thread: Thread, cpus: Cpus) -> Cgroup | None:
    """Return the topmost cgroup of `thread` whose cpuset allows only CPUs in `cpus`."""
    cgroups = list_cgroups(system, thread.pid, thread.tid)
    return next((cgroup for cgroup in cgroups if (allowed := read_cpuset(system, cgroup)) and allowed <= cpus), None)


def _make_cpuset_command(cgroup: Cgroup, cpus: str) -> str:
    # The units below user@.service belong to a user's systemd instance.
    if cgroup.unit and not re.search(r"/user@\d+\.service/", cgroup.path):
        return shlex.join(["systemctl", "set-property", cgroup.unit, f"AllowedCPUs={cpus}"])
    return f"echo {cpus} > {shlex.quote(f'{cgroup.directory}/cpuset.cpus')}"
