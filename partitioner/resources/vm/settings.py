"""The value and snapshot types of the settings for a VM."""

from msgspec import Struct, field

from partitioner.resources.common.values import ScalarKind, SettingValue

GUEST_PLATFORM = ScalarKind("guest-platform", str)
"""A constant label. The expected machine type and firmware are in the guest's record."""


class GuestKernelTuning(SettingValue, frozen=True, omit_defaults=True):
    """What the agent of a real-time guest must report. A field that is None is not checked."""

    KIND = "guest-tuning"
    isolated_cpus: str = field(name="isolated CPUs")
    tickless_cpus: str = field(name="tickless CPUs")
    irq_mask: str = field(name="IRQ mask")
    loop_cpus: str | None = field(name="loop CPUs", default=None)
    loop: dict[str, int | str] | None = None
    """The fields of the plan's `Loop`."""


class DomainSnapshot(Struct, frozen=True):
    xml: str | None
    """None if the domain was not defined."""
    autostart: bool = False
