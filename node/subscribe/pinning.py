"""Telling the user when the step that a worker is pinned to cannot be had."""

import asyncio

from pulsecast.node.runtime.service import Service
from pulsecast.protocol.anchors import listed

LOOK_S = 0.25
PATIENCE_S = 3.0  # for more neighbours to say what they have


class PinWatch:
    """Use it on the node's loop. Any thread may read `problem`."""

    def __init__(self, service: Service) -> None:
        self.problem: str | None = None
        self._service = service

    async def run(self) -> None:
        """Returns once the node has its step."""
        service, pin, missed_s = self._service, self._service.options.pin, 0.0
        while pin is not None:
            await asyncio.sleep(LOOK_S)
            core, reporter = service.core, service.reporter
            if core is None or core.history.newest is None or core.follower.working:
                continue
            mirror = service.mirror  # a source that is only failing may yet have the step
            is_known = any(neighbour.head[0] for neighbour in core.context.neighbours.values())
            has_asked_all = bool(mirror.entries and not mirror.error) if mirror else is_known
            steps = core.follower.steps()
            missed_s = missed_s + LOOK_S if has_asked_all and pin not in steps else 0.0
            if missed_s > PATIENCE_S:
                is_to_come = all(v.manifest.step < pin for v in core.history.versions.values())
                verdict = "has not been published yet" if is_to_come else "is gone, or never was"
                self.problem = f"step {pin} {verdict}; these steps are there: {listed(steps)}"
                if not (is_to_come or (reporter.last_error or "").startswith(f"step {pin} ")):
                    reporter.error(self.problem)
                reporter.last_error = reporter.last_error if is_to_come else self.problem
            elif self.problem and not missed_s:
                reporter.last_error = (
                    None if reporter.last_error == self.problem else reporter.last_error
                )
                self.problem = None
            if core.history.applied and core.history.applied.manifest.step == pin:
                return
