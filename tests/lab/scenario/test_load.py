import json
from pathlib import Path

import pytest

from partitioner.lab.image.root import Software
from partitioner.lab.scenario import faults, steps
from partitioner.lab.scenario.checks import LIMITS
from partitioner.lab.scenario.load import find_scenario, load_scenario
from partitioner.lab.scenario.types import Expectation, Step
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.finding import Refused
from partitioner.model.units import MIB
from partitioner.system.paths import get_shipped_path
from tests.lab.scripted import HEAD, SPEC
from tests.support.data import PROJECT

SCHEMA = json.loads(get_shipped_path("schemas/scenario.json").read_bytes())
UP = '[[step]]\ndo = "up"\n'
MEASURE = HEAD + '[[step]]\ndo = "measure"\n'
FAULT = HEAD + '[[step]]\ndo = "fault"\n'
SHIPPED_SCENARIOS = [
    *get_shipped_path("examples/scenarios").glob("*.toml"),
    *(PROJECT / "tests/scenarios").glob("*.toml"),
]


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, in_spec=""):
        (tmp_path / "spec.toml").write_text(SPEC + in_spec)
        (tmp_path / "case.toml").write_bytes(text.encode())
        return load_scenario(tmp_path / "case.toml")

    return write_and_load


def get_refusal(load, *texts):
    with pytest.raises(Refused) as refused:
        load(*texts)
    (finding,) = refused.value.findings
    assert finding.code == "scenario-invalid"
    return f"{finding.message} {finding.remedy}"


@pytest.mark.parametrize("path", sorted(SHIPPED_SCENARIOS), ids=lambda path: path.stem)
def test_every_shipped_scenario_loads(path):
    assert load_scenario(path).steps


def test_shipped_scenario_is_found_by_name_and_a_misspelt_name_gets_the_nearest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert find_scenario(Path("demo")) == get_shipped_path("examples/scenarios/demo.toml")
    with pytest.raises(Refused) as refused:
        find_scenario(Path("demmo"))
    assert "`demo`" in refused.value.findings[0].remedy


def test_every_key_is_read(load, tmp_path):
    (tmp_path / "linux.deb").write_bytes(b"!<arch>\ndebian-binary   ")
    (tmp_path / "plc.img").touch()
    scenario = load(
        HEAD
        + '[host]\ncpus = 6\nmemory = "1.5 G"\nnodes = 2\nnics = true\nplanned = false\nkernel_args = ["a=1"]\n'
        + 'flavour = "debian-12"\nkernel = "linux.deb"\npackages = ["strace", "gdb"]\n'
        + '[files]\n"/opt//all/" = "."\n[disks]\nplc = "plc.img"\n'
        + '[[step]]\ndo = "apply"\nexit = 4\nargs = ["-x"]\ntimeout = "2min"\nno_finding = "drift"\n'
        + '[[step]]\ndo = "up"\nfinding = ["drift", "no-data"]\nwithin = "1 min"\n'
        + '[[step]]\ndo = "reboot"\nplanned = false\nkernel_args = ["b"]\n'
        + '[[step]]\ndo = "run"\nvm = "plc"\ncommand = "true"\noutput = "a"\nno_output = "b"\noutput_matches = "c"\n'
        + '[[step]]\ndo = "put"\nname = "ours"\nfile = "plc.img"\nto = "/a"\n'
        + '[[step]]\ndo = "fault"\nkind = "cpu-offline"\ncpu = 5\n'
        + '[[step]]\ndo = "measure"\nargs = ["--duration=10min"]\nexit = "any"\n'
        + 'limits = { min_cycles = 5, max_wakeup = "50 µs" }\n'
    )
    assert (scenario.spec, scenario.planned, scenario.kernel_args) == (tmp_path / "spec.toml", False, ("a=1",))
    assert scenario.machine_config == MachineConfig(cpus=6, memory_bytes=1536 * MIB, nodes=2, nics=True)
    assert scenario.software == Software("debian-12", tmp_path / "linux.deb", ("gdb", "strace"))
    assert (scenario.files, scenario.disks) == ({"/opt/all": tmp_path}, {"plc": tmp_path / "plc.img"})
    limits = {"min_cycles": 5, "max_wakeup": 50_000}
    assert scenario.steps == (
        Step("apply", args=("-x",), expect=Expectation(4, no_finding=("drift",)), timeout_s=120),
        Step("up", expect=Expectation(None, ("drift", "no-data")), within_s=60),
        Step("reboot", planned=False, kernel_args=("b",)),
        Step("run", command="true", vm="plc", expect=Expectation(0, (), (), ("a",), ("b",), "c")),
        Step("put", name="ours", file=tmp_path / "plc.img", to="/a"),
        Step("fault", kind="cpu-offline", cpu=5),
        Step("measure", args=("--duration=10min",), expect=Expectation(None, limits=limits), timeout_s=900),
    )


