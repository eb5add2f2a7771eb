"""Converting a guest's CLOCK_MONOTONIC to the host's, with an error bound."""

from collections import deque

from partitioner.agent.messages import Event, Hello, Status
from partitioner.model.units import SECOND

_REQUEST_INTERVAL_NS = SECOND
_DRIFT = 100e-6  # assumed maximum drift between two clocks on one oscillator while either is slewed
_MAX_BOUNDS = 1200


class ClockLink:
    """Tracks bounds on host time minus guest time. A guest's reading is used only within the round-trip bounds."""

    def __init__(self) -> None:
        self._bounds: deque[tuple[int, int, int]] = deque(maxlen=_MAX_BOUNDS)
        self._pending_request_ns: int | None = None
        self._has_hello = False
        self._last_request_ns = -_REQUEST_INTERVAL_NS

    def schedule_request(self, now_ns: int) -> bool:
        """Return whether the caller must send a HelloRequest now. If so, `now_ns` is recorded as its send time."""
        if self._pending_request_ns is not None or now_ns - self._last_request_ns < _REQUEST_INTERVAL_NS:
            return False
        self._pending_request_ns = self._last_request_ns = now_ns
        return True

    def handle_event(self, event: Event, now_ns: int, realtime_ns: int) -> None:
        """Update the bounds from `event`.

        An agent answers a HelloRequest with a Hello and then a Status, so the time in the Status lies within the round
        trip.
        """
        if isinstance(event, Hello):
            self._has_hello = self._pending_request_ns is not None
        if not isinstance(event, Status):
            return
        if self._has_hello and self._pending_request_ns is not None:
            self._bounds.append((event.now_ns, self._pending_request_ns - event.now_ns, now_ns - event.now_ns))
            self._pending_request_ns, self._has_hello = None, False
        if (reading := event.host_time) and (offset_bounds := self._get_offset_bounds(reading.after_ns)):
            host_ns = reading.realtime_ns - realtime_ns + now_ns
            low, high = host_ns - reading.after_ns, host_ns - reading.before_ns
            if offset_bounds[0] <= high and low <= min(high, offset_bounds[1]):
                self._bounds.append((reading.after_ns, low, high))

    def convert_to_host(self, guest_ns: int) -> tuple[int, int] | None:
        """Return the host time of `guest_ns` and its maximum error, or None before the first round trip."""
        offset_bounds = self._get_offset_bounds(guest_ns)
        return offset_bounds and (
            guest_ns + (offset_bounds[0] + offset_bounds[1]) // 2,
            (offset_bounds[1] - offset_bounds[0] + 1) // 2,
        )

    def _get_offset_bounds(self, guest_ns: int) -> tuple[int, int] | None:
        widened = (
            (low - (slack := int(abs(guest_ns - observed_ns) * _DRIFT)), high + slack)
            for observed_ns, low, high in list(self._bounds)
        )
        return min(widened, key=lambda bounds: bounds[1] - bounds[0], default=None)
