"""Selecting the VM or CPU to measure, and the VMs or CPUs for the load."""

import shlex
from collections.abc import Iterable, Sequence

from msgspec import Struct

from partitioner.machine.facts import Machine
from partitioner.measure.request import Request
from partitioner.model.cpus import Cpus, format_cpus, union_cpus
from partitioner.model.finding import CheckFailed, Refused, make_error, suggest_name
from partitioner.model.finding_codes import FindingCode
from partitioner.model.plan import Plan
from partitioner.system.host import System
lazy from partitioner.system.vms.live_domain import read_pinned_cpus


class Target(Struct, frozen=True, kw_only=True):
    vm: str | None = None
    loop_cpus: Cpus
    housekeeping_cpus: Cpus
    """The CPU affinity of rtpart itself during the measurement."""
    load_vms: tuple[str, ...] = ()
    load_cpus: Cpus = frozenset()


def choose_vm(request: Request, plan: Plan | None, running: frozenset[str], allowed: Cpus) -> Target:
    if plan is None:
        remedy = "run `rtpart apply SPEC` and `rtpart up`, or measure this host with --bare-metal"
        raise Refused(make_error("not-applied", "no plan is applied, so there is no VM to measure", remedy))
    realtime = [name for name, vm in plan.vms.items() if vm.role == "realtime"]
    if not realtime:
        raise Refused(make_error("vm-unknown", "the plan has no real-time VM", "measure this host with --bare-metal"))
    name = select_name(request.vm, realtime, "real-time VM")
    if not plan.vms[name].agent:
        remedy = "install the agent in the guest and set `agent = true`, or use the guest's own tools"
        raise CheckFailed(make_error("no-data", f"{name} has no agent: its latency is not measured", remedy))
    if name not in running:
        raise CheckFailed(make_error("no-data", f"{name} is not running", "run `rtpart up`"))
    loaded = [other for other, vm in plan.vms.items() if vm.role == "best-effort" and vm.agent and other in running]
    # The built-in guest has no disk, so the load uses the host's disk instead.
    on_host = request.load == "command" or (request.load == "disk" and all(plan.vms[vm].builtin for vm in loaded))
    loaded = [vm for vm in loaded if request.load != "disk" or not plan.vms[vm].builtin]
    if request.load and not on_host and not loaded:
        remedy = "start one with `rtpart up`, or omit --load"
        raise Refused(make_error("load-impossible", "no running best-effort VM has an agent to run the load", remedy))
    return Target(
        vm=name,
        loop_cpus=plan.vms[name].realtime_cpus,
        housekeeping_cpus=allowed & plan.host.cpus or allowed,
        load_vms=tuple(loaded) if request.load and not on_host else (),
        load_cpus=plan.host.cpus if on_host else frozenset(),
    )


def select_name(requested: str | None, names: Sequence[str], description: str) -> str:
    """Return `requested`, or the only one of `names`, which is not empty. `description` labels them in errors."""
    if requested is None and len(names) > 1:
        raise Refused(
            make_error("vm-unknown", f"there is more than one {description}: {', '.join(names)}", "name one with --vm")
        )
    if requested is not None and requested not in names:
        raise Refused(
            make_error(
                "vm-unknown", f"the plan has no {description} named {requested!r}", suggest_name(requested, names)
            )
        )
    return requested or names[0]


def refuse_running_vms(plan: Plan | None, names: Iterable[str], reason: str) -> None:
    """Raise Refused for the running VMs `names`, if any. A VM outside `plan` may be a PLC too."""
    errors = []
    for name in sorted(names):
        vm = plan.vms.get(name) if plan else None
        code: FindingCode = "rt-vm-running" if vm and vm.role == "realtime" else "vm-running"
        stop = shlex.join(["rtpart", "down", name] if vm else ["virsh", "shutdown", name])
        errors.append(make_error(code, f"{name} is running, and {reason}", f"when it is safe to stop: {stop}"))
    if errors:
        raise Refused(*errors)


def read_claimed_cpus(system: System, plan: Plan | None, running: frozenset[str]) -> dict[str, Cpus]:
    """Return the CPUs that each VM in `running` reserves or is pinned to, including unmanaged VMs."""
    claims = {}
    for name in running:
        if plan and (vm := plan.vms.get(name)):
            claims[name] = vm.cpus | union_cpus(vcpu.cpus for vcpu in vm.vcpus)
        elif (cpus := read_pinned_cpus(system, name)) is not None:
            claims[name] = cpus
        else:
            system.require_root(f"see which CPUs the running VM {name} has")
    return claims


def add_siblings(machine: Machine, cpus: Cpus) -> Cpus:
    return cpus | union_cpus(core.cpus for core in machine.cores if core.cpus & cpus)


def choose_cpu(request: Request, machine: Machine, claims: dict[str, Cpus], allowed: Cpus, isolated: Cpus) -> Target:
    claims = {name: add_siblings(machine, cpus) for name, cpus in claims.items()}
    free = machine.cpus - union_cpus(claims.values())
    cpu = max(free & isolated or free & allowed or allowed) if request.cpu is None else request.cpu
    if cpu not in machine.cpus:
        remedy = f"set --cpu to one of {format_cpus(machine.cpus)}"
        raise Refused(make_error("cpulist-invalid", f"CPU {cpu} is offline or does not exist", remedy))
    if owners := sorted(name for name, cpus in claims.items() if cpu in cpus):
        remedy = "stop the VM with `rtpart down`" + (f", or set --cpu to one of {format_cpus(free)}" if free else "")
        raise Refused(make_error("cpu-in-use", f"CPU {cpu} belongs to the running VM {', '.join(owners)}", remedy))
    loop = frozenset({cpu})
    others = (allowed & free) - add_siblings(machine, loop) or (allowed & free) - loop
    load_cpus = (request.load_cpus & free) - loop if request.load_cpus else others
    if request.load and not load_cpus:
        remedy = "free another CPU, or omit --load"
        raise Refused(make_error("load-impossible", f"no CPU but {cpu} is free to run the load", remedy))
    return Target(
        loop_cpus=loop,
        housekeeping_cpus=others - (request.load_cpus or frozenset())
        or others
        or (allowed - loop - isolated)
        or allowed,
        load_cpus=load_cpus if request.load else frozenset(),
    )
