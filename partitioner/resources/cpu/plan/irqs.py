"""Confining device interrupts to the housekeeping CPUs."""

from partitioner.model.cpus import format_cpus
from partitioner.resources.common.layout import Layout, Planned
from partitioner.resources.common.settings import STOPPED_UNIT
from partitioner.resources.common.values import make_scalar_setting
from partitioner.resources.cpu.settings import IRQS


def plan_irqs(layout: Layout) -> Planned:
    if not layout.realtime:
        return
    reason = "irqbalance would undo interrupt placement"
    yield make_scalar_setting(STOPPED_UNIT, "unit:irqbalance", "stopped", reason, "irq")
    reason = "every movable interrupt, and every new one, is confined to the housekeeping CPUs"
    yield make_scalar_setting(IRQS, "irqs", format_cpus(layout.host_cpus), reason, "irq")
