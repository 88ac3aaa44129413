"""The publisher's view of its workers, and waiting for them to serve a version."""

import math
from collections.abc import Collection

from pulsecast.codec.errors import PortableError
from pulsecast.node.errors import NodeError
from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.runtime.reporter import reason_of
from pulsecast.node.runtime.service import Service
from pulsecast.protocol.wire.messages import Report


class StragglersError(TimeoutError, PortableError):
    """`wait_for` ran out of time. `stragglers` names the workers that it was waiting for."""

    def __init__(self, message: str, stragglers: list[str]) -> None:
        super().__init__(message)
        self.stragglers = stragglers

    __reduce__ = PortableError.__reduce__  # and not `OSError`'s


async def wait_for(
    service: Service,
    version: PublishedVersion,
    workers: int | Collection[str] | None,
    share: float | None,
    timeout_s: float | None,
) -> list[str]:
    if workers is not None and share is not None:
        raise NodeError("give `workers` or `share`, not both")
    if share is not None and not 0 < share <= 1:
        raise NodeError(f"share must be above 0 and at most 1, not {share}")
    named = None if workers is None or isinstance(workers, int) else workers
    named = [named] if isinstance(named, str) else named
    core = service.core
    assert core

    def counted() -> list[Report]:
        """One that takes only some steps counts only by name."""
        live = core.reports.live(core.context.now)
        return [
            report for report in live if not report.is_selective or report.name in (named or ())
        ]

    def sides() -> tuple[list[Report], list[Report]]:
        serving = [(r.serving, r) for r in counted() if r.serving]
        order = version.epoch, version.sequence
        return [r for at, r in serving if at >= order], [r for at, r in serving if at < order]

    def is_enough() -> bool:
        there, behind = sides()
        if named is not None:
            return set(named) <= {r.name for r in there} - {r.name for r in behind}
        if isinstance(workers, int):
            return len(there) >= workers
        return len(there) >= max(math.ceil((share or 1) * (len(there) + len(behind)) - 1e-9), 1)

    is_met = await service.until(is_enough, timeout_s)
    there, behind = sides()
    if is_met:
        return sorted(report.name for report in there)
    late = {r.name: f"at step {r.step}" for r in behind if named is None or r.name in named}
    present = {report.name for report in there + behind}
    why = {r.name: f"lost for {ago_s:.0f} s" for r, ago_s in core.reports.lost(core.context.now)}
    why |= {r.name: f"not serving: {reason_of(r)}" for r in counted() if not r.serving}
    idle = {report.name for report in counted() if report.is_idle}
    for name in why.keys() - idle if named is None else named:
        late |= {} if name in present else {name: why.get(name, "not serving")}
    listed = ", ".join(f"{name} ({state})" for name, state in sorted(late.items())[:20])
    text = f"{len(there)} workers serve step {version.step} after {timeout_s} s"
    raise StragglersError(f"{text}; waiting for {listed or 'more to join'}", sorted(late))
