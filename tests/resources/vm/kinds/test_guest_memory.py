"""The hugetlbfs mount, and the guest's address width beside a passed-through device."""

import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.model.xml import parse_domain
from partitioner.resources.common.domains import get_domain_xml
from partitioner.system.vms.hypervisor import Hypervisor
from tests.support.domains import write_template
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, make_best_effort_vm, make_spec

MOUNTS = "/proc/self/mounts"
SYSTEMD_MOUNT = "hugetlbfs /dev/hugepages hugetlbfs rw,nosuid,pagesize={}M 0 0"
FUNCTION = "<hostdev mode='subsystem' type='pci'><source><address bus='0x20' function='4'/></source></hostdev>"


class MountingHost(ModelHost):
    """Its libvirt knows the mounts that existed when libvirtd started."""

    def __init__(self, root, default_page_mib):
        super().__init__(root)
        self.put_file(MOUNTS, SYSTEMD_MOUNT.format(default_page_mib))
        self.start_unit("libvirtd")
        self.known_mounts, self.restart_count = self.read_text(MOUNTS), 0

    def run_command(self, *argv, timeout=60):
        match argv:
            case ("mount", "-t", "hugetlbfs", "-o", options, _, path):
                page_mib = int(options.rpartition("=")[2]) >> 20
                self.put_file(
                    MOUNTS, f"{self.read_text(MOUNTS)}\nhugetlbfs {path} hugetlbfs rw,pagesize={page_mib}M 0 0"
                )
            case ("umount", "--lazy", path):
                self.put_file(
                    MOUNTS, "\n".join(line for line in self.read_text(MOUNTS).splitlines() if path not in line)
                )
            case ("systemctl", "restart", "libvirtd.service"):
                self.known_mounts, self.restart_count = self.read_text(MOUNTS), self.restart_count + 1
            case ("systemctl", "try-reload-or-restart", "libvirtd.service"):
                pass
            case _:
                return super().run_command(*argv, timeout=timeout)
        return ""


def apply_huge_pages(tmp_path, monkeypatch, default_page_mib):
    host = MountingHost(tmp_path, default_page_mib)
    monkeypatch.setattr(Hypervisor, "has_hugetlbfs", lambda _, size: f"pagesize={size >> 20}M" in host.known_mounts)
    apply_plan(host, make_spec({"hmi": make_best_effort_vm(hugepages="2MiB")}), "spec.toml")
    return host


def test_default_page_size_needs_no_mount_or_restart(tmp_path, monkeypatch):
    host = apply_huge_pages(tmp_path, monkeypatch, 2)
    undo_plan(host)
    assert (host.read_text(MOUNTS), host.restart_count) == (SYSTEMD_MOUNT.format(2), 0)


def test_other_page_size_is_mounted_audited_and_unmounted(tmp_path, monkeypatch):
    host = apply_huge_pages(tmp_path, monkeypatch, 1024)
    assert ("pagesize=2M" in host.known_mounts, audit_host(host).ok, host.restart_count) == (True, True, 1)
    host.run_command("umount", "--lazy", "/dev/rtpart-hugepages-2048kB")
    assert get_codes(audit_host(host)) == ["hugepages-unavailable"]
    assert reconcile_partition(host)[1].written == ("hugetlbfs:2048kB",)
    undo_plan(host)
    assert (host.known_mounts, host.exists("/dev/rtpart-hugepages-2048kB")) == (SYSTEMD_MOUNT.format(1024), False)


@pytest.mark.parametrize(("is_recent", "argument_count"), [(True, 0), (False, 1)])
def test_address_width_is_limited_to_narrowest_iommu(tmp_path, monkeypatch, is_recent, argument_count):
    vm = make_best_effort_vm(template=write_template(tmp_path, FUNCTION, "<cpu mode='host-passthrough'/>"))
    vms, defined, define = make_spec({"hmi": vm, "other": make_best_effort_vm()}), [], Hypervisor.define_domain
    host = boot_for_spec(ModelHost(tmp_path / "host"), vms)
    for unit, width in (("dmar0", 48), ("dmar1", 39)):
        host.put_file(f"/sys/class/iommu/{unit}/intel-iommu/cap", f"{0xD2008C40400462 | (width - 1) << 16:x}")
    monkeypatch.setattr(Hypervisor, "is_at_least", lambda *_: is_recent)
    monkeypatch.setattr(Hypervisor, "define_domain", lambda libvirt, xml: defined.append(xml) or define(libvirt, xml))
    planned = get_domain_xml(apply_plan(host, vms, "spec.toml").generation.plan)
    assert [parse_domain(xml).xpath("cpu/maxphysaddr/@limit") for xml in planned.values()] == [["39"], []]
    assert defined[0].count("host-phys-bits-limit=39") == argument_count


def test_absent_virtual_function_fails_audit_until_it_exists(tmp_path):
    vms = make_spec({"hmi": make_best_effort_vm(template=write_template(tmp_path, FUNCTION))})
    host = boot_for_spec(ModelHost(tmp_path / "host"), vms)
    apply_plan(host, vms, "spec.toml")
    assert (audit_host(host).ok, get_codes(audit_host(host))) == (False, ["device-unknown"])
    for name, value in (("vendor", "0x8086"), ("device", "0x1520"), ("class", "0x020000")):
        host.put_file(f"/sys/bus/pci/devices/0000:20:00.4/{name}", value)
    assert get_codes(audit_host(host)) == ["iommu-unavailable"]
    host.put_file("/sys/kernel/iommu_groups/9/devices/0000:20:00.4", "")
    assert audit_host(host).ok
