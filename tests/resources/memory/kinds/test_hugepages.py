"""Huge pages reserved at boot, pools that best-effort VMs share, and the memory budget."""

import pytest

from partitioner.enforce.apply import apply_plan
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import CheckFailed
from partitioner.model.units import GIB, MIB
from partitioner.operate.lifecycle import start_vms, stop_vms
from tests.support.boot_loaders import GrubHost
from tests.support.hosts import (
    apply_or_stage,
    boot_for_spec,
    make_partitioned_host,
    restart_host,
    run_start_up,
    simulate_guests,
)
from tests.support.kernel import POOL, ModelHost
from tests.support.machines import make_machine
from tests.support.specs import get_codes, get_failure_codes, get_plan_errors, make_agentless_vms, plan_spec

SHARED_POOL = make_agentless_vms(hmi={"hugepages": "2MiB"})


def make_reserving_host(root, monkeypatch, arguments="ro", used_count=0):
    """Return a host whose kernel reserves 2 MiB pages for `hugepages=`, of which other programs use `used_count`."""
    host = simulate_guests(GrubHost(root, arguments), monkeypatch)

    def reserve_pages():
        page_count = next(
            (int(argument.partition("=")[2]) for argument in host.cmdline if argument.startswith("hugepages=")), 0
        )
        for name, count in (("nr", page_count), ("free", page_count - used_count), ("surplus", 0)):
            host.put_file(POOL.replace("nr_", f"{name}_"), count)

    host.on_boot.append(reserve_pages)
    host.reboot()
    return host


@pytest.mark.parametrize(
    ("host_arguments", "spec_arguments", "used_count", "expected_size"),
    [
        ("ro", ["hugepages=256"], 0, 256),
        ("ro", ["hugepages=100"], 0, 256),
        ("hugepages=300", [], 0, 300),
        ("hugepages=300", [], 100, 356),
        ("hugepages=900", ["hugepagesz=2M", "hugepages=260"], 0, 260),
    ],
)
def test_vms_use_unused_boot_pages_and_second_apply_changes_nothing(
    tmp_path, monkeypatch, host_arguments, spec_arguments, used_count, expected_size
):
    host = make_reserving_host(tmp_path, monkeypatch, host_arguments, used_count)
    spec = make_agentless_vms(host={"kernel_args": spec_arguments})
    apply_or_stage(host, spec)
    assert restart_host(host) == []
    host.put_file(POOL.replace("nr_", "free_"), expected_size - used_count - 256)
    applied = apply_plan(host, spec, "spec.toml")
    assert (applied.generation.number, applied.changes.written, host.read_int(POOL)) == (1, (), expected_size)


def test_smaller_vm_does_not_release_boot_pages(tmp_path, monkeypatch):
    host = make_reserving_host(tmp_path, monkeypatch, "hugepages=300")
    apply_or_stage(host, make_agentless_vms())
    restart_host(host)
    stop_vms(host, [], 5, False, lambda _: None)
    apply_or_stage(host, make_agentless_vms({"memory": "256MiB"}))
    assert host.read_int(POOL) == 300


def test_unused_boot_pages_count_in_memory_budget():
    finding = get_plan_errors(make_machine(4, memory=8 * GIB), host={"kernel_args": ["hugepagesz=1G", "hugepages=7"]})
    assert "7 GiB (huge pages reserved at boot and unused)" in finding["host-memory-starved"].message


def test_global_pool_is_not_counted_beside_node_pools():
    target = make_machine(4, memory=4 * GIB)
    target.hugepages[2 * MIB] = 1500
    assert get_codes(plan_spec(target)) == []


@pytest.mark.parametrize("size", ["16GiB", "1024TiB"])
def test_shared_memory_counts_in_memory_budget(size):
    finding = get_plan_errors(make_machine(4), shmem={"frames": {"size": size, "vms": ["plc", "hmi"]}})[
        "host-memory-starved"
    ]
    assert "(shared memory)" in finding.message


@pytest.fixture
def fragmented_host(tmp_path, monkeypatch):
    """A rebooted host that has pages for the PLC, and too few for the HMI as well."""
    host, plan = make_partitioned_host(tmp_path, SHARED_POOL, make_machine(6))
    host.boot_kernel(plan.kernel_args)
    host.free_pages = 300
    return simulate_guests(host, monkeypatch)


def test_shortage_of_best_effort_pages_does_not_block_the_plc(fragmented_host):
    assert "hugepages-short" in run_start_up(fragmented_host)
    assert (fragmented_host.events, audit_host(fragmented_host).ok) == (["start plc"], False)


def test_best_effort_vm_cannot_take_pages_of_stopped_plc(fragmented_host):
    start_vms(fragmented_host, ["hmi"], 0, lambda _: None)
    assert fragmented_host.events == []
    fragmented_host.free_pages = 512
    start_vms(fragmented_host, ["hmi"], 0, lambda _: None)
    assert fragmented_host.events == ["start hmi"]


def test_shortage_of_plc_pages_starts_no_vm(fragmented_host):
    fragmented_host.free_pages = 255
    assert ("hugepages-short" in run_start_up(fragmented_host), fragmented_host.events) == (True, [])


def test_apply_requires_pages_of_every_vm_and_rolls_back(tmp_path):
    host = boot_for_spec(ModelHost(tmp_path), SHARED_POOL)
    host.free_pages = 300
    assert "hugepages-short" in get_failure_codes(CheckFailed, apply_plan, host, SHARED_POOL, "spec.toml")
    assert host.read_int(POOL) == 0


def test_shared_pool_follows_every_plan_and_is_restored_by_undo(tmp_path):
    host, _ = make_partitioned_host(tmp_path, make_agentless_vms())
    sizes = []
    for spec in (SHARED_POOL, make_agentless_vms(), SHARED_POOL):
        apply_or_stage(host, spec)
        sizes.append(host.read_int(POOL))
    undo_plan(host)
    assert [*sizes, host.read_int(POOL)] == [512, 256, 512, 0]
