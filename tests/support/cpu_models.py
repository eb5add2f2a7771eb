"""Caches, CPU frequencies and resctrl for machines built in code, and their files."""

from msgspec.structs import replace

from partitioner.machine.cpufreq import UNCORE
from partitioner.machine.facts import Allocation, Bandwidth, Board, Cache, Frequencies, Resctrl, Scaling, Span
from partitioner.machine.resctrl import get_schemata_radix, map_domain_ids
from partitioner.model.cpus import format_cpus, union_cpus
from partitioner.model.units import KIB, MIB

CPU, RESCTRL, CARD = "sys/devices/system/cpu", "sys/fs/resctrl", "sys/class/drm/card1"
ACTIVE = ("performance", "powersave")
GENERIC = ("performance", "powersave", "schedutil")
IDLE = {"C1E": 2, "C6": 170, "C8": 200, "C10": 230}
EXAMPLE_PARTS = {
    "atom-x7425e": {
        "l3": (6 * MIB, 12),
        "resources": {"L2": Allocation(16)},
        "mhz": (800, 1500, 3400),
        "gpu": (300, 1000),
        "flags": {"cat_l2", "rdt_a"},
    },
    "core-i7-13800hre": {
        "l2": (1280 * KIB, 10),
        "mhz": (400, 2500, 5000),
        "slow_mhz": (400, 1800, 4000),
        "uncore": (400, 4000),
        "gpu": (100, 1400),
    },
    "xeon-2s": {
        "l3": (38400 * KIB, 15),
        "resources": {"L2": Allocation(16), "L3": Allocation(15, 1, 0x6000)},
        "bandwidth": True,
        "mhz": (800, 2500, 4100),
        "uncore": (800, 2500),
        "idle": {"C1": 1, "C1E": 2, "C6": 290},
    },
}


def add_cpu_features(
    machine,
    l2=(2 * MIB, 16),
    l3=(24 * MIB, 12),
    resources=None,
    bandwidth=False,
    classes=8,
    groups=None,
    driver="intel_pstate",
    mhz=(400, 1900, 4800),
    slow_mhz=(400, 1200, 3700),
    steps=(),
    turbo=True,
    uncore=None,
    gpu=None,
    idle=IDLE,
    flags=(),
    brand=None,
):
    """Caches are (size, ways); `mhz` is lowest, base and highest; an E-core module has an L2 of 16 ways."""
    slow = union_cpus(core.cpus for core in machine.cores if core.type == "efficiency")
    # Ids of L2 caches have gaps, as they follow APIC ids.
    caches = [
        Cache(2, cpus, 2 * n, *((2 * MIB, 16) if cpus & slow else l2)) for n, cpus in enumerate(machine.l2_groups)
    ]
    caches += [Cache(3, cpus, n, *l3) for n, cpus in enumerate(machine.l3_groups)]
    default = {
        name: dict.fromkeys(map_domain_ids(caches, int(name[1])), (1 << geometry.bits) - 1)
        for name, geometry in (resources or {}).items()
    } | ({"MB": dict.fromkeys(map_domain_ids(caches, 3), 100)} if bandwidth else {})
    resctrl = Resctrl(
        mounted=True,
        caches=resources or {},
        bandwidth=Bandwidth() if bandwidth else None,
        classes=classes,
        default=default,
        groups=groups or {},
    )
    active = driver in ("intel_pstate", "amd-pstate-epp")
    scaling = [
        Scaling(
            cpus=cpus,
            driver=driver,
            lowest_khz=lowest * 1000,
            base_khz=base * 1000,
            highest_khz=highest * 1000,
            steps_khz=tuple(step * 1000 for step in steps),
            governors=ACTIVE if active else GENERIC,
            epp=active or driver == "intel_cpufreq",
        )
        for cpus, (lowest, base, highest) in ((machine.cpus - slow, mhz), (slow, slow_mhz))
        if cpus
    ]
    packages = sorted({core.package for core in machine.cores}) if uncore else ()
    frequencies = Frequencies(
        scaling=tuple(scaling),
        turbo=turbo,
        uncores={f"package_{n:02}_die_00": Span(*(end * 1000 for end in uncore)) for n in packages},
        gpu=gpu and Span(*(end * 1000 for end in gpu)),
    )
    processor = machine.processor
    return replace(
        machine,
        processor=replace(processor, brand=brand or processor.brand, flags=processor.flags | {"est", "hwp", *flags}),
        caches=tuple(caches),
        resctrl=resctrl if default else None,
        frequencies=frequencies,
        board=Board(idle_states=idle),
    )


