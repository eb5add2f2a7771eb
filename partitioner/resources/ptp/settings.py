"""The value types of the settings for time synchronisation and the fieldbus."""

from partitioner.model.ptp import Ptp
from partitioner.resources.common.values import ScalarKind, SettingValue


class KernelTaiOffset(SettingValue, frozen=True):
    KIND = "tai-offset"

    seconds: int
    vms: list[str]
    """The real-time VMs. The offset must not change while one of them runs."""


class SlewOnlyUnits(SettingValue, frozen=True):
    """The linuxptp `units` must not step a clock while one of `vms` runs."""

    KIND = "slew-only"

    units: list[str]
    vms: list[str]


class PtpPort(SettingValue, frozen=True):
    """A shared port whose clock must be locked."""

    KIND = "ptp-lock"

    nic: str
    device: str
    ptp: Ptp


PTP_APPARMOR = ScalarKind("ptp-apparmor", str)
PTM = ScalarKind("ptm", str)
"""The value is the name of the network interface."""
PPS = ScalarKind("pps", str)
GUEST_CLOCK = ScalarKind("guest-clock", str)
FIELDBUS = ScalarKind("fieldbus", str)
