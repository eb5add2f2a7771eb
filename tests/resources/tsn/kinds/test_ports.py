"""The kinds of a network port, on a model of igc."""

import errno

import pytest
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.baseline import probe_baseline
from partitioner.enforce.undo import undo_plan
from partitioner.model.codec import encode_json
from partitioner.model.finding import CheckFailed, Refused
from partitioner.model.tsn import ROOT, Filter, Qdisc
from partitioner.planning.planner import make_plan
from partitioner.system.netdev import get_gates_stamp_path
from partitioner.system.threads import read_thread
from tests.support.hosts import boot_for_spec
from tests.support.kernel import ModelHost
from tests.support.machines import make_i226, make_kernel
from tests.support.ports import PASSTHROUGH, make_port_arguments, make_port_machine, make_shaped_stream, make_stream
from tests.support.specs import get_codes, make_spec

PORT, ADDRESS = "enp3s0", "0000:03:00.0"
DEVICE, NET = f"/sys/bus/pci/devices/{ADDRESS}", f"/sys/class/net/{PORT}"
STREAMS = [make_stream(vlan=None), make_shaped_stream()]
UNMANAGED_QDISC = Qdisc("fq_codel", 0x70000, ROOT, {"raw": "0800020009030000"})


def make_host_and_spec(root, machine=None, spec_keys=None, **keys):
    """Return a host whose port has non-default settings, and a spec."""
    spec = make_spec(host={"cores": 2}, **make_port_arguments(**{"streams": STREAMS} | keys), **spec_keys or {})
    host = boot_for_spec(ModelHost(root, machine or make_port_machine()), spec)
    host.rules.append((rf"{DEVICE}/link/.*", lambda match, text: host.put_file(match[0], text)))
    host.put_file(f"{DEVICE}/link/l1_2_aspm", 1)
    host.put_file(f"{NET}/mtu", 9000)
    parameters = host.ports.read_state(PORT)["parameters"]
    host.ports.update_state(
        PORT,
        qdiscs=[UNMANAGED_QDISC],
        parameters=parameters | {"combined": "3"} | ({"eee": "on"} if "eee" in parameters else {}),
    )
    return host, spec


def make_applied_host(root, machine=None, **keys):
    host, spec = make_host_and_spec(root, machine, **keys)
    return host, apply_plan(host, spec, "spec.toml").generation.plan


def start_vm_with_tap(host, plan, vm):
    pid = host.start_vm(plan, vm)
    host.add_thread(pid + 50, f"vhost-{pid}", plan.host.cpus, pid, cgroup=f"/{vm}/emulator")
    host.ports.add_link(tap := plan.nics["field"].attached[vm].tap)
    return tap, (pid, pid + 50)


def list_failing_keys(host):
    return [row.key for row in audit_host(host).settings if row.fails and row.resource == "network"]


def read_irq_scheduling(host, irq):
    return host.read_text(f"/proc/irq/{irq}/smp_affinity_list"), read_thread(host, irq + 500, irq + 500).fifo


def test_apply_configures_port_and_undo_restores_it(tmp_path):
    host, spec = make_host_and_spec(tmp_path)
    host.ports.add_irqs(ADDRESS, [f"{PORT}-TxRx-{queue}" for queue in range(4)])
    before = host.capture_state()
    plan = apply_plan(host, spec, "spec.toml").generation.plan
    port = host.ports.read_state(PORT)
    assert port["parameters"] == {"combined": "4", "eee": "off", "ntuple": "on", "rx-usecs": "0"}
    assert [qdisc["kind"] for qdisc in port["qdiscs"]] == ["taprio", "cbs"]
    assert {slot: " ".join(rule) for slot, rule in port["rules"].items()} == {
        "63": "proto 0x88f7 action 2",
        "62": f"dst {plan.nics['field'].attached['plc'].mac} action 1",
        "61": "vlan 0x6000 m 0x1fff action 0",
    }
    assert set(port["rss"]) == {3}
    assert [read_irq_scheduling(host, irq) for irq in range(140, 144)] == [("0", 50), ("1", 80), ("1", 80), ("0", 50)]
    assert [host.read_text(path) for path in (f"{NET}/flags", f"{NET}/mtu", f"{DEVICE}/link/l1_2_aspm")] == [
        "0x1003",
        "1500",
        "0",
    ]
    assert audit_host(host).ok
    assert encode_json(make_plan(spec, probe_baseline(host), plan)) == encode_json(plan)
    assert apply_plan(host, spec, "spec.toml").changes.written == ()
    undo_plan(host)
    assert host.capture_state() == before
    assert read_irq_scheduling(host, 140)[1] == 50


