"""The entry point of the rtpart command."""

import atexit
import gc
import sys
from collections.abc import Sequence
from io import TextIOWrapper
from typing import NoReturn

# The imports are lazy so that `rtpart collect`, which runs as long as its VM, loads only the collector's modules.
lazy import click

from partitioner.model.finding import CannotRun, Failure, Refused, make_error
from partitioner.system.host import System
lazy from partitioner.cli.output import print_failure
lazy from partitioner.cli.root import load_command, rtpart
lazy from partitioner.cli.signals import INTERRUPTED_EXIT_CODE
lazy from partitioner.collector.daemon import main as run_collector


def run_command(arguments: Sequence[str], system: System) -> int:
    """Run the command in `arguments` and return its exit code. The command receives `system` as `ctx.obj`."""
    as_json = "--json" in arguments
    try:
        return rtpart.main(arguments, "rtpart", standalone_mode=False, obj=system) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return Refused.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "rtpart"
        return _report_error(Refused(make_error("usage", error.format_message(), f"see `{command} --help`")), as_json)
    except click.Abort:
        print_failure([make_error("interrupted", "the command was interrupted", "run the command again")], as_json)
        return INTERRUPTED_EXIT_CODE
    except (Failure, OSError) as error:
        return _report_error(error, as_json)


def _report_error(error: Failure | OSError, as_json: bool) -> int:
    """Print the findings of `error` and return its exit code."""
    if isinstance(error, OSError):
        remedy = "read the kernel log (journalctl -k), then run the command again"
        if error.filename:
            remedy = f"check the permissions of {error.filename} and its free disk space, then run the command again"
        error = CannotRun(make_error("os-error", str(error), remedy))
    print_failure(error.findings, as_json)
    return error.exit_code


def _run_collect_command(system: System, vm_name: str) -> NoReturn:
    """Run `rtpart collect VM`, the command of a collector's unit. It is not in click's tree, so no help lists it."""
    try:
        run_collector(system, vm_name)
    except (Failure, OSError) as error:
        sys.exit(_report_error(error, as_json=False))


def main(system: System | None = None) -> NoReturn:
    arguments, system = sys.argv[1:], system or System()
    match arguments:
        case ["collect", vm_name] if not vm_name.startswith("-"):
            _run_collect_command(system, vm_name)
    # Modules are never garbage, and scanning them during imports and at exit takes a fifth of a short command's time.
    gc.disable()
    load_command(arguments[0] if arguments else "")
    gc.freeze()
    # The command imports most of its modules lazily, after this point.
    gc.set_threshold(10_000)
    gc.enable()
    atexit.register(gc.freeze)
    # Bar characters and users' names must not raise on a terminal that cannot encode them.
    if isinstance(sys.stdout, TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    sys.exit(run_command(arguments, system))
