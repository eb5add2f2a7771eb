"""The service that serves the metrics."""

from ipaddress import ip_address

from partitioner.model.cpus import format_cpus
from partitioner.model.finding import make_note
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import UNITS, make_service_setting

UNIT = "rtpart-monitor.service"


def plan_monitor(layout: Layout) -> Planned:
    if monitor := layout.spec.monitor:
        cpus = format_cpus(layout.host_cpus)
        text = monitor.unit.format(listen=monitor.listen, audit_interval_ns=monitor.audit_interval_ns, cpus=cpus)
        yield make_service_setting(
            UNIT, {f"{UNITS}/{UNIT}": text}, f"it serves the metrics on {monitor.listen}", "monitor"
        )
        if not ip_address(monitor.listen.host).is_loopback:
            message = f"monitor.listen: anyone who reaches {monitor.listen} can read the metrics, without a password"
            yield make_note("metrics-exposed", message, "use an address on a management network, or behind a proxy")
