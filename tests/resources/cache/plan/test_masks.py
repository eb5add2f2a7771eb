from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from partitioner.machine.facts import Allocation
from partitioner.resources.cache.plan.masks import Split, allocate_ways


@given(st.data(), st.integers(2, 20), st.lists(st.integers(1, 6), min_size=1, max_size=6))
def test_masks_are_contiguous_disjoint_and_off_shareable_and_claimed_ways(data, bits, lengths):
    shareable, claimed = (data.draw(st.sampled_from([0, 1, 3 << bits - 2, 1 << bits // 2])) for _ in range(2))
    way_counts = {f"vm{n}": length for n, length in enumerate(lengths)}
    split = allocate_ways(Allocation(bits, 1, shareable), way_counts, claimed, claimed)
    if split is None:
        assert shareable or claimed or sum(lengths) >= bits
        return
    masks = [*split.masks.values(), split.default]
    assert all(0 < mask < 1 << bits and "0" not in f"{mask:b}".strip("0") for mask in masks)
    assert not any(a & b for a, b in combinations([*masks, claimed], 2))
    assert {name: mask.bit_count() for name, mask in split.masks.items()} == way_counts
    assert not any(mask & shareable for mask in split.masks.values())


def test_allocation_skips_shareable_lowest_way():
    assert allocate_ways(Allocation(20, 1, 0xC0001), {"plc": 10}) == Split({"plc": 0x7FE}, 0xFF800)


def test_allocation_fails_if_default_class_is_below_minimum():
    assert allocate_ways(Allocation(8, 2), {"plc": 7}) is None
