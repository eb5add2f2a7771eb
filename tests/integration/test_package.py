"""The Debian package on a host that the first release set up from a Python environment, while its PLC runs.

The tests share one host and run in order. test_fleet.py installs the package on a new host.
"""

import json
import subprocess
import tarfile
from io import BytesIO

import pytest

from partitioner import __version__
from partitioner.images import guest_image
from partitioner.images.python_runtime import INTERPRETER, SITE_PACKAGES
from partitioner.lab.image.rtpart_disk import RUNTIME_MOUNT
from partitioner.system.installation import PACKAGE_PYTHON, PACKAGE_RELEASES
from partitioner.system.paths import get_shipped_path
from tests.support.data import PROJECT
from tests.support.lab import get_json_codes, run_rtpart
from tests.support.packages import REMOVE_LAB_INSTALLATION, get_package

pytestmark = pytest.mark.scenario

FIRST_RELEASE = "bc1daca"
NEXT_VERSION = f"{__version__}+next"
TIMEOUT_S = 600
# The first release's manual, with the lab's runtime as the system's Python. Its VMs cannot start under AppArmor.
SET_UP_FIRST_RELEASE = f"""
set -e; mkdir /opt/python; mount --bind {RUNTIME_MOUNT} /opt/python
{REMOVE_LAB_INSTALLATION}
/opt/python/{INTERPRETER} -m venv --without-pip --system-site-packages /opt/rtpart
tar -xf first.tar -C /opt/rtpart/{SITE_PACKAGES}
printf '#!/opt/rtpart/bin/python3\\nfrom partitioner.cli import main\\nmain()\\n' >/opt/rtpart/bin/rtpart
chmod +x /opt/rtpart/bin/rtpart; ln -s /opt/rtpart/bin/rtpart /usr/local/bin/rtpart
echo 'security_driver = "none"' >>/etc/libvirt/qemu.conf; systemctl restart libvirtd
rtpart apply spec.toml; rtpart up
"""
STORED_STATE = (
    "cd /var/lib/rtpart; sha256sum $(find . -type f ! -name 'journal*' ! -path './backup/*' | sort); virsh domuuid plc"
)
PROCESS_IDS = "cat /run/libvirt/qemu/plc.pid; systemctl show -P MainPID rtpart-collector-plc rtpart-watch"
USER_DATA = ("/var/lib/rtpart/disk.qcow2", "/var/lib/libvirt/qemu/nvram/plc_VARS.fd", "/root/run/run.json")
MIGRATION_STEP = "apt install -y ./rtpart.deb && rm /usr/local/bin/rtpart"


def export_first_release(archive):
    """Write the first release's `partitioner` package, as its wheel installs it, to `archive`."""
    names = ("partitioner", "host", "schemas", "vm-templates", "examples")
    exported = subprocess.check_output(["git", "archive", FIRST_RELEASE, *names], cwd=PROJECT)
    with tarfile.open(fileobj=BytesIO(exported)) as source, tarfile.open(archive, "w") as output:
        for member in source:
            content = source.extractfile(member)
            if not member.name.startswith("partitioner"):
                member.name = f"partitioner/_shipped/{member.name}"
            output.addfile(member, content)
        output.add(guest_image.find_agent(), "partitioner/_shipped/build/rtpart-agent")


def build_next_release(directory):
    """Return a later package whose units differ, and in which `partitioner.report` is no longer the same module."""
    tree = directory / "tree"
    subprocess.run(["dpkg-deb", "--raw-extract", get_package(), tree], check=True)
    control, package = tree / "DEBIAN/control", tree / "usr/lib/rtpart/payload" / SITE_PACKAGES / "partitioner"
    control.write_text(control.read_text().replace(f"Version: {__version__}", f"Version: {NEXT_VERSION}"))
    with (package / "_shipped/host/systemd/rtpart.service").open("a") as unit:
        unit.write("# next release\n")
    (package / "report/next_release.py").touch()
    subprocess.run(["dpkg-deb", "--root-owner-group", "-Zzstd", "-z1", "-b", tree, directory / "next.deb"], check=True)
    return directory / "next.deb"


