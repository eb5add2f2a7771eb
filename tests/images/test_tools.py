import subprocess
import sys

import pytest

from partitioner.images.tools import run_tool
from partitioner.model.finding import CannotRun


def test_run_tool_returns_output_and_expands_no_argument():
    assert run_tool("echoing", ["echo", "$(id) 'a'"]) == "$(id) 'a'\n"


def test_failure_message_quotes_end_of_output():
    with pytest.raises(CannotRun, match="fetching failed:\nno route"):
        run_tool("fetching", ["sh", "-c", "echo no route >&2; exit 1"])


def test_tool_is_terminated_on_timeout():
    with pytest.raises(CannotRun, match=r"did not end within 0\.2 s"):
        run_tool("sleeping", ["sleep", "100"], timeout=0.2)


def test_children_of_tool_exit_when_rtpart_is_killed():
    code = (
        "import sys; from partitioner.images.tools import run_tool;"
        "run_tool('', ['sh', '-c', 'sleep 100 & echo started; wait'], stdout=sys.stdout)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, bufsize=0) as rtpart:
        assert rtpart.stdout.readline() == b"started\n"
        rtpart.kill()
        # The pipe ends only when the last process that holds it has.
        assert rtpart.communicate(timeout=30)[0] == b""
