"""Checks of the kernel's boot-time configuration and of its log."""

import re
from typing import override

from partitioner.machine.kernel import is_preempt_rt, read_release, read_running_arguments
from partitioner.machine.sysfs import CPU
from partitioner.model.cmdline import find_last, is_equivalent, parse_argument, split_cpu_list
from partitioner.model.cpus import format_cpus, parse_cpus
from partitioner.model.finding import make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import (
    CheckResult,
    Kind,
    Scope,
    evaluate_findings,
    make_mismatch_error,
    make_unknown_result,
)
from partitioner.resources.kernel.plan.cmdline_rules import is_split_lock_detection_disabled
from partitioner.resources.kernel.plan.parameters import is_repeatable
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import read_qemu_pid

_EFFECTIVE_CPU_FILES = frozendict(isolcpus=f"{CPU}/isolated", nohz_full=f"{CPU}/nohz_full")
# The kernel ignores a dotted name that no module claims.
GENERATION, KERNEL = "rtpart.generation", "rtpart.kernel"


def find_booted_argument(system: System, argument: str) -> str | None:
    """Return the running kernel's effective argument for the parameter that `argument` sets, or None."""
    expected, running = parse_argument(argument), read_running_arguments(system)
    if is_repeatable(expected.name):
        return next((argument for booted in running if is_equivalent(booted, expected)), None)
    last = find_last(running, expected.name)
    return last.text if last else None


def read_entry_parameter(system: System, name: str) -> str:
    """Return the value of the managed boot entry's parameter `name`. It is empty if another entry was booted."""
    return (find_booted_argument(system, name) or "").partition("=")[2]


def read_entry_generation(system: System) -> int | None:
    return int(text) if (text := read_entry_parameter(system, GENERATION)).isdecimal() else None


class KernelArg(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        found, argument = find_booted_argument(scope.system, expected), parse_argument(expected)
        if found is None or not is_equivalent(parse_argument(found), argument):
            return CheckResult("reboot-pending", found)
        if path := _EFFECTIVE_CPU_FILES.get(argument.name):
            expected_cpus = split_cpu_list(argument.value or "")[1]
            effective = (scope.system.read_text(path) or "").replace("(null)", "")
            if format_cpus(parse_cpus(effective)) != expected_cpus:
                remedy = "remove any other isolcpus or nohz_full argument, and see `dmesg` for the kernel's reason"
                subject = f"the kernel was booted with {found} and ignored it"
                return evaluate_findings(
                    effective,
                    [make_mismatch_error("cmdline-not-active", subject, expected_cpus, effective or None, remedy)],
                )
        return CheckResult("ok", found)


class PreemptRt(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        is_realtime = is_preempt_rt(scope.system)
        if is_realtime is None:
            return make_unknown_result("the kernel's preemption model", "mount /proc")
        if is_realtime:
            return CheckResult("ok", expected)
        remedy = 'boot a PREEMPT_RT kernel, or add "realtime-kernel" to `optional`'
        release = read_release(scope.system)
        return evaluate_findings(release, [make_error("kernel-not-rt", f"kernel {release} is not PREEMPT_RT", remedy)])


class OnlineCpus(Kind[str]):
    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        found = scope.system.read_text(f"{CPU}/online")
        if found is None:
            return make_unknown_result(f"{CPU}/online", "mount /sys")
        remedy = f"bring those CPUs online, or plan for the current CPUs: {scope.fix_command}"
        mismatch = make_mismatch_error(
            "cpus-changed", "the online CPUs are not those of the plan", expected, found, remedy
        )
        return evaluate_findings(found, [mismatch] if parse_cpus(found) != parse_cpus(expected) else [])


class SplitLocks(Kind[str]):
    """The kernel logs only the first split lock of each thread.

    OVMF before May 2025 takes one when it starts a second vCPU, and that record hides any later lock of the same
    vCPU. A record therefore cannot distinguish the firmware from a faulty program, and is a warning.
    """

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        if is_split_lock_detection_disabled(read_running_arguments(scope.system)):
            return CheckResult("not-enforced", None)  # The kernel command line's setting reports `split-lock-off`.
        pattern = re.compile(r"CPU \d+/KVM/(\d+) took a split_lock trap")
        locking_tids = {match[1] for record in scope.system.read_kernel_log() if (match := pattern.search(record))}
        pids = {name: read_qemu_pid(scope.system, name) for name in scope.plan.vms}
        locking_vms = [
            name
            for name, pid in pids.items()
            if pid and locking_tids & set(scope.system.list_directory(f"/proc/{pid}/task"))
        ]
        remedy = (
            "find the program in that guest that makes unaligned atomic accesses; "
            "one lock while UEFI firmware starts the guest is expected"
        )
        findings = [
            make_warning("guest-split-lock", f"{name} locked the bus, which stalls every core", remedy)
            for name in locking_vms
        ]
        return evaluate_findings(locking_vms or expected, findings)
