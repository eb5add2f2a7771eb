"""The root of the command tree. Each subcommand is the `command` of one module, which is imported on first use."""

from collections.abc import Callable, Mapping
from typing import override

import click

from partitioner import __version__
lazy from partitioner.cli.commands.anonymise import command as anonymise_command
lazy from partitioner.cli.commands.apply import command as apply_command
lazy from partitioner.cli.commands.audit import command as audit_command
lazy from partitioner.cli.commands.completion import command as completion_command
lazy from partitioner.cli.commands.diff import command as diff_command
lazy from partitioner.cli.commands.down import command as down_command
lazy from partitioner.cli.commands.experiment import command as experiment_command
lazy from partitioner.cli.commands.guest_image import command as guest_image_command
lazy from partitioner.cli.commands.guest_kit import command as guest_kit_command
lazy from partitioner.cli.commands.init import command as init_command
lazy from partitioner.cli.commands.inspect import command as inspect_command
lazy from partitioner.cli.commands.lab import command as lab_command
lazy from partitioner.cli.commands.measure import command as measure_command
lazy from partitioner.cli.commands.monitor import command as monitor_command
lazy from partitioner.cli.commands.plan import command as plan_command
lazy from partitioner.cli.commands.prove import command as prove_command
lazy from partitioner.cli.commands.reconcile import command as reconcile_command
lazy from partitioner.cli.commands.report import command as report_command
lazy from partitioner.cli.commands.status import command as status_command
lazy from partitioner.cli.commands.undo import command as undo_command
lazy from partitioner.cli.commands.up import command as up_command

# In the order of the help. A lambda defers its lazy import.
COMMANDS: Mapping[str, Callable[[], click.Command]] = frozendict(
    {
        "inspect": lambda: inspect_command,
        "init": lambda: init_command,
        "plan": lambda: plan_command,
        "apply": lambda: apply_command,
        "audit": lambda: audit_command,
        "undo": lambda: undo_command,
        "guest-image": lambda: guest_image_command,
        "guest-kit": lambda: guest_kit_command,
        "up": lambda: up_command,
        "down": lambda: down_command,
        "status": lambda: status_command,
        "reconcile": lambda: reconcile_command,
        "monitor": lambda: monitor_command,
        "measure": lambda: measure_command,
        "experiment": lambda: experiment_command,
        "prove": lambda: prove_command,
        "report": lambda: report_command,
        "anonymise": lambda: anonymise_command,
        "diff": lambda: diff_command,
        "lab": lambda: lab_command,
        "completion": lambda: completion_command,
    }
)


def load_command(name: str) -> click.Command | None:
    """Import and return the subcommand `name`, or None if it does not exist."""
    return COMMANDS[name]() if name in COMMANDS else None


class _LazyGroup(click.Group):
    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rtpart")
def rtpart() -> None:
    """Partition one Linux/KVM machine into real-time and best-effort VMs, and verify the partition."""
