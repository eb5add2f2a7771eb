"""One measurement, from a request to a run directory."""

import os
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Event

from msgspec.structs import replace

from partitioner import __version__
from partitioner.agent.messages import Hello, StartLoad
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.journal import read_current_plan
from partitioner.machine.facts import Machine
from partitioner.measure.agents import Agent, connect_vm_agent, pin_thread, start_local_agent, start_loop
from partitioner.measure.cpu_locks import lock_cpus
from partitioner.measure.load_utilisation import check_load_utilisation
from partitioner.measure.outcome import Measurement, WriteFailed
from partitioner.measure.reboot_load import Reboots
from partitioner.measure.request import (
    BARE_METAL_LOOP,
    HMI_REBOOT,
    Request,
    check_request,
    configure_loop,
    get_raw_size,
)
from partitioner.measure.session import VOID, Session, Sink
from partitioner.measure.target import Target, choose_cpu, choose_vm, read_claimed_cpus
from partitioner.model.cpus import format_cpus, parse_cpus
from partitioner.model.finding import CannotRun, CheckFailed, Failure, Finding, Refused, make_error, make_warning
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.model.ptp import collect_clocks
from partitioner.model.setting import Audit
from partitioner.model.units import format_time
from partitioner.runs.fieldbus import check_bus, describe_bus
from partitioner.runs.format import INVENTORY_FILE, Audited, Run
from partitioner.system.host import System
from partitioner.system.outputs import check_disk_capacity, check_free
from partitioner.system.vms.hypervisor import list_running_domains
from partitioner.system.waiting import wait_until
lazy from partitioner.enforce import audit as auditing
lazy from partitioner.enforce.inventory import collect_inventory
lazy from partitioner.measure.causes.observer import HostObserver
lazy from partitioner.measure.frequencies import Cpufreq
lazy from partitioner.measure.writer import Writer

AUDIT_TIMEOUT_S = 120.0
_CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"


