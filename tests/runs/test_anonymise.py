import json

import pytest

from partitioner.measure.writer import Writer
from partitioner.model.finding import make_warning
from partitioner.runs.format import read_run
from tests.support.agents import HELLO, make_cycles, make_manifest, write_run

SECRETS = (
    "press7",
    "plant.example",
    "S4EVNX0N",
    "a0:36:9f",
    "a0369f",
    "5d1c0e2a",
    "CZC1234",
    "erika",
    "f00dfeed",
    "TUFD",
    "sesame",
)
EVIDENCE = {
    "identity": "f00dfeed",
    "box": {"serial": "0", "cpus": "0-3", "uuid": "5d1c0e2a111122223333444455556666"},
    "nics": {"enxa0369f112233": {"mac": "A0:36:9F:11:22:33", "clock": "a0369f.fffe.112233"}},
    "platform": {"firmware of enxa0369f112233": "1.0"},
    "clocks": {"press7": {}},
    "xml": """<title>PRESS7: plc</title><uuid>5d1c0e2a-1111-2222-3333-444455556666</uuid><serial type="pty">
        <entry name="serial">CZC1234</entry><source dev="/dev/disk/by-id/nvme-Disk_S4EVNX0N"/>
        <entry name="opt/rtpart/net.sh">TUFD</entry><graphics passwd="sesame"/>
        <serial>S4EVNX0N</serial><source file="/home/erika/plc.img"/>""",
}


def test_copy_contains_no_identifier_and_stays_readable(rtpart, tmp_path):
    run = make_manifest(state="complete", host_name="press7.plant.example", host_kernel="6.12.0-press7")
    for name in ("a", "b"):
        writer = Writer(tmp_path / "in/runs" / name, run, raw=True)
        writer.attach_document("evidence.json", EVIDENCE)
        writer.finish_run(run)
    (tmp_path / "in/runs/a/notes.txt").write_text("press7")
    assert rtpart("anonymise", tmp_path / "in", "--out", tmp_path / "out").code == 0
    everything = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*.*")).lower()
    assert [secret for secret in SECRETS if secret.lower().encode() in everything] == []
    first, second = (read_run(tmp_path / "out/runs" / name)[0] for name in ("a", "b"))
    assert first == second
    assert first.host_kernel == f"6.12.0-{first.host_name}"
    evidence = json.loads((tmp_path / "out/runs/a/evidence.json").read_bytes())
    assert '<serial type="pty">' in evidence["xml"]
    assert (evidence["box"]["serial"][:7], evidence["box"]["cpus"]) == ("serial-", "0-3")
    assert read_run(tmp_path / "in/runs/a")[0].host_name == "press7.plant.example"


@pytest.mark.parametrize("name", ["vm", "complete", "fifo"])
def test_copy_stays_valid_if_host_name_equals_enum_value(rtpart, tmp_path, name):
    source = write_run(tmp_path / "in", make_cycles([1, 2, 3]), host_name=name)
    assert rtpart("anonymise", source, "--out", tmp_path / "out").code == 0
    run, results = read_run(tmp_path / "out")
    assert (run.host_name, run.placement, results) == ("box-1", "vm", read_run(source)[1])


def test_copy_of_incomplete_experiment_is_reported_incomplete(rtpart, tmp_path):
    write_run(tmp_path / "in/runs/a", make_cycles([1]))
    (tmp_path / "in/experiment.json").write_text('{"machine": {"identity": "f00dfeed"}, "order": ["a", "b"]}')
    assert rtpart("anonymise", tmp_path / "in", "--out", tmp_path / "out").code == 0
    assert rtpart("report", tmp_path / "out", "--json").codes == ["experiment-incomplete"]
    assert "f00dfeed" not in (tmp_path / "out/experiment.json").read_text()


def test_anonymise_refuses_non_empty_output_directory(rtpart, tmp_path):
    source = write_run(tmp_path / "in", make_cycles([1]))
    assert rtpart("anonymise", source, "--out", source, "--json").codes == ["out-exists"]


