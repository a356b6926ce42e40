"""When a replay pool gains its images. This module loads without PyTorch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PoolSchedule:
    """When each group of a pool is due. A *round* makes several, between two student steps.

    Attributes:
        capacity: How many of the latest images are kept.
        groups: How many are made for the pool.
        warmup_groups: How many more are made before those, and thrown away.
        head_start: How many of the ``groups`` are due before the first step.
        every: The student's steps after which one more is due.
        groups_per_round: Groups are made this many at a time, and so some before they are due.
        is_sharded: Whether each rank keeps only a part, so that all must sample together.
    """

    capacity: int
    groups: int
    warmup_groups: int
    head_start: int
    every: int = 1
    groups_per_round: int = 1
    is_sharded: bool = False

    def made_before(self, step: int) -> int:
        """How many groups, with those of the warm-up, come before the student's ``step``."""
        due = self.head_start + step // self.every
        rounds = math.ceil(due / self.groups_per_round)
        return self.warmup_groups + min(self.groups, rounds * self.groups_per_round)
