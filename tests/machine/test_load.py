import json
from pathlib import Path

import pytest

from partitioner.machine.load import load_machine
from partitioner.model.codec import encode_json
from partitioner.model.finding import Refused
from tests.support.machines import build_example_machines, make_i226, make_machine, write_tree

MACHINE = make_machine(2, smt=True, modules=1, nics=[make_i226()])


def get_refusal_message(path):
    with pytest.raises(Refused) as caught:
        load_machine(path)
    assert all(finding.code == "machine-invalid" and finding.remedy for finding in caught.value.findings)
    return "\n".join(f"{finding.message} / {finding.remedy}" for finding in caught.value.findings)


def write_edited_machine(tmp_path, edit_data):
    data = json.loads(encode_json(MACHINE))
    edit_data(data)
    (tmp_path / "box.json").write_text(json.dumps(data))
    return tmp_path / "box.json"


def test_capture_is_found_directly_or_in_one_subdirectory(tmp_path):
    assert load_machine(write_tree(MACHINE, tmp_path / "a")) == load_machine(tmp_path) == MACHINE
    write_tree(MACHINE, tmp_path / "b")
    assert "contains 2 captures" in get_refusal_message(tmp_path)


def test_saved_output_loads_under_any_name_and_from_windows(tmp_path):
    (tmp_path / "box.txt").write_bytes(b"\xef\xbb\xbf" + encode_json(MACHINE).replace(b"\n", b"\r\n"))
    assert load_machine(tmp_path / "box.txt") == MACHINE


def test_example_is_found_by_name_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_machine(Path("xeon-2s")) == build_example_machines()["xeon-2s"]
    assert "did you mean `xeon-2s`" in get_refusal_message(Path("xeon2s"))
    Path("xeon-2s").write_bytes(encode_json(MACHINE))
    assert load_machine(Path("xeon-2s")) == MACHINE


def test_order_and_facts_that_follow_from_others_do_not_matter(tmp_path):
    def edit_data(data):
        for key in ("cpus", "cores", "l2_groups"):
            data[key].reverse()
        del data["hybrid"], data["cores"][0]["node"]

    assert load_machine(write_edited_machine(tmp_path, edit_data)) == MACHINE


def test_load_refuses_input_that_is_no_machine(tmp_path):
    assert "contains no sys/devices" in get_refusal_message(tmp_path)
    assert "No such file" in get_refusal_message(tmp_path / "absent.json")
    assert "unpack it" in get_refusal_message(tmp_path / "box.tar.gz")
    for text, reason in {"": "is empty", "[]": "is not a table", '{"cpus": [], "cpus": []}': "twice"}.items():
        (tmp_path / "box.json").write_text(text)
        assert reason in get_refusal_message(tmp_path / "box.json")


@pytest.mark.parametrize(
    ("edit_data", "reason"),
    [
        (lambda data: data.update(l3_group=[]), "did you mean `l3_groups`"),
        (lambda data: data.update(version=2), "has format version 2"),
        (lambda data: data.update(cpus="0-7"), "is not a list"),
        (lambda data: data.pop("cores"), "cores is missing"),
        (lambda data: data.update(cpus=[], cores=[]), "the list is empty"),
        (lambda data: data["cpus"].append(-1), "from 0 to 8191"),
        (lambda data: data["cpus"].append(8), "CPU 8 is in no core"),
        (lambda data: data["cpus"].remove(7), "cores: CPU 7 is not among `cpus`"),
        (lambda data: data.update(offline_cpus=[7]), "also among the online"),
        (lambda data: data["cores"].append({"cpus": [1]}), "CPU 1 is listed twice"),
        (lambda data: data["cores"].append({"cpus": []}), "an entry has no CPU"),
        (lambda data: data["cores"][0].update(type=None), "CPU 0-1 has no type"),
        (lambda data: data["cores"][0].update(node=3), "names node 3"),
        (lambda data: data.update(hybrid=False), "although the cores have types"),
        (lambda data: data["l2_groups"].append([9]), "l2_groups: CPU 9 is not among"),
        (lambda data: data["l3_groups"][0].remove(1), "the siblings 0-1 are not in one group"),
        (lambda data: data["nodes"].append({"id": 0, "cpus": []}), "node 0 is listed twice"),
        (lambda data: data["nodes"][0].update(memory_bytes=-1), "-1 is not a size"),
        (lambda data: data.update(hugepages={"0": 1}), "a page size must be above 0"),
        (lambda data: data.update(hugepages={"2M": 1}), "hugepages"),
        (lambda data: data["nics"][0].update(node=1), "enp3s0 names node 1"),
        (lambda data: data["nics"].append({"name": "enp3s0"}), "enp3s0 is listed twice"),
    ],
)
def test_edited_file_is_refused_with_the_reason(tmp_path, edit_data, reason):
    assert reason in get_refusal_message(write_edited_machine(tmp_path, edit_data))
