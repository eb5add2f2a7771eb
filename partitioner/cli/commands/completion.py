"""rtpart completion"""

import click
lazy from click.shell_completion import BashComplete, FishComplete, ZshComplete

from partitioner.cli import output


def render_script(root_command: click.Command, shell: str) -> str:
    completer = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    return completer(root_command, {}, "rtpart", "_RTPART_COMPLETE").source()


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@output.json_option
@click.pass_context
def command(ctx: click.Context, shell: str, as_json: bool) -> None:
    """Print the completion script for a shell.

    To enable it in the current bash session, run: eval "$(rtpart completion bash)"
    """
    script = render_script(ctx.find_root().command, shell)
    if as_json:
        output.print_json({"shell": shell, "script": script})
    else:
        click.echo(script)
