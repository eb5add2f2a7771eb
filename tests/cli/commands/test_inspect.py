import pytest

from partitioner.system.host import System
from tests.support.data import needs_data
from tests.support.machines import load_capture_facts, make_i226, make_kernel, make_machine, unpack_capture, write_tree


def test_json_has_documented_keys_with_sorted_cpus(rtpart, tmp_path):
    write_tree(make_machine(1, smt=True, numbering="offset", modules=1, module_size=2), tmp_path)
    inventory = rtpart("inspect", "--json", system=System(tmp_path)).json
    assert inventory["cpus"] == [0, 1, 2, 3]
    assert [(core["cpus"], core["type"]) for core in inventory["cores"]] == [
        ([0, 3], "performance"),
        ([1], "efficiency"),
        ([2], "efficiency"),
    ]
    assert (inventory["l2_groups"], inventory["l3_groups"]) == ([[0, 3], [1, 2]], [[0, 1, 2, 3]])


def test_text_lists_kernel_nic_and_manager_limitations(rtpart, tmp_path):
    kernel = make_kernel(preempt_rt=False, lockdown="integrity", NO_HZ_FULL=False)
    machine = make_machine(
        kernel=kernel, nics=[make_i226(), make_i226("enp4s0", 4)], managers=frozenset({"tuned"}), virtual=True
    )
    result = rtpart("inspect", "--machine", write_tree(machine, tmp_path))
    assert result.code == 0
    assert "not PREEMPT_RT; built without NO_HZ_FULL; locked down (integrity)" in result.out
    assert "enp3s0: igc, 8086:125b, at 0000:03:00.0, 4 queues, clock ptp0, IOMMU group 14 with 1 other" in result.out
    assert "in a virtual machine" in result.out
    assert "managers   tuned" in result.out


def test_shipped_model_is_labelled_as_modelled(rtpart):
    assert rtpart("inspect", "--machine", "atom-x7425e").out.startswith("modelled ")


def test_root_without_cpus_is_refused(rtpart):
    result = rtpart("inspect", "--json")
    assert (result.code, result.codes) == (2, ["machine-invalid"])


@needs_data
@pytest.mark.parametrize("name", load_capture_facts())
def test_saved_json_of_capture_shows_same_machine(rtpart, tmp_path, name):
    saved_path = tmp_path / "machine"
    saved_path.write_text(rtpart("inspect", "--machine", unpack_capture(name), "--json").out)
    assert rtpart("inspect", "--machine", saved_path, "--json").out == saved_path.read_text()
    text = rtpart("inspect", "--machine", saved_path)
    assert text == rtpart("inspect", "--machine", unpack_capture(name))
    assert text.code == 0
    assert "None" not in text.out
