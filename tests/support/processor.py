"""Models of the msr driver, resctrl and the frequency drivers, which reject the same writes as the kernel."""

import errno
import re
import shutil

from partitioner.enforce.apply import apply_plan
from partitioner.machine.cpufreq import get_policy_directory
from partitioner.machine.resctrl import RESCTRL, get_schemata_radix, parse_schemata
from partitioner.machine.tcc import find_tcc_model
from partitioner.model.cpus import format_cpus, parse_cpus
from tests.support.cpu_models import add_cpu_features, build_resctrl_files, format_schemata
from tests.support.hosts import boot_for_spec
from tests.support.kernel import KTHREAD, PER_CPU, ModelHost, raise_errno
from tests.support.machines import make_machine

PQR, L3_MASK, L2_MASK, GPU_MASK, UNCORE_LIMIT, THERM_STATUS = 0xC8F, 0xC90, 0xD10, 0x18B0, 0x620, 0x19C
HWP_REQUEST, SMI_COUNT = 0x774, 0x34
EPP = {"performance": 0, "balance_performance": 128, "balance_power": 192, "power": 255}
METEOR_LAKE_EPP = {"performance": 16, "balance_performance": 64, "balance_power": 179, "power": 255}
_FIRMWARE_EPP = 128
_P_CORE_KHZ = 78741


def make_tcc_machine(name="i7-1370PE", cores=4, modules=0, machine=None, **features):
    """Return a machine whose CPU model does not enumerate its L3 allocation."""
    return add_cpu_features(
        machine or make_machine(cores, modules=modules), brand=f"13th Gen Intel(R) Core(TM) {name}", **features
    )


def make_tuned_host(root, spec, machine, **options):
    """Return a host with `spec` applied, and the plan."""
    host = boot_for_spec(ProcessorHost(root / "host", machine, **options), spec)
    return host, apply_plan(host, spec, "spec.toml").generation.plan


def add_runnable_kworker(host, cpu):
    """Add thread 70, which waits for `cpu` and never runs."""
    host.add_thread(70, f"kworker/{cpu}:0", {cpu}, flags=KTHREAD | PER_CPU)
    host.put_file("/proc/70/task/70/stat", host.read_text("/proc/70/task/70/stat").replace(") S", ") R"))


def _is_contiguous(mask):
    return mask and not mask & (mask + (mask & -mask))


