"""A VM's vCPUs, identity and kernel arguments, from the cores that are allocated to it."""

from msgspec.structs import asdict

from partitioner.machine.facts import Machine
from partitioner.model.cpus import Cpus, format_cpus
from partitioner.model.plan import Vcpu, VmPlan
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.values import make_setting
from partitioner.resources.cpu.plan.checks import MAX_VCPUS
from partitioner.resources.cpu.plan.pool import Claim, collect_cpus, get_first_cpu
from partitioner.resources.cpu.plan.scheduler import VCPU_PRIORITY, has_global_throttling
from partitioner.resources.memory.plan import select_bound_nodes
from partitioner.resources.vm.plan.identity import select_guest_uuid
from partitioner.resources.vm.settings import GuestKernelTuning
from partitioner.spec.types import STARTUP, VmSpec


def plan_vm(name: str, vm: VmSpec, claim: Claim, machine: Machine, host_cpus: Cpus, previous: VmPlan | None) -> VmPlan:
    vcpus = (
        _plan_realtime_vcpus(claim, machine, host_cpus)
        if vm.realtime
        else _plan_best_effort_vcpus(vm, claim, host_cpus)
    )
    return VmPlan(
        role=vm.role,
        uuid=select_guest_uuid(name, vm, machine, previous),
        cpus=collect_cpus(claim.all_cores),
        realtime_cpus=claim.cpus if vm.realtime else frozenset(),
        vcpus=vcpus,
        memory_bytes=vm.memory_bytes,
        nodes=select_bound_nodes(machine, vm, claim.cores),
        hugepage_bytes=vm.hugepage_bytes,
        kernel_args=_make_kernel_args(vm, len(vcpus)),
        builtin=vm.builtin,
        agent=vm.agent,
        loop=vm.loop,
    )


def plan_guest_tuning(layout: Layout) -> Planned:
    for name, vm in layout.realtime.items():
        if vm.agent and vm.loop:
            loops = format_cpus(range(1, len(vm.vcpus)))
            # A user task chooses its CPU and period. An experiment sets the loop for each run, after the guest's boot.
            is_agent_loop = vm.loop.wake != "own"
            tuning = GuestKernelTuning(
                isolated_cpus=loops,
                tickless_cpus=loops,
                irq_mask="1",
                loop_cpus=loops if is_agent_loop else None,
                loop=asdict(vm.loop) if is_agent_loop and STARTUP not in layout.spec.without else None,
            )
            reason = "the guest kernel isolates the vCPUs that run the loops"
            yield make_setting(tuning, f"tuning:{name}", reason, "vm", phase="vm-started", vm=name)


def _plan_realtime_vcpus(claim: Claim, machine: Machine, host_cpus: Cpus) -> tuple[Vcpu, ...]:
    housekeeping = Vcpu(host_cpus)
    if claim.housekeeping:
        # vCPU 0 can be busy for long, so it is FIFO only where the kernel still schedules the host's threads.
        priority = None if has_global_throttling(machine.kernel) else VCPU_PRIORITY
        housekeeping = Vcpu(frozenset({get_first_cpu(claim.housekeeping)}), priority)
    return (housekeeping, *(Vcpu(frozenset({cpu}), VCPU_PRIORITY) for cpu in sorted(claim.cpus)))


def _plan_best_effort_vcpus(vm: VmSpec, claim: Claim, host_cpus: Cpus) -> tuple[Vcpu, ...]:
    cpus = claim.cpus or host_cpus
    count = vm.vcpus or min(len(cpus), MAX_VCPUS)
    if count != len(claim.cpus):
        return (Vcpu(cpus),) * count
    # Siblings get adjacent vCPUs, which is how the guest sees the threads of a core.
    return tuple(Vcpu(frozenset({cpu})) for core in claim.cores for cpu in sorted(core.cpus & cpus))


def _make_kernel_args(vm: VmSpec, vcpus: int) -> tuple[str, ...]:
    if vm.loop is None:
        return ()
    loops = format_cpus(range(1, vcpus))
    isolation = [f"isolcpus=managed_irq,domain,{loops}", f"nohz_full={loops}", "irqaffinity=0"]
    # A tickless CPU would migrate the loop's timer to vCPU 0, and every wake-up would wait for that vCPU.
    timer_args = ["nowatchdog", "tsc=nowatchdog", "skew_tick=1", "sysctl.kernel.timer_migration=0"]
    # These stop two timers on every vCPU: the TSC_ADJUST check, and machine-check polling (a VM exit per bank).
    timer_args += ["tsc=reliable", "mce=ignore_ce"]
    # At short periods, halt polling in the guest would never yield the host CPU. The host's halt polling does.
    idle = ["idle=poll"] if vm.guest_idle == "poll" else ["cpuidle.off=1"]
    agent = [
        f"rtpart.cpus={loops}",
        f"rtpart.period={vm.loop.period_ns}",
        f"rtpart.deadline={vm.loop.deadline_ns}",
        f"rtpart.working_set={vm.loop.working_set_bytes}",
        f"rtpart.wake={vm.loop.wake}",
        *(["rtpart.pmu=1"] if vm.pmu else []),
    ]
    return (*isolation, *timer_args, *idle, *(agent if vm.agent else ()))
