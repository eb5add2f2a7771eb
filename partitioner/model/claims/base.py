"""The types of a domain's claims."""

import posixpath
import re
from typing import Literal

from msgspec import Struct

from partitioner.model.xml import Element

ClaimKind = Literal[
    "pci",  # A PCI function, through VFIO: 0000:03:00.0.
    "usb",  # 0529:0001, a port such as 1-2.3, or a bus and device number such as 1/5.
    "mdev",  # A mediated device, by UUID.
    "port",  # A network port that the host can no longer use.
    "macvtap",  # A network port that the host can still use.
    "network",  # A libvirt network, which may be a pool of ports.
    "device",  # A character device, by path.
    "gpu",  # Rendering on the host's GPU.
    "storage",  # See Medium.path.
    "tpm-state",  # The state of an emulated TPM.
    "shmem",  # A file that is mapped as shared memory.
    "vhost-user",  # Another process maps the guest's RAM. The ID is its socket, if the XML names one.
    "udmabuf",  # The guest's RAM must be a memfd.
    "memory",  # A memory device, by model.
    "unknown",  # A QEMU option whose claims the XML does not show.
]
EXCLUSIVE_KINDS: tuple[ClaimKind, ...] = ("pci", "usb", "mdev", "port", "device", "vhost-user")
"""Two VMs cannot have the same claim of these kinds."""
_SHARED_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


class Medium(Struct, frozen=True):
    """Storage that a guest uses."""

    vm: str
    path: str
    """A host path, or a URL such as volume://POOL/NAME, scsi://HOST:BUS:TARGET:LUN or rbd://SERVER/NAME."""
    role: str
    """disk, cdrom, directory, or nvram for the firmware's variables."""
    format: str | None
    writable: bool
    shareable: bool = False

    @property
    def is_local(self) -> bool:
        return not re.match(r"[\w+-]+://", self.path)


class Claim(Struct, frozen=True):
    """One resource of the host that a domain uses."""

    kind: ClaimKind
    id: str
    """Normalised, so that two spellings of one resource are equal."""
    element: Element
    """The child of <devices> or <os>, or the <qemu:commandline> or <qemu:override>, that makes the claim."""
    media: tuple[Medium, ...] = ()
    """For storage: the top image, then the backing images that the XML lists."""
    optional: bool = False
    """The domain starts without it."""


def make_storage_claim(element: Element, *media: Medium, optional: bool = False) -> Claim:
    top = media[0]
    return Claim("storage", normalise_path(top.path) if top.is_local else top.path, element, media, optional)


def make_device_claims(element: Element, path: str | None) -> list[Claim]:
    """Classify the character device at `path`."""
    if not path or (path := normalise_path(path)) in _SHARED_DEVICES:
        return []
    return [Claim("gpu" if path.startswith("/dev/dri/") else "device", path, element)]


def normalise_path(path: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", path.strip()))
