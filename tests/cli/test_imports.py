"""Imports dominate a command's run time, and are twenty times slower under emulation."""

import subprocess
import sys

HEAVY_LIBRARIES = {"jinja2", "jsonschema", "matplotlib", "numpy", "prometheus_client", "pyroute2", "rich"}
SCRIPT = """
import sys
from partitioner import api, cli
from partitioner.system.host import System
for name in ("apply", "audit", "up", "down", "status", "undo", "reconcile"):
    cli.run_command([name, "--help"], System(sys.argv[1]))
assert cli.run_command(["plan", "examples/demo.toml", "--machine", "xeon-2s"], System(sys.argv[1])) == 0
print(*sys.modules, file=sys.stderr)
"""


def test_planning_enforcement_and_api_load_no_heavy_library(tmp_path):
    process = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, check=True)
    assert HEAVY_LIBRARIES & set(process.stderr.split()) == set()
