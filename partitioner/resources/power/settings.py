"""The values of the frequency and idle state settings."""

from typing import ClassVar

from partitioner.resources.common.values import ScalarKind, SettingValue

UNTHROTTLED = ScalarKind("unthrottled", str)
"""The value is a CPU list."""


class Policy(SettingValue, frozen=True, omit_defaults=True):
    """The cpufreq policy of the CPU in the key, `cpufreq:cpuN`."""

    KIND: ClassVar[str] = "cpufreq"
    governor: str
    min_khz: int
    max_khz: int
    epp: str | None = None
    granted_khz: list[int] | None = None
    """The minimum and maximum frequency that the guest may request."""


class MinimumFrequency(SettingValue, frozen=True):
    """The `scaling_min_freq` of the CPU in the key, `cpufreq:cpuN`."""

    KIND: ClassVar[str] = "cpufreq-floor"
    min_khz: int


class UncoreLimits(SettingValue, frozen=True):
    """The frequency limits of the die in the key, `uncore:package_NN_die_NN`."""

    KIND: ClassVar[str] = "uncore"
    min_khz: int
    max_khz: int


class GpuLimit(SettingValue, frozen=True):
    KIND: ClassVar[str] = "gpu-clock"
    max_khz: int
