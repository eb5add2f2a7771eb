"""rtpart as users install it: into a clean environment, and run outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from partitioner.images import python_runtime
from partitioner.lab.image import root as image_root
from tests.support.data import PROJECT
from tests.support.lab import copy_lab_cache

pytestmark = pytest.mark.scenario

NOBODY = 65534


def run_command(directory, *command):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_try(directory, python, requirement):
    run_command(directory, python, "-m", "venv", "--without-pip", "env")
    run_command(directory, sys.executable, "-m", "pip", "--python", "env/bin/python", "install", requirement)

    def run_rtpart(arguments):
        return run_command(directory, "env/bin/rtpart", *arguments.split())

    run_rtpart("init line.toml --machine atom-x7425e")
    assert json.loads(run_rtpart("plan line.toml --machine atom-x7425e --json"))["vms"]["plc"]["realtime_cpus"] == [3]
    measured = json.loads(
        run_rtpart("measure --bare-metal --duration 1s --period 1ms --max-missed any --out run --json")
    )
    (loop,) = measured["runs"][0]["loops"]
    assert loop["cycles"] + loop["skipped"] == 1000


def run_demo(directory, *options, user=()):
    output = run_command(directory, *user, "env/bin/rtpart", "lab", "run", "demo", "--out", "demo", *options)
    assert all(part in output for part in ("plc loop", "audit of generation 1 passed", "not representative"))
    return json.loads((directory / "demo/result.json").read_text())["scenarios"][0]


def test_wheel_plans_measures_and_runs_demo_for_ordinary_user():
    # pytest's directories, and a Python in root's home, are not readable by other users.
    with TemporaryDirectory() as name:
        directory = Path(name)
        run_command(directory, sys.executable, "-m", "build", "--outdir", "dist", PROJECT)
        shutil.copytree(python_runtime.obtain_runtime(print), directory / "python")
        install_and_try(directory, "python/bin/python3.15", *directory.glob("dist/*.whl"))
        user = ["env", f"HOME={directory}", f"XDG_CACHE_HOME={copy_lab_cache(directory / 'cache')}"]
        if not os.geteuid():
            run_command(directory, "chown", "-hR", f"{NOBODY}:{NOBODY}", ".")
            user += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"]
        assert run_demo(directory, user=user)["functional"] == "passed"
        assert (directory / "demo/result.json").stat().st_uid != 0


def test_git_install_plans_measures_and_runs_demo_on_oldest_supported_stack(tmp_path):
    install_and_try(tmp_path, sys.executable, f"git+{PROJECT.as_uri()}")
    versions = run_demo(tmp_path, "--flavour", "debian-12")["versions"]
    oldest = {"kernel": "6.1.", "libvirt": "9.0.", "qemu": "7.2", "linuxptp": "3.1"}
    assert all(start in versions[name] for name, start in oldest.items()), versions
    assert "-rt-" in versions["kernel"]


def test_install_on_older_python_names_required_version(tmp_path):
    # Debian 13's Python, from the lab's image.
    root = image_root.obtain_image(print).root
    python = root.build_command("usr/bin/python3", PYTHONHOME=root.directory / "usr")
    (launcher := tmp_path / "python").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, python))} "$@"\n')
    launcher.chmod(0o755)
    done = subprocess.run(["make", "demo", f"PYTHON={launcher}"], cwd=PROJECT, capture_output=True, text=True)
    assert (done.returncode, "rtpart needs Python 3.15 or newer" in done.stderr) == (2, True)
