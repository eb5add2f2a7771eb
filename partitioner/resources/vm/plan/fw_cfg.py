"""Files for a guest, carried in its domain XML as QEMU firmware configuration.

A Linux guest finds each under /sys/firmware/qemu_fw_cfg/by_name/opt/rtpart/NAME/raw. The built-in guest decodes them
into /run/rtpart, and runs those named *.sh in order before its agent starts: 10 brings up links, 80 installs queues,
and clocks are stepped in between.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping

from partitioner.model.xml import Element, add_element

_PREFIX = "opt/rtpart/"
_TABLE = "sysinfo[@type='fwcfg']"


def add_guest_files(domain: Element, files: Mapping[str, str]) -> None:
    """Add `files` as base64, because libvirt does not escape commas for QEMU. A name has at most 44 characters."""
    table = domain.find(_TABLE)
    if table is not None:
        # A template may be the dump of an earlier definition.
        table[:] = [entry for entry in table if not entry.get("name", "").startswith(_PREFIX)]
    for name, text in sorted(files.items()):
        if table is None:
            table = add_element(domain, "sysinfo", type="fwcfg")
        add_element(table, "entry", b64encode(text.encode()).decode(), name=_PREFIX + name)


def read_guest_files(domain: Element) -> dict[str, str]:
    entries = {entry.get("name", ""): entry.text or "" for entry in domain.findall(f"{_TABLE}/entry")}
    managed_names = (name for name in entries if name.startswith(_PREFIX))
    return {name.removeprefix(_PREFIX): b64decode(entries[name]).decode() for name in managed_names}
