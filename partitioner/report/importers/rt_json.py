"""The JSON that cyclictest and oslat write with --json. rtpart also exports cyclictest's format."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from partitioner.agent.messages import Count
from partitioner.model.units import US
from partitioner.report.importers import oslat
from partitioner.report.importers.cyclictest import parse_interval_ns
from partitioner.report.importers.result import Column, Result, Source, make_column


class Thread(Struct, frozen=True, kw_only=True, omit_defaults=True):
    histogram: dict[str, Count]
    cycles: Count | None = None
    """oslat omits this key."""
    min: int | float
    max: int | float
    avg: float
    cpu: int
    node: int | None = None
    lost_samples: Count = 0
    """An extension of rtpart's export."""


class Sysinfo(Struct, frozen=True, kw_only=True):
    sysname: str = ""
    nodename: str = ""
    release: str = ""
    version: str = ""
    machine: str = ""
    realtime: int | None = None


class Origin(Struct, frozen=True):
    """An extension of rtpart's export: the facts for which cyclictest has no key."""

    written_by: str
    representative: bool | None
    conditions: dict[str, str]
    missed: tuple[Count | None, ...] = ()
    skipped: tuple[Count | None, ...] = ()
    """`missed` and `skipped` have one item for each thread."""


class Document(Struct, frozen=True, kw_only=True, rename={"command": "cmdline:", "version": "rt_test_version:"}):
    file_version: int
    command: str = ""
    version: str = ""
    start_time: str = ""
    end_time: str = ""
    return_code: int = 0
    sysinfo: Sysinfo = Sysinfo()
    num_threads: Count
    resolution_in_ns: Annotated[int, Meta(ge=0, le=1)] | None = None
    """A flag that oslat omits."""
    rtpart: Origin | None = None
    thread: dict[str, Thread]


def parse_document(data: dict[str, Any]) -> Result | None:
    if "file_version" not in data:
        return None
    document = msgspec.convert(data, Document)
    if document.file_version != 1:
        raise ValueError(f"it has file_version {document.file_version}, and rtpart reads version 1")
    if document.num_threads != len(document.thread):
        raise ValueError(f"it states {document.num_threads} threads but contains {len(document.thread)}")
    is_oslat = document.resolution_in_ns is None
    # A tool that sorts keys puts thread 10 before thread 2.
    threads_by_name = dict(sorted(document.thread.items(), key=lambda pair: int(pair[0])))
    if is_oslat:
        buckets = [
            {float(key): count for key, count in thread.histogram.items()} for thread in threads_by_name.values()
        ]
        resolution = oslat.compute_resolution_ns([label for rows in buckets for label in rows])
        threads = zip(threads_by_name.values(), buckets, strict=True)
        columns = [
            oslat.make_cpu_column(thread.cpu, rows, (thread.min, thread.avg, thread.max)) for thread, rows in threads
        ]
    else:
        resolution = 1 if document.resolution_in_ns else US
        columns = [_make_thread_column(name, thread, resolution) for name, thread in threads_by_name.items()]
    conditions = {
        "host name": document.sysinfo.nodename,
        "kernel build": document.sysinfo.version,
        "architecture": document.sysinfo.machine,
    }
    if origin := document.rtpart:
        conditions |= origin.conditions
        for index, (missed, skipped) in enumerate(zip(origin.missed, origin.skipped, strict=True)):
            if index < len(columns):
                columns[index] = replace(columns[index], missed=missed, skipped=skipped)
    source = Source(
        tool="oslat" if is_oslat else "cyclictest",
        layout="json",
        measures=oslat.MEASURES if is_oslat else "wake-up latency",
        resolution_ns=resolution,
        version=document.version or None,
        command=document.command or None,
        kernel=document.sysinfo.release or None,
        preempt_rt=None if document.sysinfo.realtime is None else bool(document.sysinfo.realtime),
        period_ns=None if is_oslat else parse_interval_ns(document.command),
        representative=document.rtpart.representative if document.rtpart else None,
        conditions={name: value for name, value in conditions.items() if value},
    )
    return Result(source, tuple(columns), failure=_describe_failure(document))


def _describe_failure(document: Document) -> str | None:
    conditions = document.rtpart.conditions if document.rtpart else {}
    if (state := conditions.get("state", "complete")) != "complete":
        return f"it is the export of a run that is {state}"
    if "FAILED" in (audit := conditions.get("audit", "")):
        return f"it is the export of a run whose audit did not pass: {audit}"
    return f"its return_code is {document.return_code}" if document.return_code else None


def _make_thread_column(name: str, thread: Thread, scale: int) -> Column:
    if thread.cycles is None:
        raise ValueError(f"thread {name} has no `cycles`")
    buckets = [(int(key), count) for key, count in thread.histogram.items() if count]
    overflows, lost = None, 0
    if buckets:
        # The file does not count overflows: they are the cycles that no bucket contains, if the maximum is beyond all.
        uncounted = max(thread.cycles - sum(count for _, count in buckets), 0)
        overflows = max(uncounted - thread.lost_samples, 0) if thread.max > max(buckets)[0] else 0
        lost = uncounted - overflows
    stated = thread.min, thread.avg, thread.max
    return make_column(f"thread {name}", scale, thread.cycles, stated, buckets, overflows, lost)
