"""Shell completion of option values. Every command imports this module, so its imports are lazy."""

from contextlib import suppress
lazy from glob import escape, glob

import click
lazy from click.shell_completion import CompletionItem

from partitioner.model.finding import Failure
lazy from partitioner.enforce.journal import read_latest_plan
lazy from partitioner.system.paths import get_shipped_path


def complete_machine_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[CompletionItem]:
    names = sorted(
        path.stem for path in get_shipped_path("examples/machines").glob("*.json") if path.stem.startswith(prefix)
    )
    if not names:
        return [CompletionItem(prefix, type="file")]
    # bash accepts either plain items or its built-in file completion, never both.
    return [CompletionItem(name) for name in (*names, *sorted(glob(f"{escape(prefix)}*")))]


def complete_vm_names(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the VMs of the applied plan that start with `prefix`, or none if the plan is unreadable."""
    with suppress(Failure, OSError):
        if plan := read_latest_plan(ctx.obj):
            return [name for name in plan.vms if name.startswith(prefix)]
    return []
