"""The versions that a node knows, the gossip that spreads them, and what is kept of them."""

import contextlib
from collections.abc import Container, Iterable
from typing import NamedTuple

from pulsecast.protocol.actions import Forget, StoreVersion
from pulsecast.protocol.context import NEVER, Context, Neighbour
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire.messages import UNKNOWN_AGE_MS, Announce, Missing, WantManifests
from pulsecast.protocol.wire.records import (
    Head,
    Order,
    Version,
    unverified_head,
    verify_head,
    versions_between,
)

NO_ORDER: Order = (0, 0)
FREE_BYTES = 16 << 20  # of patches, which are too few to be worth saving
MANIFESTS_PER_ANSWER = 64  # as many as a node keeps by default
MAX_VERSIONS_AHEAD = 4096  # manifests kept by a node that is behind, which bounds memory
ASK_AGAIN_S = 1.0  # above any round trip


class _Question(NamedTuple):
    """A manifest that has been asked for, by its name or as one of those before another."""

    asked_at: float
    tried: frozenset[str]
    after: Order  # the answer stops short of this
    left: int  # the most manifests that it may still bring


class History:
    """The part of the core that holds the known versions and the newest head."""

    def __init__(
        self,
        context: Context,
        versions: Iterable[Version],
        applied: bytes | None,
        floor: Order = NO_ORDER,
    ) -> None:
        self.context, self.floor, self._started_at = context, floor, context.now
        self.versions = {version.id: version for version in versions}
        self.applied = self.versions[applied] if applied else None
        self.newest = max(self.versions.values(), key=lambda v: v.order, default=None)
        self.own: Version | None = None
        self.kept: tuple[bytes, ...] = ()  # the versions that the store has whole, oldest first
        self.has_seed = False
        self.head: Head | None = None
        self.signed_head = b""
        self.upstream = ""  # the neighbour that was first with the head
        self.signed_at = -NEVER  # on this node's clock, as near as it can tell
        self._asked: dict[bytes, _Question] = {}
        self._heads = context.table(lambda: (0, 0, -1))  # each one's epoch, sequence and heartbeat
        self._abandoned: set[bytes] = set()  # as versions showed that have been forgotten since
        if self.newest:
            self.signed_head = self.newest.signed_head
            self.head = unverified_head(self.signed_head)

    @property
    def applied_order(self) -> Order:
        return self.applied.order if self.applied else NO_ORDER

    @property
    def is_inherited(self) -> bool:
        """Whether the newest version is one that a replaced key has signed."""
        return self.head is not None and self.head.epoch not in self.context.grant.epochs

    @property
    def target(self) -> Version | None:
        """The latest known version of a step that this node applies."""
        settings = self.context.settings
        if not settings.is_selective:
            return self.own or self.newest
        wanted = (v for v in self.versions.values() if settings.wants(v.manifest))
        return max(wanted, key=lambda version: version.order, default=None)

    @property
    def goal(self) -> Version | None:
        """The version to fetch up to. A publisher that has signed one follows nobody else's."""
        settings, newest = self.context.settings, self.newest
        if not settings.is_pinned:
            return self.own or newest
        is_to_come = newest and settings.pin is not None and newest.manifest.step < settings.pin
        return self.target or (newest if is_to_come else None)

    @property
    def is_behind(self) -> bool:
        return self.applied is not (self.target or self.goal)

    @property
    def is_stale(self) -> bool:
        """Whether the publisher's heartbeat has stopped reaching this node."""
        heard_at = max(self.signed_at, self._started_at)
        return self.context.now - heard_at > self.context.settings.stale_s

    def order_of(self, name: bytes | None) -> Order:
        version = self.versions.get(name or b"")
        return version.order if version else NO_ORDER

    def from_kept(self, name: bytes | None) -> tuple[Version, ...]:
        """The versions from the last that the store has whole up to this one, if there are such."""
        way: list[Version] = []
        while (version := self.versions.get(name or b"")) and len(way) <= MANIFESTS_PER_ANSWER:
            way.append(version)
            if name in self.kept:
                return tuple(way[::-1])
            name = version.manifest.previous
        return ()

    def lag_of(self, version: Version) -> int:
        target = self.target if self.context.settings.is_selective else self.newest
        return versions_between(version.order, target.order) if target else 0

    def last_patches(self, version: Version | None) -> list[Version]:
        """That version and those before it, newest first, as far as patches are kept."""
        kept: list[Version] = []
        size_bytes = 0
        while version and len(kept) < self.context.settings.keep_patches:
            size_bytes += version.manifest.patch_bytes
            if kept and size_bytes > self._patch_room_bytes(version.manifest.model_bytes):
                break
            kept.append(version)
            version = self.versions.get(version.manifest.previous or b"")
        return kept

    def path_from(
        self, start: Version, end: Version | None = None
    ) -> tuple[list[Version], bytes | None]:
        """The versions after `start` up to `end` or the goal, or else a manifest to ask for."""
        path: list[Version] = []
        version = end or self.goal
        while version and version.order > start.order:
            path.append(version)
            previous = version.manifest.previous
            if previous == start.id:
                return path[::-1], None
            if previous is None:
                break
            if previous not in self.versions:
                return [], previous
            version = self.versions[previous]
        return [], None

    def is_abandoned(self, version: Version) -> bool:
        """Whether the run has since gone back, or has made this step again with other weights."""
        mine = version.manifest
        later = (v.manifest for v in self.versions.values() if v.order > version.order)
        return version.id in self._abandoned or any(
            other.step < mine.step
            or (other.step == mine.step and other.result != mine.result and not mine.owed)
            for other in later
        )

    def has_heard_from(self, sources: Iterable[Neighbour]) -> bool:
        """Whether any of these is known to have a version."""
        return any(self._heads[source][0] for source in sources)

    def greet(self, neighbour: Neighbour) -> None:
        if self.newest:
            self._tell(neighbour)

    def add(self, version: Version) -> None:
        self.versions[version.id] = version
        question, previous = self._asked.pop(version.id, None), version.manifest.previous
        # The rest of the answer is on its way. Asking for each part again would be quadratic.
        is_followed = question and question.left > 1 and version.order > question.after
        if question and is_followed and previous and previous not in self.versions:
            self._asked[previous] = question._replace(
                asked_at=self.context.now, left=question.left - 1
            )

    def add_own(self, version: Version) -> None:
        """This node has signed it."""
        self.add(version)
        self.own = version
        self.advance(version.signed_head, 0.0)

    def advance(self, signed: bytes, age_s: float) -> bool:
        """Adopt and pass on a sound head, whose manifest is known, if it is later than ours."""
        head = unverified_head(signed)
        if self.head and _rank(head) <= _rank(self.head):
            return False
        is_origin = self.context.is_publisher
        is_for_all = is_origin or (self.head is not None and self.head.order == head.order)
        self.head, self.signed_head, self.newest = head, signed, self.versions[head.manifest]
        self.signed_at = max(self.signed_at, self.context.now - age_s)
        for neighbour in self.context.neighbours.values():
            if self._heads[neighbour] < _rank(head) and (
                is_for_all or not neighbour.is_fed_at_home
            ):
                # Its own site will give it the manifest, and failing that it can ask.
                self._tell(neighbour, may_attach=is_origin or not neighbour.is_abroad)
        return True

    def on_announce(self, neighbour: Neighbour, message: Announce) -> Version | None:
        """Returns the version that it brought, unless that was known."""
        context = self.context
        if (signer := self._signer_of(message.head)) is None:
            return None
        head = verify_head(message.head, signer)
        self._heads[neighbour] = max(self._heads[neighbour], _rank(head))
        is_new = head.manifest not in self.versions
        if is_new:
            if head.order <= self.applied_order and head.manifest not in self._asked:
                return None
            if message.manifest is None:
                self.ask_for(head.manifest, head.order, [neighbour])
                return None
            version = Version.verify(message.head, message.manifest, signer)
            self.add(version)
            context.actions.append(StoreVersion(version))
        signed_at = context.now - message.age_ms / 1000
        if self.advance(message.head, message.age_ms / 1000):
            self.upstream = neighbour.id
        elif head == self.head:
            # Ages leave out time on the wire, so only a much fresher one is news.
            self.signed_at = signed_at if signed_at > self.signed_at + 60 else self.signed_at
        return self.versions[head.manifest] if is_new else None

    def on_want_manifests(self, neighbour: Neighbour, message: WantManifests) -> int:
        """Returns how many were sent."""
        version = self.versions.get(message.version)
        if version is None:
            self.context.send(neighbour, Missing(message.version, 0, False))
        sent = 0
        while version and (not sent or version.order > message.after):
            self.context.send(
                neighbour, Announce(version.signed_head, version.encoded, UNKNOWN_AGE_MS)
            )
            sent += 1
            previous = version.manifest.previous if sent < MANIFESTS_PER_ANSWER else None
            version = self.versions.get(previous or b"")
        return sent

    def ask_for(self, name: bytes, after: Order, likely: list[Neighbour]) -> None:
        """Ask one neighbour at a time, each in turn, and not more often than is useful."""
        asked_at, tried = self._asked.get(name, (-NEVER, frozenset[str]()))[:2]
        if self.context.now - asked_at < ASK_AGAIN_S or not likely:
            return
        fresh = [neighbour for neighbour in likely if neighbour.id not in tried]
        if not fresh:
            fresh, tried = likely, frozenset()
        chosen = self.context.rng.choice(fresh)
        self._asked[name] = _Question(
            self.context.now, tried | {chosen.id}, after, MANIFESTS_PER_ANSWER
        )
        if len(self._asked) > 1024:
            del self._asked[next(iter(self._asked))]
        self.context.send(chosen, WantManifests(name, after))

    def prune(self, in_use: Container[bytes], blobs: set[bytes], start: Order) -> list[bytes]:
        """Forget what is older than the patches to keep and not in use. Returns those versions.

        `start` is where the way to the goal begins.
        """
        is_selective, goal = self.context.settings.is_selective, self.goal
        self._abandoned = {v.id for v in (self.applied, goal) if v and self.is_abandoned(v)}
        kept = {v.id for v in self.last_patches(self.newest if is_selective else self.applied)}
        ahead = [v for v in self.versions.values() if v.order > start]
        if goal is not self.newest and is_selective:
            ahead = [version for version in ahead if goal and version.order <= goal.order]
        kept.update(v.id for v in sorted(ahead, key=lambda v: v.order)[-MAX_VERSIONS_AHEAD:])
        kept.update(version.id for version in (self.applied, self.newest, goal) if version)
        gone = [name for name in self.versions if name not in kept and name not in in_use]
        streams = [self.versions[name].manifest.stream for name in gone]
        for name in gone:
            del self.versions[name]
            for neighbour in self.context.neighbours.values():
                neighbour.pieces.pop(name, None)
        if gone:
            named = {file.blob for v in self.versions.values() for file in v.manifest.files}
            unused = sorted(blobs - named - {v.manifest.result for v in self.versions.values()})
            blobs.difference_update(unused)
            self.context.actions.append(Forget([*gone, *filter(None, streams)], unused))
        return gone

    def _signer_of(self, signed: bytes) -> str | None:
        """Nobody takes a replaced key's head, but for its successor: that needs a base to patch."""
        grant = self.context.grant
        if not grant.serial or (epoch := unverified_head(signed).epoch) in grant.epochs:
            return grant.key
        if epoch >= grant.epochs.stop:
            raise PeerError("sent a head from beyond its grant")
        if self.context.is_publisher and (self.head is None or self.is_inherited):
            with contextlib.suppress(PeerError):
                verify_head(signed, grant.former)
                return grant.former
        return None

    def _patch_room_bytes(self, model_bytes: int) -> float:
        return max(self.context.settings.patch_share * model_bytes, min(model_bytes, FREE_BYTES))

    def _tell(self, neighbour: Neighbour, may_attach: bool = True) -> None:
        assert self.head and self.newest
        is_news = may_attach and self._heads[neighbour][:2] < self.head.order
        manifest = self.newest.encoded if is_news else None
        age_ms = int(min((self.context.now - self.signed_at) * 1000, UNKNOWN_AGE_MS))
        self._heads[neighbour] = max(self._heads[neighbour], _rank(self.head))
        self.context.send(neighbour, Announce(self.signed_head, manifest, age_ms))


def _rank(head: Head) -> tuple[int, int, int]:
    return head.epoch, head.sequence, head.heartbeat
