from partitioner.agent.messages import HostTime, Status
from partitioner.measure.causes.clock import ClockLink
from partitioner.model.units import MS, SECOND, US
from tests.support.agents import HELLO

AHEAD, EPOCH = 500 * SECOND, 1_800_000_000 * SECOND


def deliver_event(link, event, guest_ns):
    link.handle_event(event, guest_ns + AHEAD, guest_ns + AHEAD + EPOCH)


def make_clock_link():
    link = ClockLink()
    assert link.schedule_request(SECOND + AHEAD)
    # This status was sent before the request, so it bounds nothing.
    deliver_event(link, Status(SECOND - 50 * MS, ()), SECOND + 10 * US)
    assert link.convert_to_host(SECOND) is None
    deliver_event(link, HELLO, SECOND + 2 * MS)
    deliver_event(link, Status(SECOND + 300 * US, ()), SECOND + 2 * MS)
    return link


def test_round_trip_bounds_host_time_and_error_grows_with_age():
    link = make_clock_link()
    host_ns, error = link.convert_to_host(SECOND)
    assert abs(host_ns - SECOND - AHEAD) <= error <= MS + US
    assert link.convert_to_host(11 * SECOND)[1] > error + 900 * US


def test_ptp_kvm_narrows_error_unless_it_contradicts_round_trip():
    link, now = make_clock_link(), SECOND + 100 * MS
    deliver_event(link, Status(now, (), host_time=HostTime(now, now + US, now + AHEAD + EPOCH + 37 * SECOND)), now + MS)
    assert link.convert_to_host(now)[1] > 900 * US
    deliver_event(link, Status(now, (), host_time=HostTime(now, now + 2 * US, now + US + AHEAD + EPOCH)), now + MS)
    assert link.convert_to_host(now) == (now + AHEAD, US)
