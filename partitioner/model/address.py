"""The listen address of a server. Each parser raises ValueError with the reason."""

import re
from typing import override
lazy from ipaddress import ip_address

from msgspec import Struct

METRICS_PORT = 9787
_LOOPBACK = "127.0.0.1"


class Address(Struct, frozen=True):
    host: str = _LOOPBACK
    port: int = METRICS_PORT

    @override
    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """Parse an IP address, a port, or both. A port alone means loopback; all interfaces need an explicit address."""
    match = re.fullmatch(r"(?::?([0-9]+))|(?:\[([0-9a-f:.]+)\]|([a-z0-9.-]+))(?::([0-9]+))?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not an address such as {Address()} or [::1]:{METRICS_PORT}")
    host, port = match[2] or match[3] or _LOOPBACK, match[1] or match[4] or str(METRICS_PORT)
    if len(port) > 5 or not 0 < int(port) < 65536:
        raise ValueError(f"the port in {text!r} is not from 1 to 65535")
    return Address(parse_host(host), int(port))


def parse_host(text: str) -> str:
    """Return the IP address in `text` in its canonical form."""
    host = text.strip().lower()
    try:
        return str(ip_address(_LOOPBACK if host == "localhost" else host))
    except ValueError:
        raise ValueError(f"{host!r} is not an IP address; names are not looked up") from None