@pytest.mark.parametrize("effect", ["add cbs", f"ethtool -X {PORT} weight 0 0 0 1"])
def test_failed_apply_restores_port(tmp_path, effect):
    host, spec = make_host_and_spec(tmp_path)
    before = host.capture_state()

    def fail_on_effect(description):
        if description == effect:
            raise OSError(errno.EINVAL, "Invalid argument")

    host.record_effect = fail_on_effect
    with pytest.raises(CheckFailed):
        apply_plan(host, spec, "spec.toml")
    assert host.capture_state() == before


def test_audit_reports_drift_of_every_kind_and_reconcile_corrects_it(tmp_path):
    host, _ = make_applied_host(tmp_path)
    port = host.ports.read_state(PORT)
    port["qdiscs"][0]["options"]["gates"][0][1] += 1
    host.ports.update_state(
        PORT,
        qdiscs=port["qdiscs"],
        parameters=port["parameters"] | {"eee": "on", "rx-usecs": "3"},
        rules={},
        rss=[0] * 16,
    )
    host.put_file(f"{DEVICE}/link/l1_2_aspm", 1)
    host.put_file(f"{NET}/mtu", 9000)
    suffixes = ("aspm", "eee", "rx-usecs", "link", "queues", "rss", "steering")
    assert list_failing_keys(host) == [f"nic:{PORT}:{suffix}" for suffix in suffixes]
    assert get_codes(audit_host(host)).count("nic-power-saving") == 2
    reconcile_partition(host)
    assert audit_host(host).ok


@pytest.mark.parametrize(
    ("file", "text", "code"),
    [
        ("carrier", 0, "link-down"),
        ("speed", 100, "link-speed"),
        ("address", "02:00:00:00:99:99", "device-identity-changed"),
    ],
)
def test_audit_fails_on_link_that_differs_from_plan(tmp_path, file, text, code):
    host, _ = make_applied_host(tmp_path)
    host.put_file(f"{NET}/{file}", text)
    assert code in get_codes(audit_host(host))


def test_firmware_controlled_aspm_fails_unless_optional(tmp_path):
    config = bytearray(256)
    config[0x34], config[0x40:0x42], config[0xA0], config[0xB0] = 0x40, b"\x01\xa0", 0x10, 0x42
    host, spec = make_host_and_spec(tmp_path)
    host.resolve_path(f"{DEVICE}/config").write_bytes(config)
    with pytest.raises(CheckFailed) as caught:
        apply_plan(host, spec, "spec.toml")
    assert "nic-power-saving" in get_codes(caught.value)
    apply_plan(host, replace(spec, optional=frozenset({"aspm"})), "spec.toml")
    assert (audit_host(host).ok, "nic-power-saving" in get_codes(audit_host(host))) == (True, True)


def test_apply_refuses_qdisc_that_undo_cannot_restore(tmp_path):
    host, spec = make_host_and_spec(tmp_path)
    host.ports.update_state(PORT, qdiscs=[replace(UNMANAGED_QDISC, kind="htb")])
    with pytest.raises(Refused) as caught:
        apply_plan(host, spec, "spec.toml")
    assert get_codes(caught.value) == ["nic-ownership-conflict"]


def test_started_vm_gets_filters_and_fifo_vhost_only_if_realtime(tmp_path):
    host, plan = make_applied_host(tmp_path)
    (plc_tap, plc_vhost), (hmi_tap, hmi_vhost) = (start_vm_with_tap(host, plan, vm) for vm in ("plc", "hmi"))
    assert list_failing_keys(host) == [f"nic:{PORT}:tap:hmi", f"nic:{PORT}:tap:plc", "vhost:plc"]
    host.effects = []
    reconcile_partition(host)
    assert host.ports.list_filters(plc_tap) == [Filter(0x6064, 8), Filter(None, 9)]
    assert host.ports.list_filters(hmi_tap) == [Filter(None, 11)]
    assert [
        (thread.cpus, thread.fifo) for thread in (read_thread(host, *plc_vhost), read_thread(host, *hmi_vhost))
    ] == [
        ({1}, 75),
        ({0, 1}, None),
    ]
    assert sum("flow-type ether dst" in effect for effect in host.effects) == 1
    assert list_failing_keys(host) == []


