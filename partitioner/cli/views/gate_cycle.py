"""A diagram of a port's cycle: when each gate is open, and each loop's release and deadline."""

from collections.abc import Iterator

import click

from partitioner.model.plan import Plan
from partitioner.model.tsn import PortPlan, Schedule
from partitioner.model.units import format_rate, format_time

_COLUMN_COUNT = 50
_OPEN, _CLOSED, _BUSY = "#", ".", "="
_LEGEND = f"{_OPEN} gate open   R loop released   D its deadline"


def print_cycles(plan: Plan) -> None:
    for name, port in plan.nics.items():
        click.secho(f"\n{_format_title(name, port)}", bold=True)
        rows = [*_build_queue_rows(port.schedule), *_build_loop_rows(plan, name, port.schedule)]
        width = max(len(label) for label, _, _ in rows)
        if cycle_ns := port.schedule.cycle_ns:
            click.echo(f"  {'':{width}}  0{format_time(cycle_ns):>{_COLUMN_COUNT - 1}}")
        for label, bar, remark in rows:
            click.echo("  ".join(filter(None, [f"  {label:{width}}", bar, remark])).rstrip())
        if cycle_ns:
            click.secho(f"  {_LEGEND}", dim=True)


def _format_title(name: str, port: PortPlan) -> str:
    parts = [f"passed through to {port.vm}" if port.vm else "shared", format_rate(port.schedule.speed_bps)]
    if port.schedule.gates or port.schedule.shapers:
        parts.append("offloaded" if port.offload else "in software")
    if port.schedule.base_ns:
        parts.append(f"cycles start {format_time(port.schedule.base_ns)} after each multiple of the cycle time")
    return f"nic.{name} on {port.device}: {', '.join(parts)}"


def _build_queue_rows(schedule: Schedule) -> Iterator[tuple[str, str, str]]:
    for queue in range(schedule.queues):
        streams = [stream for stream in schedule.streams if stream.queue == queue]
        receivers = [stream.vm for stream in schedule.received_streams if stream.queue == queue]
        if receivers and not streams:
            yield f"queue {queue} {receivers[0]}", "", "receives only"
        users = [stream.vm for stream in streams[:1]]
        users += (
            user
            for user, user_queue in (("PTP", schedule.ptp_queue), ("best effort", schedule.best_effort_queue))
            if user_queue == queue
        )
        if not users:
            continue
        bar, remarks = "", []
        if schedule.cycle_ns:
            window = schedule.windows[queue]
            start_column = _compute_column(window.start_ns, schedule.cycle_ns)
            end_column = max(start_column + 1, window.end_ns * _COLUMN_COUNT // schedule.cycle_ns)
            bar = (_CLOSED * start_column + _OPEN * (end_column - start_column)).ljust(_COLUMN_COUNT, _CLOSED)
            remarks.append(f"{format_time(window.start_ns)} to {format_time(window.end_ns)}")
        if rate := sum(stream.bandwidth_bps or 0 for stream in streams):
            remarks.append(f"shaped to {format_rate(rate)}")
        if any(stream.launch_time for stream in streams):
            remarks.append("launch times")
        yield f"queue {queue} {', '.join(users)}", bar, ", ".join(remarks)


def _build_loop_rows(plan: Plan, nic: str, schedule: Schedule) -> Iterator[tuple[str, str, str]]:
    cycle_ns = schedule.cycle_ns
    for name in sorted({stream.vm for stream in schedule.streams if stream.period_ns}):
        vm = plan.vms[name]
        if not cycle_ns or not vm.loop:
            continue
        period_ns, deadline_ns = vm.loop.period_ns, vm.loop.deadline_ns
        if not vm.time or vm.time.nic != nic or vm.time.phase_ns is None:
            yield f"loop of {name}", "", f"released at any point of the cycle, due {format_time(deadline_ns)} later"
            continue
        first_release_ns = (vm.time.phase_ns - schedule.base_ns) % min(period_ns, cycle_ns)
        # Releases beyond the number of columns add nothing to the diagram.
        releases = range(first_release_ns, cycle_ns, period_ns)[:_COLUMN_COUNT]
        cells = [
            _BUSY
            if (column * cycle_ns // _COLUMN_COUNT - first_release_ns) % min(period_ns, cycle_ns) < deadline_ns
            else " "
            for column in range(_COLUMN_COUNT)
        ]
        for release_ns in releases:
            cells[_compute_column((release_ns + deadline_ns - 1) % cycle_ns, cycle_ns)] = "D"
        for release_ns in releases:
            cells[_compute_column(release_ns, cycle_ns)] = "R"
        remark = f"released at {format_time(first_release_ns)}, due {format_time(deadline_ns)} later"
        yield f"loop of {name}", "".join(cells), remark


def _compute_column(time_ns: int, cycle_ns: int) -> int:
    return time_ns * _COLUMN_COUNT // cycle_ns
