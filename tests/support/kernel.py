"""A model of a running host: files that reject the same writes as the kernel, and libvirt's test driver."""

import errno
import os
import re
import shutil
from contextlib import contextmanager, suppress

from partitioner.model.cpus import format_cpus, format_mask, parse_cpus, parse_mask
from partitioner.system.host import System
from partitioner.system.paths import GUEST_INITRD, GUEST_KERNEL
from partitioner.system.vms.hypervisor import connect_hypervisor, list_running_domains
from tests.support.machines import make_machine, write_tree
from tests.support.netdev import Ports
from tests.support.scratch import write_line

KTHREAD, PER_CPU = 0x00200000, 0x04000000
DEFAULT_MASK = "/proc/irq/default_smp_affinity"
WORKQUEUE_MASK = "/sys/devices/virtual/workqueue/cpumask"
WATCHDOG_CPUS = "/proc/sys/kernel/watchdog_cpumask"
LIBVIRTD_PID = 500
POOL = "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"
_DEFAULTS = {
    "/proc/sys/kernel/numa_balancing": 1,
    "/proc/sys/kernel/sched_rt_runtime_us": 950000,
    "/proc/sys/kernel/split_lock_mitigate": 1,
    "/proc/sys/kernel/timer_migration": 1,
    "/proc/sys/net/ipv4/ip_forward": 0,
    "/proc/sys/vm/compact_memory": "",
    "/proc/sys/vm/stat_interval": 1,
    "/sys/kernel/mm/ksm/run": 0,
    "/sys/module/kvm/parameters/halt_poll_ns": 50000,
    "/sys/module/kvm/parameters/min_timer_period_us": 200,
}


class Killed(BaseException):
    """The process was killed: none of its later operations has an effect."""


def raise_errno(number):
    raise OSError(number, os.strerror(number))


