"""scripts/install-packages, with fake package tools that record their arguments."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/install-packages"
PACKAGES = re.search(r'PACKAGES="([^"]*)"', SCRIPT.read_text())[1].split()


@pytest.fixture
def install(tmp_path):
    def run_script(missing=(), uid=0, python="true"):
        states = "".join(f"{'config-files' if name in missing else 'installed'} {name}\n" for name in PACKAGES)
        record = f'echo "${{0##*/}} $*" >>{tmp_path}/calls'
        tools = {"dpkg-query": f"printf '{states}'", "id": f"echo {uid}", "python3": python}
        for name, body in {**tools, "apt-get": record, "sudo": record}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "calls").touch()
        result = subprocess.run([SCRIPT], env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True, text=True)
        return result, (tmp_path / "calls").read_text().splitlines()

    return run_script


def test_nothing_is_run_when_nothing_is_missing(install):
    result, calls = install(uid=1000)
    assert (result.returncode, calls) == (0, [])


@pytest.mark.parametrize(("uid", "program"), [(0, "apt-get"), (1000, "sudo")])
def test_only_missing_packages_are_installed_with_sudo_unless_root(install, uid, program):
    _, calls = install(["gcc", "linuxptp"], uid)
    assert [call.split()[0] for call in calls] == [program, program]
    assert calls[1].endswith("--no-install-recommends gcc linuxptp")


def test_old_python_stops_script_before_any_change(install):
    result, calls = install(["linuxptp"], python="echo Python 3.13.5; exit 1")
    assert (result.returncode, calls) == (3, [])
    assert "needs Python 3.15 or newer, and python3 is Python 3.13.5" in result.stderr
