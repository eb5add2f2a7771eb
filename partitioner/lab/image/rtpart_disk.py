"""The disks with this rtpart in the Debian package's layout, and with the built-in guest."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from partitioner.images import cache, guest_image, initramfs, python_runtime
from partitioner.images.debian import Root
from partitioner.images.package_files import PACKAGE, copy_package, list_package_files
from partitioner.lab.image.root import Image, compact_disk, list_boot_modules, make_disk
from partitioner.lab.image.user_files import get_readable_mode
from partitioner.model.codec import compute_digest
from partitioner.model.progress import Progress
from partitioner.system import paths
from partitioner.system.installation import PACKAGE_PYTHON, PACKAGE_RELEASES

_INSIDE = PACKAGE / "lab/inside"
CODE_MOUNT = "/opt/rtpart-lab"
RUNTIME_MOUNT = f"{PACKAGE_RELEASES}/lab"
"""inside/init mounts the two disks at these paths."""
# Run before a snapshot: starts libvirt, and loads the commonly used files into the page cache.
WARM_UP = f"""
systemctl start virtlogd && virsh 'capabilities; domcapabilities --machine q35' >/dev/null &
{PACKAGE_PYTHON} -Ic 'import jsonschema_rs, libvirt, lxml.etree, numpy.ma
import partitioner.cli.commands.measure, partitioner.cli.commands.up' &&
cat {paths.GUEST}/* /usr/bin/qemu-system-x86_64 /usr/share/seabios/bios-256k.bin /usr/bin/systemd-run /usr/bin/ip \
    $(ldd /usr/bin/qemu-system-x86_64 | grep -o '/.* ') $(find {CODE_MOUNT} -name '*.pyc') >/dev/null &&
wait $! && sync
"""
_UNITS = "etc/systemd/system"
_FILES = {
    "etc/hostname": "lab\n",
    "etc/hosts": "127.0.0.1 localhost lab\n",
    "etc/machine-id": "72747061727420696e20746865206c61\n",
    # Tells systemd that its catalogues and caches are current.
    "etc/.updated": "",
    "var/.updated": "",
    # Otherwise libvirt can probe QEMU before udev has loaded KVM.
    f"{_UNITS}/libvirtd.service.d/lab.conf": "[Service]\nExecStartPre=/usr/bin/udevadm settle\n",
}
_LINKS = {
    PACKAGE_PYTHON.lstrip("/"): f"{RUNTIME_MOUNT}/{python_runtime.INTERPRETER}",
    f"{_UNITS}/multi-user.target.wants/rtpart-lab.service": "../rtpart-lab.service",
    **{f"{_UNITS}/{unit}.service": "/dev/null" for unit in ("getty@tty1", "getty-static", "e2scrub_reap")},
}


def make_initrd(root: Root, initrd: Path) -> None:
    initramfs.build_initramfs(root, initrd, initramfs.Contents({"init": _INSIDE / "init"}, list_boot_modules(root)))


def compute_fingerprint() -> str:
    """Return a digest of every file that the code disk is made from."""
    files = sorted(list_package_files())
    return compute_digest([[name for name, _ in files], cache.hash_files(path for _, path in files)])


def make_code_disk(image: Image, disk: Path, files: Mapping[str, bytes], progress: Progress) -> None:
    """Write `disk`. `files` are added to the host's root file system at its first boot."""
    tree = disk.with_suffix(".tree")
    copy_package(tree / "partitioner")
    python_runtime.compile_bytecode(python_runtime.obtain_runtime(progress), tree / "partitioner")
    scripts = {"run/rtpart/lab-agent.sh": _INSIDE / "guest-agent"}
    guest_directory = tree / "overlay" / paths.GUEST.lstrip("/")
    guest_image.assemble_guest(image.tools, guest_directory, more_programs=["usr/sbin/qemu-ga"], more_scripts=scripts)
    _write_overlay(tree / "overlay", files)
    _make_world_readable(tree)
    make_disk(image.tools, tree, disk, "rtpart", "256M")
    shutil.rmtree(tree)
    compact_disk(image.tools, disk)


def obtain_runtime_disk(image: Image, progress: Progress) -> Path:
    """Return a disk with the Python runtime of the Debian package. It does not depend on rtpart's source."""

    def build_disk(directory: Path) -> None:
        tree = directory / "tree"
        shutil.copytree(python_runtime.obtain_runtime(progress), tree, symlinks=True)
        (tree / python_runtime.SITE_PACKAGES / PACKAGE.name).mkdir(exist_ok=True)
        _make_world_readable(tree)
        make_disk(image.tools, tree, directory / "disk.img", "runtime", "1G")
        shutil.rmtree(tree)
        compact_disk(image.tools, directory / "disk.img")

    return (
        cache.obtain_entry(cache.locate_entry("runtime-disk", python_runtime.compute_key()), build_disk, progress)
        / "disk.img"
    )


def _write_overlay(tree: Path, extra_files: Mapping[str, bytes]) -> None:
    files = {name: text.encode() for name, text in _FILES.items()} | dict(extra_files)
    files[f"{_UNITS}/rtpart-lab.service"] = (_INSIDE / "rtpart-lab.service").read_bytes()
    files["usr/bin/rtpart"] = paths.get_shipped_path("host/debian/command").read_bytes()
    for name in (*files, *_LINKS):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (tree / name).write_bytes(data)
        if data.startswith((b"#!", b"\x7fELF")):
            (tree / name).chmod(0o755)
    for name, target in _LINKS.items():
        (tree / name).symlink_to(target)


def _make_world_readable(tree: Path) -> None:
    for path in (tree, *tree.rglob("*")):
        if not path.is_symlink():
            path.chmod(get_readable_mode(path.stat().st_mode))
