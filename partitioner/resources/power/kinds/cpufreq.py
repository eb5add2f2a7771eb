"""The frequencies of cores, the uncore and the GPU, through sysfs. The drivers would overwrite a direct MSR write."""

from collections.abc import Callable
from typing import override

from msgspec import Struct, field, to_builtins
from msgspec.structs import replace

from partitioner.machine.cpufreq import MHZ, UNCORE, find_gpu_limits, get_policy_directory
from partitioner.machine.sysfs import CPU
from partitioner.model.cpus import Cpus
from partitioner.model.failures import SettingError
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.resources.common.cached_reads import load_reading, read_or_load
from partitioner.resources.common.kind import (
    CheckResult,
    Kind,
    Scope,
    evaluate_findings,
    make_mismatch_error,
    make_unknown_result,
)
from partitioner.resources.power.settings import GpuLimit, MinimumFrequency, Policy, UncoreLimits
from partitioner.system.host import System
from partitioner.system.waiting import wait_until

SETTLE_TIMEOUT_S = 2.0
_EPP = "energy_performance_preference"
# An EPP value that has a name reads back as that name, and the names differ between CPU models.
# Meteor Lake and Arrow Lake use `performance` for 16, and intel_pstate then shows 0 as `default`.
_EPP_NAMES = frozendict({"0": ("performance", "default"), "128": ("balance_performance",), "179": ("balance_power",)})
_NO_MINIMUM_KHZ, _NO_MAXIMUM_KHZ = 0, 2**31 - 1

type LimitFiles = dict[str, int]
"""The values of one frequency domain by path: its lower limit first, then one or more upper limits."""


class PolicySnapshot(Struct, frozen=True):
    policy: Policy


class LimitsSnapshot(Struct, frozen=True):
    domains: list[list[tuple[str, int | None]]] = field(name="clocks")
    """The items of each domain's `LimitFiles`. None is a file that was unreadable."""


def get_setting_directory(setting: Setting) -> str:
    return get_policy_directory(_get_cpu(setting))


def _get_cpu(setting: Setting) -> int:
    return int(setting.key.removeprefix("cpufreq:cpu"))


def read_policy(system: System, directory: str, use_saved_epp: bool = False) -> tuple[Policy, float | None]:
    """Return the policy in `directory`, and the age of its EPP in seconds if `use_saved_epp`.

    intel_pstate interrupts the CPU at every read of the EPP.
    """
    governor = system.read_text(f"{directory}/scaling_governor")
    min_khz, max_khz = (system.read_int(f"{directory}/scaling_{limit}_freq") for limit in ("min", "max"))
    if governor is None or min_khz is None or max_khz is None:
        raise SettingError(f"{directory} is absent or unreadable")
    if not system.exists(path := f"{directory}/{_EPP}"):
        return Policy(governor, min_khz, max_khz), None
    epp, age_s = read_or_load(system, f"{directory.split('/')[-2]}-epp", lambda: system.read_text(path), use_saved_epp)
    return Policy(governor, min_khz, max_khz, epp), age_s


def write_limits(system: System, directory: str, min_khz: int, max_khz: int) -> None:
    """Write both limits of the policy in `directory`. While they cross, the kernel uses the upper one."""
    system.write_attribute(f"{directory}/scaling_max_freq", str(max_khz))
    system.write_attribute(f"{directory}/scaling_min_freq", str(min_khz))


def _wait_for_limits(is_applied: Callable[[], bool]) -> bool:
    """Poll `is_applied`, because the kernel applies a limit asynchronously after the write."""
    return wait_until(is_applied, SETTLE_TIMEOUT_S, 0.001)


