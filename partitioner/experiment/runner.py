"""Running an experiment's remaining runs, and restoring the host afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.journal import read_latest_plan
from partitioner.experiment import directory
from partitioner.experiment.design import Experiment, Slot
from partitioner.experiment.disk_space import check_disk_space
from partitioner.experiment.host_lease import HostLease, list_boot_differences, lock_exclusively, lock_machine
from partitioner.experiment.preflight import plan_arms
from partitioner.measure.measurement import run_measurement
from partitioner.measure.target import read_claimed_cpus
from partitioner.model.cpus import format_cpus, union_cpus
from partitioner.model.finding import CannotRun, CheckFailed, Failure, Finding, RebootPending, Refused, make_error
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.report.comparison import Comparison, compare_runs
from partitioner.report.render.export import Targets, write_files
from partitioner.report.summary import summarise_paths
from partitioner.report.types import Limits
from partitioner.runs.format import Run, Trial, read_run
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import list_running_domains

_RESUME_REMEDY = "run the same command again: it resumes where it stopped"
_INTERRUPTED = make_error("interrupted", "the experiment was interrupted", _RESUME_REMEDY)


class Outcome(Struct, frozen=True):
    runs: tuple[Path, ...]
    report: Comparison
    """Its findings include those of restoring the machine."""
    page: Path
    reboot_pending: bool = False
    """All runs are complete, and the original plan takes effect at the next boot."""


def run_experiment(
    system: System, experiment: Experiment, output_directory: Path, progress: Progress, interrupt: Event
) -> Outcome:
    """Run the remaining runs of `experiment` into `output_directory`, and restore the host.

    Raise RebootPending, without rebooting, if the remaining runs need other kernel arguments. After any other failure
    the host is restored too. A second call resumes at the first missing run.
    """
    with ExitStack() as stack:
        lease = None
        if any(arm.spec for arm in experiment.arms):
            stack.enter_context(lock_machine(system))
            lease = HostLease(system, experiment.source, progress)
        machine = probe_baseline(system)
        manifest = directory.build_manifest(experiment, machine)
        directory.check_output_directory(output_directory, manifest)
        plans = plan_arms(experiment, machine, read_latest_plan(system))
        check_disk_space(experiment, plans, output_directory)
        if lease and not all(directory.get_run_path(output_directory, slot).exists() for slot in experiment.order):
            lease.refuse_user_vms(name for plan in plans.values() for name in plan.vms)
            _refuse_claims(system, plans)
        output_directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_exclusively(output_directory, str(output_directory)))
        directory.write_manifest(output_directory, manifest)
        try:
            _Runner(system, experiment, output_directory, plans, lease, progress, interrupt).run_all()
        except RebootPending:
            raise
        except BaseException as error:
            _raise_with(error, _restore_host(lease)[0])
        findings, reboot = _restore_host(lease)
    # The report lists the arms in the order of the experiment file, not in execution order.
    arm_indices = {arm.name: index for index, arm in enumerate(experiment.arms)}
    listed = sorted(experiment.order, key=lambda slot: arm_indices[slot.arm.name])
    runs = tuple(directory.get_run_path(output_directory, slot) for slot in listed)
    try:
        report = compare_runs(summarise_paths(runs, Limits()))
        write_files(report, Targets(html=output_directory / directory.PAGE))
    except (Failure, OSError) as error:
        _raise_with(error, findings)
    return Outcome(
        runs, replace(report, findings=(*report.findings, *findings)), output_directory / directory.PAGE, reboot
    )


def abandon_experiment(system: System, progress: Progress) -> list[Finding]:
    """Restore a host that is still leased by a killed experiment, or by one that waits for a reboot."""
    with lock_machine(system):
        return HostLease(system, "", progress).restore_host()


def _restore_host(lease: HostLease | None) -> tuple[list[Finding], bool]:
    try:
        return lease.restore_host() if lease else [], False
    except RebootPending as pending:
        return list(pending.findings), True
    except (Failure, OSError) as error:
        remedy = "check the host with `rtpart status` and `journalctl -k`, then run: rtpart experiment --restore"
        return [make_error("restore-failed", f"the machine is not as it was: {error}", remedy)], False


def _raise_with(error: BaseException, findings: list[Finding]) -> NoReturn:
    """Raise `error` with the `findings` of the restore added, so that the host's state is always reported."""
    if isinstance(error, Failure):
        raise type(error)(*error.findings, *findings) from None
    if findings and isinstance(error, OSError):
        raise CannotRun(
            make_error("os-error", str(error), f"check the file system of --out, and {_RESUME_REMEDY}"), *findings
        ) from None
    if findings and isinstance(error, KeyboardInterrupt):
        raise CheckFailed(_INTERRUPTED, *findings) from None
    raise error