def run_measurement(system: System, request: Request, progress: Progress, interrupt: Event) -> Measurement:
    """Write a run to `request.out`.

    A failure before the first cycle raises and leaves no directory; a later one is recorded in the result. Any other
    exception, such as KeyboardInterrupt, propagates after the run has been saved as incomplete.
    """
    check_request(request)
    check_free(request.out)
    plan, machine, target = _select_target(system, request)
    with ExitStack() as stack:
        # A VM's collector admits one measurement at a time, and bare metal never uses the CPUs of a running VM.
        stack.enter_context(
            lock_cpus(system, machine, frozenset() if target.vm else target.loop_cpus, target.load_cpus)
        )
        stack.enter_context(pin_thread(target.housekeeping_cpus))
        before = _wait_for_audit(system, plan, interrupt) if request.require_audit else _run_audit(system, plan)
        session = _open_session(system, request, target, stack, interrupt)
        hello = session.receive_hello(wait_for_task=bool(request.task))
        if hello.loop is None or not hello.threads:
            remedy = "boot the guest with the kernel arguments that `rtpart plan` shows for it"
            raise CannotRun(make_error("no-loop", f"the agent in {target.vm} was given no rtpart.cpus", remedy))
        _require_pmu(request, plan, target, hello)
        run = Run(
            tool=f"rtpart {__version__}",
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            placement="vm" if target.vm else "bare-metal",
            vm=target.vm,
            host_cpus=tuple(sorted(target.loop_cpus)),
            representative=machine.virtual is False,
            host_kernel=machine.kernel.release,
            host_clocksource=system.read_text(_CLOCKSOURCE),
            agent=hello,
            loop=configure_loop(request, hello.loop if target.vm or request.wake == "own" else BARE_METAL_LOOP),
            duration_ns=request.duration_ns,
            stall_ns=request.stall_ns,
            fieldbus=describe_bus(hello.fieldbus),
            load=request.load,
            load_command=request.load_command,
            warm_up_ns=request.warm_up_ns,
            host_name=system.read_text("/proc/sys/kernel/hostname"),
            trial=request.trial,
            trace_ns=request.trace_ns,
            intrusive=request.trace_ns is not None,
            audit_before=_summarise_audit(before),
        )
        if request.raw:
            check_disk_capacity(
                request.out,
                _compute_raw_size(run),
                "set --out to a directory on another disk, lower --duration, or omit --raw",
            )
        check_bus(target.vm or "this host", hello, run.loop, bool(plan and target.vm and plan.vms[target.vm].fieldbus))
        if request.load and request.load != HMI_REBOOT:
            progress(f"starting the {request.load} load")
            session.start_load(request.load, run.warm_up_ns + run.duration_ns)
        # Resolve the lazy imports while the load starts. Later, they would disturb the first cycles.
        writer_type, cpufreq_type = Writer, Cpufreq
        inventory = collect_inventory(system, machine, plan) if plan else None
        observer = HostObserver(system, target, run, session.clock if target.vm else None, stack)
        session.start_run(run.loop, run.duration_ns, run.stall_ns, run.warm_up_ns)
        progress(f"measuring {target.vm or f'CPU {format_cpus(target.loop_cpus)}'} for {format_time(run.duration_ns)}")
        reboots = Reboots(system, target.load_vms if run.load == HMI_REBOOT else (), run.warm_up_ns)
        stack.callback(reboots.stop)
        writer = writer_type(request.out, run, request.raw, observer, cpufreq_type(system, machine, target.loop_cpus))
        write_error = None
        try:
            for name, document in (("machine.json", machine), ("plan.json", plan), ("audit-before.json", before)):
                writer.attach_document(name, document)
            writer.attach_document(INVENTORY_FILE, inventory)
            run = _record_run(system, session, writer, run, progress, reboots)
            stack.close()
            after = None
            # If this audit fails to run, the run is still saved, and the report notes the missing audit.
            with suppress(Failure, OSError), pin_thread(target.housekeeping_cpus):
                after = _run_audit(system, plan)
            run = replace(run, audit_after=_summarise_audit(after))
            writer.attach_document("audit-after.json", after)
        except WriteFailed as failure:
            write_error = failure
        except BaseException as exception:
            observer.stop()
            finding = make_error("run-incomplete", f"interrupted by {type(exception).__name__}", "measure again")
            _finalise_run(writer, request.out, _mark_incomplete(run, finding))
            raise
    return _finalise_run(writer, request.out, run, write_error)


def _finalise_run(
    writer: Writer, requested_path: Path, run: Run, write_error: WriteFailed | None = None
) -> Measurement:
    """Save the manifest. This is also tried after `write_error`, because space may have become available."""
    if (path := writer.get_path()) != requested_path:
        finding = make_warning("out-moved", "the run directory was renamed during the run", "use its new path")
        run = replace(run, findings=(*run.findings, finding))
    if write_error:
        run = _mark_incomplete(run, *write_error.findings)
    with closing(writer):
        try:
            run = writer.finish_run(run)
        except WriteFailed as failure:
            if not write_error:
                write_error, run = failure, _mark_incomplete(run, *failure.findings)
    return Measurement(path, run, writer.get_results(), write_error)


def _mark_incomplete(run: Run, *findings: Finding) -> Run:
    return replace(run, state="void" if run.state == "void" else "incomplete", findings=(*run.findings, *findings))


def _select_target(system: System, request: Request) -> tuple[Plan | None, Machine, Target]:
    plan, allowed = read_current_plan(system), frozenset(os.sched_getaffinity(0))
    if not request.bare_metal:
        target = choose_vm(request, plan, list_running_domains(system), allowed)
        return plan, probe_baseline(system), target
    if request.wake != "own":
        configure_loop(request, BARE_METAL_LOOP)
    system.require_live("measure")
    machine = probe_baseline(system)
    isolated = parse_cpus(system.read_text("/sys/devices/system/cpu/isolated") or "")
    return (
        plan,
        machine,
        choose_cpu(request, machine, read_claimed_cpus(system, plan, list_running_domains(system)), allowed, isolated),
    )


