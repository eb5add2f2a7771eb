"""The environment of a page's examples: a temporary home directory, and a modelled host that boots through GRUB."""

import json
import shutil
import tomllib
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from partitioner.agent import client
from partitioner.agent.messages import AgentStatus
from partitioner.collector import unit
from partitioner.enforce.journal import read_current_plan
from partitioner.experiment.design import load_experiment
from partitioner.lab.scenario.load import load_scenario
from partitioner.measure import agents
from partitioner.spec.load import load_spec
from partitioner.system import paths
from tests.support import imported_results
from tests.support.agents import HELLO, LOOP_CPU, make_cycles, run_guest, write_run
from tests.support.boot_loaders import GrubHost
from tests.support.data import PROJECT
from tests.support.hosts import apply_or_stage, restart_host, simulate_guests
from tests.support.specs import make_document

_REAL_CLIENT = client.Client


class Reader:
    def __init__(self, root, monkeypatch, partitioned):
        """With `partitioned`, the host starts with the demo applied and its VMs running."""
        self._root, self._monkeypatch, self._partitioned = root, monkeypatch, partitioned
        home = root / "home"
        shutil.copytree(PROJECT / "examples", home / "examples")
        for name in ("guest", "build"):
            (home / name).symlink_to(PROJECT / name)
        monkeypatch.chdir(home)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("RTPART_LOOPS", str(root))

    @cached_property
    def machine(self):
        host = simulate_guests(GrubHost(self._root / "host"), self._monkeypatch)
        for path in (paths.GUEST_KERNEL, paths.GUEST_INITRD):
            host.put_file(path, "")
        # Status queries report guests that are tuned as planned, without a collector.
        self._monkeypatch.setattr(agents, "Client", _REAL_CLIENT)
        self._monkeypatch.setattr(client, "Client", lambda *_: _make_fake_client(host))
        for name in ("start_collector", "stop_collector"):
            self._monkeypatch.setattr(unit, name, lambda *_: None)
        if self._partitioned:
            apply_or_stage(host, load_spec(PROJECT / "examples/demo.toml"))
            assert restart_host(host) == []
        return host

    def reboot_host(self):
        assert restart_host(self.machine) in ([], ["no unit"])

    @contextmanager
    def run_agents(self):
        """Run a real agent and collector on this machine for each of the modelled host's two VMs."""
        host = self.machine
        with ExitStack() as stack:
            with self._monkeypatch.context() as patch:
                patch.setattr(client, "Client", _REAL_CLIENT)
                for name, arguments in {"plc": f"rtpart.cpus={LOOP_CPU} rtpart.period=10000000", "hmi": ""}.items():
                    stack.enter_context(run_guest(host, name, arguments))
            yield

    def provide_input(self, name):
        """Create the file or run `name`, if a page assumes it or a command in NOT_RUN would have written it."""
        path = Path(name)
        if path.exists():
            return
        if name in ("line.toml", "new.toml"):
            shutil.copy("examples/demo.toml", path)
        elif name == "cyclictest.txt":
            path.write_text(imported_results.make_histogram_text(imported_results.THREADS[:1]))
        elif path.parts[:1] == ("runs",):
            write_run(path, make_cycles(range(1000, 9000, 40)))

    def load_document(self, text):
        """Load the spec, scenario or experiment in `text`. A fragment is merged into a minimal document."""
        data = tomllib.loads(text)
        if "matrix" in data:
            shutil.copy("examples/demo.toml", data["spec"])
            load, minimal, path = load_experiment, {}, Path(f"{data['name']}.toml")
        elif data.keys() & {"step", "files", "disks"}:
            minimal = {"version": 1, "spec": "../demo.toml", "step": [{"do": "apply"}]}
            load, path = load_scenario, Path("examples/scenarios/shown.toml")
            for name in (*data.get("files", {}).values(), *data.get("disks", {}).values()):
                (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                (path.parent / name).touch()
        else:
            load, minimal, path = load_spec, make_document(), Path("line.toml" if "name" in data else "shown.toml")
        if "version" not in data:
            path, text = path.with_suffix(".json"), json.dumps(minimal | data)
        path.write_text(text)
        load(path)


def _make_fake_client(host):
    tuning = next(setting for setting in read_current_plan(host).settings if setting.key == "tuning:plc")
    hello = replace(HELLO, loop=replace(HELLO.loop, **tuning.wanted["loop"]))
    return SimpleNamespace(status=AgentStatus(True, hello=hello), close=lambda: None)