class CpuPolicy(Kind[Policy, PolicySnapshot]):
    writes = True
    batched = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: Policy) -> CheckResult:
        is_excluded = _get_cpu(setting) in scope.excluded_cpus
        policy, age_s = read_policy(scope.system, get_setting_directory(setting), is_excluded)
        found = to_builtins(policy)
        if _is_satisfied(expected, policy):
            return CheckResult("ok", found, age_s=age_s)
        # The files show the effective limits, which the firmware and thermal drivers can lower.
        code: FindingCode = "frequency-not-held" if setting.vm and policy.max_khz < expected.min_khz else "drift"
        subject = f"{setting.key}: {setting.why}"
        mismatch = make_mismatch_error(code, subject, to_builtins(expected), found, scope.fix_command)
        return evaluate_findings(found, [mismatch])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: Policy) -> PolicySnapshot:
        return PolicySnapshot(read_policy(system, get_setting_directory(setting))[0])

    @override
    def write_value(self, system: System, setting: Setting, expected: Policy) -> None:
        directory = get_setting_directory(setting)
        _write_governor_and_epp(system, directory, expected)
        write_limits(system, directory, expected.min_khz, expected.max_khz)
        _wait_for_limits(lambda: _is_satisfied(replace(expected, granted_khz=None), read_policy(system, directory)[0]))

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: Policy, snapshot: PolicySnapshot) -> None:
        directory, original = get_setting_directory(setting), snapshot.policy
        if not system.exists(directory):
            return
        _write_governor_and_epp(system, directory, original)
        # A limit that equalled the hardware's is removed, so that it does not persist after the hardware's has risen.
        hardware_min_khz = system.read_int(f"{directory}/cpuinfo_min_freq")
        hardware_maximums = (system.read_int(f"{directory}/{name}") for name in ("cpuinfo_max_freq", "bios_limit"))
        min_khz = _NO_MINIMUM_KHZ if original.min_khz == hardware_min_khz else original.min_khz
        max_khz = _NO_MAXIMUM_KHZ if original.max_khz in hardware_maximums else original.max_khz
        write_limits(system, directory, min_khz, max_khz)
        _wait_for_limits(lambda: read_policy(system, directory)[0] == original)
        # Limits below the original ones come from a thermal driver or the firmware, and are no failure.
        found, _ = read_policy(system, directory)
        if (found.governor, found.epp) != (original.governor, original.epp) or found.min_khz > original.min_khz:
            raise SettingError(f"{directory} reads {to_builtins(found)} after a write of {to_builtins(original)}")


class FrequencyFloor(Kind[MinimumFrequency, MinimumFrequency]):
    """Enforces only the lower limit. The governor, the EPP and the upper limit remain unmanaged."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: MinimumFrequency) -> CheckResult:
        minimum = _read_minimum(scope.system, setting)
        found, subject = to_builtins(minimum), f"{setting.key}: {setting.why}"
        drift = make_mismatch_error("drift", subject, to_builtins(expected), found, scope.fix_command)
        return evaluate_findings(found, [drift] if minimum.min_khz < expected.min_khz else [])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: MinimumFrequency) -> MinimumFrequency:
        return _read_minimum(system, setting)

    @override
    def write_value(self, system: System, setting: Setting, expected: MinimumFrequency) -> None:
        system.write_attribute(f"{get_setting_directory(setting)}/scaling_min_freq", str(expected.min_khz))
        _wait_for_limits(lambda: _read_minimum(system, setting).min_khz >= expected.min_khz)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: MinimumFrequency, snapshot: MinimumFrequency
    ) -> None:
        if system.exists(path := f"{get_setting_directory(setting)}/scaling_min_freq"):
            system.write_attribute(path, str(snapshot.min_khz))
            if not _wait_for_limits(lambda: _read_minimum(system, setting).min_khz <= snapshot.min_khz):
                raise SettingError(f"{path} does not return to {snapshot.min_khz}")


def _read_minimum(system: System, setting: Setting) -> MinimumFrequency:
    path = f"{get_setting_directory(setting)}/scaling_min_freq"
    if (min_khz := system.read_int(path)) is None:
        raise SettingError(f"{path} is absent or unreadable")
    return MinimumFrequency(min_khz)


def _write_governor_and_epp(system: System, directory: str, policy: Policy) -> None:
    """Write the governor first, because under `performance` an active driver rejects any EPP but 0."""
    if system.read_text(f"{directory}/scaling_governor") != policy.governor:
        system.write_attribute(f"{directory}/scaling_governor", policy.governor)
    if policy.epp is not None and system.read_text(f"{directory}/{_EPP}") != policy.epp:
        # intel_pstate reads 0 as `default`, but a write of `default` selects the firmware's value.
        is_zero = policy.epp == "default" and (system.read_text(f"{directory}/scaling_driver") or "").startswith(
            "intel"
        )
        system.write_attribute(f"{directory}/{_EPP}", "0" if is_zero else policy.epp)


def _is_satisfied(expected: Policy, found: Policy) -> bool:
    if found.governor != expected.governor:
        return False
    if expected.epp and found.epp not in (expected.epp, *_EPP_NAMES.get(expected.epp, ())):
        return False
    if expected.granted_khz:
        return expected.granted_khz[0] <= found.min_khz <= found.max_khz <= expected.granted_khz[1]
    return (found.min_khz, found.max_khz) == (expected.min_khz, expected.max_khz)


class Uncore(Kind[UncoreLimits, LimitsSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: UncoreLimits) -> CheckResult:
        found, age_s = _read_uncore_limits(scope.system, setting, expected, scope.excluded_cpus)
        return replace(_compare_limits(scope, setting, _map_uncore_files(setting, expected), found), age_s=age_s)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: UncoreLimits) -> LimitsSnapshot:
        return _snapshot_limits(system, [_map_uncore_files(setting, expected)])

    @override
    def write_value(self, system: System, setting: Setting, expected: UncoreLimits) -> None:
        _write_limit_files(system, _map_uncore_files(setting, expected))
        _read_uncore_limits(system, setting, expected)  # updates the saved reading

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: UncoreLimits, snapshot: LimitsSnapshot
    ) -> None:
        _restore_limits(system, snapshot)
        _read_uncore_limits(system, setting, expected)


def _map_uncore_files(setting: Setting, limits: UncoreLimits) -> LimitFiles:
    directory = f"{UNCORE}/{setting.key.removeprefix('uncore:')}"
    return {f"{directory}/min_freq_khz": limits.min_khz, f"{directory}/max_freq_khz": limits.max_khz}


def _read_uncore_limits(
    system: System, setting: Setting, expected: UncoreLimits, excluded_cpus: Cpus = frozenset()
) -> tuple[dict[str, int | None], float | None]:
    """Return the value of each file, and its age if a read would have interrupted one of `excluded_cpus`."""
    paths = _map_uncore_files(setting, expected)
    # Release 0.1.0 saved no reading, so the first check of a plan that it applied reads the files.
    can_reuse = bool(excluded_cpus and load_reading(system, setting.key))
    is_excluded = can_reuse and _find_control_cpu(system, setting) in excluded_cpus
    return read_or_load(system, setting.key, lambda: {path: system.read_int(path) for path in paths}, is_excluded)


def _find_control_cpu(system: System, setting: Setting) -> int | None:
    """Return the CPU on which the uncore driver reads the MSR of `setting`: the first online CPU of that die."""
    for cpu in system.list_numbered(CPU, "cpu"):
        package, die = (system.read_int(f"{CPU}/cpu{cpu}/topology/{name}_id") for name in ("physical_package", "die"))
        if package is not None and setting.key == f"uncore:package_{package:02}_die_{die or 0:02}":
            return cpu
    return None


class Gpu(Kind[GpuLimit, LimitsSnapshot]):
    """The files are looked up at each use, because the card number can change between boots."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: GpuLimit) -> CheckResult:
        files = {path: value for domain in _map_gpu_files(scope.system, expected) for path, value in domain.items()}
        return _compare_limits(scope, setting, files, {path: scope.system.read_int(path) for path in files})

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: GpuLimit) -> LimitsSnapshot:
        return _snapshot_limits(system, _map_gpu_files(system, expected))

    @override
    def write_value(self, system: System, setting: Setting, expected: GpuLimit) -> None:
        for files in _map_gpu_files(system, expected):
            _write_limit_files(system, files)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: GpuLimit, snapshot: LimitsSnapshot) -> None:
        _restore_limits(system, snapshot)


