"""Power control, commands and file transfer for a machine in the lab."""

import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from partitioner.images import cache
from partitioner.images.tools import get_last_lines, run_tool, wait_for_exit
from partitioner.lab.vm import qemu
from partitioner.lab.vm.channel import Channel, Completed, Listener
from partitioner.model.finding import CannotRun, CheckFailed, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.progress import Progress

BOOT_TIMEOUT_S = {"kvm": 90, "emulation": 300}
COMMAND_TIMEOUT_S = 180
_SHUTDOWN_TIMEOUT_S = 180


class LabMachine(ABC):
    title: ClassVar[str]
    ready_command: ClassVar[str]
    """A shell command that exits when the machine has finished booting."""
    console_name: ClassVar[str]

    def __init__(self, hardware: qemu.Hardware, results: Path, progress: Progress) -> None:
        self.hardware = hardware
        self.results = results
        self.kernel_args: tuple[str, ...] = ()
        self._progress = progress
        self._running: tuple[qemu.Running, Channel] | None = None

    @property
    def console(self) -> Path:
        return self.results / self.console_name

    @property
    def terminal(self) -> socket.socket:
        """The socket that is connected to the machine's /dev/ttyS1."""
        return self._require_running()[0].terminal

    @contextmanager
    def powered(self, kernel_args: Sequence[str], state: Path | None = None) -> Iterator[None]:
        """Run the machine during the block. On exit, save its logs unless interrupted, and cut the power."""
        try:
            self.power_on(kernel_args, state)
            yield
        except KeyboardInterrupt:
            self.cut_power()
            raise
        finally:
            try:
                self.save_logs()
            finally:
                self.cut_power()

    def power_on(self, kernel_args: Sequence[str] | None = None, state: Path | None = None) -> None:
        """Boot with `kernel_args`, or with those of the last boot, and return when `ready_command` has finished.

        With a `state` file that `save` wrote, resume from it instead.
        """
        assert not self._running, "the lab host is on already"
        if kernel_args is not None:
            self.kernel_args = tuple(kernel_args)
        accelerator = self.hardware.accelerator
        verb = "resuming" if state else "booting"
        self._progress(f"{verb} the {self.title} ({accelerator}); its console is {self.console}")
        running = qemu.start_qemu(self.hardware, self.kernel_args, self.console, self.results / "qemu.log", bool(state))
        self._running = running, (channel := Channel(running.control))
        try:
            if state:
                running.monitor.resume(state)
            else:
                channel.await_server(BOOT_TIMEOUT_S[accelerator])
            self.check_command("true" if state else self.ready_command, BOOT_TIMEOUT_S[accelerator])
        except CheckFailed, OSError:
            self.cut_power()
            logs = (
                path.read_text(errors="replace") for path in (self.console, self.results / "qemu.log") if path.exists()
            )
            message = f"the {self.title} did not come up:\n{get_last_lines(''.join(logs))}"
            raise CannotRun(make_error("lab-boot-failed", message, f"see the logs in {self.results}")) from None

    def save(self, state: Path) -> None:
        """Stop the machine and write `state`, from which it can resume with copies of its disks."""
        self._require_running()[0].monitor.save(state)
        self.cut_power()

    def cut_power(self) -> None:
        """Stop the machine without a shutdown. Data that it has not written to its disks is lost."""
        if self._running:
            (running, channel), self._running = self._running, None
            # SIGTERM stops the CPUs at once, but lets QEMU write out the overlay's tables, as a disk would have.
            running.process.terminate()
            if not wait_for_exit(running.process, 10):
                running.process.kill()
                running.process.wait(60)
            channel.close()
            running.terminal.close()
            running.monitor.close()

    def reboot(self, kernel_args: Sequence[str] | None = None) -> None:
        self.shut_down()
        self.power_on(kernel_args)

    def shut_down(self) -> None:
        process = self._require_running()[0].process
        # The shutdown may stop the server before it responds.
        with suppress(CheckFailed):
            self.run("systemctl --no-block poweroff")
        if not wait_for_exit(process, _SHUTDOWN_TIMEOUT_S):
            raise self._make_failure("lab-timeout", f"the lab host did not shut down within {_SHUTDOWN_TIMEOUT_S} s")
        self.cut_power()

    def run(
        self,
        command: str,
        timeout: float = COMMAND_TIMEOUT_S,
        on_out: Listener | None = None,
        on_err: Listener | None = None,
    ) -> Completed:
        """Run a shell command as root in /root. Its output is streamed to the listeners."""
        code, out, err = self._call_server(command, b"", timeout, on_out, on_err)
        return Completed(code, out.decode(errors="replace"), err.decode(errors="replace"))

    def check_command(self, command: str, timeout: float = COMMAND_TIMEOUT_S) -> str:
        """Run `command` and return its output. Raises CheckFailed unless it succeeds."""
        return self._run_checked(command, timeout=timeout).decode(errors="replace")

    def put(self, path: str, data: bytes, mode: int = 0o644) -> None:
        self._run_checked(f"install -D -T -m {mode:o} /dev/stdin {shlex.quote(path)}", data)

    def get(self, path: str) -> bytes:
        return self._run_checked(f"cat <{shlex.quote(path)}")

    def get_directory(self, path: str, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        with cache.open_scratch_directory() as work:
            (archive := work / "folder.tar").write_bytes(self._run_checked(f"tar -c -C {shlex.quote(path)} ."))
            run_tool(f"copying {path} out of the lab", ["tar", "-xmf", archive, "--no-same-owner", "-C", target])

    @abstractmethod
    def save_logs(self) -> None:
        """Copy the logs that the machine can still provide into `results`."""

    def _run_checked(self, command: str, stdin: bytes = b"", timeout: float = COMMAND_TIMEOUT_S) -> bytes:
        code, out, err = self._call_server(command, stdin, timeout)
        if code:
            output_tail = get_last_lines((out + err).decode(errors="replace"), 40)
            raise self._make_failure("lab-command-failed", f"`{command}` exited with {code} in the lab:\n{output_tail}")
        return out

    def _call_server(
        self, command: str, stdin: bytes, timeout: float, on_out: Listener | None = None, on_err: Listener | None = None
    ) -> tuple[int, bytes, bytes]:
        out, err = bytearray(), bytearray()

        def make_collector(store: bytearray, listener: Listener | None) -> Listener:
            def collect_output(data: bytes) -> None:
                store.extend(data)
                if listener:
                    listener(data)

            return collect_output

        try:
            code = self._require_running()[1].call(
                command, stdin, timeout, make_collector(out, on_out), make_collector(err, on_err)
            )
        except TimeoutError:
            output_tail = get_last_lines((out + err).decode(errors="replace"))
            raise self._make_failure(
                "lab-timeout", f"`{command}` did not end within {timeout:g} s\n{output_tail}"
            ) from None
        except ConnectionError:
            raise self._make_failure("lab-host-lost", f"the {self.title} stopped during `{command}`") from None
        return code, bytes(out), bytes(err)

    def _require_running(self) -> tuple[qemu.Running, Channel]:
        if not self._running:
            raise self._make_failure("lab-host-lost", "the lab host is off")
        return self._running

    def _make_failure(self, code: FindingCode, message: str) -> CheckFailed:
        return CheckFailed(make_error(code, message.strip(), f"see the logs in {self.results}"))
