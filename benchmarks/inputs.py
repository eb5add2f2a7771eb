"""Generated machines, specs and runs. The large ones are ten times the medium ones."""

import json
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from modelled import save_model
from msgspec.structs import replace

from partitioner.agent.messages import Counters, Extent, LoopConfig, Samples
from partitioner.machine.facts import Allocation
from partitioner.measure.writer import Writer
from partitioner.model.codec import encode_json
from partitioner.model.units import GIB, MS, SECOND
from partitioner.runs.arrays import SAMPLE
from partitioner.spec.load import load_spec
from tests.support.agents import HELLO, make_manifest
from tests.support.cpu_models import add_cpu_features
from tests.support.hosts import boot_for_spec
from tests.support.machines import make_i226, make_machine
from tests.support.processor import ProcessorHost
from tests.support.reports import write_repeat

WEEK_S = 7 * 24 * 3600
STREAMS_PER_PORT, THREADS_PER_CPU, IRQS_PER_CPU = 20, 8, 2
# A run directory grows per second and not per cycle, so a long period generates the same size faster.
LOOP = LoopConfig(100 * MS, 100 * MS, 0, 0, "sleep")


@dataclass(frozen=True)
class Size:
    topology: dict
    vms: int
    streams: int
    run_s: int
    runs: int
    period: str


SIZES = {
    "small": Size({"cores": 4}, 2, 1, 1, 2, "10ms"),
    "medium": Size({"cores": 13, "smt": True, "sockets": 2}, 3, 20, WEEK_S // 10, 20, "1ms"),
    "large": Size({"cores": 32, "smt": True, "sockets": 2, "nodes_per_socket": 4}, 32, 200, WEEK_S, 200, "100us"),
}


class Inputs:
    """Each input is generated on first access."""

    def __init__(self, size, directory: Path, seed):
        self.size, self.directory, self.seed, self.period = size, directory, seed, size.period
        directory.mkdir()

    @cached_property
    def machine_facts(self):
        ports = range(-(-self.size.streams // STREAMS_PER_PORT))
        nics = [make_i226(f"enp{3 + n}s0", 3 + n, iommu_group=14 + n, ptp_clock=n) for n in ports]
        bare = make_machine(**self.size.topology, memory=1024 * GIB, nics=nics)
        return add_cpu_features(bare, resources={"L3": Allocation(12)}, classes=32, flags={"cat_l3", "rdt_a"})

    @cached_property
    def machine(self):
        (path := self.directory / "machine.json").write_bytes(encode_json(self.machine_facts))
        return path

    @cached_property
    def spec(self):
        """Every other VM is real-time, with a share of the cache and a fixed frequency."""
        draw, vms, nics = random.Random(self.seed), {}, {}
        max_cores = max(1, len(self.machine_facts.cores) // self.size.vms // 2)
        for n in range(self.size.vms):
            vm = {"role": "best-effort", "memory": f"{draw.randint(1, 8)}GiB", "disk": f"/srv/{n}.img", "agent": False}
            if n % 2 == 0:
                vm |= {"role": "realtime", "cores": draw.randint(1, max_cores), "loop": {"period": "1ms"}}
                vm |= {"cache": f"{draw.randint(1, 2)} ways", "frequency": "base"}
            vms[f"vm{n}"] = vm
        for n, nic in enumerate(self.machine_facts.nics):
            users = draw.sample(list(vms)[::2], min(2, len(vms) // 2))
            streams = [
                {"vm": draw.choice(users), "period": f"{draw.choice([1, 2, 4])}ms", "vlan": 100 + number}
                | {"frame": f"{draw.randint(64, 1500)}B", "priority": draw.randint(1, 7)}
                for number in range(min(STREAMS_PER_PORT, self.size.streams - n * STREAMS_PER_PORT))
            ]
            nics[f"port{n}"] = {"device": nic.name, "streams": streams, "attach": users}
        (path := self.directory / "spec.json").write_text(json.dumps({"version": 1, "vm": vms, "nic": nics}))
        return path

    @cached_property
    def measured(self):
        """The spec, with the built-in guest as its first VM."""
        spec = json.loads(self.spec.read_text())
        del spec["vm"]["vm0"]["agent"], spec["vm"]["vm0"]["disk"]
        (path := self.directory / "measured.json").write_text(json.dumps(spec))
        return path

    @cached_property
    def experiment(self):
        matrix = {"working_set": ["64KiB", "1MiB"]}
        document = {
            "version": 1,
            "spec": self.measured.name,
            "vm": "vm0",
            "repeats": self.size.runs // 2,
            "matrix": matrix,
        }
        document |= {"name": "working-sets", "duration": "1min"}
        (path := self.directory / "experiment.json").write_text(json.dumps(document))
        return path

    @cached_property
    def root(self):
        """A modelled host that has booted with the spec's kernel arguments."""
        spec = load_spec(self.spec)
        host = boot_for_spec(ProcessorHost(self.directory / "root", self.machine_facts), spec)
        host.vm_names = list(spec.vms)
        for n in range(self.size.vms):
            host.put_file(f"/srv/{n}.img", "a guest's disk")
        for n in range(THREADS_PER_CPU * len(self.machine_facts.cpus)):
            host.add_thread(100_000 + n, "worker", self.machine_facts.cpus)
        for n in range(IRQS_PER_CPU * len(self.machine_facts.cpus)):
            host.add_irq(1000 + n, "queue")
        save_model(host)
        return host.resolve_path("/")

    @cached_property
    def run(self):
        draw, count = np.random.default_rng(self.seed), self.size.run_s * SECOND // LOOP.period_ns
        run = make_manifest(
            state="complete", agent=replace(HELLO, loop=LOOP), loop=LOOP, duration_ns=count * LOOP.period_ns
        )
        writer, extents = Writer(self.directory / "run", run, raw=False), {}
        for first in range(0, count, 100_000):
            records = np.zeros(min(100_000, count - first), SAMPLE)
            records["release_ns"] = (first + np.arange(len(records))) * LOOP.period_ns
            for name, mean in (("wakeup_ns", 8.5), ("execution_ns", 9.8)):
                records[name] = draw.lognormal(mean, 0.6, len(records))
                values = records[name]
                known = extents.get(name, Extent(int(values[0]), 0, 0))
                low, high = min(known.min, int(values.min())), max(known.max, int(values.max()))
                extents[name] = Extent(low, high, known.sum + int(values.sum()))
            writer.add_samples(Samples(0, SAMPLE.itemsize, records.tobytes()))
            writer.update_counters((Counters(first + len(records), **extents),))
        writer.finish_run(run)
        return self.directory / "run"

    @cached_property
    def runs(self):
        """Two arms of an experiment."""
        draw = random.Random(self.seed)
        for n in range(self.size.runs):
            write_repeat(self.directory / "runs", f"arm{n % 2}", 1 + n // 2, draw.randint(2000, 9000))
        return self.directory / "runs"

    @cached_property
    def cyclictest(self):
        """Its verbose output, with a line for each second of `run`."""
        draw = random.Random(self.seed)
        lines = (f"{0:8}:{n:8}:{draw.randint(2, 90):8}\n" for n in range(self.size.run_s))
        (path := self.directory / "cyclictest.txt").write_text("".join(lines))
        return path
