"""The value types of the settings for start-up and for the host's services."""

from msgspec import field

from partitioner.resources.common.values import ScalarKind, SettingValue

BOOT_ENTRY_KEY = "boot:entry"

START_UP = ScalarKind("start-up", str)
BOOT_ENTRY = ScalarKind("boot-entry", str)
"""The plan's kernel arguments, separated by spaces."""
NEXT_BOOT = ScalarKind("next-boot", str)
SLEEP_DISABLED = ScalarKind("sleep-disabled", str)


class OomScores(SettingValue, frozen=True):
    """The values of `oom_score_adj`."""

    KIND = "oom-scores"
    realtime_vms: list[str] = field(name="vms")
    realtime_score: int = field(name="realtime")
    service_score: int = field(name="services")
    """For libvirt and the collectors."""
