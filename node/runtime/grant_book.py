"""The latest grant for each model that a node has heard of, kept so that it never goes back."""

import contextlib
from typing import NamedTuple

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.codec.files.reading import read_whole
from pulsecast.node.errors import NodeError
from pulsecast.node.runtime.state import StateFolder
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire.grants import DEFAULT, Grant, Whereabouts
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Contact, Listing

FILE, FORMAT_VERSION = "grants", 1
MAX_GRANTS, MAX_FILE_BYTES = 4096, 32 << 20


class _Entry(NamedTuple):
    listing: Listing
    grant: Grant
    whereabouts: Whereabouts | None


class GrantBook:
    """One thread at a time may change it. Making one and `save` block."""

    def __init__(self, state: StateFolder, swarm: PeerId | None) -> None:
        self.swarm = swarm  # None until a public swarm's first peer has named it
        self._state, self._entries = state, dict[str, _Entry]()
        if state.path is None or swarm is None or not (path := state.path / FILE).exists():
            return
        try:
            data = read_whole(path, MAX_FILE_BYTES)
            found, listings = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
            if found != FORMAT_VERSION:
                raise NodeError(f"{path} has format version {found}; upgrade pulsecast")
            for listing in msgspec.msgpack.decode(listings, type=list[Listing]):
                self.add(listing)
        except (OSError, PeerError, *MALFORMED):  # going on could bring a replaced key back
            raise NodeError(
                f"{path} is damaged, or another swarm's; copy it from another node, or delete it"
            ) from None

    @property
    def grants(self) -> list[Grant]:
        return [entry.grant for _, entry in sorted(self._entries.items())]

    @property
    def listings(self) -> list[Listing]:
        return [entry.listing for entry in self._entries.values()]

    def listing(self, model: str) -> Listing:
        return self._entries[model].listing

    def of(self, model: str) -> Grant | None:
        if entry := self._entries.get(model):
            return entry.grant
        return Grant.implied(self.swarm) if model == DEFAULT and self.swarm else None

    def trainer_of(self, model: str) -> Contact | None:
        if (entry := self._entries.get(model)) and entry.whereabouts:
            return Contact(entry.grant.key, entry.whereabouts.addresses)
        return None

    def add(self, listing: Listing) -> Grant | None:
        """Returns its grant if it brings any news. Raises `PeerError` if that is forged."""
        grant = Grant.unverified(listing.grant)
        known = self._entries.get(grant.model)
        if known is None or grant.serial > known.grant.serial:
            Grant.verify(listing.grant, self.swarm or "")
            if not grant.serial or (known is None and len(self._entries) >= MAX_GRANTS):
                return None
            known = None
        elif listing.grant != known.listing.grant or listing.whereabouts is None:
            return None
        where = Whereabouts.unverified(listing.whereabouts) if listing.whereabouts else None
        if (
            known
            and known.whereabouts
            and (where is None or where.stamp <= known.whereabouts.stamp)
        ):
            return None
        if listing.whereabouts:
            Whereabouts.verify(listing.whereabouts, grant.key)
        self._entries[grant.model] = _Entry(listing, grant, where)
        return grant

    def contested_by(self, listing: Listing) -> Grant | None:
        """The grant that is kept, if the swarm's key has signed this other with the same serial."""
        grant = Grant.unverified(listing.grant)
        known = self.of(grant.model)
        if known is None or known.serial != grant.serial or known == grant:
            return None
        Grant.verify(listing.grant, self.swarm or "")
        return known

    def save(self, listings: list[Listing]) -> None:
        """On a full disk, the last version's own order still keeps a replaced key out."""
        with contextlib.suppress(OSError):
            self._state.write(FILE, encoded(listings))


def encoded(listings: list[Listing]) -> bytes:
    return msgspec.msgpack.encode((FORMAT_VERSION, listings))


def require_granted(grant: Grant | None, model: str, trainer: PeerId) -> None:
    if grant is None:
        raise NodeError(f"the file `{FILE}` is missing; run `pulsecast grant` for {model!r} again")
    if grant.key != trainer:
        fate = "has been granted to another key" if grant.key else "has had its grant withdrawn"
        raise NodeError(f"the model {model!r} {fate}, so this one may no longer publish it")
