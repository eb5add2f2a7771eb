"""Injecting faults into the lab host."""

import shlex

from partitioner.lab.scenario.types import Scenario, Step
from partitioner.lab.vm.host import Host
from partitioner.model.cpus import parse_cpus
from partitioner.model.finding import CheckFailed, make_error
from partitioner.model.xml import parse_domain
from partitioner.spec.table import Table
lazy from partitioner.collector.unit import format_unit_name

# Each script fails unless its fault was injected.
SCRIPTS = {
    "irq-on-rt-core": """
        irq=$(awk -F: '/ttyS0/ {{print $1 + 0}}' /proc/interrupts)
        echo {cpu} >/proc/irq/$irq/smp_affinity_list
        echo "IRQ $irq (ttyS0) is on CPU {cpu}"
    """,
    "task-on-rt-core": """
        systemd-run --quiet --collect -p Type=exec -p CPUAffinity={cpu} perl -e 'select "", "", "", 0.05 while 1'
        echo "a task that wakes 20 times a second is on CPU {cpu}"
    """,
    "cpu-offline": """
        grep -qx 1 /sys/devices/system/cpu/cpu{cpu}/online
        echo 0 >/sys/devices/system/cpu/cpu{cpu}/online
        echo "CPU {cpu} is offline"
    """,
    "kill-vm": """
        pid=$(cat /run/libvirt/qemu/{vm}.pid)
        kill -9 $pid
        while [ -e /proc/$pid ]; do sleep 0.1; done
        echo killed the QEMU of {vm}
    """,
    "kill-collector": """
        systemctl is-active --quiet {collector}
        systemctl kill --signal=KILL {collector}
        echo killed {collector}
    """,
    "restart-libvirtd": "systemctl restart libvirtd; echo restarted libvirtd",
    # The host sees no carrier change on a port that is down or passed through.
    "link-down": """
        while grep -qsx 1 /sys/class/net/{nic}/carrier; do sleep 0.1; done
        echo the cable of {nic} is pulled
    """,
    "link-up": """
        while grep -qsx 0 /sys/class/net/{nic}/carrier; do sleep 0.1; done
        echo the cable of {nic} is back
    """,
}
_ON_CPU = ("irq-on-rt-core", "task-on-rt-core", "cpu-offline")
_ON_CABLE = ("link-down", "link-up")
_KINDS_BY_KEY = {"cpu": _ON_CPU, "vm": (*_ON_CPU, "kill-vm", "kill-collector"), "nic": _ON_CABLE}


def check_fault(table: Table, step: Step, scenario: Scenario) -> None:
    machine_config, vm = scenario.machine_config, _select_target_vm(step, scenario)
    for key in table.select_keys(*_KINDS_BY_KEY):
        if step.kind not in _KINDS_BY_KEY[key]:
            table.refuse_key(key, f"{step.kind} has no use for it", f"remove `{key}`")
    if step.cpu is not None and step.vm:
        table.refuse_key("cpu", "`vm` is given too", "keep one of the two")
    if step.cpu is not None and not (step.kind == "cpu-offline") <= step.cpu < machine_config.cpus:
        table.refuse_key(
            "cpu", f"{step.kind} cannot hit CPU {step.cpu}", f"name a CPU from 1 to {machine_config.cpus - 1}"
        )
    if step.kind in _ON_CABLE and not (machine_config.nics or machine_config.peer):
        table.refuse_key("kind", "the host has no ports", "add `nics = true` under [host]")
    if step.kind == "kill-collector" and not scenario.loaded_spec.vms[vm].agent:
        table.refuse_key("vm", f"{vm} has no agent, and so no collector", "name another VM")


def prepare_fault(host: Host, step: Step, scenario: Scenario) -> str:
    """Perform the part of the fault that needs the emulator, and return the script for `host` to run."""
    vm, nic = _select_target_vm(step, scenario), step.nic or "enp2s0"
    if step.kind in _ON_CABLE:
        host.set_cable(nic, step.kind == "link-up")
    cpu = _read_last_vcpu_pin(host, vm) if step.cpu is None and step.kind in _ON_CPU else step.cpu
    values = {"vm": vm, "cpu": cpu, "nic": nic, "collector": format_unit_name(vm)}
    return "set -e\n" + SCRIPTS[step.kind].format_map({key: shlex.quote(str(value)) for key, value in values.items()})


def _select_target_vm(step: Step, scenario: Scenario) -> str:
    vms = scenario.loaded_spec.vms
    return step.vm or min(vms, key=lambda name: not vms[name].realtime)


def _read_last_vcpu_pin(host: Host, vm: str) -> int:
    defined = host.run(f"cat /etc/libvirt/qemu/{shlex.quote(vm)}.xml")
    if defined.code:
        raise CheckFailed(
            make_error("not-applied", f"{vm} is not defined, so it has no CPU", "put an `apply` step first")
        )
    return max(parse_cpus(parse_domain(defined.out).findall("cputune/vcpupin")[-1].get("cpuset", "")))
