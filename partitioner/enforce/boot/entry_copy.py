"""Building a managed boot entry from the host's entry: its kernel release and its arguments."""

import re
from collections.abc import Callable, Iterator, Sequence

from partitioner.enforce import boot
from partitioner.enforce.boot.base import (
    EntryArgument,
    HostEntry,
    Loader,
    ManagedEntry,
    UnsupportedLoader,
    expand_arguments,
)
from partitioner.enforce.journal import Target, read_generation, read_journal
from partitioner.machine.kernel import is_preempt_rt, read_release
from partitioner.model import hugepages
from partitioner.model.cmdline import (
    CPU_LIST_PARAMETERS,
    INIT_SEPARATOR,
    find_last,
    parse_argument,
    parse_cmdline,
    split_tokens,
)
from partitioner.model.finding import Finding, make_error, make_warning
from partitioner.model.plan import Plan
from partitioner.resources.common.values import find_scalar_settings
from partitioner.resources.kernel.kinds import GENERATION, KERNEL
from partitioner.resources.kernel.plan.parameters import MAX_ENTRY_LENGTH
from partitioner.resources.kernel.settings import PREEMPT_RT
from partitioner.system.host import System

_ARCHITECTURE = re.compile(r"amd64|x86[_-]64|x64(v[0-9])?")
_PANIC = "panic=10"


def check_loader(system: System, plan: Plan) -> Iterator[Finding]:
    """Warn about what keeps the next boot from selecting the plan's entry."""
    manual_remedy = f"add these to the kernel command line manually:\n{' '.join(plan.kernel_args)}"
    try:
        loader = select_host_entry(system, plan, None)[2]
    except UnsupportedLoader as reason:
        yield make_warning("bootloader-unsupported", f"no boot entry was added: {reason}", manual_remedy)
        return
    if limitation := loader.get_trial_limitation():
        if read_journal(system).default:
            yield make_warning("bootloader-unsupported", limitation, "select the trial entry in the boot menu")
        else:
            yield make_warning("bootloader-unsupported", f"no boot entry was added: {limitation}", manual_remedy)
    elif defaults := loader.get_conditional_defaults():
        message = (
            f"{loader.directory} sets the default entry conditionally, to {', '.join(defaults)}; "
            "rtpart's entry replaces only the normal selection, and a boot of another entry has no partition"
        )
        yield make_warning("boot-default-conditional", message, "after the reboot, run: rtpart audit")


def check_length(system: System, arguments: Sequence[str]) -> Iterator[Finding]:
    """Refuse `arguments` if the kernel would truncate them together with those of the host's entry."""
    try:
        host_entries = boot.find_active_loader(system).read_host_entries().values()
    except UnsupportedLoader:
        return
    lines = (line for entry in host_entries for line in expand_arguments(merge_arguments(entry, arguments, str)))
    length = max(map(len, lines), default=0)
    if length > MAX_ENTRY_LENGTH:
        message = f"the boot entry's kernel arguments have {length} characters, and the limit is {MAX_ENTRY_LENGTH}"
        yield make_error(
            "cmdline-too-long", message, f"shorten the arguments of the host's entry, or these:\n{' '.join(arguments)}"
        )


def select_host_entry(system: System, plan: Plan, release: str | None) -> tuple[str, HostEntry, Loader]:
    """Return the release, host entry and loader for `release`, or for the newest suitable kernel if it is absent."""
    loader = boot.find_active_loader(system)
    host_entries = loader.read_host_entries()
    if release is None or release not in host_entries:
        needs_realtime = any(setting.enforced for setting, _ in find_scalar_settings(plan.settings, PREEMPT_RT))
        releases = (candidate for candidate in host_entries if not needs_realtime or _is_realtime(system, candidate))
        release = max(releases, key=parse_version, default=None)
        if release is None:
            kernel = "PREEMPT_RT kernel" if needs_realtime else "kernel"
            raise UnsupportedLoader(f"{loader.directory} has no entry for a {kernel} to copy")
    return release, host_entries[release], loader


def _is_realtime(system: System, release: str) -> bool:
    if "\nCONFIG_PREEMPT_RT=y" in (system.read_text(f"/boot/config-{release}") or ""):
        return True
    return release == read_release(system) and bool(is_preempt_rt(system))


def make_entry(system: System, target: Target, is_trial: bool) -> ManagedEntry:
    number, plan = target.generation, read_generation(system, target.generation).plan
    release, host_entry, loader = select_host_entry(system, plan, target.kernel)
    planned_arguments = [*plan.kernel_args, f"{GENERATION}={number}", f"{KERNEL}={release}"]
    if is_trial and not find_last(
        parse_cmdline(expand_arguments(merge_arguments(host_entry, planned_arguments, str))[0]), "panic"
    ):
        # By default the kernel halts after a panic, and an unattended machine would never fall back.
        planned_arguments.insert(0, _PANIC)
    title = f"rtpart generation {number}, Linux {release}{' (trial)' if is_trial else ''}"
    arguments = "".join(
        entry_argument.source
        for entry_argument in merge_arguments(host_entry, planned_arguments, loader.quote_argument)
    ).strip()
    return ManagedEntry(f"rtpart-{number}{'-trial' if is_trial else ''}", title, host_entry, arguments)


def merge_arguments(host_entry: HostEntry, planned: Sequence[str], quote: Callable[[str], str]) -> list[EntryArgument]:
    """Insert `planned` before `--`, and remove the host's arguments that it does not override by coming later."""
    names = {parse_argument(argument).name for argument in planned}
    displaced = {GENERATION, KERNEL, *names.intersection(CPU_LIST_PARAMETERS)}
    if names & hugepages.BOOT_PARAMETERS:
        # The kernel pairs these by position and accepts each page size once, so two sets cannot be combined.
        displaced |= hugepages.BOOT_PARAMETERS
    kernel_arguments: list[EntryArgument] = []
    init_arguments: list[EntryArgument] = []
    for entry_argument in host_entry.parsed_arguments:
        tokens = split_tokens(entry_argument.expansions[0]) if len(entry_argument.expansions) == 1 else []
        arguments = [parse_argument(token) for token in tokens]
        if init_arguments or not any(item.name in displaced or item.text == INIT_SEPARATOR for item in arguments):
            (init_arguments or kernel_arguments).append(entry_argument)
            continue
        # A variable is replaced by the arguments that remain of its value.
        for token, argument in zip(tokens, arguments, strict=True):
            literal = EntryArgument(f"{quote(argument.text)} ", (token,))
            if init_arguments or argument.text == INIT_SEPARATOR:
                init_arguments.append(literal)
            elif argument.name not in displaced:
                kernel_arguments.append(literal)
    return [
        *kernel_arguments,
        *(EntryArgument(f"{quote(argument)} ", (argument,)) for argument in planned),
        *init_arguments,
    ]


def parse_version(release: str) -> list[int]:
    """Return a sort key. The architecture's digits are not part of it, and a release candidate sorts first."""
    fields = re.findall(r"(?<![a-z])rc(?=[0-9])|[0-9]+", _ARCHITECTURE.sub("", release))
    return [*(-1 if field == "rc" else int(field) for field in fields), 0]
