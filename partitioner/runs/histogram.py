"""A histogram as it is stored and reported. Reading one needs no numpy."""

from bisect import bisect_left
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, Struct

from partitioner.agent.messages import Count

LARGEST = 2**52 - 1  # 52 days, and exact as a float


class Histogram(Struct, frozen=True):
    """The non-empty buckets in ascending order, each identified by its inclusive upper bound."""

    upper_ns: tuple[Annotated[int, Meta(ge=0, le=LARGEST)], ...] = ()
    counts: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        if len(self.upper_ns) != len(self.counts):
            raise ValueError("a histogram has one count for each bucket")

    @property
    def total(self) -> int:
        return sum(self.counts)

    def get_value_at_rank(self, rank: int) -> int:
        """Return the `rank`th smallest value, counted from 1, rounded up to the upper bound of its bucket."""
        return self.upper_ns[bisect_left(list(accumulate(self.counts)), rank)]
