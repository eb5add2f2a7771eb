"""The values of the cache and memory bandwidth settings."""

from typing import ClassVar, cast

from msgspec import field

from partitioner.resources.common.values import ScalarKind, SettingValue

MASK_REGISTERS = frozendict({3: 0xC90, 2: 0xD10})
"""By cache level, the MSR that contains the mask of class 0."""
Schemata = dict[str, dict[str, str]]
"""Values by resource and domain id, in resctrl's notation."""
FullMasks = dict[str, str] | str
"""The expected `cbm_mask` of each resource, or "mounted" if the plan depends on none."""
RESCTRL_MOUNT = ScalarKind("resctrl", cast(type[FullMasks], FullMasks))
ABSENT = ScalarKind("absent", str)
"""An optional feature that the machine does not support. It is never enforced."""


class DefaultSchemata(SettingValue, frozen=True):
    KIND: ClassVar[str] = "resctrl-default"
    schemata: Schemata


class Group(SettingValue, frozen=True, omit_defaults=True):
    """The resctrl group in the key, `resctrl:NAME`."""

    KIND: ClassVar[str] = "resctrl-group"
    schemata: Schemata
    cpus: str | None = None
    private: dict[str, list[str]] = field(default_factory=dict)
    """By resource, the domains in which no other group may use the ways of this group."""