@pytest.fixture(scope="module")
def host(boot_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("package")
    export_first_release(directory / "first.tar")
    files = {
        "/root/first.tar": directory / "first.tar",
        "/root/rtpart.deb": get_package(),
        "/root/next.deb": build_next_release(directory),
    }
    host = boot_lab(get_shipped_path("examples/demo.toml"), files=files)
    host.check_command(SET_UP_FIRST_RELEASE, TIMEOUT_S)
    return host


def read_loop(host):
    agent = run_rtpart(host, "status")["vms"]["plc"]["agent"]
    return agent["hello"]["boot_id"], agent["loops"][0]["first_release_ns"], agent["loops"][0]["cycles"]


def assert_loop_continued(before, after):
    assert after[:2] == before[:2]
    assert after[2] > before[2]


def test_migration_keeps_plan_identities_and_running_plc(host):
    assert "/opt/rtpart/bin/python" in host.check_command("cat /etc/rtpart/launch")
    state, process_ids, loop = host.check_command(STORED_STATE), host.check_command(PROCESS_IDS), read_loop(host)
    host.check_command(MIGRATION_STEP, TIMEOUT_S)
    assert "/opt/" not in host.check_command("cat /etc/rtpart/launch")
    assert (host.check_command(STORED_STATE), host.check_command(PROCESS_IDS)) == (state, process_ids)
    assert_loop_continued(loop, read_loop(host))
    audit = run_rtpart(host, "audit")
    assert (audit["ok"], audit["generation"]) == (True, 1)


def test_upgrade_interrupts_neither_plc_nor_measurement(host):
    host.put(
        "/root/service.py",
        b"import importlib.util, sys, partitioner; open('/root/started', 'w'); open('/root/resume').read()\n"
        b"print(importlib.util.find_spec('partitioner.report.next_release')); import partitioner.report.summary\n",
    )
    host.check_command(f"""
        mkfifo resume; ({PACKAGE_PYTHON} -I service.py >service.log 2>&1; touch finished) &
        (rtpart measure --vm plc --duration 1h --max-missed any --out run --json >measure.json 2>measure.log &
            echo $! >measure.pid; wait $!; touch measured) >/dev/null 2>&1 &
        until [ -e started ] && grep -qs '^measuring' measure.log; do sleep 1; done
    """)
    process_ids, loop = host.check_command(PROCESS_IDS), read_loop(host)
    host.check_command("apt install -y ./next.deb", TIMEOUT_S)
    assert host.check_command(PROCESS_IDS) == process_ids
    assert_loop_continued(loop, read_loop(host))
    assert "# next release" in host.check_command("cat /etc/systemd/system/rtpart.service")
    assert len(host.check_command(f"ls {PACKAGE_RELEASES}").split()) == 2
    assert host.check_command("echo >resume; until [ -e finished ]; do sleep 1; done; cat service.log") == "None\n"

    host.check_command("kill $(cat measure.pid); until [ -e measured ]; do sleep 1; done")
    run = json.loads(host.get("/root/measure.json"))["runs"][0]
    assert run["loops"][0]["cycles"] > 0
    assert json.loads(host.get("/root/run/audit-after.json"))["ok"]
    assert "drift" not in get_json_codes(run_rtpart(host, "audit"))


def test_reconfiguration_removes_releases_that_no_process_uses(host):
    host.check_command("dpkg-reconfigure rtpart", TIMEOUT_S)
    in_use = host.run(f"readlink {PACKAGE_RELEASES}/../python /proc/[0-9]*/exe").out
    assert [name for name in host.check_command(f"ls {PACKAGE_RELEASES}").split() if name not in in_use] == []


def test_removal_is_refused_while_plan_is_applied(host):
    removal = host.run("apt purge -y rtpart", TIMEOUT_S)
    assert (removal.code, "rtpart undo" in removal.out + removal.err) == (100, True)
    assert host.check_command("dpkg-query --show --showformat '${db:Status-Status}' rtpart") == "installed"


def test_undo_restores_first_release_state_and_purge_keeps_user_data(host):
    host.check_command(f"mkdir -p /var/lib/libvirt/qemu/nvram; touch {' '.join(USER_DATA)}; rtpart down; rtpart undo")
    assert (
        host.check_command(
            "virsh -q list --all; find /etc/systemd /etc/udev /etc/kernel -name '*rtpart*' ! -name '*-lab*'"
        )
        == ""
    )
    assert host.check_command("cat /proc/sys/vm/stat_interval /proc/sys/vm/nr_hugepages") == "1\n0\n"
    host.check_command("apt purge -y rtpart", TIMEOUT_S)
    host.check_command(f"ls {' '.join(USER_DATA)} && ! ls -d /usr/lib/rtpart && ! command -v rtpart")
