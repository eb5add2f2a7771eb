"""Reading a path that a user names, which may be a file, a pipe or a device."""

import io
import os
import select
import stat
import unicodedata
from pathlib import Path
from typing import override

import msgspec

from partitioner.model.codec import LaterVersion, decode_json
from partitioner.model.finding import Refused, make_error
from partitioner.model.finding_codes import FindingCode
from partitioner.model.units import MIB, format_size
from partitioner.system.host import System

MAX_DOCUMENT_BYTES = MIB
"""The size limit of a file that a user writes, such as a spec."""
MAX_SAVED_BYTES = 16 * MIB
"""The size limit of saved `--json` output, and of each file of a capture."""
MAX_RESULT_BYTES = 256 * MIB
"""`cyclictest -N -h 1000000` prints a million rows."""
WRITER_WAIT_S = 2.0
UPGRADE = "use a later rtpart"


class Capture(System):
    """A copy of another machine's sys/ and proc/. A pipe or a device in it counts as absent."""

    @override
    def read_bytes(self, path: str, limit: int = -1) -> bytes | None:
        try:
            status = os.stat(self._prefix + path)
        except OSError:
            return None
        if limit < 0 and status.st_size > MAX_SAVED_BYTES:
            raise _make_size_error(self.resolve_path(path), "machine-invalid", MAX_SAVED_BYTES)
        return super().read_bytes(path, limit) if stat.S_ISREG(status.st_mode) else None


def read_bytes(path: Path, code: FindingCode, limit: int) -> bytes:
    """Read the regular file or pipe `path`. A device is never opened, because opening a watchdog arms it."""
    try:
        status = path.stat()
        if stat.S_IFMT(status.st_mode) in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFSOCK):
            raise Refused(make_error(code, f"{path} is a device or a socket", "name a file or a pipe"))
        data = _read_file(path, limit + 1, stat.S_ISFIFO(status.st_mode)) if status.st_size <= limit else None
    except OSError as exception:
        raise Refused(make_error(code, f"{path}: {exception.strerror}", "name a file that you can read")) from None
    except ValueError:
        raise Refused(make_error(code, f"{str(path)!r} cannot be a file's name", "correct the path")) from None
    if data is None or len(data) > limit:
        raise _make_size_error(path, code, limit)
    if not data:
        raise Refused(make_error(code, f"{path} is empty", "check that the command that writes it succeeded"))
    return data


def read_text(path: Path, code: FindingCode, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """Read `path` as UTF-8, without a byte-order mark and with universal newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, code, limit)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise Refused(make_error(code, f"{path} is not UTF-8 text", "save it as UTF-8")) from None


def read_stored[T](path: Path, value_type: type[T], code: FindingCode, remedy: str) -> T:
    """Decode a JSON file of a run or experiment directory. `remedy` is reported if it is corrupt."""
    try:
        return decode_json(read_bytes(path, code, MAX_RESULT_BYTES), value_type)
    except msgspec.DecodeError as exception:
        raise Refused(
            make_error(
                code, f"cannot read {path}: {exception}", UPGRADE if isinstance(exception, LaterVersion) else remedy
            )
        ) from None


def locate_file(directory: Path, name: str) -> Path:
    """Return the path of `name` in `directory`, matching each component in either Unicode normal form."""
    path = directory
    for part in Path(name).parts:
        composed, decomposed = unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)
        path /= next((spelling for spelling in (part, decomposed) if os.path.lexists(path / spelling)), composed)
    return path


def _make_size_error(path: Path, code: FindingCode, limit: int) -> Refused:
    message = f"{path} is larger than the limit of {format_size(limit)}"
    return Refused(make_error(code, message, "check that it is the right file"))


def _read_file(path: Path, limit: int, is_pipe: bool) -> bytes:
    # A blocking open would never return on a pipe without a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if is_pipe:
            poller = select.poll()
            poller.register(file, select.POLLIN)
            poller.poll(WRITER_WAIT_S * 1000)
            os.set_blocking(file.fileno(), True)
        return file.read(limit) or b""
