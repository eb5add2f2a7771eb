"""Port state that the kernel computes or negotiates, and that other daemons change."""

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.registry import get_kind
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import Refused
from partitioner.model.tsn import ROOT, Qdisc
from partitioner.system.net.max_sdu import remove_computed_max_sdu
from partitioner.system.netdev import ALL_MULTICAST, get_ipv6_switch_path, read_link
from tests.resources.tsn.kinds.test_ports import (
    NET,
    PORT,
    list_failing_keys,
    make_applied_host,
    make_host_and_spec,
    start_vm_with_tap,
)
from tests.support.machines import make_kernel
from tests.support.ports import make_port_machine, make_shaped_stream, make_stream
from tests.support.specs import get_codes

SCHEDULE = {"map": [0] * 16, "queues": [[1, 0], [1, 1]], "base_ns": 0, "cycle_ns": 500_000, "clockid": 11}
UNMANAGED_TAPRIO = Qdisc("taprio", 0x70000, ROOT, SCHEDULE | {"gates": [[1, 70_000], [2, 430_000]]})


def add_max_sdu(qdisc, limits):
    return replace(qdisc, options=qdisc.options | ({"max_sdu": limits} if limits else {}))


def set_link_state(host, speed_mbps):
    host.put_file(f"{NET}/carrier", int(bool(speed_mbps)))
    host.put_file(f"{NET}/speed", speed_mbps or -1)


@pytest.mark.parametrize("speed_mbps", [None, 10, 100, 1000, 2500])
def test_link_change_does_not_reinstall_a_short_window(tmp_path, speed_mbps):
    host, _ = make_applied_host(tmp_path, streams=[make_stream(window="25us" if speed_mbps == 2500 else "60us")])
    set_link_state(host, speed_mbps)
    host.effects = []
    reconcile_partition(host)
    assert "max_sdu" in host.ports.list_qdiscs(PORT)[0].options
    assert "add taprio" not in host.effects and f"nic:{PORT}:queues" not in list_failing_keys(host)


# 61 is the value that taprio computes for this window without a link.
@pytest.mark.parametrize("limit", [61, 200])
def test_configured_max_sdu_is_drift(tmp_path, limit):
    host, _ = make_applied_host(tmp_path, streams=[make_stream(window="60us")])
    host.ports.update_state(PORT, qdiscs=[add_max_sdu(host.ports.list_qdiscs(PORT)[0], [[1, limit]])])
    assert list_failing_keys(host) == [f"nic:{PORT}:queues"]
    reconcile_partition(host)
    assert audit_host(host).ok


@pytest.mark.parametrize("limits", [[], [[1, 300]]])
def test_undo_restores_configured_max_sdu_only(tmp_path, limits):
    host, spec = make_host_and_spec(tmp_path)
    host.ports.update_state(PORT, qdiscs=[add_max_sdu(UNMANAGED_TAPRIO, limits)])
    apply_plan(host, spec, "spec.toml")
    undo_plan(host)
    assert host.ports.read_state(PORT)["qdiscs"] == to_builtins([add_max_sdu(UNMANAGED_TAPRIO, limits)])


def test_restore_ignores_computed_max_sdu_in_an_earlier_journal(tmp_path):
    host, plan = make_applied_host(tmp_path)
    setting = next(setting for setting in plan.settings if setting.kind == "qdiscs")
    snapshot = {"tree": to_builtins([add_max_sdu(UNMANAGED_TAPRIO, [[0, 73], [1, 523]])])}
    get_kind("qdiscs").restore_snapshot(host, setting, snapshot)
    assert host.ports.read_state(PORT)["qdiscs"] == to_builtins([UNMANAGED_TAPRIO])


def test_computed_max_sdu_covers_wrapping_and_closed_gates():
    qdisc = replace(UNMANAGED_TAPRIO, options={"gates": [[0b101, 8000], [0b100, 50_000], [0b101, 16_000]]})
    dump = add_max_sdu(qdisc, [[0, 2986], [1, 1], [2, 9236]])
    assert remove_computed_max_sdu(dump, [10**9]) == add_max_sdu(qdisc, [[2, 9236]])


def test_apply_refuses_to_raise_igc_from_two_queues(tmp_path):
    host, spec = make_host_and_spec(tmp_path)
    host.ports.update_state(PORT, parameters=host.ports.read_state(PORT)["parameters"] | {"combined": "2"})
    with pytest.raises(Refused) as caught:
        apply_plan(host, spec, "spec.toml")
    assert (get_codes(caught.value), host.ports.heap_corrupted) == (["queue-count-unsafe"], False)


def test_write_refuses_to_raise_igc_from_two_queues(tmp_path):
    host, plan = make_applied_host(tmp_path)
    host.ports.update_state(PORT, qdiscs=[], parameters=host.ports.read_state(PORT)["parameters"] | {"combined": "1"})
    setting = next(setting for setting in plan.settings if setting.key.endswith(":combined"))
    with pytest.raises(OSError, match="kernel heap"):
        get_kind("ethtool").write_value(host, setting)
    assert not host.ports.heap_corrupted


