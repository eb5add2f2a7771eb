"""Builds the Debian packages of the host and of the guest. Run it as `python -m scripts.debian`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import click

from partitioner import __version__
from partitioner.images import cache, python_runtime
from partitioner.images.guest_kit import read_kit_files
from partitioner.images.package_files import PACKAGE, copy_package
from partitioner.model.finding import Failure
from partitioner.system import paths
from partitioner.system.installation import PACKAGE_DIRECTORY
from scripts.debian import documentation
from scripts.debian.tree import write_file

_MAINTAINER = "rtpart maintainers <rtpart@example.org>"
_MAINTAINER_SCRIPTS = ("postinst", "prerm", "postrm")


def populate_host_package(root: Path, runtime: Path) -> None:
    payload = root / PACKAGE_DIRECTORY.lstrip("/") / "payload"
    shutil.copytree(runtime, payload, symlinks=True)
    for path in (payload / "lib").rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    package_directory = payload / python_runtime.SITE_PACKAGES / PACKAGE.name
    copy_package(package_directory)
    python_runtime.compile_bytecode(runtime, package_directory)
    write_file(root / "usr/bin/rtpart", paths.get_shipped_path("host/debian/command").read_bytes())
    documentation.write_manual_pages(root)
    documentation.write_completions(root)
    documentation.copy_bundled_licenses(payload, root / "usr/share/doc/rtpart/licenses")


def populate_agent_package(root: Path) -> None:
    units = root / "usr/lib/systemd/system"
    for name, data in read_kit_files().items():
        if name.endswith(".service"):
            write_file(units / name, data.replace(b"/usr/local/bin/", b"/usr/bin/"))
        elif name.endswith(".conf"):
            write_file(root / "etc/needrestart/conf.d/rtpart.conf", data)
            write_file(root / "DEBIAN/conffiles", b"/etc/needrestart/conf.d/rtpart.conf\n")
        elif name not in ("install.sh", "apparmor-ptp4l"):
            write_file(root / "usr/bin" / name, data)
    (units / "multi-user.target.wants").mkdir()
    (units / "multi-user.target.wants/rtpart-agent.service").symlink_to("../rtpart-agent.service")
    write_file(root / "usr/include/rtpart.h", paths.get_shipped_path("guest/rtpart.h").read_bytes())
    write_file(root / "usr/lib/x86_64-linux-gnu/librtpart.a", paths.get_shipped_path(paths.LIBRARY).read_bytes())


def build_package(root: Path, version: str, maintainer: str, output_directory: Path) -> Path:
    """Add the control files to the tree at `root`, which has the package's name, and return the archive's path."""
    name, source = root.name, paths.get_shipped_path(f"host/debian/{root.name}")
    documentation.write_notices(root, version, maintainer)
    write_file(root / "usr/share/lintian/overrides" / name, (source / "lintian-overrides").read_bytes())
    for script in _MAINTAINER_SCRIPTS:
        if (source / script).exists():
            write_file(root / "DEBIAN" / script, (source / script).read_bytes())
    files = sorted(path for path in root.rglob("*") if path.is_file(follow_symlinks=False))
    control = Template((source / "control").read_text()).substitute(
        version=version,
        maintainer=maintainer,
        installed_kib=sum(-(-path.stat().st_size // 1024) for path in files),
        built_using=documentation.describe_static_libc(),
    )
    write_file(root / "DEBIAN/control", control.encode())
    names = [path.relative_to(root) for path in files if path.parent != root / "DEBIAN"]
    checksums = subprocess.check_output(["xargs", "-0", "md5sum"], input=b"\0".join(map(bytes, names)), cwd=root)
    write_file(root / "DEBIAN/md5sums", checksums)
    subprocess.run(["chmod", "-R", "u=rwX,go=rX", root], check=True)
    archive = output_directory / f"{name}_{version}_amd64.deb"
    subprocess.run(["dpkg-deb", "--root-owner-group", "-Zxz", "-z2", "--build", root, archive], check=True)
    return archive


@click.command()
@click.option("--out", "output_directory", type=Path, default="dist", show_default=True)
@click.option("--version", default=__version__, show_default=True, help="The packages' Debian version.")
@click.option("--maintainer", default=_MAINTAINER, show_default=True)
@click.option("--refresh", is_flag=True, help="Fetch the latest Python and libraries instead of using the cache.")
def main(output_directory: Path, version: str, maintainer: str, refresh: bool) -> None:
    """Write rtpart_VERSION_amd64.deb and rtpart-agent_VERSION_amd64.deb."""
    os.umask(0o022)
    try:
        runtime = python_runtime.obtain_runtime(lambda message: print(message, file=sys.stderr), refresh)
    except Failure as failure:
        sys.exit("\n".join(f"error  {item.message}\n       fix: {item.remedy}" for item in failure.findings))
    output_directory.mkdir(parents=True, exist_ok=True)
    with cache.open_scratch_directory() as work:
        populate_host_package(work / "rtpart", runtime)
        populate_agent_package(work / "rtpart-agent")
        for name in ("rtpart", "rtpart-agent"):
            build_package(work / name, version, maintainer, output_directory)


if __name__ == "__main__":
    main()
