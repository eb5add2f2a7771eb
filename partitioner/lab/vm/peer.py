"""The peer: a small second machine on the cable of the lab host's second port, with a separate kernel and clock."""

import shlex
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, override

from partitioner.images import cache, guest_image, initramfs
from partitioner.images.package_files import PACKAGE
from partitioner.lab.image.root import list_boot_modules, locate_image
from partitioner.lab.vm import qemu
from partitioner.lab.vm.machine import LabMachine
from partitioner.model.finding import Failure
from partitioner.model.progress import Progress
from partitioner.model.units import MIB, SECOND

PORT = "eth0"
_PEER_MACHINE_CONFIG = qemu.MachineConfig(cpus=1, memory_bytes=320 * MIB)
_JOBS = "/root/jobs"
_PCAP_HEADER_SIZE = 24
_PCAP_RECORD = struct.Struct("<IIII")


class Frame(NamedTuple):
    time_ns: int
    """The capture time, on the peer's CLOCK_REALTIME."""
    data: bytes


class Peer(LabMachine):
    """A machine with the lab host's programs and rtpart-agent, but without systemd and rtpart."""

    title = "lab peer"
    ready_command = f"mkdir -p {_JOBS}"
    console_name = "peer-console.log"

    def start(self, name: str, command: str) -> None:
        """Start `command` as the background job `name`."""
        job = f"{_JOBS}/{shlex.quote(name)}"
        self.check_command(
            f"setsid sh -c {shlex.quote(f'exec {command}')} </dev/null >{job}.log 2>&1 & echo $! >{job}.pid"
        )

    def stop(self, name: str) -> str:
        """Send SIGTERM to the job `name`, wait for it to end, and return its output."""
        job = f"{_JOBS}/{shlex.quote(name)}"
        return self.check_command(
            f"p=$(cat {job}.pid); kill $p; while [ -e /proc/$p ]; do sleep 0.1; done; cat {job}.log"
        )

    @contextmanager
    def capture(self, expression: str = "") -> Iterator[list[Frame]]:
        """Capture the received frames that match tcpdump's `expression`. The list is filled on exit."""
        frames: list[Frame] = []
        options = f"-i {PORT} -Q in -s 128 -B 8192 -Z root --immediate-mode --time-stamp-precision=nano"
        self.check_command(f"rm -f {_JOBS}/capture.log")
        self.start("capture", f"tcpdump {options} -w /root/capture.pcap {shlex.quote(expression)}")
        self.check_command(
            f"until grep -s '^tcpdump: ' {_JOBS}/capture.log; do sleep 0.1; done; grep listening {_JOBS}/capture.log"
        )
        try:
            yield frames
        finally:
            self.stop("capture")
        frames += read_capture(self.get("/root/capture.pcap"))

    @override
    def save_logs(self) -> None:
        with suppress(Failure):
            self.get_directory(_JOBS, self.results / "peer")


def read_capture(data: bytes) -> Iterator[Frame]:
    """Yield the frames of `data`, a little-endian pcap file with nanosecond timestamps."""
    offset = _PCAP_HEADER_SIZE
    while offset < len(data):
        seconds, nanoseconds, size, _ = _PCAP_RECORD.unpack_from(data, offset)
        offset += _PCAP_RECORD.size + size
        yield Frame(seconds * SECOND + nanoseconds, data[offset - size : offset])


@contextmanager
def start_peer(accelerator: qemu.Accelerator, results: Path, progress: Progress) -> Iterator[tuple[Peer, int]]:
    """Yield a booted peer and the descriptor of its cable. Both ends stay open here, so the cable survives a reboot."""
    root = locate_image().root
    near, far = socket.socketpair(type=socket.SOCK_DGRAM)
    with near, far, cache.open_scratch_directory() as work:
        inside = PACKAGE / "lab/inside"
        files = {"init": inside / "peer-init", "server.py": inside / "server.py"}
        files["usr/bin/rtpart-agent"] = guest_image.find_agent()
        initramfs.build_initramfs(
            root, work / "initrd.img", initramfs.Contents(files, (*list_boot_modules(root), "virtio_net"))
        )
        qemu.make_overlay(root, locate_image().disk, work / "root.qcow2")
        disks = (qemu.Disk(work / "root.qcow2", "qcow2"),)
        hardware = qemu.Hardware(
            root, accelerator, _PEER_MACHINE_CONFIG, root.kernel, work / "initrd.img", disks, near.fileno()
        )
        peer = Peer(hardware, results, progress)
        # Without IPv6 it sends no unsolicited frames.
        with peer.powered(["ipv6.disable=1", "cryptomgr.notests"]):
            yield peer, far.fileno()
