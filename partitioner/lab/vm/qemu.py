"""The outer QEMU: the lab host's hardware."""

import re
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from partitioner.images.debian import LIBRARIES, Root
from partitioner.images.tools import run_tool
from partitioner.lab.image.boot_disk import Loader
from partitioner.lab.vm.channel import PORT_NAME
from partitioner.lab.vm.qmp import Monitor
from partitioner.model.units import GIB, MIB
from partitioner.system.host import System

Accelerator = Literal["kvm", "emulation"]
PORTS = {"enp1s0": "cable0", "enp2s0": "cable1"}
"""QEMU's netdev id for each interface of the host."""
PEER_MAC = "52:54:00:00:00:fe"

# An RT kernel refuses KVM without an invariant TSC, which emulation offers only when forced.
# Emulation copies byte by byte where the CPU reports fast string moves, and is slower with 5-level paging.
_EMULATED = "max,x-force-features=on,+invtsc,-erms,-fsrm,-fsrs,-fzrm,-fsrc,-la57"
_PROCESSORS = {"kvm": ("kvm", "host,+invtsc"), "emulation": ("tcg,thread=multi", _EMULATED)}
_QCOW2 = b"QFI\xfb"
_BASE_ARGS = ("console=ttyS0", "loglevel=5", "systemd.getty_auto=no", "systemd.show_status=error")


class MachineConfig(Struct, frozen=True):
    cpus: int = 4
    memory_bytes: int = 2 * GIB
    nodes: int = 1
    """The number of NUMA nodes. Each is a socket with an equal fraction of the CPUs and the memory."""
    nics: bool = False
    """Two igb ports, cabled to each other."""
    peer: bool = False
    """Two igb ports: the first is unconnected, and the second is cabled to the peer."""
    loader: Loader | None = None
    """If None, QEMU loads the kernel directly."""


class Disk(Struct, frozen=True):
    path: Path
    format: Literal["raw", "qcow2"] = "raw"
    writable: bool = True
    serial: str | None = None
    """The disk's name in /dev/disk/by-id."""


class Hardware(Struct, frozen=True):
    tools: Root
    accelerator: Accelerator
    machine_config: MachineConfig
    kernel: Path
    initrd: Path
    disks: tuple[Disk, ...]
    cable: int | None = None
    """A connected unix socket that carries one Ethernet frame in each datagram."""
    boot_disk: Disk | None = None
    firmware: Path | None = None
    """The firmware image to use instead of SeaBIOS."""


class Running(NamedTuple):
    process: subprocess.Popen[bytes]
    control: socket.socket
    terminal: socket.socket
    """The second serial port."""
    monitor: Monitor


class Sockets(NamedTuple):
    """Descriptors of connected sockets, so that QEMU listens on none."""

    control: int
    terminal: int
    monitor: int


def make_overlay(tools: Root, base: Path, overlay: Path) -> None:
    """Create `overlay` as a copy-on-write image of `base`. A relative `base` is resolved beside `overlay`."""
    with (overlay.parent / base).open("rb") as file:
        kind = "qcow2" if file.read(len(_QCOW2)) == _QCOW2 else "raw"
    create = [*tools.build_command("usr/bin/qemu-img"), "create", "-f", "qcow2", "-F", kind, "-b", base, overlay]
    run_tool(f"making an overlay of {base}", create)


def make_qemu_arguments(hardware: Hardware, kernel_args: Sequence[str], console: Path, sockets: Sockets) -> list[str]:
    machine_config, share = hardware.machine_config, hardware.tools.directory / "usr/share"
    accelerator, processor = _PROCESSORS[hardware.accelerator]
    options = [
        ("-machine", "q35,kernel-irqchip=split,sata=off,smbus=off,i8042=off"),
        ("-accel", accelerator),
        ("-cpu", processor),
        *_make_topology_options(machine_config),
        ("-L", f"{share}/qemu"),
        ("-L", f"{share}/seabios"),
        ("-display", "none"),
        # With eim the host uses x2APIC. The old APIC is memory-mapped, and while one emulated CPU moves a PCI device,
        # QEMU can send another CPU's access to the wrong device: that CPU loses its timer, or QEMU aborts.
        ("-device", "intel-iommu,intremap=on,caching-mode=on,eim=on"),
        ("-chardev", f"file,id=console,append=on,path={_escape_path(console)}"),
        ("-serial", "chardev:console"),
        ("-chardev", f"socket,id=terminal,fd={sockets.terminal}"),
        ("-serial", "chardev:terminal"),
        ("-chardev", f"socket,id=control,fd={sockets.control}"),
        ("-chardev", f"socket,id=monitor,fd={sockets.monitor}"),
        ("-mon", "chardev=monitor,mode=control"),
        ("-device", "virtio-serial-pci,max_ports=2"),
        ("-device", f"virtserialport,chardev=control,name={PORT_NAME}"),
    ]
    for index, disk in enumerate(hardware.disks):
        # Flushes need not reach the outer disk: the outer page cache survives a power cut of the lab host.
        drive = f"if=none,id=disk{index},format={disk.format},readonly={'off' if disk.writable else 'on'}"
        options += [
            ("-drive", f"{drive},cache=unsafe,file={_escape_path(disk.path)}"),
            ("-device", f"virtio-blk-pci,drive=disk{index}" + (f",serial={disk.serial}" if disk.serial else "")),
        ]
    cable = None if hardware.cable is None else f"dgram,id=cable1,local.type=fd,local.str={hardware.cable}"
    if cable and not machine_config.peer:
        options += [("-netdev", cable), ("-device", f"virtio-net-pci,netdev=cable1,mac={PEER_MAC},romfile=")]
    for index in range(2 if machine_config.nics or machine_config.peer else 0):
        # One root port per NIC puts each NIC in a separate IOMMU group.
        options += [
            ("-device", f"pcie-root-port,id=slot{index},chassis={index + 1}"),
            ("-netdev", cable if cable and index else f"hubport,id=cable{index},hubid=0"),
            ("-device", f"igb,bus=slot{index},netdev=cable{index},mac=52:54:00:00:00:0{index + 1},romfile="),
        ]
    options += _make_boot_options(hardware, kernel_args)
    return ["-nodefaults", "-no-user-config", "-no-reboot", *(argument for option in options for argument in option)]


