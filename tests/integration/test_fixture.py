"""The lab as a CI engineer uses it: through pytest and `rtpart lab`, in a separate project directory."""

import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from lxml import etree

from partitioner.lab.fixture import get_setup_steps
from partitioner.lab.scenario.load import load_scenario
from partitioner.system.paths import get_shipped_path

BIN = Path(sys.executable).parent


def test_fixture_runs_scenario_steps_until_vms_run():
    steps = get_setup_steps(load_scenario(get_shipped_path("examples/scenarios/demo.toml")))
    assert [step.do for step in steps] == ["apply", "up", "audit", "measure", "run"]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(get_shipped_path("examples/ci"), tmp_path / "project")


@pytest.mark.lab
def test_ci_example_passes_and_every_fault_is_injected(project):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run(["make"], cwd=project, env=environment, check=True)
    # The example's tests and user_tests.py run in one module, and so on one host.
    shutil.copy(Path(__file__).with_name("user_tests.py"), project / "test_more.py")
    out = Path("lab-results").absolute()
    # An existing directory as a separate argument would make pytest load this project's configuration.
    command = [BIN / "pytest", "test_more.py", f"--rtpart-out={out}", "--durations=0"]
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    evidence = Path(done.stdout.partition("rtpart's evidence is in ")[2].splitlines()[0])
    expected_files = (
        "host-console.log",
        "guests/plc-console.log",
        "domains/plc.xml",
        "06-measure/audit-after.json",
        "repeat.sh",
    )
    assert [name for name in expected_files if not (evidence / name).is_file()] == []
    (scenario,) = json.loads((evidence.parent / "result.json").read_bytes())["scenarios"]
    measured = scenario["steps"][5]
    assert (scenario["timing"], measured["verdict"]) == ("not-judged", "passed")
    assert measured["started_s"] < measured["first_sample_s"] < measured["ended_s"]
    assert all(scenario["versions"].values())


@pytest.mark.lab
def test_failed_expectation_exits_1_with_junit_failure_and_shell_opens(project):
    wrong = "do = 'run'\ncommand = 'cat /sys/devices/system/cpu/isolated'\noutput = '1-3'"
    text = f"version = 1\nspec = 'box.toml'\nhost.nics = true\n[[step]]\n{wrong}\n[[step]]\ndo = 'up'"
    (project / "wrong.toml").write_text(text)
    assert subprocess.run([BIN / "rtpart", "lab", "run", "wrong.toml", "--out", "out"], cwd=project).returncode == 1
    _, failed, after = etree.parse(project / "out/junit.xml").iter("testcase")
    assert failed.find("failure").get("message") == "output: wanted '1-3', found '2-3'"
    assert after.find("skipped") is not None
    assert "not-applied" in (project / "out/wrong/audit.json").read_text()

    keyboard, terminal = pty.openpty()
    command = [BIN / "rtpart", "lab", "shell", "wrong.toml", "--steps", "0"]
    with subprocess.Popen(command, cwd=project, stdin=terminal, stdout=terminal, stderr=terminal) as shell:
        os.close(terminal)
        screen = b""
        with suppress(OSError):  # The terminal closes with the command.
            while b"root@lab" not in screen:
                screen += os.read(keyboard, 4096)
            os.write(keyboard, b"echo $(id -un) sees $(cat /sys/devices/system/cpu/isolated); exit\r")
            while True:
                screen += os.read(keyboard, 4096)
    os.close(keyboard)
    assert shell.returncode == 0 and b"root sees 2-3" in screen, screen
