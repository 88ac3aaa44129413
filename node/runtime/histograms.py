"""Counts of durations, for the metrics. Each is a value, so any thread may read one."""

from typing import NamedTuple

BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, float("inf"))


class Histogram(NamedTuple):
    counts: tuple[int, ...] = (0,) * len(BOUNDS_S)  # of those up to each bound
    sum_s: float = 0.0

    def plus(self, seconds: float) -> "Histogram":
        pairs = zip(self.counts, BOUNDS_S, strict=True)
        return Histogram(tuple(n + (seconds <= bound) for n, bound in pairs), self.sum_s + seconds)
