"""The resctrl file system and its groups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from msgspec import Struct, to_builtins

from partitioner.machine.facts import ResctrlGroup
from partitioner.machine.resctrl import INFO, RESCTRL, get_schemata_radix, parse_schemata, read_groups, read_schemata
from partitioner.model.cpus import format_cpus, parse_cpus
from partitioner.model.failures import SettingError
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.setting import Setting
from partitioner.resources.cache.settings import DefaultSchemata, FullMasks, Group, Schemata
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.common.values import find_settings
from partitioner.system.host import System
from partitioner.system.locks import acquire_lock

_MOUNT_COMMAND = ("mount", "-t", "resctrl", "resctrl", RESCTRL)
_MOUNT_REMEDY = f"run `{' '.join(_MOUNT_COMMAND)}`, add the mount to /etc/fstab, and apply the spec again"


class MountSnapshot(Struct, frozen=True):
    mounted: bool


class DefaultGroupSnapshot(Struct, frozen=True):
    schemata: str | None
    """The content of the file, or None if it was unreadable."""


class GroupSnapshot(Struct, frozen=True):
    group: Group | None
    """None if the group did not exist."""


class Mount(Kind[FullMasks, MountSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: FullMasks) -> CheckResult:
        if not scope.system.exists(INFO):
            message = "resctrl is not mounted, so no cache class exists"
            return evaluate_findings(None, [make_error("drift", message, scope.fix_command)])
        if isinstance(expected, str):
            return CheckResult("ok", expected)
        found = {name: scope.system.read_text(f"{INFO}/{name}/cbm_mask") for name in expected}
        masks = {name: mask or "none" for name, mask in found.items()}
        subject = "resctrl's cbm_mask differs from the plan's"
        mismatch = make_mismatch_error("cat-unavailable", subject, expected, masks, _MOUNT_REMEDY)
        return evaluate_findings(found, [mismatch] if found != expected else [])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: FullMasks) -> MountSnapshot:
        return MountSnapshot(system.exists(INFO))

    @override
    def write_value(self, system: System, setting: Setting, expected: FullMasks) -> None:
        if not system.exists(INFO):
            system.run_command(*_MOUNT_COMMAND)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: FullMasks, snapshot: MountSnapshot) -> None:
        if snapshot.mounted:
            self.write_value(system, setting, expected)
        # Unmounting deletes every group, including unmanaged ones that were created after the apply.
        elif (
            system.exists(INFO) and not any(read_groups(system)) and not system.list_directory(f"{RESCTRL}/mon_groups")
        ):
            system.run_command("umount", RESCTRL)

    @override
    def get_original_files(
        self, setting: Setting, expected: FullMasks, snapshot: MountSnapshot
    ) -> dict[str, str | None]:
        return {} if snapshot.mounted else {INFO: None}


class DefaultGroup(Kind[DefaultSchemata, DefaultGroupSnapshot]):
    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: DefaultSchemata) -> CheckResult:
        found = _read_matching_schemata(scope.system, RESCTRL, expected.schemata)
        subject = "the masks of the default resctrl group differ from the plan"
        mismatch = make_mismatch_error("cache-overlap", subject, expected.schemata, found, scope.fix_command)
        return evaluate_findings({"schemata": found}, [mismatch] if found != expected.schemata else [])

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: DefaultSchemata) -> DefaultGroupSnapshot:
        return DefaultGroupSnapshot(system.read_text(f"{RESCTRL}/schemata"))

    @override
    def write_value(self, system: System, setting: Setting, expected: DefaultSchemata) -> None:
        with _lock_resctrl(system):
            _write_schemata(system, RESCTRL, expected.schemata)

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: DefaultSchemata, snapshot: DefaultGroupSnapshot
    ) -> None:
        if not system.exists(INFO):
            return
        schemata = _format_schemata(parse_schemata(snapshot.schemata or ""))
        cache_masks = {name: domains for name, domains in schemata.items() if get_schemata_radix(name) == 16}
        with _lock_resctrl(system):
            _write_schemata(system, RESCTRL, cache_masks)

    @override
    def get_original_files(
        self, setting: Setting, expected: DefaultSchemata, snapshot: DefaultGroupSnapshot
    ) -> dict[str, str | None]:
        return {f"{RESCTRL}/schemata": snapshot.schemata}


class ManagedGroup(Kind[Group, GroupSnapshot]):
    """A group that is assigned CPUs and not tasks, so it needs no thread ids and also covers kernel threads."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: Group) -> CheckResult:
        system, directory = scope.system, _get_group_directory(setting)
        if not system.exists(directory):
            return evaluate_findings(None, [make_error("drift", f"{directory} does not exist", scope.fix_command)])
        cpus = format_cpus(parse_cpus(system.read_text(f"{directory}/cpus_list") or ""))
        found = to_builtins(Group(_read_matching_schemata(system, directory, expected.schemata), cpus))
        planned = to_builtins(Group(expected.schemata, expected.cpus))
        drift = make_mismatch_error("drift", f"{directory}: {setting.why}", planned, found, scope.fix_command)
        overlaps = dict.fromkeys(_find_overlaps(scope, setting, expected))
        return evaluate_findings(found, [drift, *overlaps] if found != planned else overlaps, planned)

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: Group) -> GroupSnapshot:
        directory = _get_group_directory(setting)
        if not system.exists(directory):
            return GroupSnapshot(None)
        schemata = _format_schemata(read_schemata(system, directory))
        return GroupSnapshot(Group(schemata, system.read_text(f"{directory}/cpus_list")))

    @override
    def write_value(self, system: System, setting: Setting, expected: Group) -> None:
        _write_group(system, _get_group_directory(setting), expected)

    @override
    def restore_snapshot(self, system: System, setting: Setting, expected: Group, snapshot: GroupSnapshot) -> None:
        directory = _get_group_directory(setting)
        if snapshot.group is not None:
            _write_group(system, directory, snapshot.group)
        elif system.exists(directory):
            with _lock_resctrl(system):
                system.remove_directory(directory)


