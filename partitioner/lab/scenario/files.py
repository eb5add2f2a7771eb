"""The files and disks that go into a lab host: those that the scenario lists, and those that its spec names."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from partitioner.lab.image import debian_disk, rtpart_disk
from partitioner.lab.image.user_files import MAX_BYTES
from partitioner.lab.scenario.types import Scenario
from partitioner.lab.vm.session import get_spec_path
from partitioner.model.domain_devices import list_media
from partitioner.model.units import format_size
from partitioner.model.xml import parse_domain
from partitioner.spec.table import Table
from partitioner.system.documents import read_document
from partitioner.system.inputs import locate_file

_DISKS = "/dev/disk/by-id/virtio-"
# A virtio serial number has at most 20 bytes.
_DISK_NAME = re.compile("[A-Za-z0-9][A-Za-z0-9_-]{0,19}")
_MOUNTED_OVER = ("/dev", "/proc", "/sys", "/run", "/tmp", rtpart_disk.CODE_MOUNT, rtpart_disk.RUNTIME_MOUNT)


def read_local_path(table: Table, key: str, allow_directory: bool = False) -> Path | None:
    """Return the readable path at `key`, or None if the key is absent or refused."""
    path = table.get_path(key)
    if path is None or (
        (os.path.isfile(path) or (allow_directory and os.path.isdir(path))) and os.access(path, os.R_OK)
    ):
        return path
    table.refuse_key(key, f"there is no file {path} that you can read", "use a path relative to the scenario file")
    return None


def load_files(top: Table, scenario: Scenario) -> Scenario:
    scenario = replace(scenario, files=_read_files(top.get_table("files"), scenario), disks=_read_disks(top, scenario))
    files = dict(scenario.files)
    for key_path, written, is_copied in _list_spec_paths(scenario):
        destination = posixpath.normpath(posixpath.join("/root", written))
        source = locate_file(scenario.spec.resolve().parent, written)
        if _is_provided(destination, scenario):
            continue
        # The host has no directory `a` through which to resolve a/../b.
        is_normalised = PurePosixPath(written) == PurePosixPath(posixpath.normpath(written))
        if is_copied and is_normalised and os.path.isfile(source):
            files[destination] = source
        # A script that names the file is assumed to create it.
        elif not any(posixpath.basename(destination) in step.command for step in scenario.steps):
            remedy = f"list an image under [disks] and write {_DISKS}NAME in the spec, or list the file under [files]"
            top.refuse_key(
                "spec", f"{key_path} names {written}, which the lab host would not have as {destination}", remedy
            )
    members = [member for path in files.values() for member in (path, *path.rglob("*"))]
    for member in members:
        if not os.access(member, os.R_OK):
            top.refuse_key(
                "files", f"{member} cannot be read, or is a link that leads nowhere", "make it readable, or remove it"
            )
    if (size := sum(member.stat().st_size for member in members if os.path.isfile(member))) > MAX_BYTES:
        reason = f"{format_size(size)} would be copied into the host, and {format_size(MAX_BYTES)} fit"
        top.refuse_key("files", reason, f"list large images under [disks], and write {_DISKS}NAME in the spec")
    return replace(scenario, files=files)


def _read_files(table: Table, scenario: Scenario) -> dict[str, Path]:
    files = {}
    for written in table.data:
        destination = PurePosixPath(written)
        if destination.root != "/" or ".." in destination.parts or not destination.name or "\0" in written:
            table.refuse_key(written, "this is no absolute path in the host", 'write it like "/opt/tests" = "tests"')
        elif any(map(destination.is_relative_to, (*_MOUNTED_OVER, get_spec_path(scenario.spec)))):
            table.refuse_key(written, "the path is reserved for the lab host", "choose a path under /opt or /root")
        elif source := read_local_path(table, written, allow_directory=True):
            files[str(destination)] = source
    return files


def _read_disks(top: Table, scenario: Scenario) -> dict[str, Path]:
    table, disks = top.get_table("disks"), {}
    for name in table.data:
        if not _DISK_NAME.fullmatch(name):
            table.refuse_key(name, "this is no name for a disk", "use up to 20 letters, digits, dashes and underscores")
        elif (scenario.machine_config.loader and name == "boot") or (
            scenario.debian_disk and name == debian_disk.SERIAL
        ):
            table.refuse_key(name, "the host has a disk of that name", "choose another name")
        elif source := read_local_path(table, name):
            disks[name] = source
    return disks


def _list_spec_paths(scenario: Scenario) -> Iterator[tuple[str, str, bool]]:
    """Yield the key and value of each path in the spec, and whether to copy it. Absolute disks are not copied."""
    for name, vm in read_document(scenario.spec, "spec-invalid")["vm"].items():
        isos = vm.get("iso", [])
        for key, paths in (("disk", [vm.get("disk")]), ("iso", [isos] if isinstance(isos, str) else isos)):
            yield from ((f"vm.{name}.{key}", path, not os.path.isabs(path)) for path in paths if path)
        if "template" in vm:
            yield f"vm.{name}.template", vm["template"], True
            media = list(list_media(parse_domain(scenario.loaded_spec.vms[name].base_xml)))
            # `disk` replaces the template's first disk, and libvirt creates the NVRAM file.
            replaced = [medium for medium in media if medium.role == "disk"][: "disk" in vm]
            for medium in media:
                if medium.role != "nvram" and medium not in replaced:
                    yield f"the template of {name}", medium.path, False


def _is_provided(destination: str, scenario: Scenario) -> bool:
    disks = [*scenario.disks, *([debian_disk.SERIAL] if scenario.debian_disk else [])]
    if any(re.fullmatch(rf"{_DISKS}{name}(-part\d+)?", destination) for name in disks):
        return True
    path = PurePosixPath(destination)
    candidates = (
        source / path.relative_to(root) for root, source in scenario.files.items() if path.is_relative_to(root)
    )
    return any(map(os.path.isfile, candidates))
