"""Handing a version to the publisher in several calls."""

import asyncio
import contextlib
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, Self, TypeVar

from pulsecast.node.errors import NodeError
from pulsecast.node.publish.pipeline import Publication
from pulsecast.node.publish.sources import TensorSource
from pulsecast.node.tensors import devices

Result = TypeVar("Result")


async def off_the_loop(work: Callable[[], Result]) -> Result:
    """Even if it is cancelled, this returns only once the caller's tensors are no longer read."""
    running = asyncio.ensure_future(asyncio.to_thread(devices.on_this_stream(work)))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await running
        raise


class _State(Enum):
    """Where a handover is, in the words that a call at the wrong time is told."""

    NEW = "has not been entered; use it in a `with` block"
    OPEN = "is still open; leave its `with` block first"
    ABANDONED = "was abandoned after an error; begin another"
    PUBLISHED = "has ended; begin another"


class Handover:
    """One version that a trainer hands over in parts, as `publisher.begin` returns it.

    Use it with `with` or `async with`, from one thread at a time. Leaving the block publishes the
    version. An exception, in the block or in any `add`, abandons it and leaves no trace.
    """

    def __init__(
        self, start: Callable[[], TensorSource], submit: Callable[[TensorSource], Publication]
    ) -> None:
        self._start, self._submit = start, submit
        self._state = _State.NEW

    def add(self, tensors: Any) -> None:
        """Read (name, tensor) pairs, a mapping or a module. It is done with them when it returns.

        Raises `CheckpointError`, naming the tensor, for one that is not whole or has come before.
        """
        self._require(_State.OPEN)
        try:
            self._source.add(tensors)
        except BaseException:
            self._end()
            raise

    @property
    def publication(self) -> Publication:
        """What `publish` would have returned. Raises `NodeError` unless the block ended well."""
        self._require(_State.PUBLISHED)
        return self._publication

    def __enter__(self) -> Self:
        self._require(_State.NEW)
        self._source, self._state = self._start(), _State.OPEN
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._require(_State.OPEN)  # an error in `add` may have been caught
            self._publication, self._state = self._submit(self._end()), _State.PUBLISHED
        elif self._state is _State.OPEN:
            self._end()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, *_: object) -> None:
        await off_the_loop(partial(self.__exit__, kind))

    def _end(self) -> TensorSource:
        self._state = _State.ABANDONED
        return vars(self).pop("_source")  # type: ignore[no-any-return]

    def _require(self, state: _State) -> None:
        if self._state is not state:
            raise NodeError(f"this handover {self._state.value}")
