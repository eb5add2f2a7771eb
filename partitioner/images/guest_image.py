"""The built-in guest: Debian's RT kernel, and an initramfs with busybox, the agent and stress-ng."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from msgspec import DecodeError, Struct, json

from partitioner import __version__
from partitioner.images import cache, debian, initramfs
from partitioner.images.tools import run_tool
from partitioner.model.codec import encode_json
from partitioner.model.finding import CannotRun, Refused, make_error
from partitioner.model.progress import Progress
from partitioner.system import paths
from partitioner.system.host import System, write_atomically
from partitioner.system.outputs import check_writable, compute_checksums

KERNEL_PACKAGE = "linux-image-rt-amd64"
PROGRAM_PACKAGES = ("busybox-static", "zstd", "stress-ng", "iproute2", "ethtool", "linuxptp")
PACKER_PACKAGE = "squashfs-tools"
RECIPE = debian.Recipe("trixie", (KERNEL_PACKAGE, *PROGRAM_PACKAGES, PACKER_PACKAGE), installed=False)
_POWER_BUTTON = ("button", "evdev")
_MODULES = ("virtio_pci", "virtio_console", "qemu_fw_cfg", "ptp_kvm", "i6300esb", "loop", "squashfs", *_POWER_BUTTON)
_PORT_MODULES = ("virtio_net", "igb", "igc", "sch_taprio", "sch_mqprio", "sch_etf", "sch_cbs")
_PORT_PROGRAMS = ("usr/sbin/tc", "usr/sbin/ethtool")
KERNEL, INITRD, MANIFEST = Path(paths.GUEST_KERNEL).name, Path(paths.GUEST_INITRD).name, "manifest.json"
_STRESS_NG = "usr/bin/stress-ng"
_LINUXPTP = ("usr/sbin/ptp4l", "usr/sbin/phc2sys", "usr/sbin/pmc")


class Manifest(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    rtpart: str
    kernel: str
    busybox: str
    stress_ng: str
    modules: tuple[str, ...]
    sha256: dict[str, str]


def require_guest_image(system: System) -> None:
    """Raise CannotRun if the built-in guest is not installed."""
    if absent := [path for path in (paths.GUEST_KERNEL, paths.GUEST_INITRD) if not system.resolve_path(path).is_file()]:
        remedy = f"run `rtpart guest-image` here, or elsewhere with `--out DIR` and copy DIR to {paths.GUEST}"
        raise CannotRun(
            make_error("guest-image-missing", f"the built-in guest is missing {' and '.join(absent)}", remedy)
        )


def find_agent() -> Path:
    path = paths.get_shipped_path(paths.AGENT)
    if not path.is_file():
        raise CannotRun(make_error("agent-missing", f"the agent is not built: there is no {path}", "run `make agent`"))
    return path


def fetch_guest_root(progress: Progress, refresh: bool = False) -> debian.Root:
    """Return the cached root of the Debian packages that the guest is built from."""

    def build_root(directory: Path) -> None:
        debian.bootstrap_root(RECIPE, directory / "root.tar", progress)
        debian.unpack_root(directory / "root.tar", directory / "root")
        (directory / "root.tar").unlink()

    return debian.Root(cache.obtain_entry(cache.locate_entry("guest", RECIPE), build_root, progress, refresh) / "root")


def check_output_directory(output_directory: Path) -> None:
    """Refuse an `output_directory` that is not writable, or that contains a kernel that rtpart did not write."""
    check_writable(output_directory, output_directory.absolute(), "pass a writable directory to --out")
    present = [name for name in (MANIFEST, KERNEL, INITRD) if os.path.lexists(output_directory / name)]
    if present and not _is_manifest(output_directory / MANIFEST):
        raise Refused(
            make_error(
                "out-exists",
                f"{output_directory / present[0]} is not from `guest-image`",
                "pass a new directory to --out",
            )
        )


def _is_manifest(path: Path) -> bool:
    try:
        json.decode(path.read_bytes(), type=Manifest)
    except OSError, DecodeError:
        return False
    return True


def _make_public_directory(output_directory: Path) -> None:
    """Create missing directories with mode 0755 whatever the umask, because QEMU runs as another user."""
    for directory in (*reversed(output_directory.parents), output_directory):
        if not directory.is_dir():
            directory.mkdir()
            directory.chmod(0o755)


def assemble_guest(
    root: debian.Root,
    output_directory: Path,
    more_modules: Iterable[str] = (),
    more_programs: Iterable[str] = (),
    more_scripts: Mapping[str, Path] = frozendict(),
) -> Manifest:
    """Write the guest into `output_directory`, from any `root` that contains the packages of RECIPE."""
    modules = (*_MODULES, *more_modules)
    executables = {
        "init": paths.get_shipped_path("guest/system/init"),
        "usr/bin/rtpart-agent": find_agent(),
        **more_scripts,
    }
    executables["usr/bin/rtpart-follow-time"] = paths.get_shipped_path("guest/system/follow-time")
    executables["usr/bin/rtpart-tune"] = paths.get_shipped_path("guest/system/rtpart-tune")
    contents = initramfs.Contents(
        executables, modules, _PORT_MODULES, (*_PORT_PROGRAMS, *_LINUXPTP), (_STRESS_NG, *more_programs)
    )
    with cache.open_scratch_directory() as work:
        initramfs.build_initramfs(root, work / INITRD, contents)
        files = {KERNEL: root.kernel.read_bytes(), INITRD: (work / INITRD).read_bytes()}
    hashed = {**files, "rtpart-agent": find_agent().read_bytes()}
    manifest = Manifest(
        rtpart=__version__,
        kernel=root.release,
        busybox=run_tool("starting busybox", [root.directory / initramfs.BUSYBOX, "--help"]).split()[1].lstrip("v"),
        stress_ng=run_tool("starting stress-ng", [*root.build_command(_STRESS_NG), "--version"]).split()[2],
        modules=tuple(dict.fromkeys((*modules, *_PORT_MODULES))),
        sha256=compute_checksums(hashed),
    )
    _make_public_directory(output_directory)
    # The manifest is written first: it marks the directory as managed, and its checksums reveal an interrupted copy.
    for name, data in {MANIFEST: encode_json(manifest), **files}.items():
        write_atomically(output_directory / name, data)
    return manifest
