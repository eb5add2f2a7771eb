"""Debian roots: bootstrapped by mmdebstrap, and unpacked as the calling user so that their programs can run."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from partitioner.images.tools import run_tool
from partitioner.model.finding import CannotRun, Finding, Refused, make_error
from partitioner.model.progress import Progress

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
LIBRARIES = "usr/lib/x86_64-linux-gnu"
LOADER = f"{LIBRARIES}/ld-linux-x86-64.so.2"
DPKG_STATUS = "var/lib/dpkg/status"
MIRROR_VARIABLE = "RTPART_DEBIAN_MIRROR"
_BOOTSTRAP_TIMEOUT_S = 3600
_EXCLUDED_PATHS = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*")


class Recipe(Struct, frozen=True):
    suite: str
    packages: tuple[str, ...]
    installed: bool
    """False only unpacks the packages, which needs no privileges."""


class Root(Struct, frozen=True):
    directory: Path

    @property
    def release(self) -> str:
        return self.kernel.name.removeprefix("vmlinuz-")

    @property
    def kernel(self) -> Path:
        return next(self.directory.glob("boot/vmlinuz-*"))

    @property
    def modules(self) -> Path:
        return self.directory / "usr/lib/modules" / self.release

    def require_one_kernel(self) -> None:
        if len(kernels := sorted(path.name for path in self.directory.glob("boot/vmlinuz-*"))) != 1:
            message = (
                f"the packages must install exactly one kernel in /boot, but install {', '.join(kernels) or 'none'}"
            )
            raise Refused(make_error("kernel-ambiguous", message, "name one linux-image package, as `kernel`"))

    def build_command(self, program: str, **environment: str | Path) -> list[str | Path]:
        """Return the arguments that run `program` on this machine with the root's libraries, without chroot."""
        variables = [f"{name}={value}" for name, value in environment.items()]
        libraries = ["--inhibit-cache", "--library-path", str(self.directory / LIBRARIES)]
        return ["env", *variables, self.directory / LOADER, *libraries, self.directory / program]


def check_tools() -> list[Finding]:
    """Return an error for each prerequisite of mmdebstrap that this machine does not meet."""
    if (architecture := os.uname().machine) != "x86_64":
        return [make_error("not-x86", f"this machine is {architecture}", "run the command on an x86-64 machine")]
    programs = {"mmdebstrap": "mmdebstrap", "tar": "tar", "setsid": "util-linux", "setpriv": "util-linux"}
    absent = {name: package for name, package in programs.items() if not shutil.which(name)}
    if not KEYRING.exists():
        absent[str(KEYRING)] = "debian-archive-keyring"
    return [
        make_error("tool-missing", f"{name} is not installed", f"sudo apt-get install {package}")
        for name, package in absent.items()
    ]


def bootstrap_root(
    recipe: Recipe,
    archive: Path,
    progress: Progress,
    set_up: str | None = None,
    files: Mapping[str, Path] = frozendict(),
    hooks: Sequence[str] = (),
) -> None:
    """Download `recipe` into the tar file `archive`, which preserves file owners without privileges.

    `set_up` is a shell script that runs in the installed root, after `files` are copied to their paths there.
    """
    if findings := check_tools():
        raise CannotRun(*findings)
    mode = _select_bootstrap_mode(progress) if recipe.installed else "chrootless"
    argv = [
        # The kernel's package would spend many seconds on an initramfs that nothing boots.
        *("env", "INITRD=No", "mmdebstrap", f"--mode={mode}", "--format=tar", f"--keyring={KEYRING}"),
        *(["--variant=minbase"] if recipe.installed else ["--variant=extract", "--skip=check/chrootless"]),
        f"--include={','.join(recipe.packages)}",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _EXCLUDED_PATHS),
        *(
            f"--customize-hook=upload {shlex.join([str(path.absolute()), destination])}"
            for destination, path in files.items()
        ),
        *([f'--customize-hook=chroot "$1" sh -ec {shlex.quote(set_up)}'] if set_up else []),
        *hooks,
        *(recipe.suite, "-"),
        *filter(None, [os.environ.get(MIRROR_VARIABLE)]),
    ]
    with archive.open("wb") as file:
        run_tool(
            f"fetching Debian {recipe.suite} (once; it is then cached)",
            argv,
            progress=progress,
            stdout=file,
            cwd=Path("/"),
            sudo=mode == "root" and os.geteuid() != 0,
            timeout=_BOOTSTRAP_TIMEOUT_S,
            remedy=f"check the packages' names, the network and the free space, or name a mirror in "
            f"{MIRROR_VARIABLE}; "
            f"NO_PUBKEY means that debian-archive-keyring is too old for {recipe.suite}: install Debian's current one",
        )


def download_missing(recipe: Recipe, root: Root, destination: Path, progress: Progress) -> int:
    """Download the packages of `recipe` and their dependencies, except those installed in `root`. Return their size."""
    destination.mkdir()
    status, target = (shlex.quote(str(path)) for path in (root.directory / DPKG_STATUS, destination))
    hooks = [
        f'--setup-hook=install -D -m 644 {status} "$1/{DPKG_STATUS}"',
        f'--extract-hook=find "$1/var/cache/apt/archives" -name "*.deb" -exec cp -t {target} {{}} +',
    ]
    bootstrap_root(recipe, Path(os.devnull), progress, hooks=hooks)
    return sum(path.stat().st_size for path in destination.iterdir())


def unpack_root(archive: Path, directory: Path, members: tuple[str, ...] = ("./usr", "./boot")) -> Root:
    """Extract `members` of `archive` into `directory`, owned by the caller and without set-id bits."""
    directory.mkdir()
    options = ["--no-same-owner", "--no-same-permissions"]
    run_tool("unpacking the root", ["tar", "-xf", archive, "-C", directory, *options, *members])
    return Root(directory)


def _select_bootstrap_mode(progress: Progress) -> str:
    if os.geteuid() == 0:
        return "root"
    # Ubuntu may allow a user namespace but deny mounts in it, so the test is a mount.
    probe = ["mmdebstrap", "--unshare-helper", "unshare", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    if subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, cwd="/", timeout=60).returncode == 0:
        return "unshare"
    if not shutil.which("sudo"):
        message = "installing a Debian root needs user namespaces or sudo, and this user has neither"
        raise CannotRun(
            make_error("no-privilege", message, "install uidmap and list this user in /etc/subuid and subgid")
        )
    progress("user namespaces are not usable here, so mmdebstrap runs under sudo")
    return "root"
