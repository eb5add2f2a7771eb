import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from partitioner.cli.root import rtpart as root_command
from partitioner.enforce.journal import JOURNAL
from partitioner.system.host import System
from partitioner.system.paths import get_shipped_path
from partitioner.system.state_files import get_backup_path
from tests.support.hosts import make_partitioned_host


def list_completions(system, line):
    *arguments, prefix = line.split(" ")
    completer = ShellComplete(root_command, {"obj": system}, "rtpart", "_RTPART_COMPLETE")
    return [
        item.value if item.type == "plain" else f"<{item.type}>"
        for item in completer.get_completions(arguments, prefix)
    ]


def test_vm_completion_lists_applied_plan_or_nothing_when_unreadable(tmp_path):
    host, _ = make_partitioned_host(tmp_path)
    assert sorted(list_completions(host, "up ")) == ["hmi", "plc"]
    lines = ("down hmi p", "measure --vm p", "guest-kit --vm p", "prove cache --vm p", "apply --accept-guest-change p")
    assert [list_completions(host, line) for line in lines] == [["plc"]] * len(lines)
    for path in (JOURNAL, get_backup_path(JOURNAL)):
        host.put_file(path, "{")
    assert list_completions(host, "up ") == list_completions(System(tmp_path / "empty"), "up ") == []


def test_machine_completion_lists_models_and_files_with_same_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cell.json").touch()
    assert list_completions(None, "plan --machine c") == ["core-i7-13800hre", "cell.json"]
    assert list_completions(None, "plan --machine ce") == ["<file>"]


def test_machine_help_names_every_shipped_model(rtpart):
    help_text = "".join(rtpart("plan", "--help").out.split())
    assert [path.stem for path in get_shipped_path("examples/machines").iterdir() if path.stem not in help_text] == []


@pytest.mark.parametrize(("shell", "line"), [("zsh", "#compdef rtpart"), ("fish", "--command rtpart")])
def test_completion_prints_script_for_selected_shell(rtpart, shell, line):
    assert line in rtpart("completion", shell, "--json").json["script"]


@pytest.mark.slow
def test_bash_completes_command_option_model_and_file(tmp_path):
    (tmp_path / "line.toml").touch()
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path), "TERM": "dumb"}
    master_fd, slave_fd = pty.openpty()
    streams = {"stdin": slave_fd, "stdout": slave_fd, "stderr": slave_fd}
    with subprocess.Popen(
        ["bash", "--norc", "-i"], cwd=tmp_path, env=environment, start_new_session=True, **streams
    ) as bash:
        # Ctrl-A goes to the start of the completed line, which is then saved instead of run.
        os.write(master_fd, b'eval "$(rtpart completion bash)"\nrtpart pl\tli\t--ma\txe\t\x01echo >typed \nexit\n')
        try:
            bash.wait(120)
        finally:
            bash.kill()
            os.close(master_fd)
            os.close(slave_fd)
    assert (tmp_path / "typed").read_text() == "rtpart plan line.toml --machine xeon-2s\n"
