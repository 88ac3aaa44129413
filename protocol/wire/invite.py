"""Invites: where to knock, whom to trust and the swarm's secret, in one string."""

import re
from dataclasses import dataclass, field

import base58
import msgspec
from blake3 import blake3

from pulsecast.protocol.errors import MALFORMED, InviteError
from pulsecast.protocol.wire.identity import PeerId, peer_id_of, public_key_of
from pulsecast.protocol.wire.messages import Contact

PREFIX = "pulsecast"
FORMAT_VERSION = 1
MAX_INVITE_CHARACTERS = 8192
_CHECKSUM_BYTES = 4
_PASTE_NOISE = re.compile("[\\s'\"`<>\\\\\u200b\ufeff\u2018\u2019\u201c\u201d]")


class _Body(msgspec.Struct, array_like=True):
    publisher: bytes
    secret: bytes | None
    bootstrap: list[tuple[bytes, tuple[str, ...]]]


@dataclass(frozen=True)
class Invite:
    """All that is needed to join a swarm: whom to dial, whose versions to trust, and the secret.

    `publisher` is None only for a bare address, which leaves it to be learnt.
    """

    bootstrap: tuple[Contact, ...]
    publisher: PeerId | None
    secret: bytes | None = field(default=None, repr=False)

    def encode(self) -> str:
        if self.publisher is None:
            raise InviteError("there is no invite until the publisher is known")
        contacts = [(public_key_of(c.peer), c.addresses) for c in self.bootstrap]
        body = msgspec.msgpack.encode(_Body(public_key_of(self.publisher), self.secret, contacts))
        text = base58.b58encode(body + blake3(body).digest(_CHECKSUM_BYTES)).decode()
        return f"{PREFIX}{FORMAT_VERSION}_{text}"

    @classmethod
    def decode(cls, text: str) -> "Invite":
        """Read an invite, or a multiaddr that ends in /p2p/ID. Errors never repeat an invite."""
        text = _PASTE_NOISE.sub("", text)
        if text.startswith("/"):
            return cls((_contact_at(text),), None)
        match = re.fullmatch(rf"{PREFIX}(\d{{1,4}})_(.*)", text)
        if not match or len(text) > MAX_INVITE_CHARACTERS:
            raise InviteError(
                "bad address: expected an invite (pulsecast1_...), an existing file that holds "
                "one, or a multiaddr such as /ip4/192.0.2.7/tcp/4100/p2p/12D3Koo..."
            )
        if int(match[1]) != FORMAT_VERSION:
            raise InviteError(f"the invite has format version {match[1]}; upgrade pulsecast")
        try:
            raw = base58.b58decode(match[2])
            encoded, checksum = raw[:-_CHECKSUM_BYTES], raw[-_CHECKSUM_BYTES:]
            if blake3(encoded).digest(_CHECKSUM_BYTES) != checksum:
                raise ValueError
            body = msgspec.msgpack.decode(encoded, type=_Body)
            contacts = tuple(Contact(_checked_id(key), found) for key, found in body.bootstrap)
            return cls(contacts, _checked_id(body.publisher), body.secret)
        except (ValueError, *MALFORMED):
            raise InviteError("the invite is cut short or mistyped; copy all of it again") from None


def _checked_id(public_key: bytes) -> PeerId:
    peer = peer_id_of(public_key)
    public_key_of(peer)
    return peer


def _contact_at(address: str) -> Contact:
    place, found, peer = address.rstrip("/").rpartition("/p2p/")
    if not found:
        raise InviteError(f"bad address {address[:200]}: it must end in /p2p/ and the peer's id")
    public_key_of(peer)
    return Contact(peer, (place,))
