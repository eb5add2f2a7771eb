import os
import re
import subprocess

import pytest

from partitioner.system.paths import AGENT, get_shipped_path
from tests.support.hosts import make_partitioned_host
from tests.support.specs import make_best_effort_vm, make_realtime_vm, write_spec

MACHINE = get_shipped_path("examples/machines/core-i7-13800hre.json")


@pytest.fixture
def kit(rtpart, tmp_path):
    def write_kit(*arguments, vms=None):
        spec = write_spec(tmp_path, vms)
        return rtpart("guest-kit", spec, "--machine", MACHINE, "--out", tmp_path / "my kit", "--json", *arguments)

    return write_kit


@pytest.fixture
def image(tmp_path):
    (tmp_path / "an image/etc/systemd/system").mkdir(parents=True)
    return tmp_path / "an image"


def run_installer(tmp_path, root):
    return subprocess.run(["sh", tmp_path / "my kit/install.sh", root], capture_output=True, text=True, timeout=30)


def test_kit_contains_agent_unit_and_planned_arguments(kit, tmp_path):
    result = kit(vms={"plc": make_realtime_vm(cores=2, loop={"period": "250us"}), "hmi": make_best_effort_vm()})
    directory = tmp_path / "my kit"
    assert (result.json["vm"], result.json["files"]) == ("plc", sorted(os.listdir(directory)))
    assert (directory / "rtpart-agent").read_bytes() == get_shipped_path(AGENT).read_bytes()
    assert os.access(directory / "rtpart-agent", os.X_OK)
    assert {"nohz_full=1-2", "rtpart.period=250000"} < set((directory / "cmdline").read_text().split())
    assert kit().code == 0


def test_kit_uses_applied_plan_without_spec(rtpart, tmp_path):
    assert rtpart("guest-kit", "--out", tmp_path / "kit", "--json").codes == ["not-applied"]
    host, plan = make_partitioned_host(tmp_path)
    assert rtpart("guest-kit", "--out", tmp_path / "kit", system=host).code == 0
    assert tuple((tmp_path / "kit/cmdline").read_text().split()) == plan.vms["plc"].kernel_args


@pytest.mark.parametrize(
    ("arguments", "vms", "code"),
    [
        (["--vm", "plx"], None, "vm-unknown"),
        ([], {"a": make_realtime_vm(), "b": make_realtime_vm()}, "vm-unknown"),
        ([], {"plc": make_realtime_vm(agent=False)}, "agent-off"),
    ],
)
def test_kit_is_refused_for_unknown_ambiguous_or_agentless_vm(kit, tmp_path, arguments, vms, code):
    result = kit(*arguments, vms=vms)
    assert (result.code, result.codes, (tmp_path / "my kit").exists()) == (2, [code], False)


def test_kit_never_replaces_user_file(kit, tmp_path):
    (tmp_path / "my kit").mkdir()
    (tmp_path / "my kit/install.sh").write_text("user data")
    assert (kit().codes, (tmp_path / "my kit/install.sh").read_text()) == (["out-exists"], "user data")


def test_previous_kit_is_replaced_unless_edited(kit, tmp_path):
    cmdline = tmp_path / "my kit/cmdline"
    kit("--vm", "hmi")
    assert kit("--vm", "plc").json["kernel_args"] == cmdline.read_text().split()
    cmdline.write_text("user data")
    assert (kit().codes, cmdline.read_text()) == (["out-exists"], "user data")


def test_installer_enables_agent_in_image(kit, image, tmp_path):
    kit("--vm", "hmi")
    assert [run_installer(tmp_path, image).returncode for _ in range(2)] == [0, 0]
    unit = (image / "etc/systemd/system/multi-user.target.wants/rtpart-agent.service").read_text()
    unit += (image / "etc/systemd/system/rtpart-tune.service").read_text()
    programs = re.findall(r"ExecStart=/(\S+)", unit)
    assert [os.access(image / program, os.X_OK) for program in programs] == [True, True]


def test_installer_fails_and_prints_arguments_without_grub(kit, image, tmp_path):
    arguments = " ".join(kit().json["kernel_args"])
    process = run_installer(tmp_path, image)
    assert (process.returncode, arguments in process.stderr) == (1, True)


def test_installer_refuses_directory_that_is_not_root_filesystem(kit, tmp_path):
    kit()
    (tmp_path / "empty").mkdir()
    assert (run_installer(tmp_path, tmp_path / "empty").returncode, os.listdir(tmp_path / "empty")) == (2, [])


def test_installer_excludes_the_units_from_needrestart_and_extends_the_ptp4l_profile(kit, image, tmp_path):
    overrides = image / "etc/apparmor.d/local/usr.sbin.ptp4l"
    overrides.parent.mkdir(parents=True)
    overrides.write_text("/srv/ptp.conf r,")
    kit("--vm", "hmi")
    assert [run_installer(tmp_path, image).returncode for _ in range(2)] == [0, 0]
    assert overrides.read_text().splitlines() == ["/srv/ptp.conf r,", "include if exists <local/rtpart-ptp4l>"]
    assert "/rtpart/ptp4l.conf r," in (overrides.parent / "rtpart-ptp4l").read_text()
    assert "$nrconf{override_rc}{qr(^rtpart)} = 0;" in (image / "etc/needrestart/conf.d/rtpart-guest.conf").read_text()


def test_installer_does_not_shadow_the_files_of_the_agent_package(kit, image, tmp_path):
    (image / "usr/bin").mkdir(parents=True)
    (image / "usr/bin/rtpart-agent").touch()
    kit("--vm", "hmi")
    assert run_installer(tmp_path, image).returncode == 0
    assert [path.name for path in image.rglob("*") if not path.is_dir()] == ["rtpart-agent"]
