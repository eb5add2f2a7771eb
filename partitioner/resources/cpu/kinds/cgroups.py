"""Limits that control groups impose on the VMs."""

import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import override

from partitioner.model.cpus import Cpus, format_cpus, parse_cpus
from partitioner.model.failures import SettingError
from partitioner.model.finding import Finding, make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.common.values import find_settings
from partitioner.resources.cpu.kinds.threads import list_vm_threads
from partitioner.resources.cpu.settings import (
    VmThreads,
)
from partitioner.system.cgroups import CGROUP_ROOT, Cgroup, list_cgroups, read_cgroup_file, read_cpuset
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import read_qemu_pid

_MACHINE_SLICE = Cgroup("/machine.slice")
_QUOTA_PARAMETERS = {"vcpu": "vcpu_quota", "emulator": "emulator_quota", "iothread": "iothread_quota"}


class VmCgroups(Kind[str]):
    """Only observed: systemd and libvirt own these cgroups, and a thawed PLC would act on stale inputs."""

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        findings: list[Finding] = []
        for threads_setting, expected_threads in find_settings(scope.plan.settings, VmThreads):
            assert threads_setting.vm
            required_cpus = _map_required_cpus(scope, threads_setting.vm, threads_setting, expected_threads)
            findings += _check_vm(scope, threads_setting.vm, required_cpus)
        return evaluate_findings("limited" if findings else expected, findings)


def _check_vm(scope: Scope, name: str, required_cpus: dict[Cgroup, Cpus]) -> Iterator[Finding]:
    system, vm = scope.system, scope.plan.vms[name]
    online = _read_online_cpus(system)
    # A cpuset is inherited, so only the topmost cgroup that is too small is reported.
    reported: list[Cgroup] = []
    for cgroup, cpus in required_cpus.items():
        if vm.role == "realtime":
            yield from _check_quota(system, name, cgroup)
        yield from _check_freezer(system, name, cgroup)
        if not any(cgroup.directory.startswith(f"{ancestor.directory}/") for ancestor in reported):
            findings = [
                *_check_cpuset(scope, name, cgroup, "cpus", cpus & online),
                *_check_cpuset(scope, name, cgroup, "mems", vm.nodes),
            ]
            reported += [cgroup] if findings else []
            yield from findings


def _read_online_cpus(system: System) -> Cpus:
    return parse_cpus(system.read_text("/sys/devices/system/cpu/online") or "")


def _map_required_cpus(scope: Scope, name: str, threads_setting: Setting, expected: VmThreads) -> dict[Cgroup, Cpus]:
    """Return each cgroup that contains a thread of the VM, ancestors first, with the CPUs that it must allow."""
    system, host_cpus = scope.system, parse_cpus(expected.other_cpus)
    vcpu_cpus = dict(enumerate(parse_cpus(vcpu.cpus) for vcpu in expected.vcpus))
    vcpus, others = list_vm_threads(system, threads_setting, scope)
    if not vcpus and not others:
        return {_MACHINE_SLICE: host_cpus.union(*vcpu_cpus.values())}
    threads = [(thread, vcpu_cpus.get(index, frozenset())) for index, thread in vcpus.items()]
    threads += ((thread, host_cpus if thread.tid == thread.pid else frozenset()) for thread in others)
    required_cpus: dict[Cgroup, Cpus] = {}
    for thread, cpus in threads:
        for cgroup in list_cgroups(system, thread.pid, thread.tid):
            required_cpus[cgroup] = required_cpus.get(cgroup, frozenset()) | cpus
    missing = [cgroup.directory for cgroup in required_cpus if not system.exists(cgroup.directory)]
    if missing and system.exists(CGROUP_ROOT) and read_qemu_pid(system, name):
        raise SettingError(f"{missing[0]}, a cgroup of {name}, is not visible")
    return required_cpus


def _check_quota(system: System, name: str, cgroup: Cgroup) -> Iterator[Finding]:
    quota = read_cgroup_file(system, cgroup, "cpu.max", "cpu.cfs_quota_us")
    if quota is None or quota.split()[0] in ("max", "-1"):
        return
    leaf = PurePosixPath(cgroup.path).name.rstrip("0123456789")
    if cgroup.unit:
        remedy = shlex.join(["systemctl", "set-property", cgroup.unit, "CPUQuota="])
    else:
        parameter = _QUOTA_PARAMETERS.get(leaf, "global_quota")
        remedy = shlex.join(["virsh", "schedinfo", name, "--live", "--set", f"{parameter}=-1"])
    yield make_mismatch_error(
        "drift", f"the cgroup {cgroup.path} imposes a CPU quota (cpu.max) on {name}", "max", quota, remedy
    )


def _check_freezer(system: System, name: str, cgroup: Cgroup) -> Iterator[Finding]:
    if read_cgroup_file(system, cgroup, "cgroup.freeze", "freezer.self_freezing") == "1":
        is_v1 = cgroup.mount.endswith("/freezer")
        value, file_name = ("THAWED", "freezer.state") if is_v1 else ("0", "cgroup.freeze")
        command = f"echo {value} > {shlex.quote(f'{cgroup.directory}/{file_name}')}"
        yield make_error(
            "drift", f"the cgroup {cgroup.path} of {name} is frozen", f"when it is safe to resume: {command}"
        )


def _check_cpuset(scope: Scope, name: str, cgroup: Cgroup, resource: str, required: Cpus) -> Iterator[Finding]:
    allowed = read_cpuset(scope.system, cgroup, resource)
    if allowed is None or required <= allowed:
        return
    if not read_cgroup_file(scope.system, cgroup, f"cpuset.{resource}"):
        remedy = (
            f"remove the cpuset partition that owns them; list all: grep -r . {CGROUP_ROOT} --include='*.partition'"
        )
    elif cgroup.unit:
        # The kernel refuses to empty the cpuset of a populated cgroup, so the property cannot simply be reset.
        if resource == "cpus":
            unit_property = f"AllowedCPUs={format_cpus(_read_online_cpus(scope.system))}"
        else:
            unit_property = f"AllowedMemoryNodes={format_cpus(allowed | required)}"
        remedy = f"{shlex.join(['systemctl', 'set-property', cgroup.unit, unit_property])} && {scope.fix_command}"
    else:
        remedy = f"rtpart down {name} && rtpart up"
    subject = f"the cgroup {cgroup.path} restricts cpuset.{resource} of {name}"
    yield make_mismatch_error("drift", subject, f"at least {format_cpus(required)}", format_cpus(allowed), remedy)
