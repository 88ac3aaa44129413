"""Every Kth step once and in order, for an evaluator: a pin that moves on as each is served."""

import asyncio

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.node import tasks
from pulsecast.node.errors import NodeError
from pulsecast.node.runtime.service import Service

FILE = "done.json"


class _Done(msgspec.Struct):
    """No step up to this one is handed out again."""

    step: int


class Turns:
    """Make it before the node starts, and use it on the node's loop."""

    def __init__(self, service: Service, every: int) -> None:
        self._service, self._every, self._state = service, every, service.endpoint.state
        self._due: int | None = None  # until the first arrives, which is the newest
        if self._state.path and (path := self._state.path / FILE).exists():
            try:
                self._pin_after(msgspec.json.decode(self._state.read(FILE) or b"", type=_Done).step)
            except MALFORMED:
                raise NodeError(f"{path} is damaged; delete it to go on from the newest") from None

    def admits(self, step: int) -> bool:
        """Whether to hand it out. The stored version may be one that has had its turn."""
        if self._due is None:
            self._store(step - 1)
            self._pin_after(step - 1)
        return step == self._due

    def served(self, step: int) -> None:
        async def move_on() -> None:
            await asyncio.to_thread(self._store, step)
            self._pin_after(step)

        if step == self._due:
            self._due = step + self._every
            tasks.spawn(move_on())

    def _store(self, step: int) -> None:
        try:
            self._state.write(FILE, msgspec.json.encode(_Done(step)))
        except OSError as error:
            raise NodeError(f"cannot note that step {step} is done: {error.strerror}") from None

    def _pin_after(self, step: int) -> None:
        self._due = (step // self._every + 1) * self._every
        self._service.pin(self._due)
