"""`rtpart collect VM`, the hidden command of a collector's unit."""

import subprocess
import sys

from partitioner.agent.client import SOCKETS, read_agent_status
from partitioner.cli.root import COMMANDS
from partitioner.system.host import System
from partitioner.system.waiting import wait_until

RUN_COMMAND = """
import sys
from partitioner.cli import main
from partitioner.system.host import System
main(System(sys.argv.pop(1)))
"""
LIST_ADDED_MODULES = """
import sys
from partitioner.collector import daemon
baseline = set(sys.modules)
def print_added_modules(system, vm_name):
    print(vm_name, *sorted(sys.modules.keys() - baseline - set(sys.builtin_module_names)))
    sys.exit(0)
daemon.main = print_added_modules
"""


def build_command(root, script=RUN_COMMAND):
    return [sys.executable, "-c", script, root, "collect", "plc"]


def test_collect_serves_status_of_named_vm(tmp_path):
    with subprocess.Popen(build_command(tmp_path)) as collector:
        try:
            status = wait_until(lambda: read_agent_status(System(tmp_path), "plc"), 30, 0.05)
        finally:
            collector.kill()
    assert status and not status.connected


def test_collect_loads_only_entry_point_beyond_daemon(tmp_path):
    output = subprocess.check_output(build_command(tmp_path, LIST_ADDED_MODULES + RUN_COMMAND), text=True)
    assert output.split() == ["plc", "partitioner.cli"]


def test_collect_reports_os_error_without_traceback(tmp_path):
    sockets = System(tmp_path).resolve_path(SOCKETS)
    sockets.parent.mkdir(parents=True)
    sockets.touch()
    result = subprocess.run(build_command(tmp_path), capture_output=True, text=True, timeout=30)
    assert result.returncode == 3
    assert result.stderr.startswith("error  os-error") and str(sockets) in result.stderr


def test_collect_is_absent_from_command_tree(rtpart):
    assert "collect" not in COMMANDS
    assert "collect" not in rtpart("--help").out
