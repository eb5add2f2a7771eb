"""The value types of the settings that several resources use."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from partitioner.model.setting import Resource, Setting
from partitioner.resources.common.values import ScalarKind, SettingValue, make_setting

UNITS = "/etc/systemd/system"
PQR_ASSOC = 0xC8F
CLASS_SHIFT = 32
CLASS_BITS = 0xFFFFFFFF << CLASS_SHIFT  # the lower bits contain the monitoring id, which rtpart does not change
GPU_MASKS_KEY = "cache-ways:gpu"

FILE = ScalarKind("file", str)
"""The content of a file in /proc or /sys. The setting's key is its path."""
CPU_MASK = ScalarKind("cpumask", str)
"""A CPU list, for a file that contains a hexadecimal mask."""
STOPPED_UNIT = ScalarKind("stopped-unit", str)
MSR_DRIVER = ScalarKind("msr-driver", str)
DOMAIN = ScalarKind("domain", str)
"""A VM's libvirt XML."""
GUEST = ScalarKind("guest", str)


class ServiceUnit(SettingValue, frozen=True):
    """A systemd unit that rtpart installs. The setting's key is `unit:NAME`."""

    KIND = "service"
    files: dict[str, str]
    """Contents by path. One that begins with `#!` is installed as executable."""
    enabled: bool
    """Whether multi-user.target wants it. Start-up starts a `running` unit itself, so that need not be enabled."""
    running: bool


def make_service_setting(
    unit: str, files: Mapping[str, str], reason: str, resource: Resource, *, enabled: bool = False, running: bool = True
) -> Setting:
    """Return the setting for `unit`, whose name includes its suffix. A change to any of `files` restarts it."""
    return make_setting(ServiceUnit(dict(files), enabled, running), f"unit:{unit}", reason, resource)


class Register(Struct, frozen=True, omit_defaults=True):
    """Numbers are hexadecimal strings, as in the processor manuals."""

    msr: str
    cpus: str
    value: str
    bits: str | None = None
    """The mask of the bits to set. None means all bits."""


class Registers(SettingValue, frozen=True, omit_defaults=True):
    KIND = "msr"
    registers: list[Register]
    class_of: int | None = None
    """resctrl selects the class: each `msr` is that of class 0, and the class of this CPU is added."""
    optional: bool = False
    """Registers that ignore writes leave the setting not enforced."""


def describe_registers(value: Any) -> dict[str, Any]:
    """Return `value`, the JSON of `Registers`, with each `msr` as the expression for the register that is written."""
    if (cpu := value.get("class_of")) is None:
        return dict(value)
    registers = [register | {"msr": f"{register['msr']}+(class of CPU {cpu})"} for register in value["registers"]]
    return {**value, "registers": registers, "class_of": None}