def test_file_saved_on_windows_reads_the_same(load):
    text = HEAD + "[[step]]\ndo = 'run'\ncommand = '''\ntrue\ntrue'''\n"
    assert load("\ufeff" + text.replace("\n", "\r\n")) == load(text)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (HEAD, "step is missing"),
        (HEAD + '[step]\ndo = "up"', "is not a list"),
        (HEAD + '[[step]]\ndo = "aply"', "did you mean `apply`"),
        (HEAD + '[[step]]\ndo = "run"', "command is missing"),
        (HEAD + '[[step]]\ndo = "run"\ncommand = "true"\nvm = "PLC"', "did you mean `plc`"),
        (HEAD + '[[step]]\ndo = "put"\nfile = "absent"\nto = "/a"', "there is no file"),
        (HEAD + UP + 'command = "true"', "command: unknown key"),
        (HEAD + UP + 'args = "--json"', "is not a list"),
        (HEAD + UP + 'timeout = "90"', "has no unit"),
        (HEAD + UP + 'within = "0s"', "between a second and a week"),
        (HEAD + UP + 'output_matches = "("', "no regular expression"),
        (HEAD + UP + 'finding = "drift"\nno_finding = ["drift"]', "keep one of the two"),
        (HEAD + UP + 'no_finding = "irq-on-rt-cores"', "did you mean `irq-on-rt-core`"),
        (HEAD + UP + 'finding = "xyz"', "has no finding xyz see docs/findings.md"),
        (MEASURE + 'limits = { max_wakeup = "50" }', "has no unit"),
        (MEASURE + 'args = ["--max-missed=0"]', "write `max_missed` under `limits`"),
        (MEASURE + 'args = ["--out", "x"]', "remove `--out`"),
        (MEASURE + 'args = ["--vm", "pcl"]', "has no VM pcl"),
        (MEASURE + 'args = ["--duration", "2min"]\ntimeout = "1min"', "shorter than the run"),
        (FAULT + 'kind = "link-down"', "nics = true"),
        (FAULT + 'kind = "cpu-offline"\ncpu = 0', "from 1 to 3"),
        (FAULT + 'kind = "kill-vm"\ncpu = 1', "no use for it"),
        (HEAD + '[host]\nmemory = "2MiB"\n' + UP, "at least 512 MiB"),
        (HEAD + "[host]\nnodes = 3\n" + UP, "do not divide evenly"),
        (HEAD + '[host]\nkernel = "realtime"\n' + UP, "neither rt, generic nor a file"),
        (HEAD + '[host]\nkernel = "spec.toml"\n' + UP, "no Debian package"),
        (HEAD + '[host]\npackages = ["a,b"]\n' + UP, "name of a Debian package"),
        (HEAD + '[host]\nkernel_args = ["a b"]\n' + UP, "without spaces"),
        (HEAD + '[files]\n"opt/a" = "spec.toml"\n' + UP, "no absolute path"),
        (HEAD + '[files]\n"/run/a" = "spec.toml"\n' + UP, "is reserved for the lab host"),
        (HEAD + '[disks]\n"a,b" = "spec.toml"\n' + UP, "no name for a disk"),
        (HEAD.replace("spec.toml", "other.toml") + UP, "there is no file"),
    ],
)
def test_fault_is_refused_by_name(load, text, expected_text):
    assert expected_text in get_refusal(load, text)


def test_spec_paths_are_copied_to_the_host_or_refused(load, tmp_path):
    disk = '<disk type="file" device="disk"><source file="/srv/own.img"/><target dev="vda"/></disk>'
    (tmp_path / "plc.xml").write_text(f'<domain type="kvm"><devices>{disk}</devices></domain>')
    (tmp_path / "own.img").touch()
    template, by_name = 'template = "plc.xml"\n', 'disk = "/dev/disk/by-id/virtio-plc"'
    assert load(HEAD + UP, template + 'disk = "own.img"').files == {
        "/root/plc.xml": tmp_path / "plc.xml",
        "/root/own.img": tmp_path / "own.img",
    }
    assert "the template of plc names /srv/own.img" in get_refusal(load, HEAD + UP, template)
    assert load(HEAD + '[files]\n"/srv" = "."\n' + UP, template).files["/srv"] == tmp_path
    assert load(HEAD + '[[step]]\ndo = "run"\ncommand = "truncate -s 1M /srv/own.img"', template)
    assert "[disks]" in get_refusal(load, HEAD + UP, by_name)
    assert load(HEAD + '[disks]\nplc = "own.img"\n' + UP, by_name).files == {}
    assert "vm.plc.iso names" in get_refusal(load, HEAD + UP, f'iso = "{tmp_path}/own.img"')
    (tmp_path / "link").symlink_to("nowhere")
    assert "leads nowhere" in get_refusal(load, HEAD + '[files]\n"/srv" = "."\n' + UP)


def test_schema_lists_exactly_the_implemented_options():
    step = SCHEMA["properties"]["step"]["items"]
    keys, kinds = step["properties"], step["allOf"]
    assert sorted(keys["do"]["enum"]) == sorted(steps.ACTIONS)
    assert sorted(name for kind in kinds for name in kind["if"]["properties"]["do"]["enum"]) == sorted(steps.ACTIONS)
    assert {key for kind in kinds for key in kind["then"]["properties"]} == set(keys)
    assert (keys["kind"]["enum"], list(keys["limits"]["properties"])) == (list(faults.SCRIPTS), list(LIMITS))
