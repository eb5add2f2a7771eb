"""Machines built in code, their sys/ and proc/ files, and the captures of real ones."""

import atexit
import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from hypothesis import strategies as st
from msgspec.structs import replace

from partitioner.machine.facts import Core, Kernel, Kvm, Machine, Nic, Node, PciDevice, Processor
from partitioner.machine.kernel import FEATURES
from partitioner.model.cpus import format_cpus, format_mask, union_cpus
from partitioner.model.units import GIB, KIB, MIB
from tests.support.cpu_models import EXAMPLE_PARTS, add_cpu_features, build_tuning_files, build_tuning_links
from tests.support.data import DATA
from tests.support.scratch import SCRATCH, write_line

FLAGS = frozenset({"constant_tsc", "nonstop_tsc", "pdpe1gb", "pse", "tsc_deadline_timer", "vmx", "x2apic"})
PROCESSOR = Processor("GenuineIntel", "Modelled CPU", 6, 143, "0x1", FLAGS)
KVM_PARAMETERS = frozenset(
    {"halt_poll_ns", "kvmclock_periodic_sync", "lapic_timer_advance", "min_timer_period_us", "pi_inject_timer"}
)
USABLE_KVM = Kvm("usable", "/dev/kvm exists and the CPU has vmx", KVM_PARAMETERS)
NO_HUGEPAGES = {2 * MIB: 0, GIB: 0}


def make_kernel(release="6.12.0-rt-amd64", preempt_rt=True, lockdown="none", **features):
    """Return a kernel with every option except RT_GROUP_SCHED. `features` overrides options, as in NO_HZ_FULL=False."""
    built = dict.fromkeys(FEATURES, True) | {"RT_GROUP_SCHED": False, "PREEMPT_RT": preempt_rt}
    return Kernel(release, preempt_rt, built | features, lockdown)


def make_i226(name="enp3s0", bus=3, node=0, iommu_group=14, ptp_clock=0):
    address, mac = f"0000:{bus:02x}:00.0", f"02:00:00:00:{bus:02x}:01"
    return Nic(name, "igc", address, "8086:125b", node, iommu_group, 4, ptp_clock, mac=mac)


