from pathlib import Path

import pytest

from partitioner.images.debian import Root
from partitioner.lab.vm import qemu
from partitioner.model.units import GIB
from partitioner.system.host import System


def make_arguments(machine_config, cable=None):
    disks = (qemu.Disk(Path("/a,b/disk")),)
    hardware = qemu.Hardware(
        Root(Path("/tools")), "emulation", machine_config, Path("/kernel"), Path("/initrd"), disks, cable
    )
    return qemu.make_qemu_arguments(hardware, ["isolcpus=1,2"], Path("/c,d/console"), qemu.Sockets(3, 4, 5))


def get_option_values(make_arguments, option):
    return [make_arguments[index + 1] for index, argument in enumerate(make_arguments) if argument == option]


def test_comma_in_a_path_starts_no_option():
    tokens = make_arguments(qemu.MachineConfig())
    assert get_option_values(tokens, "-drive")[0].endswith("file=/a,,b/disk")
    assert get_option_values(tokens, "-chardev")[0].endswith("path=/c,,d/console")
    assert get_option_values(tokens, "-append")[0].endswith(" isolcpus=1,2")


def test_qemu_has_no_listening_socket_or_external_network():
    tokens = make_arguments(qemu.MachineConfig(nics=True))
    assert "-nodefaults" in tokens
    assert {value.split(",")[0] for value in get_option_values(tokens, "-netdev")} == {"hubport"}
    sockets = ["socket,id=terminal,fd=4", "socket,id=control,fd=3", "socket,id=monitor,fd=5"]
    assert get_option_values(tokens, "-chardev")[1:] == sockets


@pytest.mark.parametrize(
    ("machine_config", "port"), [(qemu.MachineConfig(peer=True), "igb"), (qemu.MachineConfig(), "virtio-net-pci")]
)
def test_cable_to_the_peer_is_an_inherited_socket(machine_config, port):
    cabled = make_arguments(machine_config, cable=7)
    assert get_option_values(cabled, "-netdev")[-1] == "dgram,id=cable1,local.type=fd,local.str=7"
    assert [device.split(",")[0] for device in get_option_values(cabled, "-device") if "netdev=cable1" in device] == [
        port
    ]


def test_nodes_share_the_cpus_and_add_up_to_the_memory():
    tokens = make_arguments(qemu.MachineConfig(cpus=6, memory_bytes=2 * GIB, nodes=3))
    assert get_option_values(tokens, "-smp") == ["sockets=3,cores=2"]
    assert [value.rpartition("=")[2] for value in get_option_values(tokens, "-object")] == ["682M"] * 3
    assert get_option_values(tokens, "-m") == ["2046M"]


@pytest.mark.parametrize(("bogomips", "khz"), [("5192.27", 2596000), ("5192.41", 2596000), ("4890.86", 2445000)])
def test_emulated_host_receives_the_tsc_frequency_of_this_machine(tmp_path, bogomips, khz):
    (system := System(tmp_path)).save_file("/proc/cpuinfo", f"cpu MHz\t: 800\nbogomips\t: {bogomips}\n".encode())
    assert f"tsc_early_khz={khz}" in qemu.make_emulated_clock_args(system)
