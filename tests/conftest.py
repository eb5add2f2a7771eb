import gc
import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from partitioner import cli
from partitioner.system.host import System
from tests.support.scratch import SCRATCH

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_LONG = ("slow", "lab", "scenario", "hardware")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]


def pytest_collection_finish():
    # All that is imported by now stays, and the garbage collector need not walk it again and again.
    gc.freeze()


@pytest.fixture
def tmp_path(request):
    """In memory for a quick test. With --basetemp it is pytest's own, which is kept."""
    if (request.config.option.basetemp and not hasattr(request.config, "workerinput")) or _is_marked(request, *_LONG):
        yield request.getfixturevalue("tmp_path")
    else:
        with TemporaryDirectory(prefix="rtpart-test-", dir=SCRATCH) as directory:
            yield Path(directory).resolve()


@pytest.fixture(scope="module")
def module_path():
    """As `tmp_path`, for a fixture that quick tests share."""
    with TemporaryDirectory(prefix="rtpart-test-", dir=SCRATCH) as directory:
        yield Path(directory).resolve()


@pytest.fixture
def rtpart(capfd, tmp_path):
    """Runs a command in this process. Without `system` it gets an empty root, never the real machine."""

    def run_rtpart(*arguments, system=None):
        capfd.readouterr()
        code = cli.run_command([str(argument) for argument in arguments], system or System(tmp_path / "empty-root"))
        return Result(code, *capfd.readouterr())

    return run_rtpart


@pytest.fixture(autouse=True)
def private_cache(request, monkeypatch, tmp_path_factory):
    """Only lab tests see the user's cached images."""
    if not _is_marked(request, "lab", "scenario"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / f"cache-{id(request.node)}"))


@pytest.fixture(autouse=True, scope="session")
def private_cpu_locks(tmp_path_factory):
    """Parallel pytest processes measure on the same CPU, so each has its own CPU locks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RTPART_CPU_LOCKS", str(tmp_path_factory.mktemp("cpu-locks")))
        yield


def _is_marked(request, *markers):
    return any(map(request.node.get_closest_marker, markers))