def make_machine(
    cores=4,
    *,
    smt=False,
    numbering="adjacent",
    modules=0,
    module_size=4,
    sockets=1,
    nodes_per_socket=1,
    l3_per_node=1,
    numa=True,
    memory=16 * GIB,
    hugepages=None,
    offline=(),
    nics=(),
    **facts,
):
    """Each L3 domain gets `cores` P-cores and then `modules` E-core modules; with both, the machine is hybrid.

    `numbering` is "adjacent" (siblings 0,1) or "offset" (0,4). `l3_per_node=0` leaves out the L3. `memory` is divided
    among the nodes, and `hugepages` are set aside on each. Any other keyword replaces that field of the Machine.
    """
    node_count = sockets * nodes_per_socket
    domains = node_count * max(l3_per_node, 1)
    threads = 2 if smt else 1
    stride = 1 if numbering == "offset" else threads
    first_threads = domains * (cores + modules * module_size)
    offline = frozenset(offline)
    built, l2_groups, l3_groups = [], [], []
    number = 0
    for domain in range(domains):
        node = domain * node_count // domains
        clusters = []
        for index in range(cores):
            sibling = first_threads + domain * cores + index if numbering == "offset" else number + 1
            clusters.append(("performance", [{number, sibling} if smt else {number}]))
            number += stride
        for _ in range(modules):
            clusters.append(("efficiency", [{cpu} for cpu in range(number, number + module_size)]))
            number += module_size
        for kind, members in clusters:
            online = [cpus for member in members if (cpus := frozenset(member) - offline)]
            built += [Core(cpus, kind, node // nodes_per_socket, node if numa else None) for cpus in online]
            l2_groups.append(union_cpus(online))
        l3_groups.append(union_cpus(l2_groups[-len(clusters) :]))
    hybrid = len({core.type for core in built}) > 1
    built = sorted((core if hybrid else replace(core, type=None) for core in built), key=lambda core: min(core.cpus))
    pools = NO_HUGEPAGES | (hugepages or {})
    share = memory and memory // node_count // KIB * KIB
    nodes = [
        Node(node, union_cpus(core.cpus for core in built if core.node == node), share, pools)
        for node in range(node_count)
    ]
    nics = sorted((nic if numa else replace(nic, node=None) for nic in nics), key=lambda nic: nic.name)
    groups = {}
    for nic in nics:
        if nic.iommu_group is not None:
            groups[nic.iommu_group] = tuple(sorted({*groups.get(nic.iommu_group, ()), nic.pci_address}))
    fields = {
        "virtual": False,
        "processor": PROCESSOR,
        "cpus": union_cpus(core.cpus for core in built),
        "offline_cpus": offline,
        "cores": tuple(built),
        "hybrid": hybrid,
        "l2_groups": tuple(sorted(filter(None, l2_groups), key=min)),
        "l3_groups": tuple(sorted(filter(None, l3_groups), key=min)) if l3_per_node else (),
        "nodes": tuple(nodes) if numa else (),
        "memory_bytes": share and share * node_count,
        "hugepages": {size: count * node_count for size, count in pools.items()},
        "kernel": make_kernel(),
        "kvm": USABLE_KVM,
        "nics": tuple(nics),
        "pci": tuple(
            PciDevice(*found, "0200") for found in sorted({(n.pci_address, n.pci_id) for n in nics if n.pci_id})
        ),
        "iommu_groups": groups,
    }
    return Machine(**fields | facts)


@st.composite
def draw_machine(draw, max_cpus=512):
    """Draw a machine with 2 to `max_cpus` online CPUs, small machines more often than large ones."""
    capacity = draw(st.sampled_from([min(size, max_cpus) for size in (4, 8, 16, 16, 32, 32, 64, 128, 512)]))
    topology = {}
    for level, choices in {"sockets": (1, 1, 2, 4), "nodes_per_socket": (1, 1, 2), "l3_per_node": (1, 1, 2, 4)}.items():
        topology[level] = draw(st.sampled_from([count for count in choices if capacity // count >= 2]))
        capacity //= topology[level]
    node_count = topology["sockets"] * topology["nodes_per_socket"]
    smt = draw(st.booleans())
    threads = 2 if smt else 1
    module_size = draw(st.sampled_from([2, 4])) if capacity >= 4 else 2
    family = draw(st.sampled_from(["uniform", "atom", *(["hybrid"] * 2 if capacity >= threads + module_size else [])]))
    modules = cores = 0
    if family != "uniform":
        modules = draw(st.integers(1, (capacity - (threads if family == "hybrid" else 0)) // module_size))
    if family != "atom":
        max_cores = (capacity - modules * module_size) // threads
        cores = draw(st.just(max_cores) | st.integers(1 if smt or modules else 2, max_cores))
    if family == "atom" and topology["l3_per_node"] == 1 and draw(st.booleans()):
        topology["l3_per_node"] = 0
    topology |= {
        "smt": smt,
        "numbering": draw(st.sampled_from(["adjacent", "offset"])),
        "modules": modules,
        "module_size": module_size,
        "numa": node_count > 1 or draw(st.sampled_from([True, True, False])),
        "memory": node_count * draw(st.sampled_from([4, 8, 16, 64, 256])) * GIB,
        "hugepages": draw(st.sampled_from([None, None, {2 * MIB: 128}, {GIB: 1}])),
        "kernel": draw(st.sampled_from([make_kernel(), make_kernel("6.1.0-rt-amd64")])),
        "nics": draw(st.lists(st.integers(0, node_count - 1).map(lambda node: make_i226(node=node)), max_size=1)),
    }
    count = len(make_machine(cores, **topology).cpus)
    offline = draw(st.just(()) | st.sets(st.integers(0, count - 1), max_size=min(4, count - 2)))
    return make_machine(cores, offline=offline, **topology)


def build_example_machines():
    """Return the content of examples/machines/, by name."""

    def make_example(title, brand, number, flags, *topology, **options):
        processor = Processor(
            "GenuineIntel", brand, 6, number, None, FLAGS | {"arch_perfmon", "art", "split_lock_detect", *flags}
        )
        return make_machine(*topology, modelled=title, processor=processor, nics=[make_i226()], **options)

    examples = {
        "atom-x7425e": make_example(
            "an Atom x7425E box", "Intel(R) Atom(TM) x7425E", 190, [], 0, modules=1, memory=8 * GIB
        ),
        "core-i7-13800hre": make_example(
            "a Core i7-13800HRE box",
            "13th Gen Intel(R) Core(TM) i7-13800HRE",
            186,
            [],
            6,
            smt=True,
            modules=2,
            memory=32 * GIB,
        ),
        "xeon-2s": make_example(
            "a server with two 16-core Xeons",
            "Intel(R) Xeon(R) Gold 6426Y",
            143,
            ["cat_l2", "cat_l3", "mba", "rdt_a"],
            16,
            smt=True,
            numbering="offset",
            sockets=2,
            memory=256 * GIB,
        ),
    }
    return {name: add_cpu_features(machine, **EXAMPLE_PARTS[name]) for name, machine in examples.items()}


def write_tree(machine, root):
    """Write the files from which probe reads `machine`, all but its `modelled` and `identity`. Returns `root`."""
    files = (
        _build_cpu_files(machine)
        | _build_memory_files(machine)
        | _build_kernel_files(machine)
        | build_tuning_files(machine)
    )
    links = {f"run/systemd/units/invocation:{name}.service": "0" * 32 for name in machine.managers}
    links |= build_tuning_links(machine)
    directories = ["dev"] if machine.kvm.state != "unknown" else []
    if machine.iommu_groups is not None:
        directories.append("sys/kernel/iommu_groups")
    for group, addresses in (machine.iommu_groups or {}).items():
        for address in addresses:
            links[f"sys/kernel/iommu_groups/{group}/devices/{address}"] = f"../../../../devices/pci0000:00/{address}"
    if machine.timed_gpio:
        files["sys/class/pps-gen/pps-gen0/enable"] = ""
        links["sys/bus/platform/devices/INTC1023:00/driver"] = "../../drivers/intel-pps-gen-tio"
    for pci in machine.pci:
        device = f"devices/pci0000:00/{pci.address}"
        links[f"sys/bus/pci/devices/{pci.address}"] = f"../../../{device}"
        files[f"sys/{device}/class"] = f"0x{pci.class_code}00"
        files[f"sys/{device}/vendor"], files[f"sys/{device}/device"] = (f"0x{n}" for n in pci.id.split(":"))
    for nic in machine.nics:
        device = f"devices/pci0000:00/{nic.pci_address}" if nic.pci_address else f"devices/platform/{nic.name}"
        links[f"sys/class/net/{nic.name}"] = f"../../{device}/net/{nic.name}"
        links[f"sys/{device}/net/{nic.name}/device"] = f"../../../{Path(device).name}"
        directories += [f"sys/{device}/net/{nic.name}/queues/tx-{queue}" for queue in range(nic.tx_queues or 0)]
        files[f"sys/{device}/numa_node"] = -1 if nic.node is None else nic.node
        if nic.mac:
            files[f"sys/{device}/net/{nic.name}/address"] = nic.mac
        if nic.driver:
            links[f"sys/{device}/driver"] = f"../../../bus/pci/drivers/{nic.driver}"
        if nic.iommu_group is not None:
            links[f"sys/{device}/iommu_group"] = f"../../../kernel/iommu_groups/{nic.iommu_group}"
        if nic.ptp_clock is not None:
            directories.append(f"sys/{device}/ptp/ptp{nic.ptp_clock}")
        if nic.pci_id:
            files[f"sys/{device}/vendor"], files[f"sys/{device}/device"] = (f"0x{n}" for n in nic.pci_id.split(":"))
    for directory in {*directories, *(path.rpartition("/")[0] for path in links)}:
        os.makedirs(f"{root}/{directory}", exist_ok=True)
    for path, content in files.items():
        write_line(f"{root}/{path}", content)
    for path, target in links.items():
        (root / path).unlink(missing_ok=True)
        (root / path).symlink_to(target)
    return root


def _build_cpu_files(machine):
    top = "sys/devices/system/cpu"
    files = {
        f"{top}/online": format_cpus(machine.cpus),
        f"{top}/present": format_cpus(machine.cpus | machine.offline_cpus),
    }
    files |= {f"{top}/cpu{cpu}/online": 0 for cpu in machine.offline_cpus}
    l2, l3 = ({cpu: group for group in groups for cpu in group} for groups in (machine.l2_groups, machine.l3_groups))
    processor = machine.processor
    common = {
        "vendor_id": processor.vendor,
        "cpu family": processor.family,
        "model": processor.model,
        "model name": processor.brand,
        "microcode": processor.microcode,
        "flags": processor.flags and " ".join(sorted(processor.flags | ({"hypervisor"} if machine.virtual else set()))),
    }
    blocks = {}
    for core_id, core in enumerate(machine.cores):
        for cpu in core.cpus:
            here = f"{top}/cpu{cpu}"
            files[f"{here}/topology/thread_siblings_list"] = format_cpus(core.cpus)
            files[f"{here}/topology/physical_package_id"] = -1 if core.package is None else core.package
            l1_size = "32K" if core.type == "efficiency" else "48K"
            for index, level, sharing in ((0, 1, core.cpus), (2, 2, l2.get(cpu)), (3, 3, l3.get(cpu))):
                if sharing:
                    files[f"{here}/cache/index{index}/level"] = level
                    files[f"{here}/cache/index{index}/size"] = (l1_size, "2048K", "24576K")[level - 1]
                    files[f"{here}/cache/index{index}/shared_cpu_list"] = format_cpus(sharing)
            fields = {"processor": cpu, "physical id": core.package, "core id": core_id} | common
            blocks[cpu] = "".join(f"{key}\t: {value}\n" for key, value in fields.items() if value is not None)
    files["proc/cpuinfo"] = "\n".join(blocks[cpu] for cpu in sorted(blocks))
    for pmu, kind in {"cpu_core": "performance", "cpu_atom": "efficiency"}.items() if machine.hybrid else ():
        files[f"sys/devices/{pmu}/cpus"] = format_cpus(
            union_cpus(core.cpus for core in machine.cores if core.type == kind)
        )
    return files


def _build_memory_files(machine):
    files = {}
    holders = [("sys/kernel/mm", "proc/meminfo", "", machine)]
    for node in machine.nodes:
        directory = f"sys/devices/system/node/node{node.id}"
        files |= {f"{directory}/cpulist": format_cpus(node.cpus), f"{directory}/cpumap": format_mask(node.cpus)}
        holders.append((directory, f"{directory}/meminfo", f"Node {node.id} ", node))
    for directory, meminfo, prefix, holder in holders:
        if holder.memory_bytes is not None:
            files[meminfo] = f"{prefix}MemTotal: {holder.memory_bytes // KIB:>14} kB"
        for size, count in holder.hugepages.items():
            for name in ("nr_hugepages", "free_hugepages"):
                files[f"{directory}/hugepages/hugepages-{size // KIB}kB/{name}"] = count
    return files


def _build_kernel_files(machine):
    release, features, lockdown = machine.kernel.release, machine.kernel.features, machine.kernel.lockdown
    files = {f"sys/module/kvm/parameters/{name}": 0 for name in machine.kvm.parameters or ()}
    if machine.kvm.pmu is not None:
        files["sys/module/kvm/parameters/enable_pmu"] = "Y" if machine.kvm.pmu else "N"
    if machine.kvm.state not in ("absent", "unknown"):
        files["dev/kvm"] = ""
    if release:
        files["proc/sys/kernel/osrelease"] = release
    if machine.kernel.preempt_rt is not None:
        files["proc/sys/kernel/version"] = f"#1 SMP PREEMPT_{'RT' if machine.kernel.preempt_rt else 'DYNAMIC'}"
    if features:
        lines = (f"CONFIG_{name}=y" if built else f"# CONFIG_{name} is not set" for name, built in features.items())
        files[f"boot/config-{release}"] = "\n".join(["CONFIG_X86=y", *lines])
    if lockdown:
        files["sys/kernel/security/lockdown"] = "none integrity confidentiality".replace(lockdown, f"[{lockdown}]")
    return files


@cache
def load_capture_facts():
    """Return the known facts of each real capture, by name. Empty if the captures are absent."""
    path = DATA / "hosts" / "truth.json"
    return json.loads(path.read_text()) if path.exists() else {}


@cache
def unpack_capture(name):
    """Unpack the capture `name` once per process, and return its root. Copy it before any change."""
    root = Path(tempfile.mkdtemp(prefix=f"rtpart-{name}-", dir=SCRATCH))
    atexit.register(subprocess.run, ["rm", "-rf", root])
    subprocess.run(["tar", "--no-same-owner", "-xzf", DATA / "hosts" / f"{name}.tar.gz", "-C", root], check=True)
    return root
