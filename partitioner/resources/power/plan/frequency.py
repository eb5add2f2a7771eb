"""Plans the frequency of each core."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from partitioner.machine.facts import Core, Machine, Scaling
from partitioner.machine.intel_models import has_package_clock
from partitioner.machine.tcc import find_tcc_model
from partitioner.model.cpus import Cpus, format_cpus, union_cpus
from partitioner.model.finding import Finding, Refused, make_error, make_note, make_warning
from partitioner.model.finding_codes import FindingCode
from partitioner.model.setting import Setting
from partitioner.model.units import format_frequency
from partitioner.resources.cache.plan.classes import refuse_unless_optional
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.values import make_scalar_setting, make_setting
from partitioner.resources.power.plan.io_cpus import find_io_cpus, find_port_cpus
from partitioner.resources.power.settings import UNTHROTTLED, MinimumFrequency, Policy
from partitioner.spec.types import FLOATING, Level, Range

OUT_OF_RANGE: FindingCode = "frequency-out-of-range"
BUS_KHZ = 100_000
_ACTIVE_DRIVERS = ("intel_pstate", "amd-pstate-epp")
_FIRST_EPP, _EPP_COUNT = 0x80, 64
_ASSESSED_KHZ, _ASSESSED_CORES = 3_600_000, 2
_STEP_TOLERANCE_KHZ = 2_000  # frequency tables contain steps such as 2399 MHz


class _Domain(Struct, frozen=True):
    """The planned frequency range of the CPUs that share one clock."""

    cpus: Cpus
    min_khz: int
    max_khz: int
    owner: str | None = None
    realtime: bool = False
    granted: tuple[int, int] | None = None
    reason: str | None = None
    """The reason why a domain without an owner differs from the default."""

    @property
    def peak_khz(self) -> int:
        return self.granted[1] if self.granted else self.max_khz


def plan_frequency(layout: Layout) -> Planned:
    ranges = {f"vm.{name}": vm.tuning.frequency for name, vm in layout.spec.vms.items()}
    configured = [key for key, requested in {"host": layout.spec.host.tuning.frequency, **ranges}.items() if requested]
    if layout.machine.frequencies.scaling:
        for name in (name for name in layout.realtime if not ranges[f"vm.{name}"]):
            message = f"vm.{name} sets no `frequency`, so its CPU frequency and execution times can vary with the load"
            yield make_note(
                "frequency-floating", message, 'add `frequency = "base"`, or "floating" if that is intended'
            )
    if not configured:
        yield from _plan_port_floors(layout)
        return
    if unmanaged_cpus := layout.machine.cpus - union_cpus(
        scaling.cpus for scaling in layout.machine.frequencies.scaling
    ):
        subject = ", ".join(f"{key}.frequency" for key in configured)
        message = f"{subject}: CPU {format_cpus(unmanaged_cpus)} has no cpufreq driver"
        remedy = "enable SpeedStep or Speed Shift in the firmware; or remove `frequency`, or add it to `optional`"
        keys = {f"frequency:{key.removeprefix('vm.')}": "as the spec says" for key in configured}
        yield from refuse_unless_optional(
            layout, "frequency", make_error("frequency-unavailable", message, remedy), keys, "frequency"
        )
        return
    yield from _Planner(layout).plan_domains()


def plan_base_frequencies(machine: Machine) -> Iterator[Setting]:
    """Yield advisory settings that fix each CPU with a known base frequency at that frequency."""
    followers = _find_policy_followers(machine)
    for scaling in machine.frequencies.scaling:
        if base_khz := scaling.base_khz:
            policy = _make_policy(_Domain(scaling.cpus, base_khz, base_khz, realtime=True), scaling, 0)
            reason = "a frequency change stalls the core"
            for cpu in sorted(scaling.cpus - followers):
                yield make_setting(policy, f"cpufreq:cpu{cpu}", reason, "frequency", required=False)


def _find_policy_followers(machine: Machine) -> Cpus:
    """Return the CPUs whose cpufreq policy is that of a lower-numbered CPU."""
    return union_cpus(sorted(policy)[1:] for policy in machine.frequencies.shared_policies)


def _plan_port_floors(layout: Layout) -> Iterator[Setting]:
    """Keep the CPUs that handle real-time frames at base or above. Advisory, since the spec names no frequency."""
    port_cpus = union_cpus(find_port_cpus(layout, name) for name in layout.realtime)
    for scaling in layout.machine.frequencies.scaling:
        if base_khz := scaling.base_khz:
            reason = f"at least {format_frequency(base_khz)}, since this CPU handles real-time frames"
            for cpu in sorted(scaling.cpus & port_cpus):
                key = f"cpufreq:cpu{cpu}"
                yield make_setting(MinimumFrequency(base_khz), key, reason, "frequency", required=False)


def find_frequency_domains(machine: Machine) -> list[Cpus]:
    """Return the sets of CPUs that share one clock: SMT siblings, modules, and those that the driver reports."""
    cpus_by_member = {cpu: core.cpus for core in machine.cores for cpu in core.cpus}
    for group in (*machine.l2_groups, *machine.frequencies.shared_policies, *machine.frequencies.shared_clocks):
        merged = union_cpus(cpus_by_member[cpu] for cpu in group & machine.cpus)
        cpus_by_member |= dict.fromkeys(merged, merged)
    return sorted(set(cpus_by_member.values()), key=min)


class _Planner:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.machine = layout, layout.machine
        self.scaling = {cpu: scaling for scaling in self.machine.frequencies.scaling for cpu in scaling.cpus}
        self.core = {cpu: core for core in self.machine.cores for cpu in core.cpus}
        self.findings: dict[Finding, None] = {}

    def plan_domains(self) -> Planned:
        vm_domains: list[_Domain] = []
        default_cpu_sets = []
        for domain_cpus in find_frequency_domains(self.machine):
            try:
                if domain := self._find_vm_domain(domain_cpus):
                    vm_domains.append(domain)
                else:
                    default_cpu_sets.append(domain_cpus)
            except Refused as refusal:
                self.findings |= dict.fromkeys(refusal.findings)
        boosted = [domain for domain in vm_domains if domain.realtime and self._is_above_base(domain)]
        requested = self.layout.spec.host.tuning.frequency or (Range("lowest", "base") if boosted else FLOATING)
        domains = list(vm_domains)
        for domain_cpus in default_cpu_sets:
            try:
                domain = _Domain(domain_cpus, *self._resolve_range(requested, domain_cpus, "host.frequency"))
                domains.append(
                    domain if self.layout.spec.host.tuning.frequency else self._adjust_default(domain, vm_domains)
                )
            except Refused as refusal:
                self.findings |= dict.fromkeys(refusal.findings)
        yield from self.findings
        yield from self._check_package_clock(domains)
        yield from self._check_io_cpus(domains)
        if boosted:
            yield self._check_envelope(boosted, domains)
        yield from self._make_settings(domains, bool(boosted))

    def _adjust_default(self, domain: _Domain, vm_domains: list[_Domain]) -> _Domain:
        """Return `domain`, which the spec does not configure, with the limits that real-time VMs require."""
        for other in vm_domains:
            # Beside a boosted VM the default is capped at base, which cannot raise the shared clock.
            if other.realtime and other.max_khz <= domain.max_khz and self._is_coupled(domain, other):
                reason = f"like {other.owner}, since the cores of this processor share one clock"
                return replace(domain, min_khz=other.min_khz, max_khz=other.max_khz, reason=reason)
        base_khz = self.scaling[min(domain.cpus)].base_khz
        if base_khz and (names := self._find_served_vms(domain)):
            return replace(domain, min_khz=min(base_khz, domain.max_khz), reason=f"for the I/O of {', '.join(names)}")
        return domain

    def _is_coupled(self, first: _Domain, second: _Domain) -> bool:
        """Return whether both domains are in a package whose cores all run at the highest frequency requested."""
        is_same_package = self.core[min(first.cpus)].package == self.core[min(second.cpus)].package
        return is_same_package and has_package_clock(self.machine.processor)

    def _find_served_vms(self, domain: _Domain) -> list[str]:
        """Return the real-time VMs whose I/O runs on `domain`, except those with `frequency = "floating"`."""
        return [
            name
            for name in self.layout.realtime
            if self.layout.spec.vms[name].tuning.frequency != FLOATING and domain.cpus & find_io_cpus(self.layout, name)
        ]

    def _check_package_clock(self, domains: list[_Domain]) -> Iterator[Finding]:
        for name in self.layout.realtime:
            faster_cpus = union_cpus(
                other.cpus
                for domain in domains
                if domain.realtime and domain.owner == name
                for other in domains
                if other.owner != name
                and other.peak_khz > (domain.granted[0] if domain.granted else domain.max_khz)
                and self._is_coupled(domain, other)
            )
            if faster_cpus:
                message = (
                    f"vm.{name}.frequency: the cores of this processor share one clock, "
                    f"and CPU {format_cpus(faster_cpus)} may request a higher frequency"
                )
                remedy = "set one fixed `frequency` for all VMs and the host, or check with `rtpart prove frequency`"
                yield make_warning("frequency-not-fixed", message, remedy)

    def _check_io_cpus(self, domains: list[_Domain]) -> Iterator[Finding]:
        for domain in domains:
            base_khz = self.scaling[min(domain.cpus)].base_khz or 0
            if (
                not domain.realtime
                and not domain.reason
                and domain.min_khz < base_khz
                and (names := self._find_served_vms(domain))
            ):
                key = f"vm.{domain.owner}.frequency" if domain.owner else "host.frequency"
                message = (
                    f"{key} lets CPU {format_cpus(domain.cpus)}, which handles the I/O of {', '.join(names)}, "
                    f"run at {format_frequency(domain.min_khz)}"
                )
                yield make_warning("io-cpu-slow", message, f'remove `{key}`, or set its `min` to "base"')

    def _find_vm_domain(self, domain_cpus: Cpus) -> _Domain | None:
        """Return the range that VMs set for any of `domain_cpus`, all of which run at the highest request."""
        domains = [domain for name in self.layout.vms if (domain := self._resolve_vm_range(name, domain_cpus))]
        if len({(domain.min_khz, domain.max_khz) for domain in domains}) > 1:
            configured = " and ".join(f"vm.{domain.owner}.frequency is {_format_range(domain)}" for domain in domains)
            message = f"CPUs {format_cpus(domain_cpus)} share one clock, but {configured}"
            remedy = "set the same `frequency` for these VMs, or set `cpus` in different modules"
            raise Refused(make_error("frequency-domain-conflict", message, remedy))
        return max(domains, key=lambda domain: domain.realtime, default=None)

    def _resolve_vm_range(self, name: str, domain_cpus: Cpus) -> _Domain | None:
        vm, requested = self.layout.vms[name], self.layout.spec.vms[name].tuning
        # A housekeeping core of another type has a different range, so it gets the default.
        types = {self.core[cpu].type for cpu in vm.realtime_cpus or vm.cpus}
        if not requested.frequency or not any(self.core[cpu].type in types for cpu in vm.cpus & domain_cpus):
            return None
        min_khz, max_khz = self._resolve_range(requested.frequency, domain_cpus, f"vm.{name}.frequency")
        granted = None
        if requested.frequency_requests:
            subject = f"vm.{name}.frequency_requests"
            granted = self._resolve_range(requested.frequency_requests, domain_cpus, subject)
            if others := domain_cpus - vm.cpus:
                message = f"{subject}: a request would also change CPU {format_cpus(others)}, which shares its clock"
                raise Refused(
                    make_error("frequency-domain-conflict", message, "raise `cores` until the VM has the entire module")
                )
            if not granted[0] <= min_khz <= granted[1]:
                message = f"{subject} excludes the VM's `frequency` of {format_frequency(min_khz)}"
                raise Refused(make_error(OUT_OF_RANGE, message, "widen `frequency_requests` to include it"))
        return _Domain(
            domain_cpus, min_khz, max_khz, name, vm.role == "realtime" and requested.frequency != FLOATING, granted
        )

    def _resolve_range(self, requested: Range, domain_cpus: Cpus, subject: str) -> tuple[int, int]:
        scaling = min((self.scaling[cpu] for cpu in sorted(domain_cpus)), key=lambda scaling: scaling.highest_khz)
        min_khz, max_khz = (self._resolve_level(level, scaling, subject) for level in (requested.min, requested.max))
        if min_khz > max_khz:
            message = (
                f"{subject}: `min` is {format_frequency(min_khz)}, which is above `max`, {format_frequency(max_khz)}"
            )
            raise Refused(make_error(OUT_OF_RANGE, message, "lower `min`, or raise `max`"))
        turbo, steps, base = self.machine.frequencies.turbo, scaling.steps_khz, scaling.base_khz
        if turbo is False and requested.min == "turbo":
            raise Refused(
                make_error(OUT_OF_RANGE, f'{subject} is "turbo", but turbo is disabled', "enable turbo in the firmware")
            )
        if steps and min_khz == steps[-1] and (min_khz != base or turbo):
            message = f"{subject}: {scaling.driver} cannot fix its highest step, whose frequency depends on turbo"
            self.findings[
                make_warning("frequency-not-fixed", message, "set a lower frequency, or disable turbo in the firmware")
            ] = None
        return min_khz, max_khz

    def _resolve_level(self, level: Level, scaling: Scaling, subject: str) -> int:
        no_turbo = self.machine.frequencies.turbo is False
        lowest, highest = scaling.lowest_khz, (no_turbo and scaling.base_khz) or scaling.highest_khz
        if level == "base":
            if scaling.base_khz is None:
                message = f"{subject}: {scaling.driver} does not report this processor's base frequency"
                raise Refused(make_error(OUT_OF_RANGE, message, 'set a number, such as "2.1GHz"'))
            return scaling.base_khz
        if isinstance(level, str):
            return lowest if level == "lowest" else highest
        known = (*scaling.steps_khz, lowest, highest, scaling.base_khz or lowest)
        nearest = min(known, key=lambda step: abs(step - level))
        if abs(nearest - level) <= _STEP_TOLERANCE_KHZ and nearest <= highest:
            return nearest
        if not lowest <= level <= highest:
            span = f"{format_frequency(lowest)} to {format_frequency(highest)}"
            message = f"{subject}: CPU {format_cpus(scaling.cpus)} cannot run at {format_frequency(level)}"
            remedy = f"set a frequency from {span}" + (", or enable turbo in the firmware" if no_turbo else "")
            raise Refused(make_error(OUT_OF_RANGE, message, remedy))
        steps = scaling.steps_khz or ([level // BUS_KHZ * BUS_KHZ] if "intel" in scaling.driver else [level])
        step = max([lowest, *(step for step in steps if step <= level)])
        if step != level:
            message = f"{subject}: {format_frequency(level)} is between two steps of this processor"
            self.findings[make_note("frequency-rounded", message, f"it runs at {format_frequency(step)}")] = None
        return step

    def _is_above_base(self, domain: _Domain) -> bool:
        return domain.peak_khz > (self.scaling[min(domain.cpus)].base_khz or domain.peak_khz)

    def _check_envelope(self, boosted: list[_Domain], domains: list[_Domain]) -> Finding:
        cpu_model, cpus = find_tcc_model(self.machine.processor), union_cpus(domain.cpus for domain in boosted)
        cores, peak_khz = {self.core[cpu] for cpu in cpus}, max(domain.peak_khz for domain in boosted)
        violations = {
            "it covers only the 13th generation's embedded H series": not (cpu_model and cpu_model.boost_assessed),
            "it covers only performance cores": any(core.type == "efficiency" for core in cores),
            f"it covers {_ASSESSED_CORES} cores, and these are {len(cores)}": len(cores) > _ASSESSED_CORES,
            f"it ends at {format_frequency(_ASSESSED_KHZ)}": peak_khz > _ASSESSED_KHZ,
            "it requires all other cores at or below base": any(
                self._is_above_base(c) for c in domains if c not in boosted
            ),
        }
        subject = f"CPU {format_cpus(cpus)} at {format_frequency(peak_khz)} is above base"
        if reasons := [reason for reason, is_violated in violations.items() if is_violated]:
            message = f"{subject}, and outside the envelope whose lifetime Intel assessed: {'; '.join(reasons)}"
            return make_warning(
                "frequency-outside-envelope", message, 'set `frequency = "base"`, or ask the vendor about lifetime'
            )
        message = f"{subject}, and inside the envelope whose lifetime Intel assessed"
        return make_note("frequency-inside-envelope", message, "check the cooling with `rtpart prove frequency`")

    def _make_settings(self, domains: list[_Domain], boosted: bool) -> Iterator[Setting]:
        domain_by_cpu = {cpu: domain for domain in domains for cpu in domain.cpus}
        epp_values = self._assign_epp_values(union_cpus(domain.cpus for domain in domains if domain.realtime))
        followers = _find_policy_followers(self.machine)
        for cpu in sorted(domain_by_cpu.keys() - followers):
            domain = domain_by_cpu[cpu]
            reason = f"{_format_range(domain)}, from host.frequency"
            if domain.owner:
                is_vm_cpu = cpu in self.layout.vms[domain.owner].cpus
                reason = f"{_format_range(domain)}, " + (
                    f"for {domain.owner}" if is_vm_cpu else f"in a frequency domain of {domain.owner}"
                )
            elif domain.reason:
                reason = f"{_format_range(domain)}, {domain.reason}"
            elif not self.layout.spec.host.tuning.frequency:
                reason = "capped at base, to leave power for the boosted cores" if boosted else "not limited"
            policy = _make_policy(domain, self.scaling[cpu], epp_values.get(self.core[cpu], 0))
            vm = domain.owner if domain.realtime or domain.granted else None
            yield make_setting(policy, f"cpufreq:cpu{cpu}", reason, "frequency", vm=vm)
        for name, plan in self.layout.realtime.items():
            if self.layout.spec.vms[name].tuning.frequency not in (None, FLOATING):
                reason = "thermal and power limits override the frequency that was set"
                yield make_scalar_setting(
                    UNTHROTTLED, f"unthrottled:{name}", format_cpus(plan.realtime_cpus), reason, "frequency"
                )

    def _assign_epp_values(self, realtime: Cpus) -> dict[Core, int]:
        """Return a distinct EPP for each core outside `realtime`. Firmware can run equal-EPP cores at one frequency."""
        cores = [core for core in self.machine.cores if core.cpus.isdisjoint(realtime)]
        p_cores, e_cores = ([core for core in cores if (core.type == "efficiency") == kind] for kind in (False, True))
        # As in Intel's tables, the E-cores' values do not depend on the number of real-time P-cores.
        first_e_core_index = max(len(p_cores), sum(core.type == "performance" for core in self.machine.cores) - 1)
        numbered = (*enumerate(p_cores), *enumerate(e_cores, first_e_core_index))
        return {core: _FIRST_EPP + number % _EPP_COUNT for number, core in numbered}


def _make_policy(domain: _Domain, scaling: Scaling, epp_value: int) -> Policy:
    is_fixed, is_active = domain.min_khz == domain.max_khz, scaling.driver in _ACTIVE_DRIVERS
    # An active driver's `performance` forces EPP 0, and its `powersave` is the governor that follows the load.
    # Under `performance`, amd-pstate-epp lowers the minimum to the nominal frequency, although sysfs does not show it.
    loses_minimum = scaling.driver == "amd-pstate-epp" and domain.peak_khz > (scaling.base_khz or 0)
    if is_fixed and (domain.realtime or not is_active) and not loses_minimum:
        governor = "performance"
    elif is_active:
        governor = "powersave"
    else:
        dynamic = ("schedutil", "ondemand", "conservative")
        governor = next((name for name in dynamic if name in scaling.governors), "performance")
    names_only = scaling.driver.startswith("amd")
    epp = ("performance" if domain.realtime else "balance_performance") if names_only else str(epp_value)
    granted = list(domain.granted) if domain.granted else None
    return Policy(governor, domain.min_khz, domain.max_khz, epp if scaling.epp else None, granted)


def _format_range(domain: _Domain) -> str:
    return " to ".join(map(format_frequency, sorted({domain.min_khz, domain.max_khz})))
