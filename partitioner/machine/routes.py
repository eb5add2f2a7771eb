"""Which interfaces the host routes through."""

from partitioner.system.host import System

_LINK_LOCAL_V4 = "FEA9"  # 169.254, as /proc shows it on a little-endian machine
_LINK_LOCAL_V6 = ("fe80", "ff")  # any interface that is up has these


def read_routes(system: System) -> dict[str, bool]:
    """Return, for each interface that has a route, whether one of its routes is a default route."""
    routes = [
        (row[0], row[7] == "00000000")
        for row in _read_rows(system, "/proc/net/route", 11)[1:]
        if not row[1].endswith(_LINK_LOCAL_V4)
    ]
    routes += (
        (row[9], row[1] == "00")
        for row in _read_rows(system, "/proc/net/ipv6_route", 10)
        if not row[0].startswith(_LINK_LOCAL_V6)
    )
    return dict(sorted(routes))


def _read_rows(system: System, path: str, width: int) -> list[list[str]]:
    return [row for line in (system.read_text(path) or "").splitlines() if len(row := line.split()) == width]
