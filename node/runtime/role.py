"""What a publisher or a worker adds to the service that both of them run."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias

from pulsecast.node.runtime.sockets import Channel
from pulsecast.node.store.local import LocalVersion, refuse_to_grow
from pulsecast.protocol.wire.catalogue import Entry

Task: TypeAlias = Callable[[], Coroutine[Any, Any, None]]


class Mirror(Protocol):
    """What a mirror's reader and its writer both know."""

    shown: str
    entries: list[Entry]
    error: str | None


class Role:
    """The service calls these on the node's loop, unless they say otherwise."""

    mirror: Mirror | None = None  # that it writes
    prepares_folders = False  # whether something waits for each next folder
    wants_changes = False  # whether some reader will want to know what each version has changed

    def tasks(self) -> list[Task]:
        """What runs for as long as the node does."""
        return []

    def committed(self, local: LocalVersion) -> None:
        """On the thread that has applied it, before anyone hears of it."""

    def applied(self, local: LocalVersion) -> None:
        """A version can be handed out."""

    def damaged(self) -> None:
        """The applied version cannot be, until it has been repaired."""

    def grow(self, local: LocalVersion, name: str, blocks: Any) -> LocalVersion:
        """On a reader's thread, as `LocalVersion.grow`."""
        return refuse_to_grow(local, name, blocks)

    def outranked(self) -> None:
        """The swarm follows a later head than this publisher's."""

    def answer(self, channel: Channel) -> None:
        """On a thread of its own: serve another process of this machine until it is done."""
