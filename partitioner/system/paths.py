"""The paths of rtpart's state on a host, and of its shipped files."""

from pathlib import Path

STATE = "/var/lib/rtpart"
RUN = "/run/rtpart"
QUEUED = f"{RUN}/queued"
GUEST = f"{STATE}/guest"
GUEST_KERNEL = f"{GUEST}/vmlinuz"
GUEST_INITRD = f"{GUEST}/initrd.img"

AGENT = "build/rtpart-agent"
LIBRARY = "build/librtpart.a"
SHIPPED = ("vm-templates", "host", "schemas", "examples", "guest", AGENT, LIBRARY)

_PACKAGE = Path(__file__).resolve().parent.parent


def get_shipped_path(name: str) -> Path:
    """Return the installed path of `name`, a path in the source tree such as `schemas/spec.json`."""
    packed = _PACKAGE / "_shipped"
    return (packed if packed.is_dir() else _PACKAGE.parent) / name
