import shutil

import pytest
from msgspec.structs import replace

from partitioner.machine.probe import probe_machine
from partitioner.system.host import System
from tests.support.machines import PROCESSOR, make_machine, write_tree


def probe_without_type_lists(machine, root, *patterns):
    write_tree(machine, root)
    for pattern in ("sys/devices/cpu_*", *patterns):
        for path in list(root.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return probe_machine(System(root))


@pytest.mark.parametrize(
    ("machine", "lost"),
    [
        (make_machine(2, smt=True, modules=2), ()),
        (make_machine(2, smt=False, modules=2), ()),
        (make_machine(2, smt=False, modules=2), ("**/size",)),
        (make_machine(2, smt=True, modules=2), ("**/cache",)),
        (make_machine(2, smt=True, modules=1, offline={1, 3}), ()),
        (make_machine(2, smt=True, modules=2, offline={3, 5, 6, 7}), ()),
        (make_machine(2, smt=True, modules=1, offline={5, 6, 7}), ()),
    ],
)
def test_types_are_inferred_and_labelled_without_the_kernels_lists(machine, lost, tmp_path):
    found = probe_without_type_lists(machine, tmp_path, *lost)
    assert (found.hybrid, found.cores) == (True, machine.cores)
    assert "core_types" in found.inferred


@pytest.mark.parametrize(
    "machine",
    [
        make_machine(4),
        make_machine(4, smt=True, offline={3}),
        make_machine(0, modules=2),
        make_machine(0, modules=2, offline={5, 6, 7}),
        make_machine(0, modules=2, module_size=2, offline={3}, processor=replace(PROCESSOR, vendor="AuthenticAMD")),
    ],
)
def test_atoms_amd_modules_and_offline_siblings_are_not_hybrid(machine, tmp_path):
    assert probe_without_type_lists(machine, tmp_path) == machine
    assert machine.hybrid is False


def test_hybrid_pmu_directories_without_lists_leave_types_unknown(tmp_path):
    write_tree(make_machine(2, modules=1), tmp_path)
    for path in list(tmp_path.glob("sys/devices/cpu_*/cpus")):
        path.unlink()
    for path in list(tmp_path.rglob("cache")):
        shutil.rmtree(path)
    found = probe_machine(System(tmp_path))
    assert (found.hybrid, {core.type for core in found.cores}) == (True, {None})


def test_core_type_is_unknown_for_single_thread_beside_offline_cpus(tmp_path):
    found = probe_without_type_lists(make_machine(2, smt=True, modules=2, offline={5, 6, 7}), tmp_path, "**/size")
    assert (found.hybrid, {core.type for core in found.cores}) == (True, {None})


def test_hybrid_is_unknown_without_smt_or_caches(tmp_path):
    assert probe_without_type_lists(make_machine(2, modules=1), tmp_path, "**/cache").hybrid is None