def _open_session(system: System, request: Request, target: Target, stack: ExitStack, interrupt: Event) -> Session:
    def register_agent(agent: Agent) -> Agent:
        return stack.enter_context(closing(agent))

    duration = request.warm_up_ns + request.duration_ns
    if target.vm:
        subject = register_agent(connect_vm_agent(system, target.vm))
    else:
        if request.task:
            # A separate agent runs the task, and terminates it even if rtpart is killed.
            task = f"export RTPART_CPU={format_cpus(target.loop_cpus)}\n{request.task}"
            register_agent(start_local_agent(system, "the task", duration, task)).send(StartLoad(0, "command", 0))
        mode: dict[str, object] = {"pmu": int(request.pmu), "wake": "own" if request.wake == "own" else "sleep"}
        if request.fieldbus:
            mode |= {"period": configure_loop(request, BARE_METAL_LOOP).period_ns, "bus_when": "run"}
            mode |= request.fieldbus.get_agent_arguments()
        subject = register_agent(start_loop(system, "this host", duration, target.loop_cpus, **mode))
    loaders = [register_agent(connect_vm_agent(system, name)) for name in target.load_vms if request.load != HMI_REBOOT]
    if target.load_cpus:
        with pin_thread(target.load_cpus):
            name = f"host CPUs {format_cpus(target.load_cpus)}"
            loaders.append(register_agent(start_local_agent(system, name, duration, request.load_command)))
    return Session(subject, loaders, interrupt)


def _require_pmu(request: Request, plan: Plan | None, target: Target, hello: Hello) -> None:
    planned = plan and target.vm and "rtpart.pmu=1" in plan.vms[target.vm].kernel_args
    if (request.pmu or planned) and not all(thread.pmu for thread in hello.threads):
        remedy = "a VM needs `pmu = true` in the spec, and a user task needs RTPART_PMU; the CPU must have counters"
        raise Refused(make_error("pmu-unavailable", "the loop cannot read hardware counters", remedy))


def _compute_raw_size(run: Run) -> int:
    loops = zip(run.periods_ns, run.agent.threads, strict=True)
    return sum(get_raw_size(run.duration_ns, period, thread.pmu) for period, thread in loops)


def _record_run(system: System, session: Session, writer: Sink, run: Run, progress: Progress, reboots: Reboots) -> Run:
    try:
        session.record_run(writer, run.warm_up_ns + run.duration_ns, progress)
        session.stop_load()
        reboots.stop()
        reboots.check_reboots()
        if (clocksource := system.read_text(_CLOCKSOURCE)) != run.host_clocksource:
            message = f"the host's clocksource changed from {run.host_clocksource} to {clocksource}"
            raise CheckFailed(make_error(VOID, message, "find the reason in the kernel log, and measure again"))
        run = replace(run, state="complete")
    except CheckFailed as error:
        is_void = any(finding.code == VOID for finding in error.findings)
        run = replace(run, state="void" if is_void else "incomplete", findings=error.findings)
    run = replace(run, load_proof=session.get_load_proof() + reboots.get_load_proof())
    return replace(run, findings=tuple(check_load_utilisation(run))) if run.state == "complete" else run


def _run_audit(system: System, plan: Plan | None) -> Audit | None:
    return None if plan is None else auditing.audit_host(system)


def _wait_for_audit(system: System, plan: Plan | None, interrupt: Event) -> Audit | None:
    """Repeat the audit until it passes, because clocks and user tasks need time after a VM has started.

    Raise CheckFailed after the timeout, or when `interrupt` is set.
    """
    audit: Audit | None = None

    def has_passed() -> bool:
        nonlocal audit
        audit = _run_audit(system, plan)
        return audit is None or audit.ok

    if not wait_until(has_passed, AUDIT_TIMEOUT_S, 2, interrupt) and audit:
        raise CheckFailed(*audit.findings, make_error("audit-failed", "the audit before the run fails", "rtpart audit"))
    return audit


def _summarise_audit(audit: Audit | None) -> Audited | None:
    if audit is None:
        return None
    failing = [setting.key for setting in audit.settings if setting.fails]
    failing = failing or [finding.code for finding in audit.findings if finding.severity == "error"]
    not_enforced = (setting.key for setting in audit.settings if setting.state == "not-enforced")
    return Audited(audit.ok, audit.generation, tuple(failing), tuple(not_enforced), collect_clocks(audit.settings))
