"""The lab itself and the built-in guest, with plain commands and a hand-written domain."""

import json
import os

import pytest

from partitioner import __version__
from partitioner.lab.image import root as image_root
from partitioner.lab.vm import accelerator
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.finding import CheckFailed
from partitioner.model.plan import CHANNEL
from partitioner.system import paths

pytestmark = pytest.mark.lab

CONSOLE = "/var/log/libvirt/qemu/guest-console.log"
DOMAIN = f"""
<domain type="kvm">
  <name>guest</name>
  <memory unit="MiB">256</memory>
  <vcpu>2</vcpu>
  <os>
    <type machine="q35">hvm</type>
    <kernel>{paths.GUEST_KERNEL}</kernel>
    <initrd>{paths.GUEST_INITRD}</initrd>
    <cmdline>console=ttyS0 quiet isolcpus=1 rtpart.cpus=1 rtpart.period=10000000</cmdline>
  </os>
  <features><acpi/><apic/></features>
  <cpu mode="host-passthrough"/>
  <devices>
    <controller type="usb" model="none"/>
    <memballoon model="none"/>
    <serial type="pty"><log file="{CONSOLE}"/></serial>
    <channel type="unix"><target type="virtio" name="{CHANNEL}"/></channel>
  </devices>
</domain>
"""


@pytest.fixture(scope="module")
def host(boot_lab):
    return boot_lab(None, MachineConfig(cpus=3, nics=True))


def test_host_matches_its_machine_config_and_runs_this_rtpart(host):
    assert host.check_command("nproc --all") == "3\n"
    assert host.check_command("ls /sys/bus/pci/drivers/igb | grep -c ^0000") == "2\n"
    assert "PREEMPT_RT" in host.check_command("uname -v")
    assert "Enabled IRQ remapping in x2apic mode" in host.check_command("dmesg")
    assert __version__ in host.check_command("rtpart --version")
    assert host.check_command("systemctl is-system-running") == "running\n"
    assert host.run("systemctl is-active irqbalance").out == "inactive\n"
    assert json.loads(host.get(f"{paths.GUEST}/manifest.json"))["kernel"] == host.check_command("uname -r").strip()


def test_host_runs_default_daemons_with_apparmor_enforcing(host):
    assert host.check_command("systemctl is-active apparmor systemd-timesyncd cron networking") == "active\n" * 4
    assert "libvirtd (enforce)" in host.check_command("cat /sys/kernel/security/apparmor/profiles").splitlines()


def test_files_are_copied_unchanged_in_both_directions(host, tmp_path):
    data = os.urandom(300_000)
    host.put("/root/a b/it's", data)
    assert host.get("/root/a b/it's") == data
    host.get_directory("/root/a b", tmp_path)
    assert (tmp_path / "it's").read_bytes() == data


def test_built_in_guest_starts_its_agent_and_handles_the_power_button(host):
    host.put("/root/guest.xml", DOMAIN.encode())
    host.check_command(f"virsh create guest.xml && until grep -qs 'rtpart guest: ' {CONSOLE}; do sleep 1; done")
    host.check_command("virsh shutdown guest && while virsh domid guest; do sleep 1; done")
    host.save_logs()
    console = (host.results / "guests/guest-console.log").read_text(errors="replace")
    assert "rtpart guest: starting the agent" in console
    assert "the agent ended" not in console
    assert "reboot: Power down" in console


def test_reboot_keeps_the_disk_and_takes_new_arguments(host):
    host.put("/root/kept", b"yes")
    host.reboot(["rtpart.test=1"])
    assert "rtpart.test=1" in host.check_command("cat /proc/cmdline").split()
    assert host.get("/root/kept") == b"yes"


def test_power_cut_keeps_only_what_was_synced(host):
    host.check_command("echo yes >synced && sync && sysctl vm.dirty_writeback_centisecs=0 && echo yes >unsynced")
    host.cut_power()
    with pytest.raises(CheckFailed, match="is off"):
        host.run("true")
    host.power_on()
    assert host.get("/root/synced") == b"yes\n"
    assert host.run("cat unsynced").out == ""


def test_trial_passes_on_an_accelerator_that_can_nest(host):
    host.cut_power()
    assert (
        accelerator.run_trial(host.hardware.accelerator, image_root.locate_image(), host.results / "trial", print)
        is None
    )