class ModelHost(System):
    """Further models add to `rules`, a list of (path pattern, handler of the match and text), and to `on_boot`."""

    def __init__(self, root, machine=None):
        super().__init__(root)
        self.machine = machine or make_machine(4)
        self.rules = [
            (r"/proc/irq/(\d+)/smp_affinity_list", self._write_irq),
            (f"{DEFAULT_MASK}|{WORKQUEUE_MASK}", self._write_mask),
            (r".*/nr_hugepages", self._write_pool),
            (r"/proc/sys/vm/compact_memory", self._compact_memory),
            (r"/sys/kernel/debug/sched/fair_server/.*", self._write_fair_server),
            (WATCHDOG_CPUS, self._write_cpu_list),
            (r"/proc/\d+/oom_score_adj", self._write_number),
            (r"/proc/sys/.*|/sys/module/.*|.*/ksm/run|.*/check_interval", self._write_number),
            (r".*/pm_qos_resume_latency_us", self._write_latency),
            (r"/sys/fs/cgroup(.*)/cgroup.threads", self._write_cgroup),
        ]
        self.ports = Ports(self)
        self.on_boot = [self.ports.create_ports]
        self.root_user, self.boots, self.log = True, 0, []
        self.free_pages, self.pages_after_compaction = 1 << 20, 0
        self.ignored, self.effects, self.fault = set(), [], None
        self.put_file("/libvirt.xml", "<node/>")
        for disk in ("/dev/sdb", "/dev/sdc"):
            self.put_file(disk, "a guest's disk")
        for path in (GUEST_KERNEL, GUEST_INITRD):
            self.put_file(path, "the built-in guest")
        self.boot_kernel()

    def put_file(self, path, content):
        write_line(self._prefix + path, content)

    def boot_kernel(self, arguments=()):
        for name in list_running_domains(self):
            connect_hypervisor(self).destroy_domain(name)
        for directory in ("/proc", "/sys", "/run"):
            shutil.rmtree(self.resolve_path(directory), ignore_errors=True)
        write_tree(self.machine, self.resolve_path("/"))
        self.resolve_path("/run/systemd/system").mkdir(parents=True, exist_ok=True)
        self.boots += 1
        self.managed, self.without_vector, self.log = set(), set(), []
        self.put_file("/proc/sys/kernel/random/boot_id", f"boot-{self.boots}")
        self.put_file("/proc/cmdline", " ".join(["root=/dev/sda1", *arguments]))
        values = {name: value for name, _, value in (argument.partition("=") for argument in arguments)}
        for name, file in (("isolcpus", "isolated"), ("nohz_full", "nohz_full")):
            cpus = parse_cpus(re.sub("[a-z_]+,", "", values.get(name, "")))
            self.put_file(f"/sys/devices/system/cpu/{file}", format_cpus(cpus))
        self.put_file(WATCHDOG_CPUS, format_cpus(self.machine.cpus - parse_cpus(values.get("nohz_full", ""))))
        for path, value in _DEFAULTS.items():
            self.put_file(path, value)
        for cpu in self.machine.cpus if self.machine.kernel.at_least(6, 12) else ():
            self.put_file(f"/sys/kernel/debug/sched/fair_server/cpu{cpu}/runtime", 50000000)
        for cpu in self.machine.cpus:
            self.put_file(f"/sys/devices/system/cpu/cpu{cpu}/power/pm_qos_resume_latency_us", 0)
        self.put_file(WORKQUEUE_MASK, format_mask(self.machine.cpus))
        self.put_file(DEFAULT_MASK, format_mask(self.machine.cpus))
        self.add_irq(1, "i8042")
        self.add_irq(131, "enp3s0-TxRx-2")
        self.add_thread(1, "systemd", self.machine.cpus)
        for hook in self.on_boot:
            hook()

    def add_irq(self, number, name, cpus=None, managed=False):
        cpus = cpus or parse_mask(self.read_text(DEFAULT_MASK))
        self.put_file(f"/sys/kernel/irq/{number}/actions", name)
        self._set_irq_affinity(number, cpus)
        if managed:
            self.managed.add(number)

    def add_thread(self, tid, name, cpus, pid=None, fifo=0, flags=0, last_cpu=None, cgroup="/"):
        pid = pid or tid
        fields = dict.fromkeys(range(3, 53), 0) | {3: "S", 9: flags, 22: tid, 40: fifo, 41: int(bool(fifo))}
        fields[39] = min(cpus) if last_cpu is None else last_cpu
        for directory in {f"/proc/{pid}/task/{tid}", *([f"/proc/{pid}"] if pid == tid else [])}:
            self.put_file(f"{directory}/stat", f"{tid} ({name}) {' '.join(map(str, fields.values()))}")
            self.put_file(f"{directory}/status", f"Name:\t{name}\nCpus_allowed_list:\t{format_cpus(cpus)}")
            self.put_file(f"{directory}/comm", name)
            self.put_file(f"{directory}/cgroup", f"0::{cgroup}")
        if cgroup != "/":
            self.resolve_path(f"/sys/fs/cgroup{cgroup}").mkdir(parents=True, exist_ok=True)

    def start_libvirtd(self):
        self.add_thread(LIBVIRTD_PID, "libvirtd", {min(self.machine.cpus)})
        self.put_file("/run/libvirtd.pid", LIBVIRTD_PID)
        self.put_file(f"/proc/{LIBVIRTD_PID}/oom_score_adj", 0)

    def start_vm(self, plan, name):
        """Model VM `name` after its start and a reconcile. Return QEMU's pid; vCPU n is thread pid + 1 + n."""
        vm, pid = plan.vms[name], 1000 * (1 + sorted(plan.vms).index(name))
        if connect_hypervisor(self).get_live_xml(name) is None:
            connect_hypervisor(self).start_domain(name)
        self.put_file(f"/run/libvirt/qemu/{name}.pid", pid)
        self.put_file(f"/run/libvirt/qemu/{name}.xml", "")
        self.add_thread(pid, "qemu-system-x86", plan.host.cpus, cgroup=f"/{name}/emulator")
        self.put_file(f"/proc/{pid}/oom_score_adj", -1000 if vm.role == "realtime" else 0)
        self.put_file(f"/proc/{pid}/status", f"HugetlbPages:\t{vm.memory_bytes // 1024 if vm.hugepage_bytes else 0} kB")
        for number, vcpu in enumerate(vm.vcpus):
            fifo, cgroup = vcpu.fifo_priority or 0, f"/{name}/vcpu{number}"
            self.add_thread(pid + 1 + number, f"CPU {number}/KVM", vcpu.cpus, pid, fifo, cgroup=cgroup)
        return pid

    def stop_vm(self, name):
        connect_hypervisor(self).destroy_domain(name)
        shutil.rmtree(self.resolve_path(f"/proc/{self.read_text(f'/run/libvirt/qemu/{name}.pid')}"))
        self.remove_file(f"/run/libvirt/qemu/{name}.pid")

    def start_unit(self, name):
        self.put_file(f"/run/systemd/units/invocation:{name}.service", "")

    def capture_state(self):
        """Return all the state that an apply may change."""
        directories = ("/proc", "/sys", "/run/systemd", "/etc")
        files = (
            os.path.join(top, n)
            for directory in directories
            for top, _, names in os.walk(self.resolve_path(directory))
            for n in names
        )
        paths = (file.removeprefix(self._prefix) for file in files)
        values = {
            path: self.read_text(path) for path in paths if not re.search("/stat$|effective|compact_memory", path)
        }
        return values | {name: connect_hypervisor(self).get_definition(name) for name in ("plc", "hmi")}

    @contextmanager
    def inject_failure(self, step, exception=None, lasting=None):
        """Make effect number `step` raise `exception`, or kill the process. Later `lasting` effects fail too."""
        self.effects = []
        self.fault = (step, exception or Killed(), lasting or (lambda _: exception is None))
        try:
            with suppress(Killed):
                yield
        finally:
            self.fault = None

    def record_effect(self, description):
        self.effects.append(description)
        if self.fault:
            step, exception, lasting = self.fault
            if len(self.effects) == step + 1 or (len(self.effects) > step and lasting(description)):
                raise exception

    # The methods of System.

    def write_attribute(self, path, text):
        if not self.exists(path) and not path.endswith("cgroup.threads"):
            raise_errno(errno.ENOENT)
        if text != "?":
            self.record_effect(f"write {path}")
        if path not in self.ignored:
            match, handler = next(
                (match, rule_handler) for rule, rule_handler in self.rules if (match := re.fullmatch(rule, path))
            )
            handler(match, text)

    def save_file(self, path, data, mode=0o644):
        self.record_effect(f"save {path}")
        file = self.resolve_path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_bytes(data)
        file.chmod(mode)

    def remove_file(self, path):
        if not path.startswith("/run/"):
            self.record_effect(f"remove {path}")
        super().remove_file(path)

    def is_root(self):
        return self.root_user

    def get_libvirt_uri(self):
        if self.fault and isinstance(self.fault[1], Killed) and len(self.effects) > self.fault[0]:
            raise Killed
        return f"test://{self.resolve_path('/libvirt.xml')}"

    def read_kernel_log(self):
        return self.log

    def open_netlink(self):
        return self.ports

    def run_command(self, *argv, timeout=60):
        if argv[0] == "ethtool":
            return self.ports.run_ethtool(*argv[1:])
        if argv[:2] == ("systemctl", "list-units"):
            return "\n".join(unit for unit in argv[2:] if self.exists(f"/run/systemd/units/invocation:{unit}"))
        self.record_effect(" ".join(argv))
        match argv:
            case ("systemctl", "start" | "restart", unit):
                self.put_file(f"/run/systemd/units/invocation:{unit}", "")
            case ("systemctl", "enable" | "disable" as verb, "--no-reload" | "--root=/", unit):
                self._set_unit_enabled(unit, verb == "enable")
            case ("systemctl", "daemon-reload"):
                pass
            case ("systemctl", "stop", unit):
                self.remove_file(f"/run/systemd/units/invocation:{unit}")
            case _:
                raise AssertionError(f"no model of {argv}")
        return ""

    def set_affinity(self, thread, cpus):
        self.record_effect(f"affinity {thread}")
        directory = self._find_thread_directory(thread)
        if "/vcpu" in self.read_text(f"{directory}/cgroup") and not self.read_text(f"{directory}/comm").startswith(
            "CPU "
        ):
            raise_errno(errno.EINVAL)
        if int(self.read_text(f"{directory}/stat").rpartition(")")[2].split()[6]) & PER_CPU:
            raise_errno(errno.EINVAL)
        if cpuset := self.read_text(f"/sys/fs/cgroup{self.read_text(f'{directory}/cgroup')[3:]}/cpuset.cpus.effective"):
            cpus = parse_cpus(cpuset) & frozenset(cpus) or raise_errno(errno.EINVAL)
        self._edit_thread(thread, "status", r"(?<=Cpus_allowed_list:\t).*", format_cpus(cpus))

    def set_fifo(self, thread, priority):
        self.record_effect(f"policy {thread}")
        self._edit_thread(thread, "stat", r"\d+ \d+(?=( \d+){11}$)", f"{priority or 0} {int(bool(priority))}")

    # The kernel's rules.

    def _set_unit_enabled(self, unit, enabled):
        link = f"/etc/systemd/system/multi-user.target.wants/{unit}"
        if not enabled:
            super().remove_file(link)
        elif self.exists(f"/etc/systemd/system/{re.sub('@[^.]*', '@', unit)}"):
            self.put_file(link, "")
        else:
            raise_errno(errno.ENOENT)

    def _find_thread_directory(self, thread):
        directories = (f"/proc/{pid}/task/{thread}" for pid in self.list_numbered("/proc"))
        return next(filter(self.exists, directories), None) or raise_errno(errno.ESRCH)

    def _edit_thread(self, thread, file, pattern, text):
        path = f"{self._find_thread_directory(thread)}/{file}"
        self.put_file(path, re.sub(pattern, text, self.read_text(path)))

    def _write_cgroup(self, match, text):
        self.put_file(f"{self._find_thread_directory(text)}/cgroup", f"0::{match[1]}")

    def _set_irq_affinity(self, number, cpus):
        self.put_file(f"/proc/irq/{number}/smp_affinity_list", format_cpus(cpus))
        self.put_file(f"/proc/irq/{number}/effective_affinity_list", max(cpus))

    def _write_irq(self, match, text):
        if int(match[1]) in self.managed:
            raise_errno(errno.EPERM if self.machine.kernel.at_least(6, 12) else errno.EIO)
        if not re.fullmatch("[0-9,-]+", text) or not parse_cpus(text) & self.machine.cpus:
            raise_errno(errno.EINVAL)
        if int(match[1]) in self.without_vector:
            raise_errno(errno.ENOSPC)
        self._set_irq_affinity(match[1], parse_cpus(text))

    def _write_cpu_list(self, match, text):
        self.put_file(match[0], format_cpus(parse_cpus(text)))

    def _write_mask(self, match, text):
        if not re.fullmatch("[0-9a-f]{1,8}(,[0-9a-f]{8})*", text) or not parse_mask(text) & self.machine.cpus:
            raise_errno(errno.EINVAL)
        self.put_file(match[0], text)

    def _write_pool(self, match, text):
        self.put_file(match[0], min(int(text), max(self.free_pages, self.read_int(match[0]))))

    def _compact_memory(self, match, text):
        self.free_pages = max(self.free_pages, self.pages_after_compaction)

    def _write_fair_server(self, match, text):
        if int(text) < self.read_int(match[0]) and self.read_text("/proc/sys/kernel/sched_rt_runtime_us") != "-1":
            raise_errno(errno.EBUSY)
        self._write_number(match, text)

    def _write_latency(self, match, text):
        if text != "n/a" and not (text.isdecimal() and int(text) < 2**31 - 1):
            raise_errno(errno.EINVAL)
        self.put_file(match[0], text)

    def _write_number(self, match, text):
        if not re.fullmatch(r"-?\d+", text):
            raise_errno(errno.EINVAL)
        self.put_file(match[0], text)