DOMAIN = """<domain type="kvm" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name>plc</name><description>Built for Contoso</description><!-- ask Mallory -->
  <metadata><site:asset xmlns:site="https://wiki.fabrikam.test/ns" owner="Northwind"/></metadata>
  <os><nvram>/srv/tailspin/vars.fd</nvram></os><cputune><vcpupin vcpu="0" cpuset="3"/></cputune>
  <devices>
    <disk type="network"><source protocol="iscsi" name="iqn.2020-01.test.adatum:lun/1">
      <host name="san.litware.test" port="3260"/><auth username="bob"><secret type="iscsi" usage="wingtip"/></auth>
    </source></disk>
    <disk type="file"><source file="/media/frank/stick/plc.img"/></disk>
    <hostdev><source><address bus="0x03" slot="0x00"/></source></hostdev>
    <interface type="user"><ip address="10.20.30.40"/><ip family="ipv6" address="fd12:3456::7"/></interface>
    <graphics type="vnc" passwd="1234"/>
  </devices>
  <qemu:commandline>
    <qemu:arg value="-object"/><qemu:arg value="secret,id=key,data=hunter2"/><qemu:env name="PIN" value="987654"/>
  </qemu:commandline>
</domain>"""


def read_copy(rtpart, tmp_path, **conditions):
    source = write_run(tmp_path / "in", make_cycles([1, 2]), **conditions)
    result = rtpart("anonymise", source, "--out", tmp_path / "out", "--json")
    assert (result.code, rtpart("report", tmp_path / "out").code) == (0, 0)
    return result.json["findings"], "".join(path.read_text() for path in (tmp_path / "out").glob("*.json"))


def test_credentials_hosts_paths_and_addresses_are_removed_from_xml_and_from_messages(rtpart, tmp_path):
    messages = ["cannot reach san.litware.test at 10.20.30.41.", "/run/media/grace/a", "nbd://u:open@depot/a"]
    plan = {"settings": [{"key": "domain:plc", "wanted": DOMAIN}], "messages": messages}
    findings, text = read_copy(rtpart, tmp_path, attached={"plan.json": plan})
    private = "Contoso Mallory fabrikam Northwind tailspin adatum litware bob wingtip frank grace 10.20.30 fd12:"
    assert [
        token for token in (*private.split(), "hunter2", '"987654', '"1234', "u:open", "depot") if token in text
    ] == []
    domain = json.loads((tmp_path / "out/plan.json").read_bytes())["settings"][0]["wanted"]
    assert all(part in domain for part in ('cpuset="3"', 'protocol="iscsi"', 'bus="0x03"', "<name>plc</name>"))
    assert [(finding["code"], "(plc)" in finding["message"]) for finding in findings] == [("review-needed", True)]


def test_load_command_is_removed(rtpart, tmp_path):
    command = "replay --key opensesame"
    findings = (make_warning("load-low", f"{command} used little CPU time", ""),)
    assert "opensesame" not in read_copy(rtpart, tmp_path, load="command", load_command=command, findings=findings)[1]


@pytest.mark.parametrize("host_name", ["rt", "plc", "amd64", "plc.site.test"])
def test_versions_and_vm_names_are_unchanged_if_the_host_name_is_part_of_them(rtpart, tmp_path, host_name):
    versions = {"platform": {"BIOS": "Acme 1.2.3.4"}}
    findings, text = read_copy(
        rtpart, tmp_path, host_name=host_name, host_kernel="6.12.0-rt-amd64", attached={"versions.json": versions}
    )
    run = read_run(tmp_path / "out")[0]
    assert (run.host_name, run.vm, run.host_kernel, run.agent.kernel) == (
        "box-1",
        "plc",
        "6.12.0-rt-amd64",
        HELLO.kernel,
    )
    assert ("Acme 1.2.3.4" in text, "site.test" in text) == (True, False)
    assert (findings[0]["severity"], host_name.partition(".")[0] in findings[0]["message"]) == ("warning", True)


def test_experiment_with_a_run_that_has_no_manifest_is_refused(rtpart, tmp_path):
    write_run(tmp_path / "in/runs/a", make_cycles([1]))
    (write_run(tmp_path / "in/runs/b", make_cycles([1])) / "run.json").unlink()
    assert rtpart("anonymise", tmp_path / "in", "--out", tmp_path / "out", "--json").codes == ["run-invalid"]
