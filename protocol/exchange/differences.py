"""Whether a joiner that has a seed should take only differences from it.

A difference is a small part of a whole block. So while any source may have the same seed, those
that have said that they do not are *spared*. But they may be far quicker, so now and then one is
asked for one whole block. If that wins clearly, nobody is spared any more.
"""

from collections.abc import Collection, Mapping

from pulsecast.protocol import masks
from pulsecast.protocol.context import Context, Neighbour

# How long to look for a source with the same seed: no longer than whole blocks could take.
SEARCH_S, SEARCH_BYTES_S = 3.0, 250e6
TRIAL_S = 5.0  # until the first, and without any difference; later ones come ever more rarely
TRIAL_GROWTH = 4
SAMPLE = 8
CLEAR_WIN = 2  # times as quick as all sources of differences together


class Differences:
    """One snapshot's knowledge of who has its seed."""

    def __init__(self, context: Context, based: Collection[int], model_bytes: int) -> None:
        """`based` are the blocks that the seed has something in the place of."""
        self.context, self._based = context, masks.of(based)
        self.are_expected = bool(based)
        self._unseeded: dict[Neighbour, float] = {}  # with the time of each one's last trial
        self._on_trial: set[Neighbour] = set()
        self._opened_at = self._came_at = self._tried_at = now = context.now
        self._search_until = now + bool(based) * min(SEARCH_S, model_bytes / SEARCH_BYTES_S)
        self._size_bytes = 0
        self.count, self._next_trial_s, self._are_slow = 0, TRIAL_S, False

    @property
    def is_searching(self) -> bool:
        return self.context.now < self._search_until

    @property
    def mean_bytes(self) -> float:
        """Of a difference; or 0 until there have been enough to tell."""
        return self._size_bytes / self.count if self.count >= SAMPLE else 0.0

    def only_from(self, source: Neighbour) -> bool:
        """Whether it should rather refuse than send a whole block."""
        return self.are_expected and source not in self._unseeded

    def spared(self, source: Neighbour) -> int:
        """The blocks that it is not asked for."""
        is_spared = self.are_expected and source in self._unseeded.keys() - self._on_trial
        return self._based if is_spared else 0

    def review(self, lacking: int, held: Mapping[Neighbour, int]) -> None:
        now, lacking = self.context.now, self._based & lacking
        useful = [source for source, blocks in held.items() if blocks & lacking]
        others = [n for n in useful if n in self._unseeded]
        self.are_expected = not self._are_slow and (len(others) < len(useful) or self.is_searching)
        is_due = now > self._opened_at + self._next_trial_s
        is_idle = now > max(self._came_at, self._tried_at) + TRIAL_S
        if others and (is_due or is_idle) and self._pace_s * lacking.bit_count() > TRIAL_S:
            chosen = min(others, key=lambda n: (self._unseeded[n], n.rtt_s))
            self._on_trial.add(chosen)
            self._unseeded[chosen] = self._tried_at = now
            self._next_trial_s *= TRIAL_GROWTH if is_due else 1

    def refused(self, source: Neighbour) -> None:
        self._unseeded.setdefault(source, self._opened_at)

    def arrived(self, source: Neighbour, difference_bytes: int | None, latency_s: float) -> None:
        if difference_bytes is not None:
            self._size_bytes += difference_bytes
            self.count, self._came_at = self.count + 1, self.context.now
        elif source in self._on_trial:
            self._on_trial.remove(source)
            self._are_slow |= CLEAR_WIN * latency_s < self._pace_s

    def left(self, source: Neighbour) -> None:
        self._unseeded.pop(source, None)
        self._on_trial.discard(source)

    @property
    def _pace_s(self) -> float:
        """From one difference to the next."""
        now = self.context.now
        return max((now - self._opened_at) / (self.count + 1), now - self._came_at)
