"""Access to the files, threads and commands of one machine, under a configurable root directory."""

import fcntl
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import subprocess

from partitioner.model.cpus import Cpus
from partitioner.model.finding import CannotRun, make_error
lazy from partitioner.system.net.clocks import Clocks
lazy from partitioner.system.net.netlink import Netlink

_EXT4_IOC_CHECKPOINT = 0x4004662B


class System:
    """Paths are absolute on the machine. With any `root` but /, no method affects the real machine."""

    def __init__(self, root: str | os.PathLike[str] = "/") -> None:
        self._prefix = os.path.abspath(root).rstrip("/")

    @property
    def is_live(self) -> bool:
        return not self._prefix

    def resolve_path(self, path: str) -> Path:
        return Path(self._prefix + path)

    def read_bytes(self, path: str, limit: int = -1) -> bytes | None:
        """Return up to `limit` bytes of `path`, or None if it is absent or unreadable."""
        try:
            with open(self._prefix + path, "rb", buffering=0) as file:
                return file.read(limit)
        except OSError:
            return None

    def read_text(self, path: str) -> str | None:
        data = self.read_bytes(path)
        return None if data is None else data.decode(errors="replace").strip("\0 \t\r\n")

    def read_int(self, path: str, base: int = 10) -> int | None:
        try:
            return int(self.read_text(path) or "", base)
        except ValueError:
            return None

    def exists(self, path: str) -> bool:
        return os.path.lexists(self._prefix + path)

    def list_directory(self, path: str) -> Sequence[str]:
        """Return the sorted names in `path`, which are none if it is absent."""
        try:
            return sorted(os.listdir(self._prefix + path))
        except OSError:
            return []

    def list_numbered(self, path: str, prefix: str = "") -> Sequence[int]:
        """Return, sorted, the N of every entry of `path` that is named `prefix`N."""
        suffixes = (name.removeprefix(prefix) for name in self.list_directory(path) if name.startswith(prefix))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def read_link(self, path: str) -> str | None:
        try:
            return os.readlink(self._prefix + path)
        except OSError:
            return None

    def write_attribute(self, path: str, text: str) -> None:
        """Write `text` to the existing kernel attribute `path` in one write(). Raises the kernel's OSError."""
        descriptor = os.open(self._prefix + path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, f"{text}\n".encode())
        except OSError as exception:
            raise OSError(exception.errno, exception.strerror, path) from None
        finally:
            os.close(descriptor)

    def save_file(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """Replace the regular file `path` atomically: a power failure leaves the old content or the new."""
        write_atomically(self.resolve_path(path), data, mode)

    def remove_file(self, path: str) -> None:
        self.resolve_path(path).unlink(missing_ok=True)

    def make_directory(self, path: str) -> None:
        """Create `path` in a kernel file system, such as resctrl, which populates it."""
        os.mkdir(self._prefix + path)

    def remove_directory(self, path: str) -> None:
        os.rmdir(self._prefix + path)

    def read_msr(self, cpu: int, register: int) -> int:
        with self._open_msr_device(cpu, register, os.O_RDONLY) as device:
            return int.from_bytes(os.pread(device, 8, register), "little")

    def write_msr(self, cpu: int, register: int, value: int) -> None:
        with self._open_msr_device(cpu, register, os.O_WRONLY) as device:
            os.pwrite(device, value.to_bytes(8, "little"), register)

    @contextmanager
    def _open_msr_device(self, cpu: int, register: int, mode: int) -> Iterator[int]:
        self.require_live("access an MSR")
        device = os.open(f"/dev/cpu/{cpu}/msr", mode)
        try:
            yield device
        except OSError as exception:
            raise OSError(exception.errno, f"MSR {register:#x} of CPU {cpu}: {exception.strerror}") from None
        finally:
            os.close(device)

    def flush_for_firmware(self, directory: str) -> None:
        """Make changes in `directory` visible to a boot loader, which does not replay a file system's journal."""
        descriptor = os.open(self._prefix + directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if self.is_live:
                # Only ext4 supports this ioctl.
                with suppress(OSError):
                    fcntl.ioctl(descriptor, _EXT4_IOC_CHECKPOINT, bytes(4))
        finally:
            os.close(descriptor)

    def read_boot_id(self) -> str:
        return self.read_text("/proc/sys/kernel/random/boot_id") or ""

    def is_root(self) -> bool:
        return os.geteuid() == 0

    def set_affinity(self, thread: int, cpus: Cpus) -> None:
        self.require_live("move a thread")
        os.sched_setaffinity(thread, cpus)

    def set_fifo(self, thread: int, priority: int | None) -> None:
        """Set `thread` to SCHED_FIFO at `priority`, or to SCHED_OTHER if that is None."""
        self.require_live("change a thread's policy")
        os.sched_setscheduler(thread, os.SCHED_FIFO if priority else os.SCHED_OTHER, os.sched_param(priority or 0))

    def run_command(self, *argv: str, timeout: float = 60) -> str:
        """Run `argv` and return its stdout. Raise OSError, with the end of its output, on failure or `timeout`."""
        self.require_live(f"run {argv[0]}")
        try:
            result = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise OSError(f"`{shlex.join(argv)}` did not end within {timeout:g} s") from None
        if result.returncode:
            raise OSError(f"`{shlex.join(argv)}` failed: {(result.stderr or result.stdout).strip()[-500:]}")
        return result.stdout

    def open_netlink(self) -> Netlink:
        self.require_live("access a network port")
        return Netlink()

    def open_clocks(self) -> Clocks:
        self.require_live("access the clocks")
        return Clocks()

    def get_libvirt_uri(self) -> str:
        self.require_live("connect to libvirt")
        return "qemu:///system"

    def read_kernel_log(self) -> Sequence[str]:
        """Return the records of the kernel's ring buffer, oldest first."""
        records = []
        descriptor = os.open(self._prefix + "/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        with open(descriptor, "rb", buffering=0) as log:
            while record := log.read(8192):
                records.append(record.decode(errors="replace"))
        return records

    def require_live(self, action: str) -> None:
        if not self.is_live:
            raise CannotRun(make_error("not-live", f"cannot {action} on a capture", "run this on the machine itself"))

    def require_root(self, action: str) -> None:
        if not self.is_root():
            raise CannotRun(make_error("not-root", f"only root can {action}", "run the command again with sudo"))


def write_atomically(path: Path, data: bytes, mode: int | None = 0o644) -> None:
    """Write and sync a temporary file, rename it to `path`, and sync the directory. A `mode` of None uses the umask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique, so concurrent writers never share a temporary file. It is truncated to fit NAME_MAX.
    temporary_path = path.with_name(f".{path.name[:40]}.{os.urandom(8).hex()}.new")
    try:
        with open(temporary_path, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