def format_schemata(schemata):
    formatters = {16: "{:x}".format, 10: str}
    lines = (
        f"{name:>6}:"
        + ";".join(f"{domain}={formatters[get_schemata_radix(name)](value)}" for domain, value in domains.items())
        for name, domains in schemata.items()
    )
    return "\n".join(lines)


def build_resctrl_files(machine):
    resctrl = machine.resctrl
    files = {"info/last_cmd_status": "ok", "schemata": format_schemata(resctrl.default), "mode": "shareable"}
    for name, geometry in resctrl.caches.items():
        files[f"info/{name}/cbm_mask"] = f"{(1 << geometry.bits) - 1:x}"
        files[f"info/{name}/min_cbm_bits"] = geometry.min_bits
        files[f"info/{name}/shareable_bits"] = f"{geometry.shareable:x}"
    files |= {f"info/{name}/num_closids": resctrl.classes for name in resctrl.default}
    for name, group in resctrl.groups.items():
        files[f"{name}/schemata"], files[f"{name}/mode"] = format_schemata(group.schemata), "shareable"
        files[f"{name}/cpus_list"], files[f"{name}/tasks"] = format_cpus(group.cpus), 4242 if group.in_use else ""
    files["cpus_list"] = format_cpus(machine.cpus - union_cpus(group.cpus for group in resctrl.groups.values()))
    return {f"{RESCTRL}/{path}": text for path, text in files.items()}


def build_tuning_files(machine):
    files = build_resctrl_files(machine) if machine.resctrl and machine.resctrl.mounted else {}
    for cache in machine.caches:
        for cpu in cache.cpus:
            values = {"id": cache.id, "size": f"{cache.size_bytes // KIB}K", "ways_of_associativity": cache.ways}
            files |= {f"{CPU}/cpu{cpu}/cache/index{cache.level}/{name}": value for name, value in values.items()}
    for scaling in machine.frequencies.scaling:
        for cpu in scaling.cpus:
            files |= {f"{CPU}/cpu{cpu}/{name}": value for name, value in _build_policy_files(scaling, cpu).items()}
        files[f"{CPU}/cpufreq/boost"] = int(machine.frequencies.turbo)
    for number, (name, latency) in enumerate((machine.board.idle_states or {}).items(), start=1):
        directory = f"{CPU}/cpu{min(machine.cpus)}/cpuidle/state{number}"
        files |= {f"{directory}/name": name, f"{directory}/latency": latency}
    for name, span in machine.frequencies.uncores.items():
        for end, khz in (("min", span.lowest_khz), ("max", span.highest_khz)):
            files |= {f"{UNCORE[1:]}/{name}/{prefix}{end}_freq_khz": khz for prefix in ("", "initial_")}
    if span := machine.frequencies.gpu:
        low, high = span.lowest_khz // 1000, span.highest_khz // 1000
        ends = {"RPn": low, "min": low, "RP0": high, "max": high, "boost": high}
        files |= {f"{CARD}/gt_{name}_freq_mhz": value for name, value in ends.items()}
    return files


def build_tuning_links(machine):
    return {f"{CARD}/device": "../../../devices/pci0000:00/0000:00:02.0"} if machine.frequencies.gpu else {}


def _build_policy_files(scaling, cpu):
    values = {
        "scaling_driver": scaling.driver,
        "scaling_available_governors": " ".join(scaling.governors),
        "scaling_governor": scaling.governors[-1],
        "cpuinfo_min_freq": scaling.lowest_khz,
        "scaling_min_freq": scaling.lowest_khz,
        "cpuinfo_max_freq": scaling.highest_khz,
        "scaling_max_freq": scaling.highest_khz,
    }
    files = {}
    if scaling.epp:
        values["energy_performance_preference"] = "balance_performance"
    if scaling.steps_khz:
        values["scaling_available_frequencies"] = " ".join(map(str, reversed(scaling.steps_khz)))
    elif scaling.driver.startswith("intel"):
        values["base_frequency"] = scaling.base_khz
        files["thermal_throttle/core_throttle_count"] = 0
    else:
        files["acpi_cppc/nominal_freq"] = scaling.base_khz // 1000
    return files | {f"cpufreq/{name}": value for name, value in values.items()}
