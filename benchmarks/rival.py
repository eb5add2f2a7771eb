"""The virt-install commands that describe the VMs of an rtpart plan."""

from partitioner import api
from partitioner.model.cpus import format_cpus
from partitioner.model.plan import CHANNEL
from partitioner.model.units import MIB


def build_virt_install_commands(spec, machine):
    plan = api.plan(spec, machine)
    return [_build_command(name, vm, format_cpus(plan.host.cpus)) for name, vm in plan.vms.items()]


def _build_command(name, vm, host_cpus):
    locked = ",locked=on,nosharepages=on" if vm.role == "realtime" else ""
    tuning = [f"emulatorpin.cpuset={host_cpus}"]
    for n, vcpu in enumerate(vm.vcpus):
        tuning.append(f"vcpupin{n}.vcpu={n},vcpupin{n}.cpuset={format_cpus(vcpu.cpus)}")
        if priority := vcpu.fifo_priority:
            tuning.append(f"vcpusched.vcpus={n},vcpusched.scheduler=fifo,vcpusched.priority={priority}")
    return [
        *("virt-install", "--connect=test:///default", "--print-xml", "--osinfo=generic", "--import"),
        *("--disk=none", "--network=none", "--graphics=none", "--memballoon=none", "--cpu=host-passthrough"),
        *(f"--name={name}", f"--uuid={vm.uuid}", f"--memory={vm.memory_bytes // MIB}", f"--vcpus={len(vm.vcpus)}"),
        f"--cputune={','.join(tuning)}",
        f"--channel=unix,target.type=virtio,target.name={CHANNEL}",
        *([f"--memorybacking=hugepages=on{locked}"] if vm.hugepage_bytes else []),
    ]
