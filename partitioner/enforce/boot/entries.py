"""The managed boot entries of a journal: a default that has passed an audit, and a trial that boots once."""

import os

from msgspec.structs import replace

from partitioner.enforce import boot
from partitioner.enforce.boot.base import FileChanges, UnsupportedLoader, read_text
from partitioner.enforce.boot.entry_copy import make_entry, parse_version, select_host_entry
from partitioner.enforce.journal import Generation, Journal, Target, read_generation
from partitioner.machine.kernel import read_release
from partitioner.model.finding import CheckFailed, make_error
from partitioner.resources.kernel.kinds import KERNEL, read_entry_generation, read_entry_parameter
from partitioner.system.host import System


def offer_generation(system: System, journal: Journal, generation: Generation) -> Journal:
    """Return `journal` with `generation` selected for the next boot."""
    armed = journal.trial if is_armed(system, journal) else None
    try:
        kernel, _, loader = select_host_entry(
            system, generation.plan, armed.kernel if armed else get_running_kernel(system)
        )
    except UnsupportedLoader:
        return replace(journal, default=None, trial=None, armed=None)
    if journal.default is None and loader.get_trial_limitation():
        return replace(journal, trial=None, armed=None)
    default, target = journal.default, Target(generation.number, kernel)
    if default and _read_kernel_args(system, default.generation) == generation.plan.kernel_args:
        # These arguments have passed an audit, so only the entry's generation number changes.
        default = replace(default, generation=generation.number)
        if not armed or target == default:
            return replace(journal, default=default, trial=None, armed=None)
    return replace(journal, default=default, trial=target, armed=system.read_boot_id())


def has_pending_changes(system: System, journal: Journal, generation: Generation) -> bool:
    """Whether applying `generation`, which need not be stored, would write boot entries."""
    offered = offer_generation(system, journal, generation)
    # A new generation always changes the journal, so only stored ones are read here.
    return offered != journal or bool(find_outdated_files(system, journal))


def offer_newest_kernel(system: System, journal: Journal) -> Journal:
    """Return `journal` with a trial entry for the newest kernel, unless that kernel has had one."""
    latest = journal.trial or journal.default
    number = latest.generation if latest and is_armed(system, journal) else journal.current
    if not (latest and number):
        return journal
    newest = select_host_entry(system, read_generation(system, number).plan, None)[0]
    if parse_version(newest) <= parse_version(latest.kernel):
        return journal
    return replace(journal, trial=Target(number, newest), armed=system.read_boot_id())


def is_awaiting_audit(system: System, journal: Journal) -> bool:
    """Whether a managed entry other than the default booted the current generation's arguments."""
    number = read_entry_generation(system)
    if not (number and journal.current and (journal.default or journal.trial)):
        return False
    if journal.default == Target(journal.current, get_running_kernel(system)):
        return False
    return _read_kernel_args(system, number) == _read_kernel_args(system, journal.current)


def promote_running_entry(system: System, journal: Journal) -> Journal:
    """Return `journal` with the current generation and the running kernel as the default entry."""
    assert journal.current
    default = Target(journal.current, get_running_kernel(system))
    without_trial = replace(journal, trial=None, armed=None) if journal.trial == default else journal
    return replace(without_trial, default=default)


def is_armed(system: System, journal: Journal) -> bool:
    return journal.armed == system.read_boot_id()


def get_running_kernel(system: System) -> str:
    """Return the running kernel's release as the boot loader names it."""
    return read_entry_parameter(system, KERNEL) or read_release(system) or ""


def find_outdated_files(system: System, journal: Journal) -> FileChanges:
    """Return the file changes that make the boot loader match `journal`."""
    trial = journal.trial if is_armed(system, journal) else None
    if journal.default or trial:
        default = make_entry(system, journal.default, is_trial=False) if journal.default else None
        files = boot.find_active_loader(system).render_files(
            default, make_entry(system, trial, is_trial=True) if trial else None
        )
    else:
        files = {
            path: text
            for loader in boot.list_installed_loaders(system)
            for path, text in loader.render_files(None, None).items()
        }
    return {path: text for path, text in files.items() if read_text(system, path) != text}


def write_entries(system: System, journal: Journal) -> bool:
    """Write the entries of `journal`, and return whether any file changed. Requires the host lock."""
    try:
        files = find_outdated_files(system, journal)
        for path, text in files.items():
            if text is None:
                system.remove_file(path)
            else:
                mode = system.resolve_path(path).stat().st_mode & 0o777 if system.exists(path) else 0o600
                system.save_file(path, os.fsencode(text), mode)
            system.flush_for_firmware(os.path.dirname(path))
    except OSError as exception:
        remedy = "make /boot and the EFI system partition writable, free space on them, and run the command again"
        raise CheckFailed(
            make_error("boot-entry-failed", f"cannot write the boot entries: {exception}", remedy)
        ) from None
    return bool(files)


def _read_kernel_args(system: System, number: int) -> tuple[str, ...]:
    return read_generation(system, number).plan.kernel_args