def _refuse_claims(system: System, plans: dict[str, Plan]) -> None:
    """Raise Refused if an unmanaged VM runs on an isolated CPU of `plans`: it may be a PLC too."""
    managed_vms = {name for plan in (*plans.values(), read_latest_plan(system)) if plan for name in plan.vms}
    isolated_cpus = union_cpus(plan.isolated for plan in plans.values())
    for name, cpus in read_claimed_cpus(system, None, list_running_domains(system) - managed_vms).items():
        if cpus & isolated_cpus:
            message = f"CPU {format_cpus(cpus & isolated_cpus)} belongs to the running VM {name}"
            raise Refused(make_error("cpu-in-use", message, "stop that VM when it is safe"))


class _Runner:
    def __init__(
        self,
        system: System,
        experiment: Experiment,
        output_directory: Path,
        plans: dict[str, Plan],
        lease: HostLease | None,
        progress: Progress,
        interrupt: Event,
    ) -> None:
        self._system, self._experiment, self._output_directory, self._plans = (
            system,
            experiment,
            output_directory,
            plans,
        )
        self._lease, self._progress, self._interrupt = lease, progress, interrupt
        self._order = experiment.order
        completed_paths = (
            path for slot in self._order if (path := directory.get_run_path(output_directory, slot)).exists()
        )
        self._first_run = next((read_run(path)[0] for path in completed_paths), None)

    def run_all(self) -> None:
        """Run every missing slot that the current kernel arguments allow, in the seeded order."""
        pending_slots = []
        for number, slot in enumerate(self._order, start=1):
            plan = self._plans.get(slot.arm.name)
            if directory.get_run_path(self._output_directory, slot).exists():
                continue
            if plan and list_boot_differences(self._system, plan):
                pending_slots.append(slot)
                continue
            self._check_interrupt()
            self._progress(f"run {number} of {len(self._order)}: {slot.arm.name}, repeat {slot.repeat}")
            self._run_slot(slot, plan)
        if pending_slots:
            self._request_reboot(pending_slots)

    def _run_slot(self, slot: Slot, plan: Plan | None) -> None:
        arm, experiment = slot.arm, self._experiment
        trial = Trial(
            experiment=experiment.name,
            arm=arm.name,
            repeat=slot.repeat,
            factors=arm.factors,
            seed=experiment.seed,
            arm_index=experiment.arms.index(arm),
        )
        request = replace(arm.request, out=directory.find_attempt_path(self._output_directory, slot), trial=trial)
        if plan and arm.spec and arm.vm and self._lease:
            self._lease.apply_arm(arm.spec, plan, with_vms=not request.bare_metal)
            if request.bare_metal:
                # The load uses the same CPUs as in the VM arms.
                hmi = union_cpus(vm.cpus for vm in plan.vms.values() if vm.role == "best-effort")
                load_cpus = hmi if hmi and request.load != "command" else plan.host.cpus
                request = replace(request, cpu=min(plan.vms[arm.vm].realtime_cpus), load_cpus=load_cpus)
        elif self._first_run:
            request = replace(request, cpu=self._first_run.host_cpus[0])
        self._check_interrupt()
        measurement = run_measurement(self._system, request, self._progress, self._interrupt)
        if measurement.write_error:
            raise measurement.write_error
        run, _ = read_run(request.out)
        if reasons := list(_list_rejection_reasons(run, self._first_run or run)):
            self._check_interrupt()
            message = f"{request.out} does not count: {'; '.join(reasons)}"
            raise CheckFailed(
                make_error("run-rejected", message, f"read `rtpart report {request.out}`, and {_RESUME_REMEDY}")
            )
        directory.accept_attempt(self._output_directory, slot, request.out)
        self._first_run = self._first_run or run

    def _request_reboot(self, pending_slots: list[Slot]) -> None:
        arm = pending_slots[0].arm
        assert self._lease and arm.spec
        plan = self._plans[arm.name]
        self._check_interrupt()
        with suppress(RebootPending):
            self._lease.apply_arm(arm.spec, plan, with_vms=False)
        differences = ", ".join(list_boot_differences(self._system, plan))
        message = f"{len(pending_slots)} runs are left; the next needs a boot {differences}"
        remedy = f"reboot when it is safe, and {_RESUME_REMEDY}. `rtpart experiment --restore` abandons the experiment"
        raise RebootPending(make_error("reboot-pending", message, remedy))

    def _check_interrupt(self) -> None:
        if self._interrupt.is_set():
            raise CheckFailed(_INTERRUPTED)


def _list_rejection_reasons(run: Run, first: Run) -> Iterator[str]:
    if run.state != "complete":
        yield "; ".join(finding.message for finding in run.findings) or f"it is {run.state}"
    if run.audit_before and not (run.audit_after and run.audit_after.ok):
        yield f"the audit after it failed: {', '.join(run.audit_after.failing if run.audit_after else ['no result'])}"
    if run.audit_before and run.audit_after and run.audit_before.generation != run.audit_after.generation:
        yield "another plan was applied while it ran"
    if run.host_cpus != first.host_cpus:
        yield f"it ran on CPU {format_cpus(run.host_cpus)}, and the others on {format_cpus(first.host_cpus)}"
    if run.agent.binary != first.agent.binary:
        yield "its agent is another binary than the others'; install the same one on the host and in the guest"
