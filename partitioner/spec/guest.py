"""The keys of a `[vm.NAME]` table that describe the guest's virtual hardware."""

from os.path import exists, isfile
from pathlib import Path

from partitioner.model.address import parse_host
from partitioner.spec.table import Table
from partitioner.spec.types import Disk, Display, Hardware
from partitioner.system.host import System

_QCOW_MAGIC = b"QFI\xfb"
_CONVERT = "convert it: qemu-img convert -O qcow2"
_NOT_RAW = frozendict(
    {
        **dict.fromkeys((".vmdk", ".vdi", ".vhd", ".vhdx", ".qed"), _CONVERT),
        **dict.fromkeys((".gz", ".xz", ".zst", ".bz2", ".zip", ".ova"), "unpack it"),
        ".iso": "write `iso` in place of `disk`",
    }
)


def read_disk(table: Table) -> Disk | None:
    path = table.get_path("disk")
    if path is None:
        for key in table.select_keys("disk_format", "disk_bus"):
            table.refuse_key(key, "there is no `disk`", f"add `disk`, or remove `{key}`")
        return None
    suffix = path.suffix.lower()
    if "disk_format" not in table.data and suffix != ".qcow2":
        # A guest can write this header into a raw disk, so it must never select the format.
        if (isfile(path) or _is_block(path)) and System().read_bytes(str(path), len(_QCOW_MAGIC)) == _QCOW_MAGIC:
            table.refuse_key(
                "disk", "the file name implies raw, but the content is qcow2", 'add `disk_format = "qcow2"` or "raw"'
            )
        if suffix in _NOT_RAW:
            table.refuse_key("disk", f"a {suffix} file is neither raw nor qcow2", _NOT_RAW[suffix])
    disk_format = table.data.get("disk_format", "qcow2" if suffix == ".qcow2" else "raw")
    return Disk(str(path), disk_format, _is_device(path), table.data.get("disk_bus"))


def read_hardware(table: Table) -> Hardware:
    data = table.data
    _check_combinations(table)
    isos = table.get_paths("iso")
    windows = data.get("os") == "windows"
    # Neither Windows nor an installer can be operated through a serial console.
    needs_display = (windows or bool(isos)) and not table.select_keys("template", "gpu")
    return Hardware(
        windows=windows,
        uefi=data.get("firmware") == "uefi",
        isos=tuple(Disk(str(path), "raw", _is_device(path)) for path in isos),
        display=_read_display(table) if "display" in data or needs_display else None,
        gpu=_normalise_pci_address(data["gpu"]) if "gpu" in data else None,
        pci=tuple(dict.fromkeys(map(_normalise_pci_address, table.get_list("pci")))),
        usb=tuple(dict.fromkeys(usb_id.lower() for usb_id in table.get_list("usb"))),
        renew_identity=data.get("identity") == "box",
    )


def _check_combinations(table: Table) -> None:
    data = table.data
    if not table.select_keys("disk", "iso", "template"):
        for key in table.select_keys("os", "firmware"):
            table.refuse_key(key, "it does not apply to the built-in guest", "add `disk`, `iso` or `template`")
    elif "firmware" in data and "template" in data:
        table.refuse_key("firmware", "the template chooses the firmware", "remove `firmware`")
    if "identity" in data and "template" not in data:
        table.refuse_key(
            "identity", "without a `template` the identity is always derived from the machine", "remove `identity`"
        )
    if data.get("os") == "windows":
        if data["role"] == "realtime":
            table.refuse_key("os", "a real-time VM runs Linux, or another system through a `template`", "change `role`")
        if data.get("firmware") == "bios":
            table.refuse_key("firmware", "Windows 11 needs UEFI", "remove `firmware`, or use a `template`")
        if data.get("agent"):
            table.refuse_key("agent", "the agent runs on Linux only", "remove `agent`")


def _read_display(table: Table) -> Display:
    value = table.data.get("display", True)
    if isinstance(value, bool):
        return Display("socket") if value else Display("none")
    display = table.get_table("display")
    # VNC has no password here, so it listens on TCP only if the spec sets an address or a port.
    if not value or value.get("listen") == "socket":
        if "port" in value:
            display.refuse_key("port", "a socket has no port", "remove `port`")
        return Display("socket")
    address = display.parse_value("listen", parse_host)
    return Display(address or Display().listen, value.get("port"))


def _normalise_pci_address(text: str) -> str:
    return (text if text.count(":") == 2 else f"0000:{text}").lower()


def _is_device(path: Path) -> bool:
    """A path under /dev counts too, because the plan may be for another machine."""
    return _is_block(path) or (path.is_relative_to("/dev") and path.parts[2:3] != ("shm",))


def _is_block(path: Path) -> bool:
    """`exists` comes first, because pathlib raises for a path that this user cannot search."""
    return exists(path) and path.is_block_device()
