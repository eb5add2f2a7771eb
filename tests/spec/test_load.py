import json
import tomllib

import pytest

from partitioner.model.finding import Refused
from partitioner.spec.load import load_spec
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec

CLEAN = """version = 1
[vm.plc]
role = "realtime"
memory = "1GiB"
loop = { period = "250us" }
[vm.hmi]
role = "best-effort"
memory = "4GiB"
"""


def load_text(tmp_path, content, name="spec.toml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_spec(tmp_path / name)


def get_error_texts(action, *arguments, **keys):
    with pytest.raises(Refused) as caught:
        action(*arguments, **keys)
    assert {finding.code for finding in caught.value.findings} == {"spec-invalid"}
    return [f"{finding.message} | {finding.remedy}" for finding in caught.value.findings]


def test_defaults_are_filled_in(tmp_path):
    plc, hmi = (load_text(tmp_path, CLEAN).vms[name] for name in ("plc", "hmi"))
    assert (plc.cores, plc.housekeeping, plc.loop.deadline_ns, plc.builtin) == (1, "dedicated", 250_000, True)
    assert (hmi.cores, hmi.memory_bytes) == ("rest", 4 << 30)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1GiB", "1 g").replace("4GiB", "4096MB"),
        CLEAN.replace("250us", "250\u00a0µs"),
        CLEAN.replace("250us", "0.25 MS"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0").replace("\nrole", '  # it\'s "the" one\n\u202f\xa0role'),
    ],
)
def test_spec_is_identical_in_any_file_encoding(tmp_path, text):
    assert load_text(tmp_path, text, "presse süd.toml") == load_text(tmp_path, CLEAN)


def test_name_is_normalised_for_unicode_composition(tmp_path):
    specs = [load_text(tmp_path, f'name = "{name}"\n{CLEAN}') for name in ("s\xfcd", "su\u0308d")]
    assert [spec.name for spec in specs] == ["s\xfcd"] * 2


@pytest.mark.parametrize("stored", ["s\xfcd", "su\u0308d"])
@pytest.mark.parametrize("written", ["s\xfcd", "su\u0308d"])
def test_path_resolves_in_any_unicode_composition(tmp_path, stored, written):
    (tmp_path / stored).mkdir()
    (tmp_path / stored / "\xe9\xa0.img").touch()
    hmi = load_text(tmp_path, CLEAN + f'disk = "{written}/e\u0301\xa0.img"\n').vms["hmi"]
    assert hmi.disk.path == f"{tmp_path}/{stored}/\xe9\xa0.img"


def test_disk_path_invalid_in_xml_is_refused(tmp_path):
    (directory := tmp_path / "s\udcfcd").mkdir()
    assert "rename the directory" in get_error_texts(load_text, directory, CLEAN + 'disk = "hmi.img"\n')[0]


def test_value_above_limit_is_refused_with_that_limit():
    assert get_error_texts(make_spec, {f"vm{number}": make_best_effort_vm() for number in range(257)}) == [
        "spec.toml: vm has 257 entries, and the limit is 256 | keep to 256"
    ]
    streams = [{"vm": "plc", "period": "1ms"}]
    assert len(make_spec(nic={"field": {"device": "eno1", "streams": streams * 1024}}).nics["field"].streams) == 1024
    (found,) = get_error_texts(make_spec, nic={"field": {"device": "eno1", "streams": streams * 1025}})
    assert "nic.field.streams has 1,025 entries, and the limit is 1,024" in found


def test_json_is_the_same_spec(tmp_path):
    assert load_text(tmp_path, json.dumps(tomllib.loads(CLEAN)), "spec.JSON") == load_text(tmp_path, CLEAN)


def test_unknown_key_error_names_file_key_and_suggestion(tmp_path):
    found = get_error_texts(load_text, tmp_path, CLEAN.replace("period", "perod"))
    assert found == [f"{tmp_path}/spec.toml: vm.plc.loop.perod: unknown key | did you mean `period`?"]


