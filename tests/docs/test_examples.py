"""Runs the code blocks of the manual, page by page and in order.

An rtpart command runs on the kernel model, or with --bare-metal briefly on this machine. It must exit 0 unless its
comment contains "exits N:". Commands in NOT_RUN are only parsed, and any other program must match RUN. In a `console`
block, each command must also print the lines that follow it, where "..." matches any text.
"""

import ast
import json
import re
import shlex
import subprocess
from contextlib import ExitStack, nullcontext
from itertools import pairwise
from pathlib import Path

import click
import pytest

from partitioner.cli import root
from partitioner.system.host import System
from tests.support.agents import LOOP_CPU, needs_fifo, wait_for_user_task
from tests.support.data import PROJECT
from tests.support.manual import PAGES, list_code_blocks
from tests.support.monitoring import find_free_port
from tests.support.reader import Reader

RUN = r"cc |mkdir -p ~|\./press "
NOT_RUN = {
    r"rtpart measure (?!.*--bare-metal).*--duration (10min|1h)": "a long run in a VM; the tutorial runs a short one",
    r"rtpart measure .*--fieldbus|rtpart-agent fieldbus": "needs a port with a device at its other end",
    r"rtpart experiment (?!.*--check)": "needs real VMs and reboots; tests/integration runs one",
    r"rtpart prove ": "needs a real processor's controls; tests/integration runs each",
    r"rtpart (lab (run|shell)|guest-image)": "builds Debian images or boots the lab; make test and make scenarios do",
    r"make |(\.venv/bin/)?pytest": "runs the tests or the lab, and this is one of the tests",
    r"\.venv/bin/python benchmarks/": "a benchmark, which needs an idle machine",
    r"python3 -m venv|(\S+/)?pip |\. \.venv/": "installs from the network; tests/integration/test_install.py does",
    r"apt |rm /usr/local/bin/rtpart|journalctl ": "belongs to a real machine",
    r"ansible-playbook ": "needs remote machines; tests/host and tests/integration run the role",
    r"sh kit/install\.sh|modprobe |cd /sys/|for script in |echo \d+ > /run/": "belongs in a guest",
}
NOT_EXECUTED = {
    r"session\.boot|host\.peer|rtpart_host": "needs the lab",
    r"api\.measure": "tests/test_api.py checks its types and runs it",
}
SHOWN_ONLY = ("", "text", "xml", "yaml")
PROJECT_PATH = r"(?<![\w/$])(?:benchmarks|examples|guest|host|tests)/[\w./-]+"


def split_commands(text):
    """Yield each command of `text` without sudo and variables, with its expected exit code."""
    pending = ""
    for line in text.replace("\\\n", " ").splitlines():
        pending += f"{line}\n"
        if subprocess.run(["bash", "-n"], input=pending, text=True, capture_output=True).returncode == 0:
            code, _, comment = pending.partition(" #")
            exit_comment = re.search(r"exits (\d):", comment)
            for command in filter(str.strip, code.split(" && ")):
                yield (
                    re.sub(r"^(sudo |\w+=\S+ |\.venv/bin/(?=rtpart))*", "", command.strip()),
                    int(exit_comment[1]) if exit_comment else 0,
                )
            pending = ""
    assert not pending, "bash cannot parse this"


def parse_arguments(arguments, command=root.rtpart, parent=None):
    if not isinstance(command, click.Group):
        return command.make_context(command.name, arguments, parent)
    context = click.Context(command, parent)
    _, subcommand, remaining = command.resolve_command(context, arguments)
    return parse_arguments(remaining, subcommand, context)


def check_without_running(command, reader):
    program, *arguments = shlex.split(command)
    assert [path for path in re.findall(PROJECT_PATH, command) if not (PROJECT / path).exists()] == []
    if program == "rtpart":
        out = parse_arguments(arguments).params.get("out")
        if arguments[0] == "measure":
            reader.provide_input(str(out))
    elif program == "make":
        targets = re.findall(r"^([\w-]+):", (PROJECT / "Makefile").read_text(), re.MULTILINE)
        assert {argument for argument in arguments if "=" not in argument} <= set(targets)
    elif program.endswith("python"):
        source = (PROJECT / arguments[0]).read_text()
        assert [argument for argument in arguments if argument.startswith("--") and f'"{argument}"' not in source] == []


def limit_duration(arguments):
    """Append options that shorten a measurement or a monitor. The last value of a repeated option wins."""
    if "--bare-metal" in arguments:
        return [*arguments, "--duration", "0.2s", "--cpu", LOOP_CPU, "--max-missed", "any"]
    if arguments[0] == "measure":
        return [*arguments, "--duration", "0.3s", "--max-missed", "any"]
    if arguments[0] == "monitor" and not {"--json", "--once"} & set(arguments):
        return [*arguments, "--duration", "1s", *(["--listen", find_free_port()] if "--serve" in arguments else [])]
    return arguments


def run_rtpart(command, reader, rtpart):
    command, _, file = command.partition(" > ")
    arguments = shlex.split(command)[1:]
    parse_arguments(list(arguments))
    for previous, argument in pairwise(arguments):
        if previous not in ("init", "--out"):
            reader.provide_input(argument)
    is_bare_metal = "--bare-metal" in arguments
    with reader.run_agents() if arguments[0] == "measure" and not is_bare_metal else nullcontext():
        result = rtpart(*limit_duration(arguments), system=System() if is_bare_metal else reader.machine)
    if file:
        Path(file).expanduser().write_text(result.out)
    return result


