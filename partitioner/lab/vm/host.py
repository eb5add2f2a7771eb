"""The lab host: the emulated machine that rtpart partitions."""

from contextlib import suppress
from pathlib import Path
from typing import override

from partitioner.lab.vm import qemu
from partitioner.lab.vm.machine import LabMachine
from partitioner.lab.vm.peer import Peer
from partitioner.model.finding import Failure
from partitioner.model.progress import Progress

_LOGS = """
mkdir -p /run/lab-logs && cd /run/lab-logs && journalctl --no-pager -o short-monotonic >journal.log
cp -rT /var/log/libvirt/qemu guests; cp -rT /var/log/rtpart rtpart; true
"""


class Host(LabMachine):
    title = "lab host"
    ready_command = "systemctl is-system-running --wait; udevadm settle"
    console_name = "host-console.log"

    def __init__(self, hardware: qemu.Hardware, results: Path, progress: Progress, peer: Peer | None = None) -> None:
        super().__init__(hardware, results, progress)
        self._peer = peer

    @property
    def peer(self) -> Peer:
        assert self._peer, "this lab host was configured without a peer"
        return self._peer

    def set_cable(self, port: str, connected: bool) -> None:
        """Connect or disconnect the cable of `port`. If it joins the host's two ports, both lose their link."""
        for name in (port,) if self.hardware.machine_config.peer else qemu.PORTS:
            self._require_running()[0].monitor.set_link(qemu.PORTS[name], connected)

    @override
    def save_logs(self) -> None:
        """Copy the journal and the guests' console logs, if the host still responds."""
        with suppress(Failure):
            self.check_command(_LOGS, 30)
            self.get_directory("/run/lab-logs", self.results)
