"""The relocatable Python that the Debian package bundles and the lab runs, with rtpart's libraries and without rtpart.

The interpreter is conda-forge's build. Everything in the runtime loads on Debian 12 and later.
"""

import asyncio
import os
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterator
from importlib.metadata import requires
from pathlib import Path

lazy import rattler

from partitioner.images import cache, debian
from partitioner.images.tools import run_tool
from partitioner.model.codec import compute_digest
from partitioner.model.finding import CannotRun, make_error
from partitioner.model.progress import Progress
from partitioner.system import paths
from partitioner.system.installation import PACKAGE_DIRECTORY, is_packaged

PYTHON_VERSION = "3.15"
INTERPRETER = f"bin/python{PYTHON_VERSION}"
STANDARD_LIBRARY = f"lib/python{PYTHON_VERSION}"
SITE_PACKAGES = f"{STANDARD_LIBRARY}/site-packages"
LICENSES = "share/licenses"
"""One directory for each bundled conda package. A wheel's licence is in its .dist-info directory."""

_GLIBC_MINOR = 36
_LIBVIRT_BINDING = "libvirt-python"
# A binding that is compiled against the oldest supported libvirt and glibc loads with every later one.
_SYSROOT = debian.Recipe("bookworm", ("libvirt-dev", "libc6-dev"), installed=False)
# Only builds a runtime, which a runtime never needs to do.
_BUILD_ONLY = "py-rattler"
# Debian 12 has these in older versions or not at all. All other shared libraries are the system's.
_BUNDLED_LIBRARIES = {
    "libexpat": ("libexpat.so.1",),
    "libmpdec": ("libmpdec.so.4",),
    "openssl": ("libcrypto.so.3", "libssl.so.3"),
}
_UNUSED_MODULES = (
    *("config-*", "curses", "ensurepip", "idlelib", "test", "tkinter", "turtledemo", "turtle.py"),
    *("__pycache__", "*.orig", "conda-site.pth"),
    *("_curses*.so", "_tkinter.*.so", "readline.*.so", "_test*.so", "_ctypes_test.*.so", "*xx*.so"),
)
_UNUSED_LIBRARY_FILES = ("bin", "numpy/**/tests", "matplotlib/tests", "mpl_toolkits/*/tests", "**/*.a")


def get_requirements() -> list[str]:
    """Return the requirements of rtpart and of its `host` extra."""
    pyproject = paths.get_shipped_path("pyproject.toml")
    # In a checkout, the installed metadata is only as new as the last `pip install`.
    if pyproject.is_file():
        project = tomllib.loads(pyproject.read_text())["project"]
        lines = [*project["dependencies"], *project["optional-dependencies"]["host"]]
    else:
        entries = (line.partition(";") for line in requires("rtpart") or ())
        lines = [requirement for requirement, _, marker in entries if not marker or "host" in marker]
    return sorted(line for line in lines if not line.startswith(_BUILD_ONLY))


def compute_key() -> str:
    """Return a value that changes whenever `obtain_runtime` would use a different recipe. Builds nothing."""
    if is_packaged():
        return sys.prefix
    recipe = (PYTHON_VERSION, _GLIBC_MINOR, _SYSROOT, dict(_BUNDLED_LIBRARIES), _UNUSED_MODULES, _UNUSED_LIBRARY_FILES)
    return compute_digest([recipe, get_requirements()])


def obtain_runtime(progress: Progress, refresh: bool = False) -> Path:
    """Return the runtime's prefix, from the cache. In the Debian package it is the bundled one, with rtpart."""
    if is_packaged():
        return Path(sys.prefix)

    def build_runtime(directory: Path) -> None:
        _require_build_tools()
        runtime = directory / "runtime"
        with cache.open_scratch_directory() as work:
            progress(f"fetching Python {PYTHON_VERSION} from conda-forge (once; it is then cached)")
            package_directories = _install_interpreter(work / "prefix", work / "conda")
            _copy_interpreter(work / "prefix", package_directories, runtime)
            _install_libraries(work, runtime / SITE_PACKAGES, progress)
        compile_bytecode(runtime, runtime / STANDARD_LIBRARY)

    return (
        cache.obtain_entry(cache.locate_entry("runtime", compute_key()), build_runtime, progress, refresh) / "runtime"
    )


