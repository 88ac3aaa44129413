"""Finding rot in a worker's memory before a reader or a peer does.

A patch is checked only where it changes a block, and nothing else reads a block that stays put.
"""

import asyncio
import contextlib

from pulsecast.codec.errors import DamagedBlockError
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.storage import LOOK_S
from pulsecast.node.store.local import LocalVersion


class Scrubber:
    """Hashes the applied version's blocks in turn, for ever. A folder is checked as it is read."""

    def __init__(self, service: Service) -> None:
        self._service, self._next = service, 0

    async def run(self) -> None:
        tuning, look_s = self._service.options.tuning, self._service.look_s
        while True:
            await asyncio.sleep(look_s)
            if (local := self._service.store.applied) and local.folder is None:
                due_bytes = local.layout.size_bytes * look_s / tuning.scrub_s
                size_bytes = max(tuning.scrub_rate * LOOK_S, due_bytes)
                await self._service.storage.apart(self._check, local, size_bytes)
            del local

    def _check(self, local: LocalVersion, size_bytes: float) -> None:
        held = local.table.hashes.known.nonzero()[0]
        size_bytes = min(size_bytes, local.layout.block_sizes[held].sum())
        while size_bytes > 0 and not self._service.store.stopping.is_set():
            self._next = (self._next + 1) % len(held)
            size_bytes -= (block := local.layout.blocks[held[self._next]]).size_bytes
            # Reading it has a damaged block repaired.
            with contextlib.suppress(DamagedBlockError), local.borrow(block):
                pass
