"""python -m tests.formats.record DIRECTORY: write one sample of each format, with a model host and a fake agent.

Run it for a new version of a format. A sample is never regenerated, so DIRECTORY must not exist.
"""

import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import pytest
from msgspec.structs import replace

import partitioner
from partitioner import cli
from partitioner.agent.messages import AgentStatus, RunState, Samples, StartRun, Status
from partitioner.collector import unit
from partitioner.enforce.apply import apply_plan
from partitioner.experiment.design import load_experiment
from partitioner.experiment.host_lease import LEASE_FILE
from partitioner.experiment.runner import run_experiment
from partitioner.measure import measurement
from partitioner.measure.agents import Agent
from partitioner.model.codec import encode_json
from partitioner.model.finding import RebootPending
from partitioner.resources.vm.kinds import domain
from partitioner.runs.arrays import SAMPLE
from partitioner.spec.load import load_spec
from partitioner.system.paths import STATE
from tests.support.agents import HELLO, make_counters, make_cycles
from tests.support.boot_loaders import GrubHost
from tests.support.hosts import run_start_up, simulate_guests

WAKEUPS = [2000] * 150 + [3000] * 49 + [45_000]
SPEC = """version = 1
name = "presse-süd"

[vm.plc]
role = "realtime"
memory = "512MiB"
disk = "/dev/sdb"
loop = { period = "1ms" }

[vm.hmi]
role = "best-effort"
memory = "1GiB"
disk = "/dev/sdc"
"""
EXPERIMENT = 'version = 1\nname = "kept"\nspec = "spec.toml"\nduration = "200ms"\nwarm_up = "0s"\nrepeats = 1\n'
SCENARIO = 'version = 1\nspec = "init.toml"\nhost = { cpus = 6, memory = "8GiB" }\nstep = [{ do = "apply" }]\n'
_LIVE = ("/proc/", "/sys/", "/run/")


class ScriptedAgent:
    def __init__(self):
        self._events, (self._output, self._input) = [], os.pipe()
        self._send_message(HELLO)

    def fileno(self):
        return self._output

    def send(self, command):
        if isinstance(command, StartRun):
            records = make_cycles(WAKEUPS)
            begun, done = (make_counters(element) for element in (records[:0], records))
            self._send_message(Status(0, (), RunState(command.id, "running", (begun,))))
            self._send_message(Samples(0, SAMPLE.itemsize, records.tobytes()))
            self._send_message(Status(0, (), RunState(command.id, "done", (done,))))

    def receive(self):
        os.read(self._output, 1)
        return [self._events.pop(0)]

    def close(self):
        os.close(self._output)
        os.close(self._input)

    def _send_message(self, event):
        self._events.append(event)
        os.write(self._input, b".")


def read_host_files(host):
    """Return the mode and text of each file of `host`, and the target of each symbolic link, by path."""
    root = host.resolve_path("/")
    return {
        f"/{path.relative_to(root)}": os.readlink(path)
        if path.is_symlink()
        else [path.stat().st_mode & 0o777, path.read_bytes().decode("latin-1")]
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def record_formats(out, scratch, patch):
    out.mkdir()
    # The launcher names the installation.
    patch.setattr(sys, "executable", "/opt/rtpart/bin/python3")
    patch.setattr(partitioner, "__file__", "/opt/rtpart/lib/partitioner/__init__.py")
    patch.setattr(measurement, "connect_vm_agent", lambda _, name: Agent(name, ScriptedAgent()))
    patch.setattr(domain, "read_agent_status", lambda *_: AgentStatus(True, hello=HELLO))
    for name in ("start_collector", "stop_collector", "wait_for_agent"):
        patch.setattr(unit, name, lambda *_: None)
    host = simulate_guests(GrubHost(scratch / "host"), patch)

    def run_rtpart(*arguments, output_name=None):
        with open(out / output_name if output_name else os.devnull, "w") as file, redirect_stdout(file):
            assert cli.run_command([str(element) for element in arguments], host) == 0

    for name, text in (("spec", SPEC), ("experiment", EXPERIMENT), ("scenario", SCENARIO)):
        (out / f"{name}.toml").write_text(text)
    run_rtpart("init", out / "init.toml")
    run_rtpart("inspect", "--json", output_name="inspect.json")
    run_rtpart("plan", out / "spec.toml", "--json", output_name="plan.json")
    original_files = read_host_files(host)
    with pytest.raises(RebootPending):
        apply_plan(host, load_spec(out / "spec.toml"), "/etc/rtpart/spec.toml")
    host.reboot()
    booted = read_host_files(host)
    assert not (errors := run_start_up(host)), errors
    run_rtpart("audit", "--json", output_name="audit.json")
    run_rtpart("measure", "--duration", "200ms", "--raw", "--out", out / "run")
    run_rtpart("down")
    _save_host(out, host, original_files, booted)

    def record_lease(_, name):
        shutil.copyfile(host.resolve_path(LEASE_FILE), out / "custody.json")
        return Agent(name, ScriptedAgent())

    patch.setattr(measurement, "connect_vm_agent", record_lease)
    experiment = replace(load_experiment(out / "experiment.toml"), source="/etc/rtpart/experiment.toml")
    run_experiment(host, experiment, out / "experiment", lambda _: None, Event())
    # Reports are not stored formats: rtpart never reads them.
    for path in (out / "experiment").iterdir():
        if path.name not in ("experiment.json", "runs"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _save_host(out, host, original_files, booted):
    """Save the state directory, and the files that differ from `original_files` (disk) or `booted` (live)."""
    shutil.copytree(host.resolve_path(STATE), out / "state")
    now = {path: file for path, file in read_host_files(host).items() if not path.startswith(STATE)}
    disk = {path: file for path, file in now.items() if not path.startswith(_LIVE) and original_files.get(path) != file}
    live = {path: file for path, file in now.items() if path.startswith(_LIVE[:2]) and booted.get(path) != file}
    (out / "host.json").write_bytes(encode_json({"boots": host.boots, "disk": disk, "live": live}))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch_directory, pytest.MonkeyPatch.context() as monkeypatch:
        record_formats(Path(sys.argv[1]).resolve(), Path(scratch_directory), monkeypatch)
