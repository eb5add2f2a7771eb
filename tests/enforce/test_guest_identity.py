import pytest

from partitioner.enforce.apply import apply_plan, reconcile_partition
from partitioner.enforce.audit import audit_host
from partitioner.enforce.undo import undo_plan
from partitioner.model.finding import Refused
from partitioner.model.xml import format_domain, parse_domain, remove_elements
from partitioner.resources.vm.kinds.platform import read_record
from partitioner.system.vms.hypervisor import Hypervisor, connect_hypervisor
from tests.support.domains import write_template
from tests.support.kernel import ModelHost
from tests.support.specs import get_codes, make_best_effort_vm, make_spec, write_spec

HMI = make_best_effort_vm(disk="/dev/sdb", firmware="uefi", vcpus=2)
UUID = "11111111-2222-3333-4444-555555555555"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Its libvirt resolves `q35` and `efi` as the QEMU driver does: to the last of `machines`, and to `firmware`."""
    host = ModelHost(tmp_path / "host")
    host.machines, host.firmware = ["pc-q35-7.2"], "/usr/share/OVMF/old.fd"
    host.put_file(host.firmware, "old")
    host.put_file("/etc/machine-id", "first")
    define = Hypervisor.define_domain

    def resolve_and_define(libvirt, xml):
        domain = parse_domain(xml.replace('machine="q35"', f'machine="{host.machines[-1]}"'))
        for boot in domain.xpath("os[@firmware]"):
            del boot.attrib["firmware"]
            boot.remove(boot.find("firmware"))
            if boot.find("loader") is None:
                boot.append(parse_domain(f"<domain><loader type='pflash'>{host.firmware}</loader></domain>")[0])
        define(libvirt, format_domain(domain))

    monkeypatch.setattr(Hypervisor, "define_domain", resolve_and_define)
    monkeypatch.setattr(Hypervisor, "list_machine_types", lambda _: {"q35", *host.machines})
    return host


def apply_and_read_platform(host, vm=HMI, accepted=(), **top):
    """The machine type and the firmware that libvirt then has."""
    apply_plan(host, make_spec({"hmi": vm}, **top), "spec.toml", accepted)
    domain = parse_domain(connect_hypervisor(host).get_definition("hmi"))
    return domain.find("os/type").get("machine"), domain.findtext("os/loader")


def collect_refusal(host, vm=HMI, **top):
    before = host.capture_state()
    with pytest.raises(Refused) as caught:
        apply_and_read_platform(host, vm, **top)
    assert host.capture_state() == before
    return {finding.code: finding.message for finding in caught.value.findings}


def upgrade_hypervisor(host):
    host.machines.append("pc-q35-10.0")
    host.firmware = "/usr/share/OVMF/new.fd"
    host.put_file(host.firmware, "new")


@pytest.mark.parametrize(
    ("keys", "top", "part"),
    [
        ({"memory": "1GiB"}, {}, "RAM: 512 MiB becomes 1 GiB"),
        ({"vcpus": 3}, {}, "vCPU count: 2 becomes 3"),
        ({"disk_bus": "sata"}, {}, "disk controller: virtio becomes sata"),
        ({"firmware": "bios"}, {}, "firmware: uefi becomes bios"),
        ({}, {"network": {"link": {"vms": ["hmi"]}}}, "MAC addresses: none becomes 52:"),
    ],
)
def test_change_of_identity_is_refused_until_it_is_accepted(host, keys, top, part):
    apply_and_read_platform(host)
    assert part in collect_refusal(host, HMI | keys, **top)["guest-identity-change"]
    assert apply_and_read_platform(host, HMI | keys, ["hmi"], **top) == apply_and_read_platform(host, HMI | keys, **top)
    assert get_codes(audit_host(host)) == []


def test_template_with_another_uuid_cpu_model_or_machine_type_is_another_identity(host, tmp_path):
    vm = make_best_effort_vm(template=write_template(tmp_path))
    apply_and_read_platform(host, vm)
    upgrade_hypervisor(host)
    write_template(tmp_path, top=f"<uuid>{UUID}</uuid><cpu mode='host-model'/>", machine="pc-q35-10.0")
    changes = collect_refusal(host, vm)["guest-identity-change"].splitlines()[1:]
    assert [line.partition(":")[0] for line in changes] == ["CPU model", "UUID", "machine type"]
    assert apply_and_read_platform(host, vm, ["hmi"]) == ("pc-q35-10.0", None)


def test_cli_shows_identity_change_and_accepts_it_by_option(host, rtpart, tmp_path):
    apply_and_read_platform(host)
    path = write_spec(tmp_path, {"hmi": HMI | {"vcpus": 3}})
    assert rtpart("plan", path, "--json", system=host).codes == ["guest-identity-change"]
    assert rtpart("apply", path, "--accept-guest-change", "hmj", "--json", system=host).codes[0] == "vm-unknown"
    assert rtpart("apply", path, "--accept-guest-change", "hmi", "--check", system=host).code == 0
    assert rtpart("apply", path, system=host).code == 2
    assert rtpart("apply", path, "--accept-guest-change", "hmi", system=host).code == 0


def test_upgrade_changes_neither_machine_type_nor_firmware_even_across_undo(host):
    first = apply_and_read_platform(host)
    upgrade_hypervisor(host)
    assert apply_and_read_platform(host, HMI | {"display": True}) == first == ("pc-q35-7.2", "/usr/share/OVMF/old.fd")
    undo_plan(host)
    assert "guest-identity-change" in collect_refusal(host, HMI | {"vcpus": 3})
    assert apply_and_read_platform(host) == apply_and_read_platform(host, HMI | {"vcpus": 3}, ["hmi"]) == first


def test_built_in_guest_keeps_machine_type_and_has_no_identity_check(host):
    first = apply_and_read_platform(host, make_best_effort_vm())
    upgrade_hypervisor(host)
    assert apply_and_read_platform(host, make_best_effort_vm(memory="1GiB")) == first


def test_manually_changed_machine_type_is_detected_and_restored(host):
    first = apply_and_read_platform(host)
    upgrade_hypervisor(host)
    connect_hypervisor(host).define_domain(connect_hypervisor(host).get_definition("hmi").replace("7.2", "10.0"))
    assert get_codes(audit_host(host)) == ["guest-platform-changed"]
    assert apply_and_read_platform(host) == first


def test_new_firmware_is_reported_until_accepted(host):
    apply_and_read_platform(host)
    host.put_file(host.firmware, "updated")
    reconcile_partition(host)
    result = audit_host(host)
    assert (result.ok, get_codes(result)) == (True, ["guest-platform-changed"])
    apply_and_read_platform(host, accepted=["hmi"])
    assert get_codes(audit_host(host)) == []


@pytest.mark.parametrize("lost", ["machine type", "firmware"])
def test_missing_platform_is_not_replaced_without_acceptance(host, lost):
    machine, firmware = apply_and_read_platform(host)
    upgrade_hypervisor(host)
    host.remove_file(firmware) if lost == "firmware" else host.machines.remove(machine)
    reconcile_partition(host)
    assert (audit_host(host).ok, lost in collect_refusal(host)["guest-platform-changed"]) == (False, True)
    expected = (machine, host.firmware) if lost == "firmware" else ("pc-q35-10.0", firmware)
    assert (apply_and_read_platform(host, accepted=["hmi"]), get_codes(audit_host(host))) == (expected, [])


def test_windows_is_refused_on_a_host_without_uefi_firmware_or_a_tpm(host, monkeypatch):
    monkeypatch.setattr(Hypervisor, "has_capability", lambda _, path: "tpm" not in path)
    assert "needs a TPM" in collect_refusal(host, HMI | {"os": "windows"})["guest-platform-missing"]


def test_system_copied_to_another_machine_is_reported_and_gets_new_identity(host):
    apply_and_read_platform(host)
    host.put_file("/etc/machine-id", "second")
    assert get_codes(audit_host(host)) == ["guest-identity-cloned"]
    assert "UUID" in collect_refusal(host)["guest-identity-change"]
    apply_and_read_platform(host, accepted=["hmi"])
    assert get_codes(audit_host(host)) == []


def test_unmanaged_domain_with_template_uuid_is_not_modified(host, tmp_path):
    path = write_template(tmp_path, top=f"<uuid>{UUID}</uuid><memory>1024</memory>")
    connect_hypervisor(host).define_domain((tmp_path / "template.xml").read_text())
    assert "domain mine" in collect_refusal(host, make_best_effort_vm(template=path))["domain-exists"]
    apply_and_read_platform(host, make_best_effort_vm(template=path, identity="box"))
    undo_plan(host)
    assert connect_hypervisor(host).get_state("mine") == "off"


def test_copy_of_managed_domain_is_unmanaged(host):
    apply_and_read_platform(host)
    copy = parse_domain(connect_hypervisor(host).get_definition("hmi"))
    copy.find("name").text, copy.find("uuid").text = "copy", UUID
    connect_hypervisor(host).define_domain(format_domain(copy))
    with pytest.raises(Refused, match="domain copy that rtpart did not create"):
        apply_plan(host, make_spec({"copy": make_best_effort_vm()}), "spec.toml")


def test_reconcile_reverts_edited_display_address(host):
    apply_and_read_platform(host, HMI | {"display": {"listen": "127.0.0.1"}})
    connect_hypervisor(host).define_domain(connect_hypervisor(host).get_definition("hmi").replace("127.0.0.1", "::"))
    assert get_codes(audit_host(host)) == ["display-exposed"]
    reconcile_partition(host)
    assert audit_host(host).ok


def test_disk_that_moves_to_another_name_is_another_identity_and_may_move_back(host):
    apply_and_read_platform(host)
    renamed = make_spec({"panel": HMI})
    with pytest.raises(Refused, match="/dev/sdb was hmi's"):
        apply_plan(host, renamed, "spec.toml")
    apply_plan(host, renamed, "spec.toml", ["panel"])
    assert not apply_plan(host, renamed, "spec.toml").changes.written
    upgrade_hypervisor(host)
    assert apply_and_read_platform(host) == ("pc-q35-7.2", "/usr/share/OVMF/old.fd")


@pytest.mark.parametrize(
    ("part", "edit"),
    [
        ("TPM", lambda domain: remove_elements(domain, "devices/tpm")),
        ("CPU mode", lambda domain: domain.find("cpu").set("mode", "maximum")),
        ("firmware", lambda domain: setattr(domain.find("os/loader"), "text", "/usr/share/OVMF/new.fd")),
    ],
)
def test_manually_edited_hardware_is_detected_restored_and_not_recorded(host, part, edit):
    apply_and_read_platform(host, make_best_effort_vm(disk="/dev/sdb", os="windows", vcpus=2, memory="4GiB"))
    upgrade_hypervisor(host)
    before = connect_hypervisor(host).get_definition("hmi"), read_record(host, "hmi")
    edit(domain := parse_domain(before[0]))
    remove_elements(domain, "cpu[@mode='maximum']/cache")
    connect_hypervisor(host).define_domain(format_domain(domain))
    (finding,) = audit_host(host).findings
    assert (finding.code, f"in its {part}\n" in finding.message) == ("guest-platform-changed", True)
    reconcile_partition(host)
    assert (connect_hypervisor(host).get_definition("hmi"), read_record(host, "hmi")) == before


def test_distribution_alias_of_machine_type_is_pinned(host, tmp_path, monkeypatch):
    define, machine_types = Hypervisor.define_domain, Hypervisor.list_machine_types
    monkeypatch.setattr(
        Hypervisor, "define_domain", lambda libvirt, xml: define(libvirt, xml.replace("ubuntu-q35", "q35"))
    )
    monkeypatch.setattr(Hypervisor, "list_machine_types", lambda libvirt: {"ubuntu-q35", *machine_types(libvirt)})
    monkeypatch.setattr(
        Hypervisor, "get_canonical_machine", lambda _, name: {"ubuntu-q35": host.machines[-1]}.get(name)
    )
    vm = make_best_effort_vm(template=write_template(tmp_path, machine="ubuntu-q35"))
    apply_and_read_platform(host, vm)
    upgrade_hypervisor(host)
    assert (apply_and_read_platform(host, vm | {"display": True})[0], get_codes(audit_host(host))) == ("pc-q35-7.2", [])


def test_firmware_that_libvirt_selects_at_start_is_recorded(tmp_path, monkeypatch):
    host, live_xml, loaders = ModelHost(tmp_path), Hypervisor.get_live_xml, ["/old.fd"]
    for path in ("/old.fd", "/new.fd"):
        host.put_file(path, path)

    def get_live_xml(libvirt, name):
        xml = live_xml(libvirt, name)
        return xml and xml.replace("</type>", f"</type><loader>{loaders[-1]}</loader>")

    monkeypatch.setattr(Hypervisor, "get_live_xml", get_live_xml)
    plan = apply_plan(host, make_spec({"hmi": HMI}), "spec.toml").generation.plan
    host.start_vm(plan, "hmi")
    reconcile_partition(host)
    loaders.append("/new.fd")
    reconcile_partition(host)
    assert "runs with /new.fd" in audit_host(host).findings[0].message
    host.stop_vm("hmi")
    reconcile_partition(host)
    host.put_file("/old.fd", "updated")
    assert "/old.fd has changed" in audit_host(host).findings[0].message
    apply_and_read_platform(host, accepted=["hmi"])
    host.start_vm(plan, "hmi")
    reconcile_partition(host)
    assert (read_record(host, "hmi").loader, get_codes(audit_host(host))) == ("/new.fd", [])
