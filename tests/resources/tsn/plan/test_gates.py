"""The compiler, against a checker that reads only the `tc` command that comes out."""

import re

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from partitioner.model.finding import Refused
from partitioner.model.tsn import Gate, Shaper, Window
from partitioner.model.units import MS, US
from partitioner.resources.tsn.plan.gates import compile_schedule
from partitioner.resources.tsn.plan.qdiscs import build_qdisc_tree, format_tc_arguments
from partitioner.spec.types import NicSpec, StreamSpec
from tests.support import igc
from tests.support.ports import FOUR_QUEUE_PASSTHROUGH, get_port_errors, make_shaped_stream, make_stream, plan_port
from tests.support.specs import get_codes

PORT = plan_port().nics["field"]
SPEEDS = st.sampled_from([10**7, 10**8, 10**9, 25 * 10**8])
PERIODS = st.sampled_from([31250, 62500, 125 * US, 200 * US, 250 * US, 500 * US, MS, 10 * MS, 2000 * MS])
VMS, SIZES = st.sampled_from("abc"), st.integers(1, 1518)
STREAMS = st.one_of(
    *[
        st.builds(
            StreamSpec,
            vm=VMS,
            period_ns=PERIODS,
            frame_bytes=SIZES,
            frames=st.integers(1, 6),
            priority=st.integers(0, 7),
            launch_time=st.booleans(),
        )
    ]
    * 3,
    st.builds(StreamSpec, vm=VMS, bandwidth_bps=st.integers(1, 3 * 10**8), frame_bytes=SIZES),
)


def parse_taprio_command(schedule, offload):
    """Return the entries, base time and cycle time of the `tc` command for `schedule`."""
    port = replace(PORT, schedule=schedule, offload=offload)
    command = format_tc_arguments(build_qdisc_tree(port)[0])
    entries = [(int(mask, 16), int(interval)) for mask, interval in re.findall(r"sched-entry S (\w+) (\d+)", command)]
    return entries, *map(int, re.search(r"base-time (\d+) cycle-time (\d+)", command).groups())


def plan_schedule(**keys):
    return plan_port(**keys).nics["field"].schedule


def make_gates(*entries):
    return [{"open": list(queues), "duration": f"{duration}us"} for queues, duration in entries]


@settings(max_examples=250)
@given(st.lists(STREAMS, min_size=1, max_size=4), SPEEDS, st.integers(0, 3 * 10**18), st.booleans(), st.booleans())
def test_compiled_schedule_is_valid_for_igc_and_fits_every_frame(streams, speed, offset, offload, has_steering):
    streams.append(StreamSpec(vm="a", period_ns=10 * MS, frame_bytes=64))
    nic_spec = NicSpec(device="x", speed_bps=speed, streams=tuple(streams), offset_ns=offset)
    try:
        result = compile_schedule("nic.x", nic_spec, 4, offload, has_steering)
    except Refused as refusal:
        event("refused")
        assert get_codes(refusal) == ["schedule-infeasible"]
        assert refusal.findings[0].remedy
        return
    entries, base, cycle = parse_taprio_command(result, offload)
    assert igc.list_schedule_errors(entries, base, cycle, speed_bps=speed, device="15f2") == []
    first_window = next(window for window in result.windows.values() if (base + window.start_ns - offset) % cycle == 0)
    assert first_window in [stream.window for stream in result.streams if stream.period_ns]
    for queue in (result.ptp_queue, result.best_effort_queue):
        assert igc.count_sent_frames(entries, queue, [1518], speed) == 1
    for stream in result.streams:
        queue_streams = [other for other in result.streams if other.queue == stream.queue]
        assert {other.vm for other in queue_streams} == {stream.vm}
        assert stream.queue not in (result.ptp_queue, result.best_effort_queue)
        sizes = (
            [other.frame_bytes for other in queue_streams for _ in range(other.frames)] if stream.period_ns else [1518]
        )
        assert igc.count_sent_frames(entries, stream.queue, sizes, speed) == len(sizes)
        if stream.period_ns:
            assert stream.period_ns % cycle == 0
            ends = (stream.window.start_ns, stream.window.end_ns - 1)
            assert {igc.get_open_gates(entries, base, base + time) for time in ends} == {1 << stream.queue}
    assert [shaper.queue for shaper in result.shapers] in ([], [0], [0, 1])


