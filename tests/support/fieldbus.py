"""The fieldbus status that an agent reports."""

from partitioner.agent.messages import BusCounts, BusExtent, BusPort, BusTally

PORT = BusPort("controller", "field", "xdp", "cycle", "software", False, 128, "zero-copy")


def make_bus_counters(received=100, lost=0, late=0, duplicate=0, answers_lost=0, unsent=0):
    times = BusExtent(40_000, 40_000, 40_000 * received, received)
    sensor = BusCounts(received + lost, received, lost, late, duplicate)
    exchanges = BusCounts(received + answers_lost, received, answers_lost, 0, 0)
    return BusTally(exchanges, times, BusExtent(), unsent, 0, sensor)
