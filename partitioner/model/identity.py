"""The parts of a text that are specific to one machine."""

import re
from base64 import b64decode

_MACHINE_SPECIFIC = re.compile(
    # A UUID or a machine id; a locally administered MAC address, and a tap named after one; a digest of all those.
    r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"
    r"|\b[0-9a-f][26ae](?::[0-9a-f]{2}){5}\b"
    r"|\brtpart[0-9a-f]{9}\b"
    r"|(?:(?<=digest=\")|(?<=^definition )|(?<=\"definition\": \"))[0-9a-f]{16}\b",
    re.IGNORECASE,
)
_BASE64 = r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?"
_GUEST_FILE = re.compile(rf'(<entry name="opt/rtpart/[^"]*">)({_BASE64})(?=</entry>)')


def remove_identity(text: str) -> str:
    """Replace each machine-specific value in `text` with `*`, also inside base64-encoded guest files."""
    return _MACHINE_SPECIFIC.sub(
        "*", _GUEST_FILE.sub(lambda file: file[1] + b64decode(file[2]).decode("latin-1"), text)
    )
