"""A host that differs from the default in every option of a scenario."""

import hashlib
import subprocess

import pytest

from partitioner.images.debian import Root
from partitioner.lab.image import root as image_root
from partitioner.lab.image.root import Software
from partitioner.lab.vm import session
from partitioner.lab.vm.qemu import MachineConfig
from partitioner.model.finding import Refused

CONTROL = "Package: linux-image-own\nVersion: 1\nArchitecture: amd64\nMaintainer: nobody\nDescription: a kernel\n"


def test_cache_key_follows_the_software_and_not_how_it_is_written(tmp_path):
    (kernel := tmp_path / "kernel.deb").write_text("one")
    choices = [Software(), Software("debian-12"), Software(kernel="generic"), Software(packages=("a", "b"))]
    keys = [image_root.locate_image(software).key for software in (*choices, Software(kernel=kernel))]
    assert image_root.locate_image(Software(packages=("b", "a", "a"))).key == keys[3]
    moved = kernel.rename(tmp_path / "moved.deb")
    assert image_root.locate_image(Software(kernel=moved)).key == keys[4]
    moved.write_text("two")
    assert len({*keys, image_root.locate_image(Software(kernel=moved)).key}) == 6
    assert session.compute_image_key() != session.compute_image_key(choices[1])


@pytest.mark.parametrize("kernels", [[], ["vmlinuz-6.1", "vmlinuz-6.12"]])
def test_root_must_contain_exactly_one_kernel(tmp_path, kernels):
    (tmp_path / "boot").mkdir()
    for name in kernels:
        (tmp_path / "boot" / name).touch()
    with pytest.raises(Refused, match=", ".join(kernels) or "none"):
        Root(tmp_path).require_one_kernel()


def build_kernel_package(root, directory):
    """Package the kernel of `root`, with its file system and virtio modules, as `make bindeb-pkg` would."""
    (directory / "tree/DEBIAN").mkdir(parents=True)
    (directory / "tree/DEBIAN/control").write_text(CONTROL)
    patterns = ("modules.*", "kernel/lib", "kernel/crypto", "kernel/fs/*.ko", "kernel/fs/[ej][xb]*", "**/virtio*.ko")
    paths = {root.kernel, *(path for pattern in patterns for path in root.modules.glob(pattern))}
    names = [path.relative_to(root.directory) for path in paths]
    subprocess.run(["cp", "-r", "--parents", *names, directory / "tree"], cwd=root.directory, check=True)
    subprocess.run(
        ["dpkg-deb", "-Znone", "--root-owner-group", "-b", "tree", "own kernel.deb"], cwd=directory, check=True
    )
    return directory / "own kernel.deb"


@pytest.mark.scenario
def test_host_has_the_users_kernel_packages_nodes_files_and_disks(boot_lab, tmp_path, monkeypatch):
    # The package is reproducible, so that the image is built once.
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    older = image_root.obtain_image(print, Software("debian-12"))
    software = Software(kernel=build_kernel_package(older.root, tmp_path), packages=("hello",))
    (raw := tmp_path / "raw").write_bytes(b"disk" * 1024)
    convert = [
        *older.tools.build_command("usr/bin/qemu-img"),
        "convert",
        "-O",
        "qcow2",
        raw,
        disk := tmp_path / "a,b.qcow2",
    ]
    subprocess.run(convert, check=True)
    before = hashlib.sha256(disk.read_bytes()).digest()

    host = boot_lab(
        None, MachineConfig(nodes=2), software=software, files={"/opt/my plc/raw": raw}, disks={"plc": disk}
    )
    assert host.check_command("uname -r; cut -d. -f1 /etc/debian_version; hello").split("\n")[:3] == [
        older.root.release,
        "13",
        "Hello, world!",
    ]
    assert host.check_command("cat /sys/devices/system/node/node*/cpulist") == "0-1\n2-3\n"
    host.check_command(
        "cmp '/opt/my plc/raw' /dev/disk/by-id/virtio-plc && echo new >/dev/disk/by-id/virtio-plc && sync"
    )
    assert hashlib.sha256(disk.read_bytes()).digest() == before
