import hashlib
import os
import subprocess

import pytest

from partitioner.images import guest_image, initramfs
from partitioner.lab.image import root as image_root
from partitioner.model.finding import CannotRun, Refused
from partitioner.system import paths
from partitioner.system.host import System


def test_incomplete_guest_is_refused_with_build_command(tmp_path):
    system = System(tmp_path)
    system.save_file(paths.GUEST_KERNEL, b"kernel")
    with pytest.raises(CannotRun, match=r"initrd\.img") as refusal:
        guest_image.require_guest_image(system)
    assert "rtpart guest-image" in refusal.value.findings[0].remedy
    system.save_file(paths.GUEST_INITRD, b"initrd")
    guest_image.require_guest_image(system)


def test_unmanaged_kernel_is_never_replaced(tmp_path):
    (tmp_path / "vmlinuz").symlink_to("vmlinuz-6.1")
    with pytest.raises(Refused, match="vmlinuz is not from"):
        guest_image.check_output_directory(tmp_path)


def test_output_directory_below_regular_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match="file is not a directory"):
        guest_image.check_output_directory(tmp_path / "file/guest")


@pytest.mark.lab
def test_guest_contains_agent_and_is_readable_with_any_umask(tmp_path):
    root, out = image_root.obtain_image(print).root, tmp_path / "new/guest"
    umask = os.umask(0o077)
    try:
        manifest = guest_image.assemble_guest(root, out, ["igb"])
    finally:
        os.umask(umask)
    guest_image.check_output_directory(out)
    assert {path.stat().st_mode & 0o777 for path in (out, out.parent)} == {0o755}
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o644}
    cpio = [root.directory / initramfs.BUSYBOX, "cpio", "-id", "-F", out / guest_image.INITRD]
    subprocess.run(cpio, cwd=tmp_path, check=True)
    assert (
        manifest.sha256["rtpart-agent"] == hashlib.sha256((tmp_path / "usr/bin/rtpart-agent").read_bytes()).hexdigest()
    )
    assert list(tmp_path.glob("modules/*-igb.ko")) and list(tmp_path.glob("port-modules/*-igc.ko"))
