import json

import pytest
from msgspec.structs import replace

from partitioner.machine.facts import Nic
from partitioner.model.codec import encode_json
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.machines import build_example_machines, make_kernel, make_machine
from tests.support.specs import make_best_effort_vm, make_realtime_vm, make_spec, write_spec


def get_differences(result):
    return {item["key"]: (item["a"], item["b"]) for item in result.json["differences"]}


@pytest.fixture
def saved(tmp_path):
    def save_document(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else encode_json(data))
        return tmp_path / name

    return save_document


@pytest.fixture
def audit_file(rtpart, tmp_path, saved):
    def save_audit(name, modify_host=lambda host: None, vms=None, **spec_keys):
        host = boot_for_spec(ModelHost(tmp_path / name), make_spec(vms, **spec_keys))
        host.put_file("/etc/machine-id", name)
        host.put_file("/proc/sys/kernel/hostname", name)
        assert rtpart("apply", write_spec(tmp_path, vms, **spec_keys), system=host).code == 0
        modify_host(host)
        return saved(f"{name}.json", rtpart("audit", "--json", system=host).out)

    return save_audit


def test_identical_machines_differ_only_in_identity(rtpart, audit_file):
    result = rtpart("diff", audit_file("one"), audit_file("two"), "--json")
    assert (result.code, result.json["same"], get_differences(result)) == (0, True, {})
    assert {"hostname", "plan_hash", "domain:plc: wanted"} <= {item["key"] for item in result.json["identity"]}


def test_drift_and_bios_version_are_listed_with_both_values(rtpart, audit_file):
    def add_drift(host):
        host.put_file("/proc/sys/vm/stat_interval", 7)
        host.put_file("/sys/class/dmi/id/bios_version", "2.1")

    files = audit_file("one"), audit_file("two", add_drift)
    result = rtpart("diff", *files, "--json")
    found = get_differences(result)
    assert (result.code, found.pop("/proc/sys/vm/stat_interval: found")[1]) == (1, "7")
    assert found == {
        "ok": (True, False),
        "platform.BIOS": (None, "2.1"),
        "/proc/sys/vm/stat_interval: state": ("ok", "drift"),
        "findings": ([], ["error drift"]),
    }
    assert "platform.BIOS\n  A  nothing\n  B  2.1\n" in rtpart("diff", *files).out


def test_domain_difference_beyond_identity_counts(rtpart, audit_file):
    other = {"plc": make_realtime_vm(), "hmi": make_best_effort_vm(agent=False)}
    assert "vms.hmi.definition" in get_differences(
        rtpart("diff", audit_file("one"), audit_file("two", vms=other), "--json")
    )


NAT = {"vms": ["plc", "hmi"], "mode": "nat", "address": "192.168.77.1/24"}
PLANT = {"network": {"office": NAT, "link": {"vms": ["plc", "hmi"]}}, "monitor": {}}


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        ({}, []),
        (
            {"network": PLANT["network"] | {"office": NAT | {"mode": "host"}}},
            ["definitions.network:office", "/proc/sys/net/ipv4/ip_forward: wanted"],
        ),
        ({"monitor": {"listen": "0.0.0.0:9999"}}, ["definitions.unit:rtpart-monitor.service"]),
        ({"host": {"failed_audit": "alarm"}}, ["failed_audit"]),
    ],
)
def test_network_service_and_startup_differences_count_but_addresses_do_not(rtpart, audit_file, change, keys):
    result = rtpart("diff", audit_file("one", **PLANT), audit_file("two", **PLANT | change), "--json")
    assert list(get_differences(result)) == keys


def test_machine_diff_lists_nics_by_name_and_only_unshared_flags(rtpart, saved):
    one = make_machine(4, identity="a", nics=(Nic("enp2s0", "igc"),))
    flags = one.processor.flags | {"made_up"}
    two = replace(
        one, identity="b", nics=(Nic("enp1s0", "igb"), Nic("enp2s0", "igb")), kernel=make_kernel(release="6.13.0")
    )
    two = replace(two, processor=replace(one.processor, flags=flags))
    assert get_differences(rtpart("diff", saved("a", one), saved("b", two), "--json")) == {
        "processor.flags": ([], ["made_up"]),
        "kernel.release": (one.kernel.release, "6.13.0"),
        "nics.enp1s0": (None, "igb"),
        "nics.enp2s0.driver": ("igc", "igb"),
    }


def test_example_machine_equals_only_itself(rtpart):
    for one in build_example_machines():
        assert [rtpart("diff", one, other).code for other in build_example_machines()] == [
            int(one != item) for item in build_example_machines()
        ]


def test_file_with_bom_and_crlf_equals_original(rtpart, saved):
    text = encode_json(make_machine(4)).decode()
    assert rtpart("diff", saved("a", text), saved("b", "\ufeff" + text.replace("\n", "\r\n"))).code == 0


def test_control_characters_in_file_are_replaced(rtpart, saved):
    result = rtpart(
        "diff", saved("a", make_machine(4)), saved("b", make_machine(4, kernel=make_kernel(release="\x1b]0;x\x07")))
    )
    assert "\ufffd]0;x\ufffd" in result.out


@pytest.mark.parametrize("text", ["", "[]", "processor  i7", json.dumps({"findings": []}), json.dumps({"ok": True})])
def test_invalid_file_is_refused_with_remedy(rtpart, saved, text):
    result = rtpart("diff", saved("a", make_machine(4)), saved("b", text), "--json")
    assert (result.code, result.codes) == (2, ["diff-invalid"])
    assert "rtpart audit --json" in result.json["findings"][0]["remedy"]


def test_machine_and_audit_are_not_compared(rtpart, saved, audit_file):
    assert rtpart("diff", saved("a", make_machine(4)), audit_file("one"), "--json").codes == ["diff-invalid"]