def _map_gpu_files(system: System, limit: GpuLimit) -> list[LimitFiles]:
    domains = []
    for (min_path, *max_paths), span in find_gpu_limits(system):
        max_khz = max(span.lowest_khz, min(limit.max_khz, span.highest_khz))
        domains.append({min_path: span.lowest_khz // MHZ} | dict.fromkeys(max_paths, max_khz // MHZ))
    return domains


def _compare_limits(
    scope: Scope, setting: Setting, expected: dict[str, int], found: dict[str, int | None]
) -> CheckResult:
    if not found or None in found.values():
        return make_unknown_result(f"the limits of {setting.key}", "load the driver that provides them with modprobe")
    mismatches = (
        make_mismatch_error("drift", path, expected[path], found[path], scope.fix_command)
        for path in expected
        if found[path] != expected[path]
    )
    return evaluate_findings(list(found.values()), mismatches, list(expected.values()))


def _snapshot_limits(system: System, domains: list[LimitFiles]) -> LimitsSnapshot:
    return LimitsSnapshot([[(path, system.read_int(path)) for path in files] for files in domains])


def _restore_limits(system: System, snapshot: LimitsSnapshot) -> None:
    for items in snapshot.domains:
        files = {path: value for path, value in items if value is not None and system.exists(path)}
        if len(files) == len(items):
            _write_limit_files(system, files)


def _write_limit_files(system: System, files: LimitFiles) -> None:
    """Write `files` in an order in which the limits never cross, which i915 rejects."""
    min_path, *max_paths = files
    is_rising = files[min_path] > (system.read_int(max_paths[0]) or 0)
    for path in (*max_paths, min_path) if is_rising else files:
        if system.read_int(path) != files[path]:
            system.write_attribute(path, str(files[path]))