def compile_bytecode(runtime: Path, directory: Path) -> None:
    """Compile the modules below `directory`. The bytecode stays valid when the files are moved or copied."""
    options = ["-q", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", str(directory)]
    run_tool("compiling bytecode", [runtime / INTERPRETER, "-IB", "-m", "compileall", *options, directory], timeout=900)


def _require_build_tools() -> None:
    packages = {"gcc": "gcc", "strip": "binutils", "pkg-config": "pkg-config"}
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        message = f"compiling libvirt's Python binding needs {', '.join(missing)}"
        raise CannotRun(make_error("tool-missing", message, f"sudo apt-get install {' '.join(missing)}"))


def _install_interpreter(prefix: Path, cache_directory: Path) -> dict[str, Path]:
    """Install Python into `prefix`, and return the extracted directory of each conda package by name."""

    async def install_packages() -> list[rattler.RepoDataRecord]:
        target_system = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in (("__unix", "0"), ("__linux", "6.1"), ("__glibc", f"2.{_GLIBC_MINOR}"))
        ]
        records = await rattler.solve(
            ["conda-forge"],
            [f"python {PYTHON_VERSION}.* *_cp{PYTHON_VERSION.replace('.', '')}"],
            gateway=rattler.Gateway(cache_directory / "index"),
            platforms=["linux-64", "noarch"],
            virtual_packages=target_system,
        )
        # Paths that are compiled in, such as OpenSSL's configuration file, must lie where only root can write.
        await rattler.install(
            records, prefix, cache_directory, show_progress=False, alternative_target_prefix=PACKAGE_DIRECTORY
        )
        return records

    try:
        records = asyncio.run(install_packages())
    except Exception as exception:  # rattler's exceptions have no common base class
        message = f"cannot fetch Python {PYTHON_VERSION} from conda-forge: {exception}"
        raise CannotRun(make_error("build-failed", message, "check the network, then run the command again")) from None
    return {
        record.name.normalized: cache_directory / f"{record.name.normalized}-{record.version}-{record.build}"
        for record in records
    }


def _copy_interpreter(prefix: Path, package_directories: dict[str, Path], runtime: Path) -> None:
    unused = shutil.ignore_patterns(*_UNUSED_MODULES)
    shutil.copytree(prefix / STANDARD_LIBRARY, runtime / STANDARD_LIBRARY, ignore=unused)
    (runtime / INTERPRETER).parent.mkdir()
    binaries = [INTERPRETER, *(f"lib/{name}" for names in _BUNDLED_LIBRARIES.values() for name in names)]
    for name in binaries:
        shutil.copy(prefix / name, runtime / name)
    for name in ("python", *_BUNDLED_LIBRARIES):
        source = package_directories[name]
        shutil.copytree(source / "info/licenses", runtime / LICENSES / source.name.rpartition("-")[0])
    _strip_binaries(*(runtime / name for name in binaries), *(runtime / STANDARD_LIBRARY).glob("lib-dynload/*.so"))


def _install_libraries(work: Path, site_packages: Path, progress: Progress) -> None:
    prefix, sysroot = work / "prefix", work / "sysroot"
    debian.bootstrap_root(_SYSROOT, work / "sysroot.tar", progress)
    debian.unpack_root(work / "sysroot.tar", sysroot, ("./usr", "./lib", "./lib64"))
    compiler = shlex.join(["gcc", f"--sysroot={sysroot}"])
    variables = {
        "TMPDIR": work,
        "CC": compiler,
        "LDSHARED": f"{compiler} -shared",
        "PKG_CONFIG_SYSROOT_DIR": sysroot,
        "PKG_CONFIG_LIBDIR": sysroot / debian.LIBRARIES / "pkgconfig",
    }
    pip_module = next((prefix / STANDARD_LIBRARY).glob("ensurepip/_bundled/pip-*.whl")) / "pip"
    environment = [f"{name}={value}" for name, value in variables.items()]

    def run_pip(description: str, *arguments: str | Path) -> None:
        options = ("--disable-pip-version-check", "--no-input", "--no-cache-dir")
        command: list[str | Path] = ["env", *environment, prefix / INTERPRETER, "-I", pip_module, *options, *arguments]
        run_tool(
            description, command, progress=progress, timeout=1200, remedy="check the network and `pip config list`"
        )

    requirements = get_requirements()
    binding = next(line for line in requirements if line.startswith(_LIBVIRT_BINDING))
    run_pip("compiling libvirt's Python binding", "wheel", "--no-binary", _LIBVIRT_BINDING, "-w", work, binding)
    options = [f"--target={site_packages}", "--only-binary=:all:", "--no-compile", *_list_platform_options()]
    wheels: list[str | Path] = [*work.glob("libvirt*.whl"), *(line for line in requirements if line != binding)]
    run_pip("fetching rtpart's libraries", "install", *options, *wheels)
    for path in [path for pattern in _UNUSED_LIBRARY_FILES for path in site_packages.glob(pattern)]:
        (shutil.rmtree if path.is_dir() else os.unlink)(path)
    # It records the temporary directory that the wheel was installed from.
    next(site_packages.glob("libvirt_python-*/direct_url.json")).unlink()
    _strip_binaries(*site_packages.glob("libvirtmod*.so"))


def _list_platform_options() -> Iterator[str]:
    """Yield pip's options for the wheels that Debian 12 can load, whatever glibc this machine has."""
    tags = (*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014", "linux")
    return (f"--platform={tag}_x86_64" for tag in tags)


def _strip_binaries(*binaries: Path) -> None:
    run_tool("removing debug symbols", ["strip", "--strip-unneeded", *binaries])
