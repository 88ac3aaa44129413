"""Growing a node's part to what its readers ask for."""

import asyncio
import logging
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.errors import OutsidePartError
from pulsecast.node.errors import ClosedError
from pulsecast.node.runtime.service import Service
from pulsecast.node.store.local import LocalVersion, refuse_to_grow
from pulsecast.protocol import events

log = logging.getLogger("pulsecast")


class Growth:
    """Make it on the node's loop. `latest` gives the version that readers are being handed."""

    def __init__(self, service: Service, latest: Callable[[], LocalVersion | None]) -> None:
        self._service, self._latest, self._loop = service, latest, asyncio.get_running_loop()

    def __call__(self, local: LocalVersion, name: str, blocks: NDArray[np.bool_]) -> LocalVersion:
        """On a reader's thread. It returns once the blocks are here."""
        part = self._service.store.part
        if not (part and part.grows):
            return refuse_to_grow(local, name, blocks)
        if self._service.ended.done():
            raise ClosedError
        if part.add(local.layout, blocks):
            log.info("a reader needs %r, so the part grows", name)
        grown = asyncio.run_coroutine_threadsafe(self._wait(local, blocks), self._loop).result()
        if grown.table.version != local.table.version or grown.lacks(blocks):
            raise OutsidePartError(
                f"the node lacked {name!r} of step {local.version.manifest.step}, and has gone on "
                f"to step {grown.version.manifest.step} to get it; take that update"
            )
        return grown

    async def _wait(self, local: LocalVersion, blocks: NDArray[np.bool_]) -> LocalVersion:
        service = self._service
        while True:
            await service.until(self._latest)
            latest = self._latest()
            assert latest
            if latest.layout.hash != local.layout.hash or not latest.lacks(blocks):
                return latest
            await asyncio.sleep(0)  # the core hears of a version just after the readers do
            service.emit(events.PartGrew())
            await service.until(lambda last=latest: self._latest() is not last)  # type: ignore[misc]
