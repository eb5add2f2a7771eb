"""The directory for the files of quick tests. A model host has thousands of small files, which are slow on a disk."""

import os

from partitioner.model.units import GIB


def _find_memory_directory():
    """Return /dev/shm, or None for the default directory if that is too small or mounted noexec."""
    if not os.access("/dev/shm", os.W_OK):
        return None
    memory = os.statvfs("/dev/shm")
    return "/dev/shm" if memory.f_bavail * memory.f_frsize >= GIB and not memory.f_flag & os.ST_NOEXEC else None


SCRATCH = _find_memory_directory()


def write_line(path, content):
    """Write `content` and a newline to `path`, creating its directories. pathlib is several times slower."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path))
        descriptor = os.open(path, flags, 0o666)
    try:
        os.write(descriptor, f"{content}\n".encode())
    finally:
        os.close(descriptor)