def run_shell_block(text, reader, rtpart):
    """Run or check each command of `text`, and return the output of the rtpart commands."""
    output = ""
    with ExitStack() as background:
        for command, expected_code in split_commands(text):
            if any(re.match(pattern, command) for pattern in NOT_RUN):
                check_without_running(command, reader)
            elif command == "reboot":
                reader.reboot_host()
            elif command.startswith("rtpart "):
                result = run_rtpart(command, reader, rtpart)
                assert result.code == expected_code, f"{command}\n{result.out}{result.err}"
                output += result.err + result.out
            elif assignment := re.fullmatch(r"sysctl -q ([\w.]+)=(\w+)", command):
                reader.machine.put_file(f"/proc/sys/{assignment[1].replace('.', '/')}", assignment[2])
            elif not re.match(RUN, command):
                pytest.fail(f"add a pattern to RUN or NOT_RUN for: {command}")
            elif command.endswith("&"):
                program, _, seconds, _ = command.split()
                task = background.enter_context(subprocess.Popen([program, str(LOOP_CPU), seconds]))
                background.callback(task.terminate)
                wait_for_user_task(task)
            else:
                subprocess.run(["bash", "-c", command], check=True)
    return output


def is_excerpt(excerpt, output):
    """Return whether the lines of `excerpt` are consecutive lines of `output`, where "..." matches any text."""
    patterns = (
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in excerpt.splitlines()
    )
    return re.search("^" + "".join(patterns), output, re.MULTILINE) is not None


def run_console_block(text, reader, rtpart):
    for command, excerpt in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        output = run_shell_block(command, reader, rtpart)
        assert is_excerpt(excerpt, output), f"{command}\n{output}"


def execute_python(text):
    tree = ast.parse(text)
    if any(re.search(pattern, text) for pattern in NOT_EXECUTED):
        tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(tree, "example", "exec"), {})


def compile_c(text):
    include, _, body = text.partition("\n")
    declarations = "long period_ns, deadline_ns, release; void sleep_until(long), control(void);"
    source = f"{include}\n{declarations}\nvoid task(void) {{{body}}}"
    subprocess.run(
        ["cc", "-fsyntax-only", "-Werror", "-iquote", "guest", "-xc", "-"], input=source, text=True, check=True
    )


@needs_fifo
@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page)])
def test_code_blocks_of_the_page_run_in_order(page, tmp_path, monkeypatch, rtpart):
    applies = any(
        re.search(r"rtpart apply (?!.*--check)", text)
        for kind, text in list_code_blocks(page)
        if kind in ("sh", "console")
    )
    reader = Reader(tmp_path, monkeypatch, partitioned=not applies)
    checks = {"toml": reader.load_document, "python": execute_python, "c": compile_c, "json": json.loads}
    for kind, text in list_code_blocks(page):
        if kind == "sh" or (not kind and re.match("(sudo|rtpart|make) ", text)):
            run_shell_block(text, reader, rtpart)
        elif kind == "console":
            run_console_block(text, reader, rtpart)
        elif kind not in SHOWN_ONLY:
            checks[kind](text)


@pytest.mark.parametrize(
    ("command", "exception_type"),
    [
        ("rtpart prove firmware --hours 4", click.NoSuchOption),
        ("rtpart measure --duration 5 --out run", click.BadParameter),
        ("rtpart lab run examples/scenarios/gone.toml", AssertionError),
        ("make everything", AssertionError),
        ("uptime", pytest.fail.Exception),
    ],
)
def test_invalid_or_unlisted_command_fails_without_running(command, exception_type):
    with pytest.raises(exception_type):
        run_shell_block(command, None, None)


@pytest.mark.parametrize(
    ("excerpt", "expected"),
    [
        ("a 1\nb 2\n", True),
        ("a ...\n...\nc 3\n", True),
        ("a 1\nc 3\n", False),
        ("b 2\n...\na 1\n", False),
        ("a\n", False),
    ],
)
def test_excerpt_matches_only_complete_lines_in_order(excerpt, expected):
    assert is_excerpt(excerpt, "a 1\nb 2\nc 3\n") == expected


@pytest.mark.slow
def test_json_output_contains_the_documented_keys(tmp_path, monkeypatch, rtpart):
    reader = Reader(tmp_path, monkeypatch, partitioned=True)
    reader.provide_input("runs/vm")
    spec = "examples/demo.toml"
    arguments = {"plan": [spec], "apply": [spec], "report": ["runs/vm"], "diff": ["xeon-2s", "xeon-2s"]}
    table = (PROJECT / "docs/commands.md").read_text().partition("| Command | Main keys |")[2].partition("\n\n")[0]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3]] for row in table.splitlines()[2:]]
    assert rows
    for names, keys in rows:
        # These two print what `report` prints.
        for name in (name for name in names if name not in ("measure", "experiment")):
            result = rtpart(name, *arguments.get(name, ()), "--json", system=reader.machine)
            assert (name, result.code, set(keys) - set(result.json)) == (name, 0, set())
