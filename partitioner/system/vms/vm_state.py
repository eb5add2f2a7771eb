"""The requested state of each VM in this boot, which distinguishes a failed VM from one that was never started."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from partitioner.system.host import System
from partitioner.system.paths import RUN


def mark_started(system: System, name: str) -> None:
    if not is_marked(system, name):
        system.save_file(_get_mark_path(name), b"started")


def mark_stopped(system: System, name: str) -> None:
    system.save_file(_get_mark_path(name), b"stopped")


def is_marked(system: System, name: str) -> bool:
    return system.read_text(_get_mark_path(name)) == "started"


def mark_failed(system: System, name: str) -> None:
    system.save_file(_get_mark_path(name), b"failed")


def has_failed(system: System, name: str) -> bool:
    return system.read_text(_get_mark_path(name)) == "failed"


@contextmanager
def expect_start(system: System, names: Collection[str]) -> Iterator[None]:
    """Clear earlier failures of `names`, then mark as failed each VM that the body does not mark."""
    for name in names:
        if has_failed(system, name):
            system.remove_file(_get_mark_path(name))
    try:
        yield
    finally:
        for name in names:
            if is_untouched(system, name):
                mark_failed(system, name)


def is_untouched(system: System, name: str) -> bool:
    return not system.exists(_get_mark_path(name))


def clear_marks(system: System) -> None:
    """Forget every VM's state. A soft reboot keeps /run, and must start the VMs like any other boot."""
    for name in system.list_directory(f"{RUN}/started"):
        system.remove_file(_get_mark_path(name))


def _get_mark_path(name: str) -> str:
    return f"{RUN}/started/{name}"
