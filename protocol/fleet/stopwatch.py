"""How long a worker takes over each version, by its own clock alone."""

from dataclasses import dataclass

from pulsecast.protocol.events import Serving
from pulsecast.protocol.wire.messages import MAX_TIMINGS, Timing
from pulsecast.protocol.wire.records import Order

REPEAT_S = 10.0  # that a finished version stays in reports, since some are lost


@dataclass(slots=True)
class _Marks:
    """When a version, or a later one that took its place, got through each stage."""

    downloaded_at: float
    applied_at: float | None = None
    served_at: float | None = None
    waiting_s: float | None = None
    pause_s: float | None = None
    verification_s: float | None = None


class Stopwatch:
    """The part of the core that times the last few versions."""

    def __init__(self) -> None:
        self._marks: dict[Order, _Marks] = {}
        self._latest: Order = (0, 0)

    def downloaded(self, order: Order, now: float) -> None:
        if order > self._latest:
            self._latest, self._marks[order] = order, _Marks(now)
            if len(self._marks) > MAX_TIMINGS:
                del self._marks[next(iter(self._marks))]

    def applied(self, order: Order, now: float) -> None:
        for earlier, marks in self._marks.items():
            if earlier <= order and marks.applied_at is None:
                marks.applied_at = now

    def served(self, event: Serving, now: float) -> None:
        for order, marks in self._marks.items():
            if event.version is None or order > event.version.order or marks.applied_at is None:
                continue
            is_new = marks.served_at is None
            if is_new:
                marks.served_at, marks.pause_s = now, event.spent.pause_s
                marks.waiting_s = now - marks.applied_at - sum(event.spent)
            is_first_check = order == event.version.order and marks.verification_s is None
            if event.spent.verification_s and (is_new or is_first_check):
                marks.verification_s = event.spent.verification_s

    def timings(self, now: float) -> tuple[Timing, ...]:
        return tuple(
            Timing(
                order,
                microseconds(now - marks.downloaded_at),
                *(
                    None if seconds is None else microseconds(seconds)
                    for seconds in (
                        None
                        if marks.applied_at is None
                        else marks.applied_at - marks.downloaded_at,
                        marks.waiting_s,
                        marks.pause_s,
                        marks.verification_s,
                    )
                ),
            )
            for order, marks in self._marks.items()
            if marks.served_at is None or now - marks.served_at < REPEAT_S
        )


def microseconds(seconds: float) -> int:
    return min(max(round(seconds * 1e6), 0), 1 << 62)
