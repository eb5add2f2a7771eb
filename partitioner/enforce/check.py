"""Checking settings, and deducing from them which generation was booted."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from partitioner.enforce.journal import NOT_APPLIED, Generation, Journal, has_generation, read_generation
from partitioner.enforce.registry import get_kind
from partitioner.model.cpus import Cpus
from partitioner.model.failures import describe_exception
from partitioner.model.finding import Failure, Finding, Refused, make_error
from partitioner.model.setting import Setting
from partitioner.resources.common.kind import CheckResult, Scope, make_unknown_result
from partitioner.resources.common.values import (
    decode_value,
    find_settings,
)
from partitioner.resources.kernel.kinds import read_entry_generation
from partitioner.system.host import System
lazy from partitioner.resources.tsn.settings import GuestQdiscTree


def make_scope(system: System, generation: Generation, excluded_cpus: Cpus | None = None) -> Scope:
    """Return the scope for checks of `generation`. By default they may interrupt no real-time CPU."""
    return Scope(
        system, generation.plan, generation.fix, generation.plan.isolated if excluded_cpus is None else excluded_cpus
    )


def check_setting(scope: Scope, setting: Setting) -> CheckResult:
    """Check `setting`. An exception yields the state `unknown`, and a setting that is not required has no errors."""
    if not setting.enforced:
        return CheckResult("not-enforced", None)
    try:
        result = get_kind(setting.kind).check_state(scope, setting)
    except Failure as failure:
        result = CheckResult("unknown", None, failure.findings)
    except Exception as exception:
        remedy = "check the system log (journalctl -b), then run the command again"
        result = make_unknown_result(f"{setting.key}: {describe_exception(exception)}", remedy)
    if setting.required:
        return result
    downgraded = (
        replace(finding, severity="warning") if finding.severity == "error" else finding for finding in result.findings
    )
    return replace(result, findings=tuple(downgraded))


def list_pending_boot_settings(system: System, generation: Generation) -> list[Setting]:
    """Return the settings that need a reboot, each with the missing arguments as its value."""
    scope = make_scope(system, generation)
    boot = (setting for setting in generation.plan.settings if setting.phase == "boot")
    pending = (
        (setting, result) for setting in boot if (result := check_setting(scope, setting)).state == "reboot-pending"
    )
    return [replace(setting, wanted=result.expected or setting.wanted) for setting, result in pending]


def find_booted_generation(system: System, journal: Journal) -> Generation:
    """Return the generation that the boot entry names, or else the staged one if its arguments are active."""
    staged = journal.staged.generation if journal.staged else None
    latest = journal.current or staged
    if latest is None:
        raise Refused(NOT_APPLIED)
    # The command line is irrelevant once a plan has been applied or staged in this boot.
    if system.read_boot_id() not in (journal.boot, journal.staged and journal.staged.boot):
        named_number = read_entry_generation(system) if journal.default or journal.trial else None
        for number in (named_number, staged):
            if number and has_generation(system, number) and not has_crashed(journal, number):
                generation = read_generation(system, number)
                if not list_pending_boot_settings(system, generation):
                    return generation
    return read_generation(system, latest)


def has_crashed(journal: Journal, number: int) -> bool:
    """Whether generation `number` must not be replayed. One crash of an applied one is attributed to a power loss."""
    was_applied = number in (journal.current, journal.default and journal.default.generation)
    return journal.crashed.count(number) > was_applied


def make_crash_error(generation: Generation) -> Finding:
    message = f"the machine stopped while generation {generation.number} was being applied, so it is not replayed"
    return make_error("previous-apply-crashed", message, f"see `journalctl -b -1`; to try again: {generation.fix}")


def make_reboot_error(system: System, journal: Journal, generation: Generation) -> Finding:
    """Return the error that explains why the kernel does not run with the arguments of `generation`."""
    number = generation.number
    missing = " ".join(decode_value(setting, str) for setting in list_pending_boot_settings(system, generation))
    remedy = f"add these to the kernel command line, and reboot:\n{' '.join(generation.plan.kernel_args)}"
    has_entry = journal.default or journal.trial
    if is_staged_in_this_boot(system, journal, generation):
        remedy = "reboot when it is safe; its boot entry is installed" if has_entry else remedy
        return make_error("reboot-pending", f"generation {number} is staged, and needs {missing}", remedy)
    if has_entry:
        remedy = f"see the console or `journalctl -b -1` for why its boot entry was not kept; then: {generation.fix}"
    if (booted := read_entry_generation(system)) and booted != number:
        return make_error("boot-fell-back", f"generation {booted} was booted instead of generation {number}", remedy)
    return make_error("cmdline-not-active", f"the kernel was booted without {missing or 'its boot entry'}", remedy)


def is_staged_in_this_boot(system: System, journal: Journal, generation: Generation) -> bool:
    staged = journal.staged
    return staged is not None and (staged.generation, staged.boot) == (generation.number, system.read_boot_id())


def check_guest_ports(scope: Scope, vm_names: Collection[str]) -> Iterator[Finding]:
    """Yield the findings about the ports that are passed through to those of `vm_names` that have an agent.

    Without an agent, nothing indicates when the guest has finished booting.
    """
    for setting, _ in find_settings(scope.plan.settings, GuestQdiscTree):
        if setting.vm and setting.vm in vm_names and scope.plan.vms[setting.vm].agent:
            yield from check_setting(scope, setting).findings
