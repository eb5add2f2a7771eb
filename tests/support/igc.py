"""A model of igc's gate lists and receive rules in Linux 6.12. It shares no code with rtpart."""

I225 = {"15f2", "15f3", "15f8", "0d9f", "3100", "3101", "5502"}


def list_schedule_errors(
    masks_and_intervals, base_ns, cycle_ns, *, queues=4, speed_bps=10**9, device="125b", now_ns=10**18
):
    """Return every rule that the gate list violates."""
    errors = []
    if not masks_and_intervals:
        errors.append("no entry")
    if base_ns < 0:
        errors.append("negative base time")
    if device in I225 and base_ns > now_ns:
        errors.append("an i225 cannot start in the future")
    if cycle_ns > 10**9:
        errors.append("cycle over a second")
    if sum(interval for _, interval in masks_and_intervals) != cycle_ns:
        errors.append("the NIC would stretch or cut the last entry")
    previous, opened = 0, 0
    for mask, interval in masks_and_intervals:
        if interval * speed_bps < 60 * 8 * 10**9:
            errors.append("an entry is shorter than the smallest frame")
        if mask >> queues:
            errors.append("no such queue")
        if mask & ~previous & opened:
            errors.append("a queue opens twice")
        previous, opened = mask, opened | mask
    return errors


def count_sent_frames(masks_and_intervals, queue, sizes, speed_bps):
    """Return how many frames of `sizes` leave `queue` in one cycle. Each must end before the gate closes."""
    bits_left = sum(interval for mask, interval in masks_and_intervals if mask >> queue & 1) * speed_bps / 10**9
    for sent, size in enumerate(sizes):
        preamble, checksum, gap = 8, 4, 12
        bits_left -= 8 * (preamble + max(size, 60) + checksum + gap)
        if bits_left < -1e-6:
            return sent
    return len(sizes)


def get_open_gates(masks_and_intervals, base_ns, time_ns):
    """Return the gate mask at `time_ns`."""
    offset_ns = (time_ns - base_ns) % sum(interval for _, interval in masks_and_intervals)
    for mask, interval in masks_and_intervals:
        if offset_ns < interval:
            return mask
        offset_ns -= interval
    raise AssertionError


def parse_rule(arguments):
    """Map each field of an `ethtool -N` rule to its value and its mask, which is None for an exact match."""
    fields = {}
    for name, value in zip(arguments[::2], arguments[1::2], strict=True):
        if name == "m":
            previous = next(reversed(fields))
            fields[previous] = fields[previous][0], value
        else:
            fields[name] = value, None
    return fields


def select_receive_queue(rules, destination, ethertype, priority=None):
    """Return the queue of a frame that RSS does not hash. `priority` is None for an untagged frame.

    The MAC address filters take precedence over the ethertype filters, and those over the VLAN priority filters.
    """
    frame = {"dst": destination, "proto": f"{ethertype:#x}", "vlan": None if priority is None else hex(priority << 13)}
    for field, value in frame.items():
        for rule in map(parse_rule, map(str.split, rules)):
            if field in rule and rule[field][0] == value:
                return int(rule["action"][0])
    return 0
