import shutil

import pytest

from partitioner.machine.probe import probe_machine
from partitioner.model.cpus import format_mask, parse_cpus
from partitioner.model.finding import Refused
from partitioner.system.host import System
from tests.support.machines import make_machine, write_tree

CPU = "sys/devices/system/cpu"


def test_old_layout_with_only_masks_gives_the_same_machine(tmp_path):
    machine = make_machine(9, smt=True, numbering="offset", sockets=2)
    write_tree(machine, tmp_path)
    for listed, mask in {"thread_siblings_list": "thread_siblings", "shared_cpu_list": "shared_cpu_map"}.items():
        for path in list(tmp_path.rglob(listed)):
            path.with_name(mask).write_text(format_mask(parse_cpus(path.read_text())))
            path.unlink()
    for path in list(tmp_path.rglob("cpulist")):
        path.unlink()
    assert probe_machine(System(tmp_path)) == machine


def test_without_proc_online_list_or_topology_cores_come_from_l1_sharing(tmp_path):
    machine = make_machine(3, smt=True, offline={5})
    write_tree(machine, tmp_path)
    for directory in [tmp_path / "proc", *tmp_path.rglob("topology")]:
        shutil.rmtree(directory)
    (tmp_path / CPU / "online").unlink()
    found = probe_machine(System(tmp_path))
    assert [core.cpus for core in found.cores] == [{0, 1}, {2, 3}, {4}]
    assert found.offline_cpus == {5}
    assert {"cpus", "cores", "memory_bytes"} == set(found.inferred)


def test_caches_are_found_by_level_and_not_by_index(tmp_path):
    machine = make_machine(0, modules=2)
    for path in list(write_tree(machine, tmp_path).rglob("cache")):
        (path / "index2").rename(path / "index1")
        (path / "index3").rename(path / "index2")
    assert probe_machine(System(tmp_path)) == machine


def test_per_thread_cache_is_widened_to_core(tmp_path):
    machine = make_machine(2, smt=True)
    write_tree(machine, tmp_path)
    for cpu in machine.cpus:
        (tmp_path / CPU / f"cpu{cpu}/cache/index2/shared_cpu_list").write_text(str(cpu))
    assert probe_machine(System(tmp_path)).l2_groups == ({0, 1}, {2, 3})


def test_invalid_cpu_list_is_refused_with_its_path(tmp_path):
    (write_tree(make_machine(), tmp_path) / CPU / "online").write_text("all")
    with pytest.raises(Refused, match="cpu/online contains 'all'"):
        probe_machine(System(tmp_path))


@pytest.mark.parametrize("has_online_list", [True, False])
@pytest.mark.parametrize(("path", "text"), [("cpu2/online", "0"), ("offline", "2,8-63")])
def test_probe_excludes_cpu_that_any_file_marks_offline(tmp_path, has_online_list, path, text):
    (write_tree(make_machine(4), tmp_path) / CPU / path).write_text(text)
    if not has_online_list:
        (tmp_path / CPU / "online").unlink()
    probed = probe_machine(System(tmp_path))
    assert (probed.cpus, probed.offline_cpus, len(probed.cores)) == ({0, 1, 3}, {2}, 3)
