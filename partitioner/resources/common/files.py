"""Settings that are one file in /proc or /sys."""

from typing import override

from partitioner.model.cpus import format_cpus, format_mask, parse_cpus, parse_mask
from partitioner.model.failures import SettingError
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import (
    CheckResult,
    Kind,
    Scope,
    evaluate_findings,
    make_mismatch_error,
    make_unknown_result,
)
from partitioner.resources.common.values import decode_value
from partitioner.system.host import System


class FileValue(Kind[str, dict[str, str]]):
    """The setting's key is the path, and its value is the file's content."""

    writes = True
    batched = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: str) -> CheckResult:
        text = scope.system.read_text(setting.key)
        if text is None:
            return make_unknown_result(setting.key, "load the module or mount the file system that provides it")
        return self.compare_value(scope, setting, text)

    def compare_value(self, scope: Scope, setting: Setting, found: str) -> CheckResult:
        expected = decode_value(setting, str)
        drift = make_mismatch_error("drift", f"{setting.key}: {setting.why}", expected, found, scope.fix_command)
        return evaluate_findings(found, [drift] if found != expected else [])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: str) -> dict[str, str]:
        text = system.read_text(setting.key)
        if text is None:
            raise SettingError(f"{setting.key} is absent or unreadable")
        return {setting.key: text}

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        system.write_attribute(setting.key, expected)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: str, snapshot: dict[str, str]) -> None:
        for path, text in snapshot.items():
            if system.read_text(path) not in (text, None):
                system.write_attribute(path, text)
                if (found := system.read_text(path)) != text:
                    raise SettingError(f"{path} reads {found} after a write of {text}")

    @override
    def get_original_files(self, setting: Setting, expected: str, snapshot: dict[str, str]) -> dict[str, str | None]:
        return dict(snapshot)


class CpuMask(FileValue):
    """The file contains a hexadecimal mask, and the plan a CPU list."""

    @override
    def compare_value(self, scope: Scope, setting: Setting, found: str) -> CheckResult:
        return super().compare_value(scope, setting, format_cpus(parse_mask(found)))

    @override
    def write_value(self, system: System, setting: Setting, expected: str) -> None:
        system.write_attribute(setting.key, format_mask(parse_cpus(expected)))
