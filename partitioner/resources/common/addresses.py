"""MAC addresses for VMs."""

lazy import hashlib

from partitioner.machine.facts import Machine

_LOCAL_UNICAST = b"\x52"


def derive_mac_address(machine: Machine, vm: str, network: str) -> str:
    """Return an address for `vm` on `network` that is stable on one machine and differs between machines."""
    seed = f"{machine.identity}/{vm}/{network}".encode()
    return (_LOCAL_UNICAST + hashlib.blake2s(seed, digest_size=5).digest()).hex(":")
