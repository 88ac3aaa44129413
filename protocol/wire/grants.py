"""What the swarm's own key signs: who may publish each model, and who stays when the secret goes.

Each grant has a range of epochs to itself, above those of the grants before it. So whatever a
replaced key has signed, its successor's first version is later.
"""

import re
from typing import Annotated, ClassVar, Self

import msgspec
from blake3 import blake3
from msgspec import Meta

from pulsecast.protocol.errors import MALFORMED, PeerError
from pulsecast.protocol.wire.identity import Key, PeerId, is_signed_by
from pulsecast.protocol.wire.messages import TAG_BYTES, Addresses, Text
from pulsecast.protocol.wire.records import SIGNATURE_BYTES, Count, Hash

DEFAULT = "default"
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"  # so that it is one folder's name, and needs no quoting
EPOCHS = 1 << 40  # for each grant; they count seconds
SHORT_ID = 12  # characters at the end of a peer id, which no other key can be made to share

Name = Annotated[str, Meta(pattern=rf"\A{NAME}\Z")]
Serial = Annotated[int, Meta(ge=0, lt=1 << 22)]


def is_name(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(NAME, text) is not None


class Signed(msgspec.Struct, frozen=True):
    """A record that travels as a signature, and then the bytes that it is over."""

    domain: ClassVar[bytes]

    def sign(self, key: Key) -> bytes:
        body = msgspec.msgpack.encode(self)
        return key.sign(self.domain + body) + body

    @classmethod
    def unverified(cls, signed: bytes) -> Self:
        try:
            return msgspec.msgpack.decode(signed[SIGNATURE_BYTES:], type=cls)
        except MALFORMED:
            raise PeerError(f"sent a malformed {cls.__name__.lower()}") from None

    @classmethod
    def verify(cls, signed: bytes, signer: PeerId) -> Self:
        signature, body = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        if not is_signed_by(signer, cls.domain + body, signature):
            raise PeerError(f"sent a forged {cls.__name__.lower()}")
        return cls.unverified(signed)


class Grant(Signed, frozen=True):
    """This key may publish this model, until a grant with a higher serial says otherwise."""

    domain = b"pulsecast grant 1\0"
    model: Name
    serial: Serial
    key: Text  # empty if the grant is withdrawn
    former: Text = ""  # the last key before it, whose last version the first patch is against

    @classmethod
    def implied(cls, swarm: PeerId) -> "Grant":
        """With no grant, the swarm's own key publishes the default model."""
        return cls(DEFAULT, 0, swarm)

    @property
    def epochs(self) -> range:
        first = self.serial * EPOCHS
        return range(first, first + EPOCHS) if self.serial else range(1 << 63)

    @property
    def tag(self) -> bytes:
        """What marks its messages on a link. Only ends that have the same grant exchange any."""
        return blake3(msgspec.msgpack.encode(self)).digest(TAG_BYTES) if self.serial else b""

    @property
    def folder(self) -> str:
        """In a mirror. Each key has its own, so that none can get in another's way."""
        return f"{folder_of(self.model)}/{self.serial}" if self.serial else ""


class Whereabouts(Signed, frozen=True):
    """A trainer's own word on where it can be dialled."""

    domain = b"pulsecast whereabouts 1\0"
    stamp: Count  # a later one replaces it
    addresses: Addresses


class Rotation(Signed, frozen=True):
    """One secret replaces another. Members pass it on, to those who stay and to nobody else."""

    domain = b"pulsecast rotation 1\0"
    old: Hash  # the fingerprints of the two
    new: Hash
    stays: frozenset[Text]  # the ends of their peer ids


def folder_of(model: str) -> str:
    """In a worker's state folder, and in a mirror."""
    return f"models/{model}"


def fingerprint(secret: bytes) -> bytes:
    return blake3(secret, derive_key_context="pulsecast secret fingerprint 1").digest()
