"""The contents of the Debian packages. tests/integration/test_package.py installs them."""

import gzip
import os
import re
import subprocess
from importlib.metadata import distributions

import pytest

from partitioner import __version__
from partitioner.cli.root import COMMANDS
from partitioner.images.python_runtime import INTERPRETER, SITE_PACKAGES
from tests.support.data import PROJECT
from tests.support.packages import get_package

pytestmark = pytest.mark.scenario

PACKAGES = ("rtpart", "rtpart-agent")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("root")
    for name in PACKAGES:
        subprocess.run(["dpkg-deb", "--extract", get_package(name), directory], check=True)
    return directory


def test_lintian_reports_no_error():
    done = subprocess.run(
        ["lintian", "--fail-on", "error", *map(get_package, PACKAGES)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", PACKAGES)
def test_lintian_overrides_start_with_reason(name):
    assert (PROJECT / f"host/debian/{name}/lintian-overrides").read_text().startswith("# ")


def test_bundled_python_runs_commands_from_bytecode_alone(root, tmp_path):
    python = [root / "usr/lib/rtpart/payload" / INTERPRETER, "-I", "-v", "-m", "partitioner"]
    for arguments in (
        "init line.toml --machine atom-x7425e",
        "measure --bare-metal --duration 100ms --period 1ms --max-missed any --out run",
        "report run --html run.html --pdf charts",
    ):
        done = subprocess.run([*python, *arguments.split()], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        loaded = [line for line in done.stderr.splitlines() if line.startswith("# code object from")]
        assert loaded
        assert [line for line in loaded if not line.endswith(".pyc'")] == []


def test_bundled_python_imports_every_module(root):
    script = """
import importlib, pkgutil, sys, libvirt, libvirt_qemu, partitioner, pyroute2
for module in pkgutil.walk_packages(partitioner.__path__, "partitioner."):
    if module.name not in ("partitioner.__main__", "partitioner.pytest_plugin"):
        print(importlib.import_module(module.name).__name__)
"""
    python = root / "usr/lib/rtpart/payload" / INTERPRETER
    assert "partitioner.api" in subprocess.check_output([python, "-I", "-c", script], text=True).split()


def test_every_command_has_manual_page(root):
    for name in ("", *(f"-{command}" for command in (*COMMANDS, "lab-run"))):
        assert gzip.decompress((root / f"usr/share/man/man1/rtpart{name}.1.gz").read_bytes()).startswith(b".TH")
    page = subprocess.check_output(["zcat", root / "usr/share/man/man1/rtpart-apply.1.gz"], text=True)
    assert (r"\-\-accept\-guest\-change" in page, __version__ in page) == (True, True)


def test_every_bundled_component_has_license(root):
    bundled = distributions(path=[str(root / "usr/lib/rtpart/payload" / SITE_PACKAGES)])
    expected = {"python", "openssl", "libexpat", "libmpdec", "glibc", *(item.name for item in bundled)}
    directories = [path for path in (root / "usr/share/doc/rtpart/licenses").iterdir() if os.listdir(path)]
    assert {path.name.rsplit("-", 1)[0] for path in directories} == expected


def test_agent_units_start_programs_of_agent_package(root):
    units = root / "usr/lib/systemd/system"
    assert (units / "multi-user.target.wants/rtpart-agent.service").is_file()
    programs = set(re.findall(r"(?m)^ExecStart=/(\S+)", "".join(unit.read_text() for unit in units.glob("*.service"))))
    assert programs == {"usr/bin/rtpart-agent", "usr/bin/rtpart-tune"}
    assert all(os.access(root / program, os.X_OK) for program in programs)
