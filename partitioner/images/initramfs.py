"""Small initramfs images, assembled from the files of a Debian root."""

import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
lazy import gzip
lazy import lzma
lazy import zlib
lazy from compression import zstd

from msgspec import Struct

from partitioner.images import cache
from partitioner.images.debian import LOADER, Root
from partitioner.images.tools import run_tool
from partitioner.model.finding import CannotRun, Refused, make_error, suggest_name

BUSYBOX = "usr/bin/busybox"
_SQUASHFS = ("-comp", "zstd", "-Xcompression-level", "9", "-b", "32K", "-all-root", "-no-xattrs", "-no-progress")


class Contents(Struct, frozen=True):
    """The contents of an initramfs besides busybox. Files and programs are named by their paths in it."""

    scripts: Mapping[str, Path]
    """rtpart's executables."""
    modules: tuple[str, ...]
    """Installed in /modules, with names that sort in load order."""
    port_modules: tuple[str, ...] = ()
    """The same in /port-modules, to be loaded after those."""
    programs: tuple[str, ...] = ()
    """Programs of the root, which are copied with their libraries."""
    large_programs: tuple[str, ...] = ()
    """The same in /packed.img, a squashfs for /packed, whose pages are decompressed only on use."""


def build_initramfs(root: Root, output_path: Path, contents: Contents) -> None:
    """Write the initramfs to `output_path`, uncompressed: decompression is the slow part of an emulated boot."""
    files = {BUSYBOX: root.directory / BUSYBOX, **_collect_programs(root, contents.programs), **contents.scripts}
    large = {name: path for name, path in _collect_programs(root, contents.large_programs).items() if name not in files}
    with cache.open_scratch_directory() as work:
        _copy_files(tree := work / "tree", files)
        for name in ("dev", "proc", "sys", "run", "tmp", "modules", "port-modules", "packed"):
            (tree / name).mkdir(exist_ok=True)
        early_modules = read_modules_in_load_order(root, contents.modules)
        for index, (name, data) in enumerate(
            (early_modules | read_modules_in_load_order(root, contents.port_modules)).items()
        ):
            (tree / ("modules" if name in early_modules else "port-modules") / f"{index:03}-{name}.ko").write_bytes(
                data
            )
        if large:
            _copy_files(work / "packed", large)
            _make_executable(work / "packed")
            mksquashfs = [*root.build_command("usr/bin/mksquashfs"), work / "packed", tree / "packed.img"]
            run_tool("compressing the large programs", [*mksquashfs, *_SQUASHFS])
        links = {f"usr/bin/{applet}": "busybox" for applet in _list_applets(root)} | {"bin": "usr/bin"}
        for name, target in (links | {name: f"/packed/{name}" for name in large}).items():
            if name not in files:
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).symlink_to(target)
        _make_executable(tree)
        pack = ["sh", "-c", '"$0" find . | "$0" cpio -o -H newc -R 0:0', str(root.directory / BUSYBOX)]
        with output_path.open("wb") as file:
            run_tool("packing the initramfs", pack, stdout=file, cwd=tree)


def find_modules(root: Root) -> dict[str, Path]:
    return {_get_module_name(path.name): path for path in root.modules.rglob("*.ko*")}


def read_modules_in_load_order(root: Root, names: Iterable[str]) -> dict[str, bytes]:
    """Return the decompressed modules `names` by name, each after its dependencies. Built-in modules are omitted."""
    files = find_modules(root)
    visited = {_get_module_name(line) for line in (root.modules / "modules.builtin").read_text().split()}
    order = {}

    def add_module(name: str) -> None:
        if name in visited:
            return
        if name not in files:
            remedy = suggest_name(name, files, "name it as `lsmod` does")
            raise Refused(make_error("module-unknown", f"Linux {root.release} has no module {name}", remedy))
        visited.add(name)
        data = _read_module(files[name])
        # An unpacked kernel package has no modules.dep, but each module lists its dependencies.
        for dependencies in re.findall(rb"\0depends=([\w,-]+)\0", data):
            for dependency in dependencies.decode().split(","):
                add_module(_get_module_name(dependency))
        order[name] = data

    for name in names:
        add_module(_get_module_name(name))
    return order


def _read_module(path: Path) -> bytes:
    """Return the kernel module `path`, decompressed according to its suffix."""
    data = path.read_bytes()
    try:
        match path.suffix:
            case ".xz":
                return lzma.decompress(data)
            case ".gz":
                return gzip.decompress(data)
            case ".zst":
                return zstd.decompress(data)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as exception:
        remedy = "check the kernel package, or remove the cached root that contains this file"
        raise CannotRun(make_error("build-failed", f"cannot decompress {path}: {exception}", remedy)) from None
    return data


def _get_module_name(path: str) -> str:
    return Path(path).name.partition(".")[0].replace("-", "_")


def _list_libraries(root: Root, program: str) -> list[str]:
    *loader, target = root.build_command(program)
    listing = run_tool(f"listing the libraries of {program}", [*loader, "--list", target])
    return re.findall(rf"^\s*[^/\s]+ => {re.escape(str(root.directory))}/(.+) \(0x", listing, re.MULTILINE)


def _collect_programs(root: Root, programs: Iterable[str]) -> dict[str, Path]:
    files = {name: root.directory / name for program in programs for name in (program, *_list_libraries(root, program))}
    return files and files | {"lib64/ld-linux-x86-64.so.2": root.directory / LOADER}


def _list_applets(root: Root) -> list[str]:
    return run_tool("listing busybox", [root.directory / BUSYBOX, "--list"]).split()


def _copy_files(tree: Path, files: Mapping[str, Path]) -> None:
    for name, source in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, tree / name)


def _make_executable(tree: Path) -> None:
    for path in (tree, *tree.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755)
