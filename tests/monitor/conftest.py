import pytest

from partitioner.monitor import sampler
from partitioner.resources.vm.kinds import domain
from tests.support.hosts import make_partitioned_host
from tests.support.monitoring import make_agent_status
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec


@pytest.fixture
def host(tmp_path, monkeypatch):
    """With both VMs running. Its `agent` is what the PLC's collector says."""
    host, plan = make_partitioned_host(
        tmp_path, make_spec({"plc": make_realtime_vm(), "hmi": make_best_effort_vm(agent=False)}, name='line "7"\\')
    )
    for name in plan.vms:
        host.start_vm(plan, name)
    host.agent = make_agent_status([4000] * 98 + [45000, 2 * 10**8], missed=3)
    for module in (sampler, domain):
        monkeypatch.setattr(module, "read_agent_status", lambda *_: host.agent)
    return host
