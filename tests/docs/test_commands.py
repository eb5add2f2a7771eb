"""The command reference is generated from click."""

import inspect

import click

from partitioner.cli.root import rtpart
from tests.support.manual import assert_generated


def iterate_contexts(command=rtpart, name="rtpart", parent=None):
    """Yield the context of each command and group, in the order of `--help`."""
    context = click.Context(command, parent, name)
    yield context
    for subcommand in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from iterate_contexts(command.get_command(context, subcommand), subcommand, context)


def list_command_contexts():
    return [context for context in iterate_contexts() if not isinstance(context.command, click.Group)]


def render_section(context):
    command, rows = context.command, []
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden and "--json" not in option.opts:
            names, meaning = (" ".join(text.split()).replace("|", "\\|") for text in option.get_help_record(context))
            rows.append(f"| `{names}` | {meaning} |\n")
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    table = "".join(["\n| Option | Meaning |\n|---|---|\n", *rows]) if rows else ""
    return f"### {context.command_path}\n\n`{usage}`: {inspect.cleandoc(command.help)}\n{table}"


def test_commands_page_matches_the_help():
    introduction = "## Reference\n\nThis section is generated from `--help`.\n"
    assert_generated("commands.md", "## Reference", [introduction, *map(render_section, list_command_contexts())])


def test_every_command_accepts_json_option():
    assert [
        context.command_path
        for context in list_command_contexts()
        if all("--json" not in parameter.opts for parameter in context.command.params)
    ] == []


def test_command_summaries_are_not_truncated_at_80_columns():
    groups = (context for context in iterate_contexts() if isinstance(context.command, click.Group))
    for context in groups:
        context.terminal_width = 78
        assert [
            line for line in context.get_help().partition("Commands:")[2].splitlines() if line.endswith("...")
        ] == []
