"""Advisory file locks. The kernel releases one when its last descriptor is closed, also after a crash."""

import fcntl


def acquire_lock(descriptor: int, *, shared: bool = False) -> None:
    """Block until the lock on `descriptor` is acquired."""
    fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Acquire the lock on `descriptor` without blocking, and return whether that succeeded."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
