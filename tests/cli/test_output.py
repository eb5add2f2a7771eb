"""Rules that the help and the text output of every command follow."""

import re

import click
import pytest

from partitioner.cli.output import print_findings
from partitioner.cli.root import rtpart as root_command
from partitioner.model.finding import make_error
from partitioner.model.units import MS
from tests.support.agents import make_cycles, write_run
from tests.support.data import PROJECT
from tests.support.hosts import make_partitioned_host, simulate_guests
from tests.support.imported_results import make_histogram_text
from tests.support.reports import write_experiment
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec, write_spec

MACHINE = ("--machine", "core-i7-13800hre")


def walk_commands(command=root_command, path=()):
    yield path, command
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from walk_commands(command.get_command(None, name), (*path, name))


def assert_no_trailing_spaces(result):
    text = click.unstyle(result.out + result.err)
    assert text and "error  usage" not in text
    assert re.findall(r"^.*[ \t]$", text, re.MULTILINE) == []


def test_help_has_no_trailing_spaces(rtpart):
    for path, _ in walk_commands():
        assert_no_trailing_spaces(rtpart(*path, "--help"))


def test_help_texts_start_with_complete_sentence():
    for path, command in walk_commands():
        options = (parameter for parameter in command.params if isinstance(parameter, click.Option))
        for text in (command.help, *(option.help for option in options)):
            assert re.match(r"(?!Default|For |Of |The |An? )[A-Z]\S* \S+ .*?\.(\s|$)", text, re.DOTALL), (path, text)


@pytest.mark.parametrize(
    "arguments",
    [
        ("inspect", *MACHINE),
        ("init", *MACHINE),
        ("plan", PROJECT / "examples/tsn.toml", *MACHINE),
        ("plan", PROJECT / "examples/press-line.toml", *MACHINE),
        ("experiment", PROJECT / "examples/experiments/frequency.toml", "--check", *MACHINE),
        ("guest-kit", PROJECT / "examples/press-line.toml", *MACHINE),
        ("completion", "bash"),
        ("lab", "key", "demo"),
        ("lab", "clean"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_offline_commands_print_no_trailing_spaces(rtpart, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert_no_trailing_spaces(rtpart(*arguments))


def test_host_commands_print_no_trailing_spaces(rtpart, tmp_path, monkeypatch):
    vms = {"plc": make_realtime_vm(agent=False), "hmi": make_best_effort_vm(agent=False)}
    host = simulate_guests(make_partitioned_host(tmp_path, make_spec(vms))[0], monkeypatch)
    spec_path = write_spec(tmp_path, vms)
    for arguments in (
        ("apply", spec_path, "--check"),
        ("apply", spec_path, "--verbose"),
        ("audit", "--html", tmp_path / "acceptance.html"),
        ("up",),
        ("status",),
        ("monitor", "--once"),
        ("monitor", "--duration", "0.1s"),
        ("down",),
        ("undo",),
    ):
        assert_no_trailing_spaces(rtpart(*arguments, system=host))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_report_prints_no_trailing_spaces(rtpart, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    run_directory = write_run(tmp_path / "run", make_cycles([20_000] * 999 + [3 * MS]), representative=False)
    (imported_path := tmp_path / "cyclictest.txt").write_text(make_histogram_text())
    for paths in ([run_directory], [run_directory, imported_path], [write_experiment(tmp_path / "experiment")]):
        assert_no_trailing_spaces(rtpart("report", *paths))


def test_diff_prints_no_trailing_spaces(rtpart, tmp_path):
    paths = [tmp_path / name for name in ("atom-x7425e", "xeon-2s")]
    for path in paths:
        path.write_text(rtpart("inspect", "--machine", path.name, "--json").out)
    assert_no_trailing_spaces(rtpart("diff", *paths))


def test_finding_with_blank_line_has_no_trailing_spaces(capsys):
    print_findings([make_error("os-error", "first \n\nlast", "retry")])
    assert capsys.readouterr().out == "error  os-error  first\n\n       last\n       fix: retry\n"