def test_removing_streams_resets_rules_and_irq_priorities(tmp_path):
    host, _ = make_applied_host(tmp_path)
    host.ports.add_irqs(ADDRESS, [f"{PORT}-TxRx-{queue}" for queue in range(4)])
    reconcile_partition(host)
    apply_plan(host, make_spec(host={"cores": 2}, **make_port_arguments(streams=[make_shaped_stream()])), "spec.toml")
    assert (sorted(host.ports.read_state(PORT)["rules"]), read_irq_scheduling(host, 141)) == (["62", "63"], ("0", 50))


def test_schedule_change_is_refused_while_plc_runs(tmp_path):
    host, plan = make_applied_host(tmp_path)
    start_vm_with_tap(host, plan, "plc")
    with pytest.raises(Refused) as caught:
        apply_plan(
            host, make_spec(host={"cores": 2}, **make_port_arguments(streams=STREAMS, speed="2.5Gb/s")), "spec.toml"
        )
    assert "rt-vm-running" in get_codes(caught.value)


@pytest.mark.parametrize(("pci_id", "resets"), [("8086:125b", 0), ("8086:15f2", 1)])
def test_clock_step_reinstalls_schedule_and_resets_only_i225(tmp_path, pci_id, resets):
    host, _ = make_applied_host(tmp_path, make_port_machine(replace(make_i226(), pci_id=pci_id)))
    host.remove_file(get_gates_stamp_path(PORT))
    host.ports.resets, host.effects = 0, []
    assert "schedule-stale" in get_codes(audit_host(host))
    reconcile_partition(host)
    assert (audit_host(host).ok, host.effects.count("add taprio"), host.ports.resets) == (True, 1, resets)


def test_software_gates_restart_after_link_loss(tmp_path):
    host, _ = make_applied_host(tmp_path, offload=False)
    assert "pending" not in host.ports.list_qdiscs(PORT)[-1].options
    host.put_file(f"{NET}/carrier_changes", 2)
    assert "schedule-stale" in get_codes(audit_host(host))
    reconcile_partition(host)
    assert audit_host(host).ok


def test_preemption_marks_best_effort_as_preemptible(tmp_path):
    host, _ = make_applied_host(
        tmp_path, make_port_machine(kernel=make_kernel("6.18.0-rt-amd64")), streams=[make_stream()], preemption=True
    )
    port = host.ports.read_state(PORT)
    assert (port["qdiscs"][0]["options"]["preemptible"], port["parameters"]["tx-enabled"]) == ([3], "on")


def test_igb_gets_software_gates_and_skips_unsupported_parameters(tmp_path):
    host, spec = make_host_and_spec(tmp_path, make_port_machine(replace(make_i226(), driver="igb")))
    host.ports.update_state(PORT, parameters={"combined": "4", "rx-usecs": "3"})
    apply_plan(host, spec, "spec.toml")
    found = {row.key: row.found for row in audit_host(host).settings}
    assert found[f"nic:{PORT}:queues"] == "taprio in software, cbs in software"
    assert (found[f"nic:{PORT}:eee"], list_failing_keys(host)) == ("not supported", [])


def test_passthrough_irqs_are_scheduled_when_they_appear(tmp_path):
    host, _ = make_applied_host(tmp_path, streams=[make_stream()], **PASSTHROUGH)
    assert (host.ports.list_qdiscs(PORT), list_failing_keys(host)) == ([UNMANAGED_QDISC], [])
    host.ports.add_irqs(ADDRESS, [f"vfio-msix[{vector}]({ADDRESS})" for vector in range(2)])
    assert list_failing_keys(host) == [f"nic:{PORT}:irqs"]
    reconcile_partition(host)
    assert [read_irq_scheduling(host, irq) for irq in (140, 141)] == [("1", 80)] * 2
