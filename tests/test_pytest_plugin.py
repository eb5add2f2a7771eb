"""The plugin, and the examples for CI. tests/integration/test_fixture.py runs them on a real host."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from lxml import etree
from msgspec.structs import replace

from partitioner.images import cache, debian, guest_image
from partitioner.images.tools import run_tool
from partitioner.model.codec import encode_json
from partitioner.model.finding import make_error
from partitioner.model.setting import Audit
from partitioner.system.paths import get_shipped_path
from tests.lab.scripted import SPEC
from tests.support.data import PROJECT
from tests.support.reports import write_repeat

_ACTIONLINT = "1.7.7"
_GO = debian.Recipe(guest_image.RECIPE.suite, ("base-files", "golang-1.24-go"), installed=False)
USERS_TESTS = """
import sys, pytest
pytestmark = pytest.mark.rtpart(spec="absent.toml")
def test_plugin_loads_no_lab_modules_unless_it_is_used():
    ours = {name for name in sys.modules if name.startswith(("partitioner.", "msgspec"))}
    assert ours == {"partitioner.pytest_plugin"}
def test_with_a_host(rtpart_host):
    pass
"""


@pytest.fixture(scope="module")
def actionlint():
    """From conda-forge where micromamba is at hand. Otherwise Debian's Go builds it, which takes a minute."""

    def build(directory):
        if shutil.which("micromamba"):
            create = [
                "micromamba",
                "create",
                "-y",
                "-r",
                directory / "mamba",
                "-p",
                directory / "env",
                "-c",
                "conda-forge",
            ]
            run_tool("fetching actionlint", [*create, "actionlint"])
            shutil.copy(directory / "env/bin/actionlint", directory)
            return
        with cache.open_scratch_directory() as work:
            debian.bootstrap_root(_GO, work / "root.tar", print)
            go = debian.unpack_root(work / "root.tar", work / "root").directory / "usr/lib/go-1.24"
            paths = [f"GOROOT={go}", f"GOBIN={directory}", f"GOPATH={work}/path", f"GOCACHE={work}/cache"]
            source = f"github.com/rhysd/actionlint/cmd/actionlint@v{_ACTIONLINT}"
            install = ["env", *paths, "CGO_ENABLED=0", go / "bin/go", "install", "-modcacherw", source]
            run_tool("building actionlint", install, timeout=900)

    return cache.obtain_entry(cache.locate_entry("actionlint", _ACTIONLINT), build, print) / "actionlint"


@pytest.mark.slow
def test_actionlint_passes_the_github_example_and_would_notice_a_fault(actionlint):
    def run_actionlint(text):
        return subprocess.run([actionlint, "-"], input=text, capture_output=True, text=True)

    workflow = get_shipped_path("examples/ci/github-actions.yml").read_text()
    assert (done := run_actionlint(workflow)).returncode == 0, done.stdout + done.stderr
    assert "flavor" in run_actionlint(workflow.replace("matrix.flavour", "matrix.flavor")).stdout


@pytest.mark.slow
def test_plugin_imports_lazily_and_refuses_a_bad_spec_without_a_traceback(tmp_path):
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    output = run_pytest(tmp_path, "--strict-markers")
    assert "1 passed, 1 error" in output and f"there is no file {tmp_path}/absent.toml" in output, output
    assert "raise " not in output and not cache.get_cache_directory().exists()


FAKE_HOST = """
import pytest
from partitioner.lab import doctor
from tests.lab.scripted import ScriptedHost

patch = pytest.MonkeyPatch()
patch.setattr(doctor, "require_accelerator", lambda *_: None)
host = ScriptedHost(patch)
host.run_directory = "run-1"
AUDIT = {audit!r}
host.answers = [0, 0, (1, AUDIT), (1, b"error  irq-on-rt-core  IRQ 4 is on CPU 3"), 0]
pytestmark = pytest.mark.rtpart(spec="spec.toml")

def test_assertion(rtpart_host):
    assert rtpart_host.audit().ok
def test_step(rtpart_host):
    rtpart_host.step("audit")
def test_timing(rtpart_host):
    rtpart_host.measure(limits={{"max_wakeup": "1us"}})
def test_unrelated(rtpart_host):
    assert not "unrelated"
"""


@pytest.mark.slow
def test_junit_contains_findings_log_paths_and_unjudged_limits(tmp_path):
    audit = Audit(False, 1, (), ())
    audit = replace(audit, findings=(make_error("foreign-task-on-rt-core", "intruder runs on CPU 3", "stop it"),))
    (tmp_path / "test_user.py").write_text(FAKE_HOST.format(audit=encode_json(audit)))
    (tmp_path / "spec.toml").write_text(SPEC)
    write_repeat(tmp_path, "run", 1, 9000)
    output = run_pytest(tmp_path, "--junitxml=junit.xml", PYTHONPATH=str(PROJECT))
    cases = {case.get("name"): case for case in etree.parse(tmp_path / "junit.xml").iter("testcase")}
    messages = {name: failure.get("message") for name, case in cases.items() for failure in case.iter("failure")}
    assert re.search(r"foreign-task-on-rt-core: intruder .*log: /.*/03-audit\.log", messages["test_assertion"])
    assert re.search(r"irq-on-rt-core: IRQ 4 .*log: /.*/04-audit\.log", messages["test_step"])
    assert "audit" not in messages["test_unrelated"]
    (limit,) = (element.get("value") for element in cases["test_timing"].iter("property"))
    assert re.match("not judged.*at most 1 us, found 90 us", limit)
    assert f"TimingNotJudgedWarning: {limit}" in output and f"test_timing: {limit}" in output


@pytest.mark.slow
def test_ci_example_does_not_collect_vendored_tests(tmp_path):
    project = shutil.copytree(get_shipped_path("examples/ci"), tmp_path / "project")
    (project / "vendor/rtpart/tests").mkdir(parents=True)
    (project / "vendor/rtpart/tests/test_vendored.py").write_text("import not_installed")
    output = run_pytest(project, "--collect-only")
    assert "3 tests collected" in output and "vendor" not in output.replace(str(tmp_path), "")


def run_pytest(directory, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | variables
    command = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True).stdout
