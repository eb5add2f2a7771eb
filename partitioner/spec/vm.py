"""One `[vm.NAME]` table."""

from functools import cache
from pathlib import Path

from partitioner.model.finding import Refused
from partitioner.model.plan import Loop
from partitioner.model.units import GIB, MIB, MS, SECOND, US, format_size, format_time, parse_size, parse_time
from partitioner.model.xml import format_domain, parse_domain
from partitioner.spec.guest import read_disk, read_hardware
from partitioner.spec.table import CODE, Table, normalise_label
from partitioner.spec.tuning import read_vm_tuning
from partitioner.spec.types import VmSpec
from partitioner.system.inputs import read_text
from partitioner.system.paths import get_shipped_path

_ROLE_KEYS = frozendict(
    {
        "realtime": ("housekeeping", "near", "guest_idle", "pmu", "loop", "cache", "idle_latency"),
        "best-effort": ("memory_bandwidth", "vcpus"),
    }
)
_PERIODS = range(10 * US, 10 * SECOND + 1)
_MIN_MEMORY = 2 * MIB
_BUILTIN_MEMORY = 256 * MIB


def read_vm(table: Table) -> VmSpec:
    data, role = table.data, table.data["role"]
    realtime = role == "realtime"
    _check_role(table)
    template = table.get_path("template")
    is_user_guest = bool(table.select_keys("disk", "iso", "template"))
    page = _read_page_size(table) if realtime or "hugepages" in data else None
    loop = _read_loop(table.get_table("loop")) if realtime else None
    agent = data.get("agent", realtime or not is_user_guest)
    shipped_name = "realtime" if realtime else f"{data.get('os', 'linux')}-hmi"
    return VmSpec(
        role=role,
        memory_bytes=_read_memory(table, page or MIB, _MIN_MEMORY if is_user_guest else _BUILTIN_MEMORY, loop),
        base_xml=_read_template(table, template) if template else _read_shipped_template(shipped_name),
        template=str(template) if template else None,
        disk=read_disk(table),
        hardware=read_hardware(table),
        agent=agent,
        cores=data.get("cores", 1 if realtime else "rest"),
        cpus=table.get_cpu_list(),
        hugepage_bytes=page,
        loop=loop,
        tuning=read_vm_tuning(table, agent),
        **table.select_keys("vcpus", "housekeeping", "core_type", "near", "guest_idle", "pmu", "watchdog"),
    )


def _check_role(table: Table) -> None:
    data = table.data
    for role, keys in _ROLE_KEYS.items():
        if role != data["role"]:
            for key in table.select_keys(*keys):
                table.refuse_key(key, f"only a {role} VM has this", f"remove `{key}`, or change `role`")
    if data["role"] == "realtime" and isinstance(data.get("cores"), str):
        table.refuse_key("cores", "loops need a number of whole cores", "write `cores = 1`")
    if data["role"] != "realtime" and "core_type" in data and not isinstance(data.get("cores"), int):
        table.refuse_key(
            "core_type", "a best-effort VM needs a number of cores to choose their type", "add `cores = 2`"
        )
    if data.get("guest_idle", "halt") != "halt" and data.get("housekeeping") == "shared":
        reason = "a vCPU that causes no VM exit when idle would occupy a housekeeping CPU"
        table.refuse_key("guest_idle", reason, 'remove `guest_idle`, or set `housekeeping = "dedicated"`')


def _read_page_size(table: Table) -> int:
    page = table.parse_value("hugepages", parse_size)
    if page not in (None, 2 * MIB, GIB):
        table.refuse_key("hugepages", f"x86 has no huge page of {format_size(page or 0)}", 'write "2MiB" or "1GiB"')
    return GIB if page == GIB else 2 * MIB


def _read_memory(table: Table, page_bytes: int, minimum_bytes: int, loop: Loop | None) -> int:
    """Return `memory` in bytes, rounded up to a multiple of `page_bytes`."""
    size = table.parse_value("memory", parse_size)
    if size is None:
        return 0
    if size < minimum_bytes:
        table.refuse_key(
            "memory", f"no guest boots in {format_size(size)}", f"use {format_size(minimum_bytes)} or more"
        )
    elif loop and loop.working_set_bytes > size // 2:
        table.refuse_key("loop.working_set", "it is more than half of the VM's memory", "shrink it, or raise `memory`")
    return -(-size // page_bytes) * page_bytes


def _read_loop(table: Table) -> Loop:
    period, deadline = table.parse_value("period", parse_time), table.parse_value("deadline", parse_time)
    if period is None:
        period = MS
    elif period not in _PERIODS:
        table.refuse_key("period", f"{format_time(period)} is out of range", "use a period from 10us to 10s")
    if deadline is not None and not 0 < deadline <= period:
        reason = f"{format_time(deadline)} is not within the period of {format_time(period)}"
        table.refuse_key("deadline", reason, "use a deadline above zero and no longer than `period`")
    working_set = table.parse_value("working_set", parse_size) or 0
    return Loop(period, deadline or period, working_set, table.data.get("wake", "sleep"))


def _read_template(table: Table, path: Path) -> str:
    try:
        domain = parse_domain(read_text(path, CODE))
    except Refused as exception:
        table.refuse_key("template", exception.findings[0].message, exception.findings[0].remedy)
    except ValueError as exception:
        table.refuse_key("template", f"{path}: {exception}", "name a file as `virsh dumpxml --inactive` writes it")
    else:
        if domain.find("devices/graphics[@passwd]") is None:
            for label in (*domain.findall("title"), *domain.findall("description")):
                label.text = label.text and normalise_label(label.text)
            return format_domain(domain)
        reason = f"{path} contains a display password, which plans, state and run directories would expose"
        table.refuse_key("template", reason, 'remove `passwd`, add <listen type="socket"/> to the display, and use SSH')
    return ""


@cache
def _read_shipped_template(name: str) -> str:
    return get_shipped_path(f"vm-templates/{name}.xml").read_text()
