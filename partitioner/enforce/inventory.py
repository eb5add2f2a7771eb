"""This machine's inventory: its identity, its plan, and its software and firmware versions."""

import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from partitioner import __version__
from partitioner.agent.client import read_agent_status
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.journal import read_generation
from partitioner.machine.facts import Machine
from partitioner.model.codec import compute_digest
from partitioner.model.finding import Failure
from partitioner.model.identity import remove_identity
from partitioner.model.inventory import Inventory, Share
from partitioner.model.plan import Plan
from partitioner.model.plan_hash import hash_plan
from partitioner.model.setting import Audit
from partitioner.resources.common.domains import get_domain_xml
from partitioner.resources.common.settings import ServiceUnit
from partitioner.resources.common.values import (
    find_scalar_settings,
    find_settings,
)
from partitioner.resources.networks.settings import NETWORK
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import connect_hypervisor

_DMI = "/sys/class/dmi/id"


def collect_audited_inventory(system: System, audit: Audit) -> tuple[Inventory, Plan]:
    plan = read_generation(system, audit.generation).plan
    machine = None
    # An audit that has failed must be printed even if the machine cannot be probed.
    with nullcontext() if audit.ok else suppress(Exception):
        machine = probe_baseline(system)
    return collect_inventory(system, machine, plan), plan


def collect_inventory(system: System, machine: Machine | None, plan: Plan) -> Inventory:
    def read_dmi(*names: str) -> str | None:
        return " ".join(filter(None, (system.read_text(f"{_DMI}/{name}") for name in names))) or None

    qemu = libvirt = None
    with suppress(OSError, Failure):
        qemu, libvirt = connect_hypervisor(system).get_versions()
    platform = {
        "kernel": machine.kernel.release if machine else None,
        # Debian keeps a release's name through some of its updates.
        "kernel build": system.read_text("/proc/sys/kernel/version"),
        "microcode": machine.processor.microcode if machine else None,
        "BIOS": read_dmi("bios_vendor", "bios_version", "bios_date"),
        "QEMU": qemu,
    }
    for nic in machine.nics if machine else ():
        if nic.pci_address:
            platform[f"firmware of {nic.name}"] = _read_firmware_version(system, nic.name)
    for name, vm in plan.vms.items():
        if vm.role == "realtime":
            status = read_agent_status(system, name) if vm.agent else None
            platform[f"kernel of {name}"] = status.kernel if status else None
    definitions = {name: compute_digest(remove_identity(xml)) for name, xml in get_domain_xml(plan).items()}
    return Inventory(
        identity=machine.identity if machine else None,
        hostname=system.read_text("/proc/sys/kernel/hostname"),
        serial=read_dmi("product_serial"),
        product=read_dmi("sys_vendor", "product_name"),
        processor=machine.processor.brand if machine else None,
        representative=machine is not None and machine.virtual is False,
        plan_name=plan.name,
        plan_hash=hash_plan(plan),
        host_cpus=plan.host.cpus,
        failed_audit=plan.failed_audit,
        definitions={
            key: compute_digest([remove_identity(text) for text in texts]) for key, texts in _get_definition_texts(plan)
        },
        vms={
            name: Share(vm.role, vm.cpus, vm.realtime_cpus, vm.memory_bytes, vm.loop, definitions.get(name))
            for name, vm in plan.vms.items()
        },
        platform=platform,
        tools={"rtpart": __version__, "libvirt": libvirt},
    )


def _get_definition_texts(plan: Plan) -> Iterator[tuple[str, list[str]]]:
    """Yield the key and the file contents of each service and network, in the order of the plan."""
    for setting in plan.settings:
        for _, unit in find_settings([setting], ServiceUnit):
            yield setting.key, [text for _, text in sorted(unit.files.items())]
        for _, xml in find_scalar_settings([setting], NETWORK):
            yield setting.key, [xml]


def _read_firmware_version(system: System, port: str) -> str | None:
    """Return None for a port that is passed through, which the host cannot query."""
    with suppress(OSError, Failure):
        if match := re.search(r"^firmware-version: *(\S.*)", system.run_command("ethtool", "-i", port), re.MULTILINE):
            return match[1].strip()
    return None