@pytest.mark.parametrize("parameter", ["autoneg", "rx", "tx"])
def test_flow_control_fails_the_audit_until_a_reconcile(tmp_path, parameter):
    host, _ = make_applied_host(tmp_path)
    host.ports.run_ethtool("-A", PORT, parameter, "on")
    assert "nic-flow-control" in get_codes(audit_host(host))
    reconcile_partition(host)
    assert set(host.ports.read_state(PORT)["pause"].values()) == {"off"}


def test_driver_without_flow_control_passes(tmp_path):
    host, spec = make_host_and_spec(tmp_path)
    host.ports.update_state(PORT, pause={})
    apply_plan(host, spec, "spec.toml")
    assert audit_host(host).ok


def test_half_duplex_fails_the_audit(tmp_path):
    host, _ = make_applied_host(tmp_path)
    host.put_file(f"{NET}/duplex", "half")
    assert "link-half-duplex" in get_codes(audit_host(host))


@pytest.mark.parametrize("offload", [True, False])
def test_faster_link_passes_only_with_an_offloaded_shaper(tmp_path, offload):
    host, _ = make_applied_host(tmp_path, streams=[make_shaped_stream()], offload=offload)
    set_link_state(host, 2500)
    assert audit_host(host).ok == offload


def test_partner_without_preemption_fails_the_audit(tmp_path):
    host, _ = make_applied_host(
        tmp_path, make_port_machine(kernel=make_kernel("6.17.0-rt-amd64")), streams=[make_stream()], preemption=True
    )
    assert audit_host(host).ok
    host.ports.partner_preempts = False
    assert (list_failing_keys(host), "preemption-inactive" in get_codes(audit_host(host))) == (
        [f"nic:{PORT}:preemption"],
        True,
    )


def test_every_vm_receives_multicast_and_deferral_is_drift(tmp_path):
    host, plan = make_applied_host(tmp_path)
    taps = [start_vm_with_tap(host, plan, vm)[0] for vm in ("plc", "hmi")]
    reconcile_partition(host)
    assert all(read_link(host, tap).flags & ALL_MULTICAST for tap in taps)
    assert (host.ports.read_broadcast_cutoff(taps[0]), list_failing_keys(host)) == (-1, [])
    host.ports.set_broadcast_cutoff(taps[0], 1)
    assert list_failing_keys(host) == [f"nic:{PORT}:tap:plc"]


@pytest.mark.parametrize(
    "rule",
    ["vlan-etype 0x88a8 action 2", "proto 0x9000 user-def 0x1122 m 0xffff action 1", "vlan 0x2007 action 0"],
)
def test_undo_restores_every_field_of_a_receive_rule(tmp_path, rule):
    host, spec = make_host_and_spec(tmp_path)
    host.ports.run_ethtool("-K", PORT, "ntuple", "on")
    host.ports.update_state(PORT, rules={"62": rule.split()})
    apply_plan(host, spec, "spec.toml")
    undo_plan(host)
    assert host.ports.read_state(PORT)["rules"] == {"62": rule.split()}


def test_host_ipv6_is_disabled_until_undo(tmp_path):
    host, spec = make_host_and_spec(tmp_path)
    path = get_ipv6_switch_path(PORT)
    host.rules.append((path, lambda _, text: host.put_file(path, text)))
    host.put_file(path, 0)
    apply_plan(host, spec, "spec.toml")
    assert host.read_text(path) == "1"
    undo_plan(host)
    assert host.read_text(path) == "0"


def start_network_manager(host, unit, path):
    """Model a manager that claims the port unless `path` existed when it last reloaded its configuration."""
    run_command, state_path = host.run_command, "/run/systemd/netif/links/7"

    def reload_configuration():
        state = "unmanaged" if host.exists(path) else "configuring"
        host.put_file(state_path, f"ADMIN_STATE={state}\nNETWORK_FILE=/etc/systemd/network/any.network")

    def run_manager_command(*argv, **options):
        if argv[0] not in ("nmcli", "networkctl"):
            return run_command(*argv, **options)
        if "reload" in argv:
            reload_configuration()
        return "10 (unmanaged)\n" if "unmanaged" in host.read_text(state_path) else "70 (connecting)\n"

    host.put_file(f"{NET}/ifindex", 7)
    host.put_file(f"/run/systemd/units/invocation:{unit}.service", "")
    host.run_command = run_manager_command
    reload_configuration()


@pytest.mark.parametrize(
    ("unit", "path"),
    [
        ("NetworkManager", f"/etc/NetworkManager/conf.d/rtpart-{PORT}.conf"),
        ("systemd-networkd", f"/etc/systemd/network/00-rtpart-{PORT}.network"),
    ],
)
def test_network_manager_releases_the_port_until_undo(tmp_path, unit, path):
    host, spec = make_host_and_spec(tmp_path)
    start_network_manager(host, unit, path)
    before = host.capture_state()
    apply_plan(host, spec, "spec.toml")
    assert PORT in host.read_text(path) and "nic-managed" not in get_codes(audit_host(host))
    undo_plan(host)
    assert host.capture_state() == before and not host.exists(path)


def test_network_manager_that_reclaims_the_port_is_reported(tmp_path):
    host, _ = make_applied_host(tmp_path)
    start_network_manager(host, "NetworkManager", "/etc/absent")
    assert "nic-managed" in get_codes(audit_host(host))