@given(
    st.lists(st.tuples(SIZES, st.integers(1, 12)), min_size=1, max_size=3), PERIODS.filter(lambda n: n < 10**9), SPEEDS
)
def test_streams_are_refused_only_if_frames_do_not_fit(bursts, period, speed):
    streams = (StreamSpec(vm=f"v{n}", period_ns=period, frame_bytes=b, frames=c) for n, (b, c) in enumerate(bursts))
    # Each frame with a tag, and a nanosecond of rounding.
    sizes = [1518, *(min(max(size, 60) + 4, 1518) for size, count in bursts for _ in range(count))]
    try:
        compile_schedule("nic.x", NicSpec(device="x", speed_bps=speed, streams=tuple(streams)), 4, True)
    except Refused:
        assert igc.count_sent_frames([(1, period - len(sizes))], 0, sizes, speed) < len(sizes)


@settings(max_examples=250)
@given(
    st.lists(st.tuples(st.integers(0, 15), st.sampled_from([100, 15 * US, 40 * US, 40 * US])), min_size=1, max_size=5)
)
def test_user_gates_are_accepted_if_and_only_if_a_rotation_is_valid(listed):
    cycle = sum(interval for _, interval in listed)
    user_gates = tuple(
        Gate(tuple(queue for queue in range(4) if mask >> queue & 1), interval) for mask, interval in listed
    )
    rotations = (listed[first:] + listed[:first] for first in range(len(listed)))
    is_feasible = any(
        not igc.list_schedule_errors(rotation, 0, cycle) and igc.count_sent_frames(rotation, 3, [1518], 10**9)
        for rotation in rotations
    )
    try:
        result = compile_schedule("nic.x", NicSpec(device="x", speed_bps=10**9, gates=user_gates), 4, True)
    except Refused:
        assert not is_feasible
        return
    entries, base, cycle = parse_taprio_command(result, True)
    assert igc.list_schedule_errors(entries, base, cycle) == []
    assert all(
        igc.get_open_gates(entries, base, time) == igc.get_open_gates(listed, 0, time) for time in range(0, cycle, 2500)
    )


def test_igc_model_detects_every_rule_violation():
    assert igc.list_schedule_errors([(1, 1000), (2, 1000), (1, 1000)], 0, 3000) == ["a queue opens twice"]
    assert igc.list_schedule_errors([(1, 479), (16, 480)], -1, 959) == [
        "negative base time",
        "an entry is shorter than the smallest frame",
        "no such queue",
    ]
    assert igc.list_schedule_errors([(1, 1000)], 2 * 10**18, 1000, device="15f2") == [
        "an i225 cannot start in the future"
    ]
    assert [igc.count_sent_frames([(1, time)], 0, [1518], 10**9) for time in (12335, 12336)] == [0, 1]


def test_default_window_is_installable_without_link():
    result = plan_schedule()
    assert result.gates == (Gate((1,), 48 * US), Gate((0, 2, 3), 202 * US))
    assert (result.ptp_queue, result.ptp_priority, result.ptp_wait_ns) == (2, 10, 48 * US)


def test_software_schedule_has_wider_windows_and_guard_band():
    assert plan_schedule(offload=False, streams=[make_stream(period="10ms")]).gates == (
        Gate((1,), 2500 * US),
        Gate((0, 2, 3), 7000 * US),
        Gate((), 500 * US),
    )


def test_cycle_divides_every_period_and_higher_priority_is_first():
    result = plan_schedule(streams=[make_stream(period="750us"), make_stream(vm="hmi", period="500us", priority=6)])
    assert (result.cycle_ns, [stream.queue for stream in result.streams]) == (250 * US, [2, 1])