@pytest.mark.parametrize(
    ("vm", "expected_text"),
    [
        (make_realtime_vm(memory=1024), "vm.x.memory: 1024 is not text in quotes"),
        (make_realtime_vm(memory="1024"), "has no unit"),
        (make_realtime_vm(memory="1,5GiB"), "ambiguous"),
        (make_realtime_vm(memory="64MiB"), "256 MiB or more"),
        (make_realtime_vm(role="real-time"), "did you mean `realtime`?"),
        ({"role": "realtime"}, 'add `memory = "1GiB"`'),
        (make_realtime_vm(cores=0), "vm.x.cores"),
        (make_realtime_vm(cores=1.0), "vm.x.cores"),
        (make_realtime_vm(cores=True), "vm.x.cores"),
        (make_realtime_vm(cores="rest"), "whole cores"),
        (make_realtime_vm(cores=1, cpus="3"), "keep one"),
        (make_realtime_vm(loop={"period": "250"}), "has no unit"),
        (make_realtime_vm(loop={"period": "0us"}), "out of range"),
        (make_realtime_vm(loop={"period": "1ms", "deadline": "2ms"}), "not within the period"),
        (make_realtime_vm(loop={"working_set": "1GiB"}), "more than half"),
        (make_realtime_vm(hugepages="4MiB"), "no huge page"),
        (make_realtime_vm(guest_idle="poll", housekeeping="shared"), "housekeeping CPU"),
        (make_realtime_vm(guest_idle="cpu-pm", housekeeping="shared"), "housekeeping CPU"),
        (make_realtime_vm(disk="a\nb"), "one line of text"),
        (make_realtime_vm(disk="~/plc.img"), "write an absolute path"),
        (make_realtime_vm(template="/nowhere.xml"), "No such file"),
        (make_best_effort_vm(loop={"period": "1ms"}), "only a realtime VM"),
    ],
)
def test_invalid_value_is_refused_with_reason(vm, expected_text):
    (found,) = get_error_texts(make_spec, {"x": vm})
    assert expected_text in found


@pytest.mark.parametrize("name", ["../etc", "a b", "-rf", "a\n", "", "x" * 49, "a;b"])
def test_vm_name_unsafe_in_paths_or_units_is_refused(name):
    assert "ASCII letters" in get_error_texts(make_spec, {name: make_realtime_vm()})[0]


@pytest.mark.parametrize("content", [b"", b"version = 2\n" + CLEAN[12:].encode(), b"[vm", CLEAN.encode("utf-16")])
def test_malformed_spec_file_is_refused(tmp_path, content):
    assert get_error_texts(load_text, tmp_path, content)


def test_duplicate_json_key_is_refused(tmp_path):
    assert "given twice" in get_error_texts(load_text, tmp_path, '{"version": 1, "vm": {}, "vm": {}}', "spec.json")[0]


def test_relative_disk_resolves_from_spec_and_format_is_not_guessed(tmp_path):
    text = CLEAN + 'disk = "hmi.img"\n'
    assert load_text(tmp_path, text).vms["hmi"].disk.path == f"{tmp_path}/hmi.img"
    (tmp_path / "hmi.img").write_bytes(b"QFI\xfb")
    assert "disk_format" in get_error_texts(load_text, tmp_path, text)[0]


@pytest.mark.parametrize("xml", ["<domain", "<network/>", '<!DOCTYPE d [<!ENTITY e "x">]><domain>&e;</domain>'])
def test_template_without_domain_root_is_refused(tmp_path, xml):
    (tmp_path / "t.xml").write_text(xml)
    assert "virsh dumpxml" in get_error_texts(load_text, tmp_path, CLEAN + 'template = "t.xml"\n')[0]


def test_template_is_identical_in_any_file_encoding(tmp_path):
    clean = "<domain>\n  <title>Presse s\xfcd</title>\n  <os/>\n</domain>\n"
    saved = '\ufeff\r\n<?xml version="1.0"?>\r\n<domain>\r\n\xa0<title>Presse\xa0su\u0308d</title>\t<os></os></domain>'
    for text in (clean, saved):
        (tmp_path / "t.xml").write_bytes(text.encode())
        assert load_text(tmp_path, CLEAN + 'template = "t.xml"\n').vms["hmi"].base_xml == clean


def test_template_with_display_password_is_refused(tmp_path):
    (tmp_path / "t.xml").write_text("<domain><devices><graphics type='vnc' passwd='sesame'/></devices></domain>")
    (found,) = get_error_texts(load_text, tmp_path, CLEAN + 'template = "t.xml"\n')
    assert ("display password" in found, "sesame" in found) == (True, False)
