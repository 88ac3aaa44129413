"""What makes a node a worker: it hands versions to its readers, and hears what they serve.

A reader is the `Subscriber` in the node's own process, a process that has attached, or an engine
that is driven from here. The node counts as serving whatever the furthest behind of them does.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache

from pulsecast.codec.text import printable
from pulsecast.node.errors import NodeError
from pulsecast.node.runtime import floor
from pulsecast.node.runtime.role import Role
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.status import EngineStatus
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.subscribe.turns import Turns
from pulsecast.node.subscribe.wanted import Wanted
from pulsecast.protocol.events import NOTHING_SPENT, Serving, Spent
from pulsecast.protocol.history import NO_ORDER
from pulsecast.protocol.wire.records import Order, Version

REMEMBERED_VERSIONS = 256  # that a reader may serve, or that a wait for fails and does not hang
RETURN_S = 0.3  # for the processes that were attached before a restart to be back


class ReaderReport(NamedTuple):
    """What one reader serves. Only the node's own subscriber has no name."""

    name: str | None
    serving: Order | None
    is_verified: bool = False
    spent: Spent = NOTHING_SPENT
    state: str | None = None  # of an engine that is driven from here
    error: str | None = None
    unverified: str | None = None  # why it is not

    @property
    def shown_state(self) -> str:
        return self.state or ("serving" if self.serving else "starting")