def test_shaper_matches_tc_cbs_example():
    # 20 Mb/s of full frames on a gigabit link, as in tc-cbs(8), with the wire's 42 bytes around each 1500.
    assert plan_schedule(streams=[make_shaped_stream()]).shapers == (Shaper(0, 20000, -980000, 31, -1512),)


def test_idle_slope_compensates_for_closed_gate():
    assert plan_schedule(streams=[make_shaped_stream(), make_stream(window="125us")]).shapers[0].idleslope == 40000


def test_wrapping_gate_list_is_rotated_and_base_time_shifted():
    result = plan_schedule(gates=make_gates(([2, 3], 100), ([0], 50), ([2, 3], 100)))
    assert (result.base_ns, result.windows[0], result.windows[3]) == (
        100 * US,
        Window(0, 50 * US),
        Window(50 * US, 250 * US),
    )


def test_window_shorter_than_full_frame_is_a_warning():
    assert "window-tight" in get_codes(plan_port(streams=[make_stream(period="20us")]))


def test_window_shared_with_best_effort_is_a_warning():
    assert "window-shared" in get_codes(plan_port(gates=make_gates(([0, 3], 50), ([2, 3], 200))))


def test_ptp_shares_best_effort_queue_with_three_stream_queues():
    result = plan_port(streams=[make_stream(), make_shaped_stream(), make_stream(vm="hmi", priority=4)], ptp={})
    assert (result.nics["field"].schedule.ptp_queue, "ptp-queue-shared" in get_codes(result)) == (3, True)


@pytest.mark.parametrize(
    ("keys", "expected_reason"),
    [
        (
            {"speed": "100Mb/s", "streams": [make_stream(frame="1518B", frames=2)]},
            "246.72 us (queue 1 of plc) + 123.36 us",
        ),
        ({"cycle": "500us"}, "cannot meet its window"),
        ({"streams": [make_stream(period="2s")]}, "limit of 1 s"),
        ({"streams": [make_stream(window="1us")]}, "is open for 1 us"),
        (
            {"streams": [make_stream(), make_shaped_stream(), make_stream(vm="hmi"), make_shaped_stream(vm="hmi")]},
            "need 4 queues",
        ),
        ({"streams": [make_shaped_stream(bandwidth="800Mb/s")]}, "over 75%"),
        ({"streams": [make_shaped_stream(queue=1)]}, "only together with queue 0"),
        ({"streams": [make_stream(queue=0), make_stream(vm="hmi", queue=0)]}, "queue 0 is not free"),
        ({"streams": [make_stream(launch_time=True)]}, "virtio carries no launch time"),
        ({"streams": [make_shaped_stream()], "cycle": "1ms"}, "no gates"),
        ({"gates": make_gates(([0], 50), ([3], 75), ([0], 50), ([3], 75))}, "opens more than once"),
        ({"gates": make_gates(([1], 50), ([2, 3], 200))}, "queue 0 (plc) never opens"),
        ({"gates": make_gates(([0], 50), ([4], 200))}, "has 4 queues"),
        ({"gates": make_gates(([0], 50), ([3], 100)), "cycle": "250us"}, "last 150000 ns"),
    ],
)
def test_infeasible_schedule_is_refused_with_reason(keys, expected_reason):
    assert expected_reason in get_port_errors(**keys)["schedule-infeasible"].message


@pytest.mark.parametrize(
    "keys",
    [
        {"gates": make_gates(([0], 250))},
        {"gates": make_gates(([0], 50), ([2], 1), ([3], 199))},
        {"streams": [make_stream(queue=3, launch_time=True)], **FOUR_QUEUE_PASSTHROUGH},
    ],
)
def test_ptp_behind_a_closed_gate_or_in_a_launch_time_queue_is_refused(keys):
    assert "ptp-traffic-blocked" in get_port_errors(**keys)
