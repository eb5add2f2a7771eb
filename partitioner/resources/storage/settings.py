"""The value type of the setting for a VM's storage."""

from partitioner.model.claims.base import Medium
from partitioner.resources.common.values import SettingValue


class VmStorage(SettingValue, frozen=True):
    KIND = "storage"
    media: list[Medium]
    controllers: list[str]
    """The addresses of passed-through PCI functions, any of which may be a disk controller."""
