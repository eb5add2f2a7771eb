"""A monitored partition without VMs: the kernel model, and a fake agent status."""

import socket
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from partitioner.agent.messages import BIN_BOUNDS_NS, AgentStatus, Counters, Extent, LatencyBins
from tests.support.agents import HELLO


def count_bins(values):
    found = Counter(sum(value > bound for bound in BIN_BOUNDS_NS) for value in values)
    return tuple(found[index] for index in range(len(BIN_BOUNDS_NS) + 1))


def make_agent_status(wakeups, missed=0, execution=5000, cache_misses=None):
    """Return the status of an agent with one loop, whose wake-up latencies are `wakeups`."""
    count = len(wakeups)
    extents = Extent(min(wakeups), max(wakeups), sum(wakeups)), Extent(execution, execution, execution * count)
    loop = Counters(count, missed, 0, 0, *extents)
    latency_bins = LatencyBins(
        count_bins(wakeups), count_bins([execution] * count), count * bool(cache_misses), cache_misses or 0
    )
    return AgentStatus(connected=True, hello=HELLO, loops=(loop,), spreads=(latency_bins,))


def parse_metrics(text):
    """Parse `text`, and return a function that maps a metric name and labels to the sample's value, or None."""
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def get_value(name, /, **labels):
        matches = [s.value for s in found if s.name == f"rtpart_{name}" and labels.items() <= s.labels.items()]
        assert len(matches) <= 1
        return matches[0] if matches else None

    return get_value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
