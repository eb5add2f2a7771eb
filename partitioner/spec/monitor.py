"""The spec's `monitor` table."""

from partitioner.model.address import Address, parse_address
from partitioner.model.units import SECOND, format_time, parse_time
from partitioner.spec.table import Table
from partitioner.spec.types import MonitorSpec
from partitioner.system.paths import get_shipped_path

_MIN_INTERVAL_NS, _MAX_INTERVAL_NS = 5 * SECOND, 300 * SECOND


def read_monitor(table: Table) -> MonitorSpec:
    interval = table.parse_value("audit_interval", parse_time)
    if interval is not None and not _MIN_INTERVAL_NS <= interval <= _MAX_INTERVAL_NS:
        table.refuse_key(
            "audit_interval", f"{format_time(interval)} is not from 5 s to 5 min", 'set it to a time such as "60s"'
        )
    listen = table.parse_value("listen", parse_address) or Address()
    unit = get_shipped_path("host/rtpart-monitor.service").read_text()
    return MonitorSpec(listen, interval or 60 * SECOND, unit)
