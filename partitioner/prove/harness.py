"""Exclusive use of the machine for a proof, and a pointer chase on one of its CPUs."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from threading import Event

import numpy as np
from msgspec.structs import replace

from partitioner.agent.messages import LoopConfig, RunState, Samples
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.check import check_setting
from partitioner.enforce.journal import lock_host, read_current_plan, read_latest_plan
from partitioner.enforce.transaction import apply_temporarily, recover_journal
from partitioner.measure.agents import pin_thread, start_local_agent, start_loop
from partitioner.measure.cpu_locks import lock_cpus
from partitioner.measure.recorder import read_samples
from partitioner.measure.session import Session
from partitioner.measure.target import refuse_running_vms, select_name
from partitioner.model.cpus import Cpus
from partitioner.model.finding import CheckFailed, Finding, Refused, make_error, make_warning
from partitioner.model.plan import Plan
from partitioner.model.progress import Progress
from partitioner.model.setting import Setting
from partitioner.planning.planner import make_plan
from partitioner.resources.common.kind import Scope
from partitioner.resources.common.settings import MSR_DRIVER
from partitioner.resources.common.values import find_scalar_settings
from partitioner.runs.arrays import Records
from partitioner.spec.types import Spec
from partitioner.system.host import System
from partitioner.system.vms.hypervisor import list_running_domains

BackgroundTask = Callable[[Event], None]
"""Runs in a thread during a pointer chase, until the event is set."""
INTERRUPTED = make_error("interrupted", "interrupted; all settings were restored", "run the command again")


def is_tuning(setting: Setting) -> bool:
    return setting.resource in ("cache", "frequency", "idle") or any(find_scalar_settings([setting], MSR_DRIVER))


class Harness:
    def __init__(self, system: System, progress: Progress, interrupt: Event) -> None:
        self.system, self.progress, self.interrupt = system, progress, interrupt
        self.machine = probe_baseline(system)
        self.representative = self.machine.virtual is False

    def list_warnings(self) -> list[Finding]:
        message = "this is a virtual machine, so its timing is not representative of any hardware"
        return (
            []
            if self.representative
            else [make_warning("not-representative", message, "run the proof on the physical machine")]
        )

    def select_plan_and_vm(
        self, spec: Spec | None, vm: str | None, spec_key: str, has_feature: Callable[[Plan, str], bool]
    ) -> tuple[Plan, str]:
        """Return the plan of `spec`, or the applied plan, and its real-time VM for which `has_feature` is true."""
        plan = make_plan(spec, self.machine, read_latest_plan(self.system)) if spec else read_current_plan(self.system)
        if plan is None:
            raise Refused(
                make_error("not-applied", "no plan is applied on this machine", "pass a spec file as the last argument")
            )
        names = [name for name, vm_plan in plan.vms.items() if vm_plan.role == "realtime" and has_feature(plan, name)]
        if not names:
            raise Refused(
                make_error(
                    "nothing-to-prove", f"no real-time VM has a fixed `{spec_key}`", f"set `{spec_key}` in the spec"
                )
            )
        return plan, select_name(vm, names, f"real-time VM with a `{spec_key}`")

    def apply_tuning(
        self, plan: Plan, settings: Iterable[Setting], disturbed: Iterable[Setting] = ()
    ) -> AbstractContextManager[object]:
        """Temporarily replace the applied cache, frequency and idle settings with `settings`."""
        return apply_temporarily(self.system, replace(plan, settings=tuple(settings)), is_tuning, disturbed)

    def is_enforced(self, plan: Plan, settings: Iterable[Setting]) -> bool:
        scope = Scope(self.system, plan, "")
        return all(check_setting(scope, setting).state != "not-enforced" for setting in settings)

    def run_chase(
        self,
        cpu: int,
        loop: LoopConfig,
        duration_ns: int,
        other_cpus: Cpus,
        load: str | None = None,
        background_task: BackgroundTask | None = None,
    ) -> Records:
        """Run `loop` on `cpu` and return every cycle. `load` and rtpart itself run on `other_cpus`."""
        if not other_cpus:
            remedy = "assign a core that shares the same L3 to the host or to a best-effort VM"
            raise Refused(make_error("load-impossible", f"no CPU beside {cpu} is free to run a load", remedy))
        if self.interrupt.is_set():
            raise CheckFailed(INTERRUPTED)
        cycles, done = _Cycles(), Event()
        with ExitStack() as stack:
            stack.enter_context(
                lock_cpus(self.system, self.machine, frozenset({cpu}), other_cpus if load else frozenset())
            )
            stack.enter_context(pin_thread(other_cpus))
            subject = stack.enter_context(closing(start_loop(self.system, f"CPU {cpu}", duration_ns, frozenset({cpu}))))
            loaders = []
            if load:
                loaders.append(
                    stack.enter_context(closing(start_local_agent(self.system, "the neighbours", duration_ns)))
                )
            session = Session(subject, loaders, self.interrupt)
            session.receive_hello()
            if load:
                session.start_load(load, duration_ns)
            session.start_run(loop, duration_ns, 0)
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(background_task or Event.wait, done)
                try:
                    session.record_run(cycles, duration_ns, lambda _: None)
                finally:
                    done.set()
            future.result()
            session.stop_load()
        return cycles.get_records()


class _Cycles:
    def __init__(self) -> None:
        self._batches: list[Records] = []
        self._cycle_count = 0

    def add_item(self, item: object) -> None:
        if isinstance(item, Samples):
            self._batches.append(read_samples(item))
        elif isinstance(item, RunState):
            self._cycle_count = item.loops[0].cycles

    def get_records(self) -> Records:
        """Return all cycles, or raise CheckFailed if any was lost, because that could be the worst one."""
        if not self._batches:
            raise CheckFailed(make_error("no-data", "the loop completed no cycle", "increase --duration"))
        if (lost_count := self._cycle_count - sum(map(len, self._batches))) > 0:
            message = f"the samples of {lost_count:,} cycles were lost"
            raise CheckFailed(make_error("no-data", message, "reduce the load on the housekeeping CPUs"))
        return np.concatenate(self._batches)


@contextmanager
def open_harness(system: System, progress: Progress, interrupt: Event) -> Iterator[Harness]:
    """Refuse if any VM runs, and block `rtpart up` until the context exits."""
    system.require_root("run a proof")
    with lock_host(system):
        if names := list_running_domains(system):
            refuse_running_vms(read_current_plan(system), names, "a proof disturbs every core")
        recover_journal(system)
        yield Harness(system, progress, interrupt)
