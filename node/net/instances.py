"""Noticing two running nodes with one key, as when a state folder has been copied.

Each process has a random token. A restart brings a new one, and the old one is never seen again.
So a token that comes back after another has taken its place shows that both are alive.
"""

from typing import NamedTuple

from cachetools import LRUCache

from pulsecast.protocol.wire.identity import PeerId

REMEMBERED_PEERS = 4096
REMEMBERED_INSTANCES = 8  # of one peer


class Instance(NamedTuple):
    """One run of a node."""

    token: bytes
    name: str


class Instances:
    """The runs of each peer that have been linked to, the latest last."""

    def __init__(self) -> None:
        self._seen = LRUCache[PeerId, list[Instance]](REMEMBERED_PEERS)
        self._copies = LRUCache[PeerId, list[Instance]](REMEMBERED_PEERS)

    def linked(self, peer: PeerId, instance: Instance) -> Instance | None:
        """Note a new link. If that shows another instance to be a copy, return that one."""
        seen = self._seen.get(peer, [])
        if not instance.token or seen[-1:] == [instance]:
            return None
        self._seen[peer] = [*seen, instance][-REMEMBERED_INSTANCES:]
        if instance not in seen:
            return None
        others = [other for other in self._copies.get(peer, []) if other != instance]
        self._copies[peer] = [*others, seen[-1]][-REMEMBERED_INSTANCES:]
        return seen[-1]

    def is_copy(self, peer: PeerId, instance: Instance) -> bool:
        return instance in self._copies.get(peer, ())
