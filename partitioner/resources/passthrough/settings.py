"""The value types of the settings for passed-through devices."""

from partitioner.resources.common.values import ScalarKind, SettingValue

USB_DEVICE = ScalarKind("usb", str)
"""VENDOR:PRODUCT, or a port such as 1-2.3."""


class PciFunction(SettingValue, frozen=True, omit_defaults=True):
    KIND = "pci-device"
    address: str
    id: str | None
    """Vendor and device, as in 8086:125b."""
    macs: list[str]
    may_be_absent: bool = False
    """The function did not exist at planning, so `id` and `macs` are unknown."""
