"""Unattended recovery: the boot entry, the start-up units, and each guest's watchdog."""

from collections.abc import Sequence

from lxml import etree

from partitioner.model.setting import Setting
from partitioner.resources.common.layout import Device, Layout, Planned
from partitioner.resources.common.settings import make_service_setting
from partitioner.resources.common.values import (
    make_scalar_setting,
)
from partitioner.resources.services import settings


def plan_startup(layout: Layout) -> Planned:
    reason = "at boot it partitions, audits and starts the VMs"
    yield make_scalar_setting(settings.START_UP, "unit:rtpart.service", "installed, enabled", reason, "startup")
    reason = "it restores the settings after link-up, driver reload, CPU hotplug, resume and VM restart"
    yield make_service_setting("rtpart-watch.service", {}, reason, "startup")
    reason = "a suspended host freezes its VMs, which then resume on stale inputs"
    yield make_scalar_setting(settings.SLEEP_DISABLED, "sleep", "disabled", reason, "startup")
    for name, vm in layout.spec.vms.items():
        if vm.watchdog:
            # libvirt adds a second watchdog to q35 with action `reset`, and all watchdogs of a VM must have one action.
            watchdog = etree.Element("watchdog", model="i6300esb", action="reset")
            yield Device(name, watchdog, replaces="watchdog")


def make_boot_entry_setting(arguments: Sequence[str]) -> Setting:
    reason = "the boot loader's default entry contains the kernel arguments, and names the generation"
    return make_scalar_setting(settings.BOOT_ENTRY, settings.BOOT_ENTRY_KEY, " ".join(arguments), reason, "startup")
