"""Virtual time. Calls due at the same instant run in the order that they were made."""

import heapq
from collections.abc import Callable
from typing import Any


class Clock:
    """The time of one run, and the calls that are due later."""

    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._made = 0

    def at(self, when: float, function: Callable[[Any], None], argument: Any = None) -> None:
        self._made += 1
        heapq.heappush(self._calls, (when, self._made, function, argument))

    def run_until(self, end: float) -> None:
        calls, pop = self._calls, heapq.heappop
        while calls and calls[0][0] <= end:
            self.now, _, function, argument = pop(calls)
            function(argument)
        self.now = end
