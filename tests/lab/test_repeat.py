import os
import shutil
import subprocess

import pytest

from partitioner.lab.repeat import format_repeat_command, write_repeat_script


@pytest.mark.parametrize("subdirectory", [".", "-it's ci"])
def test_repeat_script_runs_in_another_checkout_and_in_its_results_directory(tmp_path, monkeypatch, subdirectory):
    runner, clone = tmp_path / "runner", tmp_path / "clone"
    for checkout in (runner, clone):
        (checkout / ".git").mkdir(parents=True)
        (checkout / subdirectory).mkdir(exist_ok=True)
        (checkout / subdirectory / "smoke.toml").write_text(checkout.name)
    monkeypatch.chdir(runner / subdirectory)
    scenario, script = runner / subdirectory / "smoke.toml", runner / "results/repeat.sh"
    script.parent.mkdir()
    command = format_repeat_command(["grep", f"--file={scenario}", str(scenario)], runner / subdirectory)
    write_repeat_script(script, command, scenario)
    assert str(tmp_path) not in script.read_text()
    artifact = shutil.copy(script, tmp_path)
    assert subprocess.check_output(["sh", artifact], cwd=clone, text=True) == "clone\n"
    assert subprocess.check_output([script], cwd=os.sep, text=True) == "runner\n"
