"""A snapshot on a terminal."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from partitioner.agent.messages import BIN_BOUNDS_NS
from partitioner.model.failures import describe_exception
from partitioner.model.units import SECOND, format_time
from partitioner.monitor.sampler import Sampler, Snapshot, VmSample, describe_audit

_MAX_FINDINGS = 8
_COLUMNS = ("cycles", "missed", "wake-up p50", "p99", "max", "execution p99", "max")


def draw_snapshot(snapshot: Snapshot) -> RenderableType:
    title = f"{snapshot.name}: generation {snapshot.generation}" if snapshot.generation else "no plan is applied"
    if snapshot.staged:
        title += f"; generation {snapshot.staged} awaits a reboot"
    clocks = (
        Text(f"clock {name}: {c.describe()}", "" if c.locked else "bold red") for name, c in snapshot.clocks.items()
    )
    failures = (Text(finding.message, "bold red") for finding in snapshot.findings)
    return Group(Text(title, "bold"), *_draw_vms(snapshot), Text(), *clocks, *failures, *_draw_audit(snapshot))


def draw_current_snapshot(sampler: Sampler) -> RenderableType:
    """Draw a new snapshot, or the reason why none can be taken."""
    try:
        return draw_snapshot(sampler.take_snapshot())
    except Exception as exception:
        return Text(f"cannot read the partition: {describe_exception(exception)}", "bold red")


def format_upper_bound(bins: Sequence[int], one_in: int) -> str:
    """Format the bound of the bin that only one cycle in `one_in` exceeds, or `-` with fewer cycles."""
    total = sum(bins)
    if total < one_in:
        return "-"
    index = next(index for index, count in enumerate(accumulate(bins)) if count >= total - total // one_in)
    if index == len(BIN_BOUNDS_NS):
        return f"> {format_time(BIN_BOUNDS_NS[-1])}"
    return f"<= {format_time(BIN_BOUNDS_NS[index])}"


def _draw_vms(snapshot: Snapshot) -> Iterator[RenderableType]:
    table = Table("loop", box=None, pad_edge=False)
    for column in _COLUMNS:
        table.add_column(column, justify="right", overflow="fold")
    for name, vm in snapshot.vms.items():
        state, colour = _describe_state(vm)
        yield Text.assemble(f"  {name} ({vm.role}): ", (state, colour))
        if vm.agent:
            for index, (loop, bins) in enumerate(zip(vm.agent.loops, vm.agent.spreads, strict=False)):
                table.add_row(
                    Text(f"{name}/{index}"),
                    f"{loop.cycles:,}",
                    Text(f"{loop.missed:,}", "bold red" if loop.missed else "green"),
                    format_upper_bound(bins.wakeup, 2),
                    format_upper_bound(bins.wakeup, 100),
                    format_time(loop.wakeup_ns.max) if loop.cycles else "-",
                    format_upper_bound(bins.execution, 100),
                    format_time(loop.execution_ns.max) if loop.cycles else "-",
                )
    if table.rows:
        yield from (Text(), table)
        qualifier = (
            "" if snapshot.representative else "; not representative, because this host is not a physical machine"
        )
        yield Text(f"since each agent started{qualifier}", "dim" if snapshot.representative else "yellow")


def _describe_state(vm: VmSample) -> tuple[str, str]:
    if not vm.running:
        return "off", "yellow"
    if not vm.measured:
        return "running" + (", latency not measured" if vm.role == "realtime" else ""), "green"
    if not vm.agent or not vm.agent.loops:
        return "running, no data", "bold red"
    state = "running" + (", in a run of `measure`" if vm.agent.measuring else "")
    if counted := sum(bins.counted for bins in vm.agent.spreads):
        state += f", {sum(bins.cache_misses for bins in vm.agent.spreads) / counted:,.1f} cache misses a cycle"
    return state, "green"


def _draw_audit(snapshot: Snapshot) -> Iterator[RenderableType]:
    if not snapshot.audit:
        yield Text("the first audit is under way")
        return
    age = format_time(round(snapshot.audit_age_s or 0) * SECOND) if (snapshot.audit_age_s or 0) >= 1 else "a moment"
    yield Text.assemble((describe_audit(snapshot.audit), "green" if snapshot.audit.ok else "bold red"), f" ({age} ago)")
    if keys := [setting.key for setting in snapshot.audit.settings if setting.state == "not-enforced"]:
        yield Text(f"not enforced: {', '.join(keys)}", "yellow")
    findings = sorted(snapshot.audit.findings, key=lambda finding: finding.severity != "error")
    for finding in findings[:_MAX_FINDINGS]:
        yield Text(f"  {finding.severity}  {finding.code}  {finding.message.splitlines()[0]}")
    if len(findings) > _MAX_FINDINGS:
        yield Text(f"  and {len(findings) - _MAX_FINDINGS} more: rtpart audit")
