"""Lab jobs as a runner starts them: several on one cache, with no network, and killed."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from partitioner.system.paths import get_shipped_path
from partitioner.system.waiting import wait_until
from tests.support.lab import copy_lab_cache

pytestmark = pytest.mark.scenario

SCENARIO = """
version = 1
spec = "{spec}"

[[step]]
do = "run"
command = "test ! -e mine && echo {name} >mine && sync && echo written by {name}"

[[step]]
do = "run"
command = "{then}"
"""


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runner")
    (directory / "tmp").mkdir()
    environment = os.environ | {
        "XDG_CACHE_HOME": str(copy_lab_cache(directory / "cache")),
        "TMPDIR": f"{directory}/tmp",
    }
    started = []

    class Runner:
        def start_lab_command(self, name, *arguments):
            # A new network namespace has no external connectivity.
            offline = ["unshare", "--net", *["--map-current-user"] * bool(os.geteuid())]
            with (directory / f"{name}.log").open("wb") as log, (directory / f"{name}.json").open("wb") as out:
                command = [*offline, sys.executable, "-m", "partitioner", "lab", *arguments, "--json"]
                marked = environment | {"RTPART_TEST_JOB": f"{directory}/{name}"}
                started.append(subprocess.Popen(command, cwd=directory, env=marked, stdout=out, stderr=log))
            return started[-1]

        def start_job(self, name, then):
            text = SCENARIO.format(spec=get_shipped_path("examples/demo.toml"), name=name, then=then)
            (directory / f"{name}.toml").write_text(text)
            return self.start_lab_command(name, "run", f"{name}.toml", "--out", name, "--require", "emulation")

        def read_log(self, name):
            return (directory / f"{name}.log").read_text()

        def read_output(self, name):
            return json.loads((directory / f"{name}.json").read_text())

        def wait_for_log(self, name, text):
            assert wait_until(lambda: text in self.read_log(name), 300, 0.1), self.read_log(name)

        def list_processes(self, name):
            found = []
            for path in Path("/proc").glob("[0-9]*/environ"):
                with suppress(OSError):
                    found += [path.parent.name] * (
                        f"RTPART_TEST_JOB={directory}/{name}\0".encode() in path.read_bytes()
                    )
            return found

        def list_files(self):
            return {*directory.glob("tmp/*"), *directory.glob("cache/*/*"), *directory.glob("cache/*/*/*")}

        def clean_cache(self):
            assert self.start_lab_command("clean", "clean").wait(300) == 0
            return self.read_output("clean")["removed"]

    yield Runner()
    for process in started:
        process.kill()
        process.wait()


def kill_job(runner, name, job):
    assert wait_until(lambda: len(runner.list_processes(name)) > 1, 60, 0.05)
    job.kill()
    job.wait()
    assert wait_until(lambda: not runner.list_processes(name), 60, 0.1)


def test_job_killed_while_it_builds_leaves_nothing_after_clean(runner):
    runner.clean_cache()
    before = runner.list_files()
    job = runner.start_job("builder", "true")
    runner.wait_for_log("builder", "booting the lab host")
    kill_job(runner, "builder", job)
    assert runner.list_files() > before
    assert runner.clean_cache()
    assert runner.list_files() == before


def test_three_jobs_at_once_build_once_and_use_separate_disks(runner):
    names = ("first", "second", "third")
    jobs = [runner.start_job(name, f"sleep 5; grep -x {name} mine") for name in names]
    assert [job.wait(600) for job in jobs] == [0, 0, 0], [runner.read_log(name) for name in names]
    assert all(runner.read_output(name)["ok"] and "resuming the lab host" in runner.read_log(name) for name in names)
    assert sum("taking a snapshot" in runner.read_log(name) for name in names) == 1


def test_clean_removes_files_of_killed_job_but_not_of_running_job(runner):
    before = runner.list_files()
    killed, running_job = runner.start_job("killed", "sleep 600"), runner.start_job("spared", "sleep 600")
    for name in ("killed", "spared"):
        runner.wait_for_log(name, f"written by {name}\n")
    kill_job(runner, "killed", killed)
    assert len(runner.clean_cache()) == 1
    assert len(runner.list_files() - before) == 1 and running_job.poll() is None
    running_job.terminate()
    assert running_job.wait(300) == 130
    assert runner.list_files() == before and not runner.list_processes("spared")
