"""A package's manual pages, shell completions, changelog and licences."""

import gzip
import re
import shutil
import subprocess
from collections.abc import Iterator
from email.utils import formatdate
from importlib.metadata import Distribution, distributions
from pathlib import Path

import click
from click_man.core import generate_man_page

from partitioner import __version__
from partitioner.cli.commands.completion import render_script
from partitioner.cli.root import rtpart
from partitioner.images import python_runtime
from partitioner.system import paths
from scripts.debian.tree import write_file

_COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/rtpart",
    "zsh": "usr/share/zsh/vendor-completions/_rtpart",
    "fish": "usr/share/fish/vendor_completions.d/rtpart.fish",
}
_LICENSE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
_COPYRIGHT = """\
Copyright 2027 the rtpart maintainers.
rtpart is under the Apache License 2.0: see /usr/share/common-licenses/Apache-2.0.

The directory `licenses` beside this file contains the licence of each bundled component:

{components}
The agent is linked statically with {libc}, under the GNU Lesser General Public License 2.1 or later: see
/usr/share/common-licenses/LGPL-2.1. The agent's source, which allows relinking it, is in the package rtpart.
"""


def write_manual_pages(root: Path) -> None:
    for context in _walk_commands(click.Context(rtpart, info_name="rtpart")):
        # \b is click's mark for a paragraph that is not rewrapped.
        page = generate_man_page(context, __version__).replace("\b\n", "")
        _write_compressed(root / f"usr/share/man/man1/{context.command_path.replace(' ', '-')}.1.gz", page)


def write_completions(root: Path) -> None:
    for shell, destination in _COMPLETIONS.items():
        write_file(root / destination, render_script(rtpart, shell).encode() + b"\n")


def copy_bundled_licenses(runtime: Path, destination: Path) -> None:
    """Create one directory in `destination` for each component of `runtime`."""
    shutil.move(runtime / python_runtime.LICENSES, destination)
    (runtime / python_runtime.LICENSES).parent.rmdir()
    for distribution in distributions(path=[str(runtime / python_runtime.SITE_PACKAGES)]):
        for name, data in _read_licenses(distribution).items():
            write_file(destination / f"{distribution.name}-{distribution.version}" / name, data)


def write_notices(root: Path, version: str, maintainer: str) -> None:
    """Write the copyright file and the changelog of the package at `root`, which has the package's name."""
    directory = root / "usr/share/doc" / root.name
    write_file(directory / "licenses/glibc/copyright", Path("/usr/share/doc/libc6/copyright").read_bytes())
    components = "".join(f"    {path.name}\n" for path in sorted((directory / "licenses").iterdir()))
    write_file(directory / "copyright", _COPYRIGHT.format(components=components, libc=describe_static_libc()).encode())
    entry = f"{root.name} ({version}) unstable; urgency=medium\n\n  * See CHANGELOG.md.gz.\n\n"
    _write_compressed(directory / "changelog.gz", f"{entry} -- {maintainer}  {formatdate(localtime=True)}\n")
    _write_compressed(directory / "CHANGELOG.md.gz", paths.get_shipped_path("CHANGELOG.md").read_text())


def describe_static_libc() -> str:
    """Return the source package that the agent is linked with, in the syntax of Built-Using."""
    query = ["dpkg-query", "--show", "--showformat=${source:Package} (= ${source:Version})", "libc6-dev:amd64"]
    return subprocess.check_output(query, text=True)


def _walk_commands(context: click.Context) -> Iterator[click.Context]:
    group = context.command
    if isinstance(group, click.Group):
        # click-man reads `commands`, which a group that loads its commands lazily leaves empty.
        group.commands = {name: group.get_command(context, name) for name in group.list_commands(context)}
        for name, command in group.commands.items():
            yield from _walk_commands(click.Context(command, context, name))
    yield context


def _read_licenses(distribution: Distribution) -> dict[str, bytes]:
    files = [file for file in distribution.files or () if file.suffix not in (".py", ".pyc")]
    if found := {"/".join(file.parts[1:]): file.read_binary() for file in files if _LICENSE_FILE.search(str(file))}:
        return found
    metadata = distribution.metadata
    if (license_name := metadata.get("License-Expression") or metadata.get("License")) != "MIT":
        raise click.ClickException(f"the wheel of {distribution.name} has no text for its licence, {license_name}")
    holder = metadata.get("Author-email") or metadata["Author"]
    return {"LICENSE": f"Copyright (c) {holder}\n\n{paths.get_shipped_path('host/debian/MIT').read_text()}".encode()}


def _write_compressed(path: Path, text: str) -> None:
    write_file(path, gzip.compress(text.encode(), compresslevel=9, mtime=0))