class ProcessorHost(ModelHost):
    """`read_only_registers` ignore writes, and `absent_registers` fault.

    `interrupted` lists the CPU of each register access, through sysfs too.
    """

    def __init__(self, root, machine, mounted=True):
        self.mounted, self.read_only_registers, self.interrupted = mounted, set(), []
        self.absent_registers = set()
        is_meteor_lake = machine.processor.model in (0xAA, 0xC6)
        self.epp_values = METEOR_LAKE_EPP if is_meteor_lake else EPP
        super().__init__(root, machine)
        self.rules += [
            (f"({RESCTRL}.*)/schemata", self._write_schemata),
            (f"{RESCTRL}/(.+)/cpus_list", self._write_cpus),
            (r".*/cpu(\d+)/cpufreq/scaling_governor", self._write_governor),
            (r".*/cpu(\d+)/cpufreq/energy_performance_preference", self._write_epp),
            (r".*/cpu(\d+)/cpufreq/scaling_(min|max)_freq", self._write_limit),
            (r".*/intel_uncore_frequency/.*/(min|max)_freq_khz", self._write_uncore),
            (r"(.*/gt)_(min|max|boost)_freq_mhz", self._write_i915),
            (r"(.*/freq0)/(min|max)_freq", self._write_xe),
        ]

    def boot_kernel(self, arguments=()):
        self.msrs, self.requests, self.pending, self.saved_epp, self.ceiling = {}, {}, {}, {}, {}
        self.classes = (
            {name: n for n, name in enumerate(self.machine.resctrl.groups, 1)} if self.machine.resctrl else {}
        )
        super().boot_kernel(arguments)
        if self.machine.resctrl and not self.mounted:
            self._unmount_resctrl()

    def capture_state(self):
        self._apply_pending_limits()
        changed = {key: value for key, value in self.msrs.items() if value != self._reset_value(*key)}
        return super().capture_state() | changed

    def run_command(self, *argv, timeout=60):
        if argv[0] not in ("modprobe", "mount", "umount"):
            return super().run_command(*argv, timeout=timeout)
        self.record_effect(" ".join(argv))
        if argv == ("modprobe", "msr"):
            self.put_file("/sys/class/msr/msr0", "")
        elif argv == ("modprobe", "-r", "msr"):
            shutil.rmtree(self.resolve_path("/sys/class/msr"))
        elif argv == ("umount", RESCTRL):
            self._unmount_resctrl()
        elif argv != ("mount", "-t", "resctrl", "resctrl", RESCTRL) or not self.machine.resctrl:
            raise_errno(errno.ENODEV)
        elif self.exists(f"{RESCTRL}/info"):
            raise_errno(errno.EBUSY)
        else:
            for path, text in build_resctrl_files(self.machine).items():
                self.put_file(f"/{path}", text)
        return ""

    # Registers.

    def peek_msr(self, cpu, register):
        """Return the value of `register` without using the driver or interrupting `cpu`."""
        key = self._locate_register(cpu, register)
        return self.msrs.get(key, self._reset_value(*key))

    def set_msr(self, cpu, register, value):
        self.msrs[self._locate_register(cpu, register)] = value

    def get_l3_mask(self, cpu):
        """Return the effective L3 mask of `cpu`, if it is set through MSRs."""
        return self.peek_msr(cpu, L3_MASK + (self.peek_msr(cpu, PQR) >> 32))

    def read_msr(self, cpu, register):
        self._access_register(cpu, register)
        if register == HWP_REQUEST:
            low, high, epp = self.get_hwp_request(cpu)
            return epp << 24 | high << 8 | low
        group = next((name for name, number in self.classes.items() if register == L3_MASK + number), None)
        if group and "L3" in self.read_schemata(group) and register not in self.read_only_registers:
            return self.read_schemata(group)["L3"][min(self.read_schemata(group)["L3"])]
        return self.peek_msr(cpu, register)

    def write_msr(self, cpu, register, value):
        self._access_register(cpu, register)
        self.record_effect(f"wrmsr {register:#x}")
        if self.machine.kernel.lockdown not in (None, "none"):
            raise_errno(errno.EPERM)
        if register in self.read_only_registers:
            return
        full = self._reset_value(*self._locate_register(cpu, register))
        if register == PQR and (value >> 32 >= self._count_classes() or value & 0xFFFFFC00):
            raise_errno(errno.EIO)
        if register >= L3_MASK and (value & ~full or not _is_contiguous(value)):
            raise_errno(errno.EIO)
        self.set_msr(cpu, register, value)

    def _count_classes(self):
        cpu_model = find_tcc_model(self.machine.processor)
        return cpu_model.classes if cpu_model else 4

    def _access_register(self, cpu, register):
        if not self.exists("/sys/class/msr"):
            raise_errno(errno.ENOENT)
        masks = (range(first, first + self._count_classes()) for first in (L3_MASK, L2_MASK))
        if register in self.absent_registers or register not in (
            PQR,
            UNCORE_LIMIT,
            THERM_STATUS,
            HWP_REQUEST,
            SMI_COUNT,
            *range(GPU_MASK, GPU_MASK + 4),
            *next(masks),
            *next(masks),
        ):
            raise_errno(errno.EIO)
        self.interrupted.append(cpu)

    def _locate_register(self, cpu, register):
        if register in (PQR, THERM_STATUS):
            return cpu, register
        groups = self.machine.l2_groups if L2_MASK <= register < GPU_MASK else self.machine.l3_groups
        return min(next(group for group in groups if cpu in group)), register

    def _reset_value(self, cpu, register):
        if register < L3_MASK:
            return 0x0428 if register == UNCORE_LIMIT else 0
        level, cpu_model = 2 if L2_MASK <= register < GPU_MASK else 3, find_tcc_model(self.machine.processor)
        ways = next(cache.ways for cache in self.machine.caches if cache.level == level and cpu in cache.cpus)
        return (1 << (cpu_model.mask_bits if cpu_model and level == 3 else ways)) - 1

    # resctrl.

    def read_schemata(self, group=""):
        return parse_schemata(self.read_text(f"{RESCTRL}/{group}/schemata"))

    def make_directory(self, path):
        self.record_effect(f"mkdir {path}")
        if self.exists(path) or not self.exists(f"{RESCTRL}/info"):
            raise_errno(errno.EEXIST if self.exists(path) else errno.EPERM)
        if not (free := set(range(1, self.machine.resctrl.classes)) - set(self.classes.values())):
            self._reject_command("Out of CLOSIDs", errno.ENOSPC)
        self.classes[path.rpartition("/")[2]] = min(free)
        files = {
            "schemata": format_schemata(self.machine.resctrl.default),
            "cpus_list": "",
            "tasks": "",
            "mode": "shareable",
        }
        for name, text in files.items():
            self.put_file(f"{path}/{name}", text)

    def remove_directory(self, path):
        self.record_effect(f"rmdir {path}")
        name = path.rpartition("/")[2]
        self._move_cpus(parse_cpus(self.read_text(f"{path}/cpus_list")), "")
        shutil.rmtree(self.resolve_path(path))
        del self.classes[name]

    def _unmount_resctrl(self):
        self._move_cpus(self.machine.cpus, "")
        self.classes = {}
        shutil.rmtree(self.resolve_path(RESCTRL))
        self.resolve_path(RESCTRL).mkdir()

    def _reject_command(self, reason, number=errno.EINVAL):
        self.put_file(f"{RESCTRL}/info/last_cmd_status", reason)
        raise_errno(number)

    def _write_schemata(self, match, text):
        schemata = parse_schemata(self.read_text(match[0]))
        for line in text.split("\n"):
            name, _, domains = (cpu_model.strip() for cpu_model in line.partition(":"))
            if name not in schemata or not re.fullmatch(r"\d+=[0-9a-f]+(;\d+=[0-9a-f]+)*", domains):
                self._reject_command(f"Unknown or unsupported resource name '{name}'")
            pairs = [
                (int(n), int(value, get_schemata_radix(name)))
                for n, value in (pair.split("=") for pair in domains.split(";"))
            ]
            if len(dict(pairs)) < len(pairs) or dict(pairs).keys() - schemata[name].keys():
                self._reject_command("Duplicate or unknown domain")
            schemata[name] |= {domain: self._validate_schemata_value(name, value) for domain, value in pairs}
        self.put_file(match[0], format_schemata(schemata))

    def _validate_schemata_value(self, name, value):
        if name == "MB":
            if not 10 <= value <= 100:
                self._reject_command(f"MB value {value} out of range [10,100]")
            return -(-value // 10) * 10
        geometry = self.machine.resctrl.caches[name]
        if not value or value >> geometry.bits:
            self._reject_command("Mask out of range")
        if not _is_contiguous(value) or value.bit_count() < geometry.min_bits:
            self._reject_command(f"The mask {value:x} has non-consecutive 1-bits, or too few")
        return value

    def _write_cpus(self, match, text):
        if not parse_cpus(text) <= self.machine.cpus:
            self._reject_command("Can only assign online CPUs")
        self._move_cpus(parse_cpus(self.read_text(match[0])), "")
        self._move_cpus(parse_cpus(text), match[1])

    def _move_cpus(self, cpus, group):
        for name in ("", *self.classes):
            path = f"{RESCTRL}/{name}/cpus_list"
            had = parse_cpus(self.read_text(path))
            self.put_file(path, format_cpus(had | cpus if name == group else had - cpus))
        for cpu in cpus:
            self.set_msr(cpu, PQR, self.classes.get(group, 0) << 32)

    # Frequencies.

    def read_policy_file(self, cpu, name):
        self._apply_pending_limits()
        return self.read_text(f"{get_policy_directory(cpu)}/{name}")

    def get_hwp_request(self, cpu):
        """Return the minimum, the maximum and the EPP that intel_pstate writes to MSR 0x774."""
        fast = any(cpu in core.cpus and core.type == "performance" for core in self.machine.cores)
        limits = (int(self.read_policy_file(cpu, f"scaling_{end}_freq")) // 100_000 * 100_000 for end in ("min", "max"))
        low, high = (-(-khz // (_P_CORE_KHZ if fast else 100_000)) for khz in limits)
        epp = self.read_policy_file(cpu, "energy_performance_preference")
        names = self.epp_values | {"default": 0}
        return high if self._is_epp_forced(cpu) else low, high, names[epp] if epp in names else int(epp)

    def get_cppc_limits(self, cpu):
        """Return the minimum and maximum in kHz that `amd_pstate_epp_update_limit` requests."""
        low, high = (int(self.read_policy_file(cpu, f"scaling_{end}_freq")) for end in ("min", "max"))
        return min(self._get_scaling(cpu).base_khz, high) if self._is_epp_forced(cpu) else low, high

    def clamp_frequency(self, cpu, khz):
        """Cap `cpu` at `khz` like a thermal driver. None removes the cap."""
        self.ceiling[cpu] = khz
        self._update_limits(cpu)
        self._apply_pending_limits()

    def read_bytes(self, path, limit=-1):
        if match := re.search(r"/cpu(\d+)/.*/(energy_performance_preference|base_frequency|nominal_freq)$", path):
            self.interrupted.append(int(match[1]))
        if match := re.search(r"/package_(\d+)_die_00/(min|max)_freq_khz$", path):
            self.interrupted.append(min(min(core.cpus) for core in self.machine.cores if core.package == int(match[1])))
        return super().read_bytes(path, limit)

    def read_text(self, path):
        text = super().read_text(path)
        # A new limit is visible only from the second read, since the kernel applies it asynchronously.
        if path in self.pending:
            self.put_file(path, self.pending.pop(path))
        return text

    def _apply_pending_limits(self):
        while self.pending:
            self.put_file(*self.pending.popitem())

    def _get_scaling(self, cpu):
        return next(scaling for scaling in self.machine.frequencies.scaling if int(cpu) in scaling.cpus)

    def _is_epp_forced(self, cpu):
        active = self._get_scaling(cpu).driver in ("intel_pstate", "amd-pstate-epp")
        return active and self.read_text(f"{get_policy_directory(cpu)}/scaling_governor") == "performance"

    def _write_governor(self, match, text):
        cpu, epp = match[1], f"{get_policy_directory(match[1])}/energy_performance_preference"
        if text not in self._get_scaling(cpu).governors:
            raise_errno(errno.EINVAL)
        forced = self._is_epp_forced(cpu)
        self.put_file(match[0], text)
        if self._is_epp_forced(cpu) and not forced:
            self.saved_epp[cpu] = self.read_text(epp)
            self.put_file(epp, self._format_epp(0))
        elif forced and not self._is_epp_forced(cpu):
            self.put_file(epp, self.saved_epp.pop(cpu, "performance"))

    def _write_epp(self, match, text):
        numbers = self._get_scaling(match[1]).driver.startswith("intel")
        names = self.epp_values | {"default": _FIRMWARE_EPP}
        if text not in names and not (numbers and text.isdecimal() and int(text) < 256):
            raise_errno(errno.EINVAL)
        value = names[text] if text in names else int(text)
        if value and self._is_epp_forced(match[1]):
            raise_errno(errno.EBUSY)
        self.put_file(match[0], self._format_epp(value))

    def _format_epp(self, value):
        """As `show_energy_performance_preference` does, which prints an unnamed 0 as `default`."""
        return next((name for name, named in self.epp_values.items() if named == value), value or "default")

    def _write_limit(self, match, text):
        if not text.isdecimal():
            raise_errno(errno.EINVAL)
        self.requests[int(match[1]), match[2]] = int(text)
        self._update_limits(int(match[1]))

    def _update_limits(self, cpu):
        scaling = self._get_scaling(cpu)
        high = min(self.requests.get((cpu, "max"), 2**31), self.ceiling.get(cpu) or 2**31, scaling.highest_khz)
        high = max(high, scaling.lowest_khz)
        low = min(max(self.requests.get((cpu, "min"), 0), scaling.lowest_khz), high)
        if steps := scaling.steps_khz:
            high = max(step for step in steps if step <= high)
            low = min(high, *(step for step in steps if step >= low))
        for end, khz in (("min", low), ("max", high)):
            self.pending[f"{get_policy_directory(cpu)}/scaling_{end}_freq"] = khz

    def _write_uncore(self, match, text):
        if not 0 < int(text) // 100_000 <= 127:
            raise_errno(errno.EINVAL)
        self.put_file(match[0], int(text) // 100_000 * 100_000)

    def _write_i915(self, match, text):
        now = {name: self.read_int(f"{match[1]}_{name}_freq_mhz") for name in ("RPn", "min", "max", "RP0")}
        now[match[2]] = int(text)
        if not now["RPn"] <= now["min"] <= now["max"] <= now["RP0"] or not now["RPn"] <= int(text) <= now["RP0"]:
            raise_errno(errno.EINVAL)
        self.put_file(match[0], text)

    def _write_xe(self, match, text):
        if not self.read_int(f"{match[1]}/rpn_freq") <= int(text) <= self.read_int(f"{match[1]}/rp0_freq"):
            raise_errno(errno.EINVAL)
        self.put_file(match[0], text)
