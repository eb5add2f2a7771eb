"""A model of a host's clocks, of linuxptp under systemd, and of the PCIe path to its port."""

import errno
import os
import re
import struct
import time

from partitioner.enforce.apply import apply_plan
from partitioner.model.units import SECOND
from partitioner.resources.ptp.plan.host import SLEW_ONLY
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.ports import make_port_arguments, make_port_machine
from tests.support.specs import make_spec

PTP4L, PHC2SYS = "rtpart-ptp4l-field.service", "rtpart-phc2sys-field.service"
LOCKED = {
    "portState": "SLAVE",
    "peerMeanPathDelay": 310,
    "asCapable": 1,
    "master_offset": -12,
    "gmIdentity": "020000.fffe.000001",
    "currentUtcOffset": 37,
    "ptpTimescale": 1,
}


def make_pci_config(ptm, port_type=4):
    """Return a PCI configuration space whose second extended capability is PTM, unless `ptm` is None."""
    config = bytearray(4096)
    config[0x34], config[0x40], config[0x42] = 0x40, 0x10, port_type << 4
    struct.pack_into("<I", config, 0x100, 0x0001 | (0 if ptm is None else 0x1F0 << 20))
    if ptm is not None:
        struct.pack_into("<III", config, 0x1F0, 0x1001F, 1, ptm)
    return bytes(config)


class TimedHost(ModelHost):
    """A daemon that may step the clock sets `error_ns` to zero when it starts; one that only slews leaves it."""

    def __init__(self, root, on=None):
        self.tai, self.error_ns, self.wall, self.port_behind_ns = 0, 0, 0, 40
        self.fields, self.unanswered, self.cross_failures = dict(LOCKED), 0, []
        self.starts, self.sync_age_ns = [], 0
        super().__init__(root, on or make_port_machine())
        self.put_file("/usr/sbin/ptp4l", "")

    def open_clocks(self):
        return self

    def read_tai_offset(self):
        return self.tai

    def set_tai_offset(self, seconds):
        self.record_effect("tai")
        self.tai = seconds

    def read_realtime_offset(self):
        return self.wall

    def compare_clock(self, device):
        assert device == "/dev/ptp0"
        return self.port_behind_ns + (self.tai - 37) * SECOND, 500

    def read_clock(self, device):
        """Return the monotonic time plus `wall`, the sum of all steps, for any `device`."""
        return time.monotonic_ns() + self.wall

    def step_clock(self, device, offset_ns):
        assert device == "/dev/ptp0"
        self.port_behind_ns -= offset_ns

    def reset_port_clock(self):
        """As igb_ptp_reset, which writes CLOCK_REALTIME into the port's clock."""
        self.port_behind_ns = 37 * SECOND

    def read_cross_timestamp(self, device):
        if self.cross_failures and (number := self.cross_failures.pop()):
            raise OSError(number, os.strerror(number))

    def lose_ptm(self):
        self.cross_failures = [errno.EOPNOTSUPP] * 1000

    def command_line(self, unit):
        return self.read_text(
            f"/proc/{self.read_text(f'/sys/fs/cgroup/system.slice/{unit}/cgroup.procs')}/cmdline"
        ).split("\0")

    def run_command(self, *argv, timeout=60):
        if argv[0] == "pmc":
            self.unanswered -= 1
            fields = {"ingress_time": self._get_ingress_time()} | self.fields
            fields |= {"master_offset": self.error_ns} if self.error_ns else {}
            return "" if self.unanswered >= 0 else "".join(f"\t\t{key:<24}{value}\n" for key, value in fields.items())
        if argv[0] != "systemctl" or not (units := [unit for unit in argv[2:] if unit in (PTP4L, PHC2SYS)]):
            return super().run_command(*argv, timeout=timeout)
        for unit in units:
            super().run_command(*argv[:2], unit)
            (self._start if argv[1] == "restart" else self._stop)(unit)
        return ""

    def _get_ingress_time(self):
        """ptp4l keeps the timestamp of the last Sync message, on the clock that took it."""
        is_hardware = "time_stamping hardware" in (self.read_text("/etc/linuxptp/rtpart-field.conf") or "")
        return time.time_ns() - self.sync_age_ns + (37 * SECOND - self.port_behind_ns if is_hardware else 0)

    def _start(self, unit):
        text, pid = self.read_text(f"/etc/systemd/system/{unit}"), 70 + (unit == PTP4L)
        step = re.search("STEP=(.*)", self.read_text(SLEW_ONLY) or text)[1]
        self.put_file(f"/sys/fs/cgroup/system.slice/{unit}/cgroup.procs", pid)
        self.put_file(
            f"/proc/{pid}/cmdline", re.search("ExecStart=(.*)", text)[1].replace("${STEP}", step).replace(" ", "\0")
        )
        self.put_file("/run/rtpart-ptp4l-field", "")
        self.starts.append((unit, float(step) > 0))
        if float(step) and self.fields["portState"] == "SLAVE":
            self.wall, self.error_ns = self.wall - self.error_ns, 0

    def _stop(self, unit):
        self.remove_file(f"/proc/{self.read_text(f'/sys/fs/cgroup/system.slice/{unit}/cgroup.procs')}/cmdline")
        self.remove_file(f"/sys/fs/cgroup/system.slice/{unit}/cgroup.procs")


def make_timed_host(root, on=None, top=None, nic=None, **ptp):
    """Return a host that is booted for a spec with `ptp`, and that spec."""
    loaded_spec = make_spec(**make_port_arguments(ptp={"lock_timeout": "1ms"} | ptp, **nic or {}), **top or {})
    host = boot_for_spec(TimedHost(root / "host", on), loaded_spec)
    host.put_file("/run/systemd/system/.keep", "")
    return host, loaded_spec


def make_synchronised_host(root, on=None, nic=None, **ptp):
    """Return a host on which a spec with `ptp` is applied, and its plan."""
    host, loaded_spec = make_timed_host(root, on, nic=nic, **ptp)
    return host, apply_plan(host, loaded_spec, "spec.toml").generation.plan
