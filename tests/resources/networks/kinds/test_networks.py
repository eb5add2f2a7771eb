import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.machine.facts import Nic
from partitioner.model.finding import Refused
from partitioner.resources.networks.kinds import networks
from partitioner.system.vms.hypervisor import connect_hypervisor
from tests.support.domains import write_template
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, get_failure_codes, make_best_effort_vm, make_spec

SHARED = "/dev/shm/rtpart-io"
FILTER = "/proc/sys/net/ipv4/conf/rtn-net/rp_filter"
FORWARDING = "/proc/sys/net/ipv4/ip_forward"
NAT = {"mode": "nat", "address": "192.168.77.1/24"}


@pytest.fixture
def host(tmp_path):
    host = ModelHost(tmp_path / "host")
    host.resolve_path("/dev/shm").mkdir()
    return host


def apply_network(host, **network):
    links = {"network": {"net": {"vms": ["hmi"]} | network}, "shmem": {"io": {"vms": ["hmi"], "size": "1M"}}}
    return apply_plan(host, make_spec({"hmi": make_best_effort_vm(agent=False)}, **links), "spec.toml")


def get_refusal_codes(host, **network):
    with pytest.raises(Refused) as caught:
        apply_network(host, **network)
    return get_codes(caught.value)


def test_network_and_shared_memory_are_applied_and_undone(host):
    apply_network(host, **NAT)
    status = host.resolve_path(SHARED).stat()
    assert (connect_hypervisor(host).get_network("rtpart-net")[1], status.st_size, status.st_mode & 0o777) == (
        True,
        1 << 20,
        0o600,
    )
    assert (audit_host(host).ok, apply_network(host, **NAT).changes.written) == (True, ())
    apply_network(host)
    assert "192.168" not in connect_hypervisor(host).get_network("rtpart-net")[0]
    undo_plan(host)
    assert (connect_hypervisor(host).get_network("rtpart-net"), host.exists(SHARED)) == ((None, False), False)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda host: connect_hypervisor(host).provide_network("rtpart-net", "", False),
        lambda host: connect_hypervisor(host).remove_network("rtpart-net"),
        lambda host: host.put_file(FILTER, 0),
        lambda host: host.resolve_path(SHARED).chmod(0o644),
        lambda host: host.remove_file(SHARED),
    ],
)
def test_reconcile_repairs_network_and_shared_memory_drift(host, disturb):
    apply_network(host)
    disturb(host)
    assert get_codes(audit_host(host)) == ["drift"]
    reconcile_partition(host)
    assert audit_host(host).ok


def test_apply_does_not_follow_symlink_at_shared_memory_path(host):
    host.resolve_path(SHARED).symlink_to(host.resolve_path("/dev/sdb"))
    apply_network(host)
    assert (host.resolve_path(SHARED).is_symlink(), host.read_text("/dev/sdb")) == (False, "a guest's disk")


def test_apply_refuses_to_replace_unmanaged_network(host):
    connect_hypervisor(host).provide_network("rtpart-net", "<network><name>rtpart-net</name></network>", False)
    assert get_refusal_codes(host) == ["network-exists"]


def test_apply_refuses_routed_subnet_and_missing_bridge(host):
    host.put_file("/proc/net/route", "Iface\neno1\t0000A8C0\t00000000\t0001\t0\t0\t0\t0000FFFF\t0\t0\t0")
    assert get_refusal_codes(host, **NAT) == ["subnet-in-use"]
    assert get_refusal_codes(host, mode="bridge", bridge="br0") == ["bridge-missing"]


def test_running_vm_links_are_audited_and_cannot_change(host):
    pid = host.start_vm(apply_network(host, **NAT).generation.plan, "hmi")
    host.put_file(f"/proc/{pid}/maps", f"7f00-7f01 rw-s 0 00:01 7 {SHARED} (deleted)")
    assert sorted(get_codes(audit_host(host))) == ["network-detached", "shmem-detached"]
    assert get_refusal_codes(host, mode="host", address=NAT["address"]) == ["vm-running"]


@pytest.mark.parametrize("remove_nat", [undo_plan, apply_network])
def test_ip_forwarding_is_restored_without_nat_network(host, remove_nat):
    apply_network(host, **NAT)
    assert host.read_text(FORWARDING) == "1"
    remove_nat(host)
    assert host.read_text(FORWARDING) == "0"


def test_undo_leaves_ip_forwarding_enabled_for_unmanaged_nat_network(host):
    apply_network(host, **NAT)
    xml = "<network><name>lan</name><forward mode='nat'/><ip address='10.1.1.1' prefix='24'/></network>"
    connect_hypervisor(host).provide_network("lan", xml, True)
    undo_plan(host)
    assert host.read_text(FORWARDING) == "1"


def test_apply_refuses_port_pool_that_contains_management_port(host, tmp_path, monkeypatch):
    xml = "<network><name>pool</name><forward mode='passthrough'><interface dev='eth7'/></forward></network>"
    connect_hypervisor(host).provide_network("pool", xml, False)
    monkeypatch.setattr(networks, "read_nics", lambda *_: [Nic("eth7", uses=("carries the host's default route",))])
    vm = make_best_effort_vm(
        template=write_template(tmp_path, "<interface type='network'><source network='pool'/></interface>")
    )
    assert get_failure_codes(Refused, apply_plan, host, make_spec({"hmi": vm}), "spec.toml") == ["nic-is-management"]
