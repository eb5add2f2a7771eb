import subprocess
from pathlib import Path

import pytest

from partitioner.system.host import System
from partitioner.system.paths import LIBRARY, get_shipped_path
from tests.support.agents import LOOP_CPU, needs_fifo


@needs_fifo
@pytest.mark.slow
def test_run_counts_each_release_once_when_the_task_executes_late_releases(rtpart, tmp_path, monkeypatch):
    monkeypatch.setenv("RTPART_LOOPS", str(tmp_path))
    source, program = Path(__file__).with_name("late_release_task.c"), tmp_path / "task"
    subprocess.run(
        ["cc", "-O2", "-iquote", get_shipped_path("guest"), source, get_shipped_path(LIBRARY), "-o", program],
        check=True,
    )
    options = ("--bare-metal", "--wake", "own", "--cpu", LOOP_CPU, "--task", f"{program} $RTPART_CPU")
    output = ("--duration", "0.6s", "--max-missed", "any", "--out", tmp_path / "run", "--json")
    (loop,) = rtpart("measure", *options, *output, system=System()).json["runs"][0]["loops"]
    assert (loop["cycles"], loop["skipped"], loop["lost_samples"]) == (600, 0, 0)
    assert 190 <= loop["missed"] <= 600
