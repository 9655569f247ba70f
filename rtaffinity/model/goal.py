"""What a critical task must achieve, and the sample counts that follow from its percentile."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property


class Verdict(StrEnum):
    MET = "met"
    UNMET = "unmet"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Goal:
    """With neither a deadline nor a maximum, the goal is the lowest percentile that can be had."""

    deadline_us: float | None = None
    percentile: float = 99.9
    max_us: float | None = None

    @property
    def limit_us(self) -> float | None:
        """Above this a sample is a miss."""
        return self.deadline_us or self.max_us

    @cached_property
    def samples_per_miss(self) -> float:
        """1,000 for p99.9. Rounded, as 100 - 99.9 is not 0.1 in binary."""
        return round(100 / (100 - self.percentile), 4)

    @property
    def fewest_samples(self) -> int:
        """Fewer say nothing of the percentile."""
        return math.ceil(3 * self.samples_per_miss)

    @property
    def ample_samples(self) -> int:
        """The default for the longest window."""
        return 10 * self.fewest_samples

    @property
    def burst_gap(self) -> int:
        """Misses at most this many samples apart are one burst."""
        return max(1, round(self.samples_per_miss / 100))

    def allowance(self, samples: float) -> int:
        """How many of so many samples may lie above the percentile."""
        return int(samples / self.samples_per_miss)
