import numpy as np
import pytest

from partitioner.prove.harness import Harness
from partitioner.runs.arrays import SAMPLE


@pytest.fixture
def make_cycles():
    """Make the records of a loop from its execution times."""

    def make_records(execution_ns, period_ns=1_000_000):
        records = np.zeros(len(execution_ns), SAMPLE)
        records["release_ns"], records["execution_ns"] = np.arange(len(records)) * period_ns, execution_ns
        return records

    return make_records


@pytest.fixture
def fake_chase(monkeypatch, make_cycles):
    """Replace the agent, which cannot run on a model, with a function from the load to execution times."""

    def install_fake(times):
        def run_chase(self, cpu, loop, duration_ns, other_cpus, load=None, background_task=None):
            assert cpu not in other_cpus
            return make_cycles(times(load, background_task), loop.period_ns)

        monkeypatch.setattr(Harness, "run_chase", run_chase)

    return install_fake
