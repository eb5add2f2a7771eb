"""Validation of a spec's core requests, before placement."""

from collections.abc import Iterator

from partitioner.model.cpus import Cpus, format_cpus, parse_cpus
from partitioner.model.finding import Finding, make_error
from partitioner.resources.cpu.plan.pool import HOST, Claim, Pool, Topology
from partitioner.spec.types import Spec, VmSpec

MAX_VCPUS = 255  # beyond that a guest needs an emulated IOMMU


def get_required_core_type(vm: VmSpec, topology: Topology) -> str | None:
    """Return the core type that `vm` requires, or None if any type is acceptable."""
    if not topology.has_types:
        return None
    return vm.core_type or ("performance" if vm.realtime else None)


def collect_explicit_claims(spec: Spec, topology: Topology, findings: list[Finding]) -> dict[str, Claim]:
    """Return, by owner, the boot core and the cores that `spec` lists by CPU number. Appends errors to `findings`."""
    pool = Pool(topology)
    boot = topology.cores[0]
    host_cpus = _parse_cpu_list("host.cpus", spec.host.cpus, topology, findings) | boot.cpus
    pool.extend_claim(HOST, topology.get_cores(host_cpus))
    explicit_cpus = {HOST: host_cpus}
    for name, vm in spec.vms.items():
        cpus = explicit_cpus[name] = _parse_cpu_list(f"vm.{name}.cpus", vm.cpus, topology, findings)
        cores = topology.get_cores(cpus)
        for core in cores:
            key, requested_cpus, owner = f"vm.{name}.cpus", cpus & core.cpus, pool.get_owner(core)
            listed, remedy = format_cpus(requested_cpus), "name a CPU of another core; `rtpart inspect` shows them"
            if core == boot and vm.realtime:
                reason = f"CPU {listed} is on the boot core, which keeps the tick and cannot be isolated"
                findings.append(make_error("boot-cpu-realtime", f"{key}: {reason}", remedy))
            elif owner and requested_cpus & explicit_cpus[owner]:
                findings.append(make_error("cpu-assigned-twice", f"{key}: CPU {listed} belongs to {owner}", remedy))
            elif owner:
                reason = f"CPU {listed} shares its core with CPU {format_cpus(core.cpus - requested_cpus)} of {owner}"
                findings.append(make_error("smt-sibling-shared", f"{key}: {reason}", remedy))
            elif vm.realtime and len(requested_cpus) > 1:
                reason = f"CPUs {listed} are threads of one core, and two loops would contend for it"
                findings.append(
                    make_error("smt-sibling-shared", f"{key}: {reason}", "name one; its sibling is kept idle")
                )
        if (
            vm.realtime
            and len({core.type for core in cores} | ({get_required_core_type(vm, topology)} if vm.core_type else set()))
            > 1
        ):
            message = (
                f"vm.{name}.cpus: the loop cores {format_cpus(cpus)} are not all of one type, or not of `core_type`"
            )
            findings.append(
                make_error("core-types-mixed", message, "name cores of one type; `rtpart inspect` shows them")
            )
        if cpus:
            pool.grant_claim(name, Claim(cores, cpus))
    return pool.claims


def check_requests(spec: Spec, topology: Topology, explicit_claims: dict[str, Claim]) -> Iterator[Finding]:
    machine = topology.machine
    has_core_types = any(core.type for core in topology.cores)
    for name, vm in spec.vms.items():
        if machine.hybrid and not has_core_types and vm.cpus is None and (vm.realtime or vm.core_type):
            message = f"vm.{name}: the processor is hybrid, but its kernel does not report the core types"
            yield make_error("core-type-unknown", message, "name the cores with `cpus`, or boot Linux 5.13 or later")
        elif not machine.hybrid and not has_core_types and vm.core_type == "efficiency":
            message = f"vm.{name}.core_type: this processor shows one type of core only"
            yield make_error("core-type-unknown", message, "remove `core_type`")
        if vm.near and vm.near not in (known := [nic.name for nic in machine.nics]):
            remedy = f"name one of: {', '.join(known)}" if known else "remove `near`"
            yield make_error("nic-unknown", f"vm.{name}.near: the machine has no interface {vm.near}", remedy)
        if vm.realtime and count_required_cores(vm, explicit_claims.get(name)) >= MAX_VCPUS:
            message = f"vm.{name}: a VM has at most {MAX_VCPUS - 1} loop cores"
            yield make_error("spec-invalid", message, "split it into several VMs")
    yield from _check_core_count(spec, topology, explicit_claims)


def count_required_cores(vm: VmSpec, explicit_claim: Claim | None) -> int:
    """Return the minimum core count of `vm`, without a real-time VM's housekeeping core."""
    if explicit_claim:
        return len(explicit_claim.cores)
    return vm.cores if isinstance(vm.cores, int) else int(vm.cores == "rest")


def _check_core_count(spec: Spec, topology: Topology, explicit_claims: dict[str, Claim]) -> Iterator[Finding]:
    terms = {"host": max(spec.host.cores, len(explicit_claims[HOST].cores))}
    savings = {}
    for name, vm in spec.vms.items():
        cores = terms[f"{name} loops" if vm.realtime else f"vm {name}"] = count_required_cores(
            vm, explicit_claims.get(name)
        )
        if vm.dedicated_housekeeping:
            terms[f"{name} housekeeping"] = savings[f'`housekeeping = "shared"` in [vm.{name}]'] = 1
        elif cores and not vm.realtime:
            savings[f'`cores = "shared"` in [vm.{name}]'] = cores
    shortage = sum(terms.values()) - len(topology.cores)
    if shortage <= 0:
        return
    remedy = "request fewer cores, or use a larger machine"
    if sum(savings.values()) >= shortage:
        steps = []
        for step, saved in sorted(savings.items(), key=lambda saving: -saving[1]):
            if shortage > 0:
                steps.append(step)
                shortage -= saved
        remedy = f"set {' and '.join(steps)}"
    total = f"{' + '.join(f'{count} ({term})' for term, count in terms.items() if count)} = {sum(terms.values())}"
    yield make_error(
        "not-enough-cores", f"the spec needs {total} cores, and the machine has {len(topology.cores)}", remedy
    )


def _parse_cpu_list(key: str, text: str | None, topology: Topology, findings: list[Finding]) -> Cpus:
    if text is None:
        return frozenset()
    machine = topology.machine
    try:
        cpus = parse_cpus(text, last=max(machine.cpus | machine.offline_cpus))
        if not cpus:
            raise ValueError("the list is empty")
        if missing := cpus - machine.cpus:
            state = "is offline" if missing <= machine.offline_cpus else "does not exist"
            raise ValueError(f"CPU {format_cpus(missing)} {state}")
    except ValueError as exception:
        findings.append(
            make_error("cpulist-invalid", f"{key}: {exception}", f"choose among CPUs {format_cpus(machine.cpus)}")
        )
        return frozenset()
    return cpus