def start_qemu(hardware: Hardware, kernel_args: Sequence[str], console: Path, log: Path, resuming: bool) -> Running:
    """Start QEMU for `hardware`. The kernel kills it when the calling thread ends."""
    tools = hardware.tools
    program = tools.build_command("usr/bin/qemu-system-x86_64", QEMU_MODULE_DIR=tools.directory / LIBRARIES / "qemu")
    (control, terminal, monitor), far = zip(*(socket.socketpair() for _ in Sockets._fields), strict=True)
    with far[0], far[1], far[2], log.open("ab") as output:
        ends = Sockets(*(end.fileno() for end in far))
        options = [
            *make_qemu_arguments(hardware, kernel_args, console, ends),
            *(["-incoming", "defer"] if resuming else []),
        ]
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *program, *options],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=ends if hardware.cable is None else (*ends, hardware.cable),
            start_new_session=True,
        )
    return Running(process, control, terminal, Monitor(monitor))


def make_kernel_args(accelerator: Accelerator, extra_arguments: Sequence[str]) -> tuple[str, ...]:
    return (*_BASE_ARGS, *(make_emulated_clock_args(System()) if accelerator == "emulation" else ()), *extra_arguments)


def make_emulated_clock_args(system: System) -> list[str]:
    # HPET delays make the watchdog mark the TSC unstable, and guests then lose ptp_kvm. On a busy machine the
    # timer also misses the few ticks for which the kernel waits before it panics.
    arguments = ["tsc=reliable", "no_timer_check"]
    # TSC calibration then fails too, so pass this machine's rate. That also invalidates snapshots from other runners.
    if found := re.search(r"^bogomips\s*: ([\d.]+)", system.read_text("/proc/cpuinfo") or "", re.MULTILINE):
        arguments.append(f"tsc_early_khz={round(float(found[1]) / 2)}000")
    return arguments


def _make_topology_options(machine_config: MachineConfig) -> list[tuple[str, str]]:
    cores, mebibytes = (
        machine_config.cpus // machine_config.nodes,
        machine_config.memory_bytes // MIB // machine_config.nodes,
    )
    options = [
        ("-smp", f"sockets={machine_config.nodes},cores={cores}"),
        ("-m", f"{mebibytes * machine_config.nodes}M"),
    ]
    for node in range(machine_config.nodes if machine_config.nodes > 1 else 0):
        options += [
            ("-object", f"memory-backend-ram,id=node{node},size={mebibytes}M"),
            ("-numa", f"node,nodeid={node},memdev=node{node}"),
            ("-numa", f"cpu,node-id={node},socket-id={node}"),
        ]
    return options


def _make_boot_options(hardware: Hardware, kernel_args: Sequence[str]) -> list[tuple[str, str]]:
    if not hardware.boot_disk:
        arguments = " ".join(("panic=-1", *make_kernel_args(hardware.accelerator, kernel_args)))
        return [("-kernel", str(hardware.kernel)), ("-initrd", str(hardware.initrd)), ("-append", arguments)]
    return [
        ("-drive", f"if=none,id=boot,format=qcow2,cache=unsafe,file={_escape_path(hardware.boot_disk.path)}"),
        ("-device", "virtio-blk-pci,drive=boot,serial=boot,bootindex=0"),
        # GRUB hangs under a BIOS that has no display.
        ("-bios", str(hardware.firmware)) if hardware.firmware else ("-device", "VGA"),
    ]


def _escape_path(path: Path) -> str:
    return str(path.absolute()).replace(",", ",,")
