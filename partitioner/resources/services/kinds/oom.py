"""The order in which the OOM killer selects the partition's processes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, override

from partitioner.model.failures import run_for_all
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Kind, Scope, evaluate_findings, make_mismatch_error
from partitioner.resources.services import settings
from partitioner.resources.services.plan.protection import LIBVIRT_DAEMONS
from partitioner.system.cgroups import CGROUP_ROOT
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import list_running_domains, read_qemu_pid

_SYSTEM_SLICE = f"{CGROUP_ROOT}/system.slice"

_DaemonScores = dict[str, int | None]
"""By daemon name. None if the process had exited."""


class _Process(NamedTuple):
    label: str
    pid: int
    found: int
    expected: int


class OomScores(Kind[settings.OomScores, _DaemonScores]):
    """The `oom_score_adj` of QEMU, the collectors and libvirt. Only libvirt's outlasts the VMs and is restored."""

    writes = True

    @override
    def check_state(self, scope: Scope, setting: Setting, expected: settings.OomScores) -> CheckResult:
        findings = [
            make_mismatch_error("drift", f"the oom_score_adj of {label} ({pid})", score, found, scope.fix_command)
            for label, pid, found, score in _find_mismatches(scope.system, expected)
        ]
        return evaluate_findings("not adjusted" if findings else "adjusted", findings, "adjusted")

    @override
    def take_snapshot(self, system: System, setting: Setting, expected: settings.OomScores) -> _DaemonScores:
        return {name: _read_score(system, pid) for name, pid in _find_daemons(system)}

    @override
    def write_value(self, system: System, setting: Setting, expected: settings.OomScores) -> None:
        run_for_all(
            _find_mismatches(system, expected), lambda process: _write_score(system, process.pid, process.expected)
        )

    @override
    def restore_snapshot(
        self, system: System, setting: Setting, expected: settings.OomScores, snapshot: _DaemonScores
    ) -> None:
        service_score = expected.service_score
        for name, pid in _find_daemons(system):
            if _read_score(system, pid) == service_score:
                original_score = snapshot.get(name) or 0
                # A daemon that already had this score at the snapshot received it from rtpart's libvirt hook.
                _write_score(system, pid, 0 if original_score == service_score else original_score)


def _find_mismatches(system: System, scores: settings.OomScores) -> Iterator[_Process]:
    service_score, realtime_vms = scores.service_score, scores.realtime_vms
    protected = [(name, pid, service_score) for name, pid in (*_find_daemons(system), *_find_collectors(system))]
    for name in sorted(list_running_domains(system)):
        label, pid = f"the QEMU of {name}", read_qemu_pid(system, name)
        if pid and name in realtime_vms:
            protected.append((label, pid, scores.realtime_score))
        elif pid and (score := _read_score(system, pid)) is not None and score <= service_score:
            # Every QEMU inherits the score of libvirt.
            yield _Process(label, pid, score, 0)
    for label, pid, expected in protected:
        if (score := _read_score(system, pid)) is not None and score > expected:
            yield _Process(label, pid, score, expected)


def _find_daemons(system: System) -> Iterator[tuple[str, int]]:
    for name in LIBVIRT_DAEMONS:
        if (pid := system.read_int(f"/run/{name}.pid")) and system.read_text(f"/proc/{pid}/comm") == name:
            yield name, pid


def _find_collectors(system: System) -> Iterator[tuple[str, int]]:
    for unit in system.list_directory(_SYSTEM_SLICE):
        if unit.startswith("rtpart-collector-"):
            yield from (
                (unit, int(pid)) for pid in (system.read_text(f"{_SYSTEM_SLICE}/{unit}/cgroup.procs") or "").split()
            )


def _read_score(system: System, pid: int) -> int | None:
    """Return None if the process has exited."""
    text = system.read_text(f"/proc/{pid}/oom_score_adj")
    return None if text is None else int(text)


def _write_score(system: System, pid: int, score: int) -> None:
    with suppress(FileNotFoundError, ProcessLookupError):
        system.write_attribute(f"/proc/{pid}/oom_score_adj", str(score))
