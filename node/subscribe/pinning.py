"""Telling the user when the version that a worker is pinned to cannot be had."""

import asyncio
from functools import partial

from pulsecast.node.runtime.service import Service
from pulsecast.protocol.core import Core
from pulsecast.protocol.versions.anchors import listed

LOOK_S = 0.25
PATIENCE_S = 3.0  # for more neighbours to say what they have


class PinWatch:
    """Use it on the node's loop. Any thread may read `problem`."""

    def __init__(self, service: Service) -> None:
        self.problem: str | None = None
        self._service, self._told = service, ""

    async def run(self) -> None:
        """Returns once the node has its version, unless its pin moves."""
        service, moves, missed_s = self._service, self._service.options.is_in_turn, 0.0
        while service.settings.is_pinned or moves:
            await asyncio.sleep(LOOK_S)
            core, settings = service.core, service.settings
            if not settings.is_pinned:
                continue
            if core is None or core.history.newest is None or core.follower.working:
                continue
            if core.history.applied and settings.wants(core.history.applied.manifest):
                self.problem, missed_s = None, 0.0
                if moves:
                    continue
                return
            missed_s = missed_s + LOOK_S if self._is_missing(core) else 0.0
            if missed_s > PATIENCE_S:
                self._complain(core)
            elif not missed_s:
                self.problem, self._told = None, ""

    def _is_missing(self, core: Core) -> bool:
        mirror = self._service.mirror  # a source that is only failing may yet have it
        is_known = core.history.has_heard_from(core.context.neighbours.values())
        has_asked_all = bool(mirror.entries and not mirror.error) if mirror else is_known
        pin, target = core.context.settings.pin, core.history.target
        step = target.manifest.step if target else pin
        is_there = core.mirroring.target is not None or step in core.follower.steps()
        return has_asked_all and self._service.is_informed and not is_there

    def _complain(self, core: Core) -> None:
        settings, reporter = core.context.settings, self._service.reporter
        steps = (version.manifest.step for version in core.history.versions.values())
        is_to_come = settings.pin is not None and max(steps) < settings.pin
        name = (
            f"step {settings.pin}" if settings.pin_hash is None else f"version {settings.pin_hash}"
        )
        verdict = "has not been published yet" if is_to_come else "is gone, or never was"
        problem = f"{name} {verdict}; these steps are there: {listed(core.follower.steps())}"
        self.problem = problem
        if not is_to_come and problem != self._told:
            tell = reporter.note if self._told else reporter.error  # the steps keep changing
            tell(problem, partial(self._is_over, problem))
            self._told = problem

    def _is_over(self, problem: str) -> bool:
        return self.problem != problem
