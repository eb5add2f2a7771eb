"""An experiment's lease on the host: the original plan and the VMs that it started. The lease survives a kill."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.check import list_pending_boot_settings, make_reboot_error
from partitioner.enforce.journal import Generation, read_current_plan, read_generation, read_journal
from partitioner.enforce.undo import undo_plan
from partitioner.measure.target import refuse_running_vms
from partitioner.model.codec import encode_json
from partitioner.model.finding import CannotRun, CheckFailed, Finding, RebootPending, has_errors, make_error
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.operate.lifecycle import start_vms, stop_vms
from partitioner.resources.common.values import find_scalar_settings
from partitioner.resources.kernel.kinds import find_booted_argument
from partitioner.resources.kernel.settings import KERNEL_ARG
from partitioner.spec.types import Spec
from partitioner.system.host import System
from partitioner.system.locks import try_lock
from partitioner.system.paths import RUN, STATE
from partitioner.system.state_files import read_state
from partitioner.system.vms.hypervisor import list_running_domains, read_qemu_pid

LEASE_FILE = f"{STATE}/experiment.json"
_VM_TIMEOUT_S = 300.0


class Lease(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    sources: frozenset[str]
    """The `source` of each generation that an experiment has applied."""
    original: Generation | None
    boot: str = ""
    started: dict[str, int | None] = {}
    """The QEMU PID of each VM started during `boot`, or None while it is starting."""


@contextmanager
def lock_exclusively(path: Path, subject: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not try_lock(descriptor):
            raise CannotRun(make_error("busy", f"another experiment is using {subject}", "wait until it ends"))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def lock_machine(system: System) -> Iterator[None]:
    system.require_root("run an experiment that applies a spec")
    directory = system.resolve_path(f"{RUN}/experiment")
    directory.mkdir(parents=True, exist_ok=True)
    with lock_exclusively(directory, "this machine"):
        yield


def list_boot_differences(system: System, plan: Plan) -> list[str]:
    """Return the kernel arguments to add or remove before `plan` is in effect."""
    missing = list_pending_boot_settings(system, Generation(number=0, source="", plan=plan))
    not_enforced = (text for setting, text in find_scalar_settings(plan.settings, KERNEL_ARG) if not setting.enforced)
    unexpected = filter(None, (find_booted_argument(system, argument) for argument in not_enforced))
    return [*(f"with {setting.wanted}" for setting in missing), *(f"without {argument}" for argument in unexpected)]


class HostLease:
    """Applies each arm's plan and restores the original one. Requires `lock_machine`; construction changes nothing."""

    def __init__(self, system: System, source: str, progress: Progress) -> None:
        self._system, self._source, self._progress = system, source, progress
        journal = read_journal(system)
        numbers = (journal.staged and journal.staged.generation, journal.current)
        generations = [read_generation(system, number) for number in numbers if number]
        latest = next(iter(generations), None)
        lease = read_state(system, LEASE_FILE, Lease) if system.exists(LEASE_FILE) else None
        # If the user has applied or undone a plan since, that state is the one to restore.
        if lease and any(generation.source in lease.sources for generation in generations):
            lease = lease if generations[0].source in lease.sources else replace(lease, original=latest)
        else:
            if latest and list_pending_boot_settings(system, latest):
                raise RebootPending(make_reboot_error(system, journal, latest))
            lease = Lease(sources=frozenset(), original=latest)
        self._lease = lease
        self._applied: Spec | None = None

    def refuse_user_vms(self, planned_names: Iterable[str] = ()) -> None:
        plan = read_current_plan(self._system)
        names = list_running_domains(self._system) & {*planned_names, *(plan.vms if plan else ())}
        refuse_running_vms(
            plan,
            (name for name in names if not self._is_started_by_experiment(name)),
            "the experiment did not start it",
        )

    def apply_arm(self, spec: Spec, expected: Plan, with_vms: bool) -> None:
        """Apply the plan `expected`, and start its VMs if `with_vms`. VMs that already run under it keep running."""
        current = read_current_plan(self._system)
        self.refuse_user_vms(expected.vms)
        if not with_vms or encode_json(current) != encode_json(expected):
            self._stop_vms()
        self._save_lease(sources=self._lease.sources | {self._source})
        if spec != self._applied:
            self._progress("applying the arm's plan")
            apply_plan(self._system, expected, self._source, autostart=False)
            self._applied = spec
        if with_vms:
            self._start_vms(expected)

    def restore_host(self) -> list[Finding]:
        """Restore the original plan. Raise RebootPending if its kernel arguments require a reboot."""
        findings: list[Finding] = []
        if self._lease.sources:
            self._progress("restoring the machine")
            self.refuse_user_vms()
            self._stop_vms()
            if original := self._lease.original:
                apply_plan(self._system, original.plan, original.source, autostart=original.autostart)
            else:
                findings += undo_plan(self._system).findings
        self._system.remove_file(LEASE_FILE)
        return findings

    def _is_started_by_experiment(self, name: str) -> bool:
        lease = self._lease
        is_recorded = lease.boot == self._system.read_boot_id() and name in lease.started
        return is_recorded and lease.started[name] in (None, read_qemu_pid(self._system, name))

    def _start_vms(self, plan: Plan) -> None:
        def record_pids() -> None:
            self._save_lease(
                boot=self._system.read_boot_id(), started={name: read_qemu_pid(self._system, name) for name in plan.vms}
            )

        def report_progress(message: str) -> None:
            record_pids()
            self._progress(message)

        record_pids()
        findings = start_vms(self._system, (), _VM_TIMEOUT_S, report_progress)
        record_pids()
        if has_errors(findings):
            raise CheckFailed(*findings)

    def _stop_vms(self) -> None:
        if self._lease.started and read_current_plan(self._system):
            stop_vms(self._system, (), _VM_TIMEOUT_S, False, self._progress)
            self._save_lease(started={})

    def _save_lease(self, **changes: object) -> None:
        self._lease = replace(self._lease, **changes)
        self._system.save_file(LEASE_FILE, encode_json(self._lease), 0o600)