def _write_group(system: System, directory: str, group: Group) -> None:
    with _lock_resctrl(system):
        if not system.exists(directory):
            system.make_directory(directory)
        _write_schemata(system, directory, group.schemata)
        system.write_attribute(f"{directory}/cpus_list", group.cpus or "")


def _find_overlaps(scope: Scope, setting: Setting, expected: Group) -> Iterator[Finding]:
    """Yield a finding for each other user of the ways that are private to `expected`."""
    system, name = scope.system, _get_group_name(setting)
    managed_names = {_get_group_name(managed) for managed, _ in find_settings(scope.plan.settings, Group)}
    # Each managed group is checked by a separate setting. During an apply, some of their masks are not yet written.
    others = {other: group for other, group in read_groups(system) if other not in managed_names}
    others["the default group"] = ResctrlGroup(read_schemata(system, RESCTRL), in_use=True)
    for resource, domains in expected.private.items():
        shareable = system.read_int(f"{INFO}/{resource}/shareable_bits", 16) or 0
        for domain in domains:
            mask = int(expected.schemata[resource][domain], 16)
            if mask & shareable:
                message = f"I/O or the GPU also uses the ways {mask & shareable:#x} of {name}"
                yield make_error("cache-ways-shared", message, _MOUNT_REMEDY)
            for other, group in others.items():
                if shared := mask & group.schemata.get(resource, {}).get(int(domain), 0):
                    message = f"{other} overlaps the {resource} ways {shared:#x} of {name}"
                    remedy = (
                        scope.fix_command if " " in other else f"narrow the masks of {RESCTRL}/{other}, or remove it"
                    )
                    yield (make_error if group.in_use else make_warning)("cache-overlap", message, remedy)


def _get_group_name(setting: Setting) -> str:
    return setting.key.removeprefix("resctrl:")


def _get_group_directory(setting: Setting) -> str:
    return f"{RESCTRL}/{_get_group_name(setting)}"


def _format_schemata(schemata: dict[str, dict[int, int]]) -> Schemata:
    return {
        name: {
            str(domain): f"{value:x}" if get_schemata_radix(name) == 16 else str(value)
            for domain, value in domains.items()
        }
        for name, domains in schemata.items()
    }


def _read_matching_schemata(system: System, directory: str, expected: Schemata) -> Schemata:
    """Return the values of the group in `directory` for the resources and domains of `expected`."""
    found = _format_schemata(read_schemata(system, directory))
    return {
        name: {domain: found.get(name, {}).get(domain, "none") for domain in domains}
        for name, domains in expected.items()
    }


def _write_schemata(system: System, directory: str, schemata: Schemata) -> None:
    """Write `schemata` in a single write, which the kernel applies atomically."""
    if _read_matching_schemata(system, directory, schemata) != schemata:
        lines = (f"{name}:{';'.join(map('='.join, domains.items()))}" for name, domains in schemata.items())
        system.write_attribute(f"{directory}/schemata", "\n".join(lines))


@contextmanager
def _lock_resctrl(system: System) -> Iterator[None]:
    """Hold the lock that libvirt and pqos use, and add `last_cmd_status` to any OSError."""
    descriptor = os.open(system.resolve_path(RESCTRL), os.O_RDONLY | os.O_DIRECTORY)
    try:
        acquire_lock(descriptor)
        yield
    except OSError as exception:
        reason = system.read_text(f"{INFO}/last_cmd_status")
        raise exception if reason in (None, "ok") else SettingError(f"{exception}: {reason}") from None
    finally:
        os.close(descriptor)