class Outlet(Role):
    """Use it on the node's loop. Any thread may read `latest` and `serial`."""

    def __init__(self, service: Service, serves_folder: bool) -> None:
        """With `serves_folder`, a node that has no reader counts as serving `current`."""
        self.latest: LocalVersion | None = None
        self.serial = 0  # counts arrivals
        self._service, self._serves_folder = service, False
        self._versions = LRUCache[Order, Version](REMEMBERED_VERSIONS)
        self._seen: deque[tuple[Order, str]] = deque(maxlen=REMEMBERED_VERSIONS)
        self._readers: dict[object, tuple[ReaderReport, float]] = {}  # and since when in its state
        self._told: object = Serving(service.options.name, None), []
        self._has_served = False
        every = service.options.every if service.options.is_in_turn else None
        self.turns = Turns(service, every) if every else None
        if serves_folder:
            asyncio.get_running_loop().call_later(RETURN_S, self._count_folder)

    def committed(self, local: LocalVersion) -> None:
        if local.folder is None:
            floor.write(self._service.endpoint.state, local.version)

    def applied(self, local: LocalVersion) -> None:
        self.latest, self.serial = local, self.serial + 1
        self._versions[local.version.order] = local.version
        self._seen.append((local.version.order, local.table.version.hex()))
        asyncio.get_running_loop().call_soon(self._tell_core)  # once that knows it is applied

    def damaged(self) -> None:
        self.latest = None
        self._tell_core()

    async def find(
        self, wanted: Wanted, timeout_s: float | None, is_new: Callable[[], object]
    ) -> LocalVersion:
        """`is_new` says whether the reader has yet to take the latest, if any news will do."""
        service = self._service

        def ready() -> LocalVersion | None:
            latest, core = self.latest, service.core
            if latest is None or core is None or wanted.is_any_news:
                return latest if wanted.is_any_news and is_new() else None
            is_known = wanted.hash or service.is_informed
            return latest if is_known and wanted.accepts(latest.version, core.history) else None

        def is_missed() -> bool:
            return service.core is not None and wanted.is_missed(service.core.history, self._seen)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not ready():
                    await service.until(lambda: ready() or is_missed())
                    if not await service.until(
                        lambda: not is_missed(), service.options.tuning.missed_s
                    ):
                        raise NodeError(
                            f"there is {wanted}, because a later one has replaced it; to take "
                            "later versions too, wait for a step"
                        )
        if (found := ready()) is None:
            raise TimeoutError(f"{wanted} within {timeout_s} s: {self._cause()}")
        return found

    async def export(self, local: LocalVersion | None) -> LocalVersion | None:
        """Have the folder of that version written, if the node has a disk. It may be there."""
        store = self._service.store

        def spoilt(_: Version) -> None:
            store.in_folder = None  # so that it is written again

        try:
            found = local and await self._service.storage.in_turn(store.export, True, local)
        except OSError as error:
            self._service.storage.cannot_write(error)
            raise
        return found if found is local or not found else replace(found, on_damage=spoilt)

    def hear(self, reader: object, report: ReaderReport | None) -> None:
        """None once the reader has gone."""
        last, since = self._readers.get(reader, (None, 0.0))
        if report is None:
            self._readers.pop(reader, None)
        else:
            is_same = last is not None and last.shown_state == report.shown_state
            self._readers[reader] = report, since if is_same else time.time()
            if report.error and not (last and last.error == report.error):
                self._service.reporter.error(
                    f"{report.name}: {report.error}",
                    lambda: (
                        reader not in self._readers
                        or self._readers[reader][0].error != report.error
                    ),
                )
        self._tell_core()

    def _count_folder(self) -> None:
        self._serves_folder = True
        self._tell_core()

    def _tell_core(self) -> None:
        reports = [report for report, _ in self._readers.values()]
        driven = {r.name for r in reports if r.state}  # whose own workers attach under its name
        counted = [
            pair for pair in self._readers.values() if pair[0].state or pair[0].name not in driven
        ]
        engines = [self._status(*pair) for pair in counted if pair[0].name is not None]
        served = [self._versions.get(r.serving) if r.serving else None for r, _ in counted]
        in_folder = self.latest.version if self.latest and self.latest.folder else None
        oldest = min(
            served or [in_folder if self._serves_folder else None],
            key=lambda version: version.order if version else NO_ORDER,
        )
        is_verified = bool(oldest and counted) and all(r.is_verified for r, _ in counted)
        # An engine that is driven is timed from here, but verifies in its workers.
        there = [report for report in reports if oldest and report.serving == oldest.order]
        verification_s = max((report.spent.verification_s for report in there), default=0.0)
        pauses_s = [r.spent.pause_s - verification_s * bool(r.state) for r in there]
        self._has_served |= oldest is not None and bool(counted)
        has_failed = self._has_served or any(report.error for report, _ in counted)
        serving = Serving(
            self._service.options.name,
            oldest,
            is_verified,
            Spent(max([0.0, *pauses_s]), verification_s),
            trouble=_trouble(engines) or ("its last load failed" if counted and not oldest else ""),
            is_idle=bool(self.latest) and not (counted or oldest),
            has_failed=has_failed and bool(counted) and not oldest,
        )
        if (serving, engines) != self._told:
            self._told = serving, engines
            self._service.serve(serving, engines)
        if self.turns and oldest and counted:
            self.turns.served(oldest.manifest.step)

    def _status(self, report: ReaderReport, since: float) -> EngineStatus:
        version = self._versions.get(report.serving) if report.serving else None
        return EngineStatus(
            name="".join(filter(str.isprintable, report.name or ""))[:100],
            state=report.state or ("serving" if version else "starting"),
            since=since,
            step=version.manifest.step if version else None,
            hash=version.manifest.result.hex() if version else None,
            verified=version is not None and report.is_verified,
            unverified=report.unverified,
            error=report.error,
        )

    def _cause(self) -> str:
        """Of a wait that has come to nothing."""
        status = self._service.reporter.status()
        if status.last_error:
            return status.last_error
        cause = f"it has {status.peers} peers and step {status.step}"
        if status.abandoned:
            return f"{cause}, which the run has abandoned"
        is_informed = self._service.is_informed
        return cause if is_informed else f"{cause}, and is still trying to reach the swarm"


def _trouble(engines: list[EngineStatus]) -> str:
    failing = (f"{engine.name}: {engine.error}" for engine in engines if engine.error)
    late = (f"{engine.name} is {engine.state}" for engine in engines if engine.step is None)
    return printable(next(failing, None) or next(late, ""))
