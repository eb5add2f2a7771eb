import subprocess

import pytest

from partitioner.resources.common.domains import get_domain_xml
from partitioner.system.paths import get_shipped_path
from tests.support.machines import make_machine
from tests.support.specs import plan_spec

MANAGED_XML, UNMANAGED_XML = get_domain_xml(plan_spec(make_machine(4)))["plc"], "<domain><name>plc</name></domain>"


def run_hook(name, root, *arguments, stdin=""):
    """Run the hook `name` with its paths moved under `root`."""
    script = get_shipped_path(f"host/hooks/{name}").read_text().replace("/run/rtpart", ".").replace("/etc/rtpart", ".")
    argv = ["sh", "-c", script, name, *arguments]
    return subprocess.run(argv, input=stdin, cwd=root, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("operation", ["prepare", "start", "started", "stopped", "reconnect", "migrate", "unheard-of"])
def test_libvirt_hook_succeeds_and_queues_reconcile_only_after_start(tmp_path, operation):
    done = run_hook("libvirt", tmp_path, "plc", operation, "begin", "-", stdin=MANAGED_XML)
    assert (done.returncode, done.stdout) == (0, "")
    assert (tmp_path / "queued").exists() == (operation == "started")


@pytest.mark.parametrize(
    ("xml", "code"), [pytest.param(MANAGED_XML, 1, id="managed"), pytest.param(UNMANAGED_XML, 0, id="unmanaged")]
)
def test_libvirt_hook_refuses_saved_image_of_managed_vm_only(tmp_path, xml, code):
    done = run_hook("libvirt", tmp_path, "plc", "restore", "begin", "-", stdin=xml)
    assert (done.returncode, done.stdout) == (code, "")


def test_kernel_hook_succeeds_if_rtpart_is_missing(tmp_path):
    done = run_hook("kernel", tmp_path, "6.12.0")
    assert (done.returncode, done.stdout) == (0, "")
    assert "out of date" in done.stderr
