"""Keys, and the libp2p peer ids that name them. One Ed25519 key both connects and signs."""

from functools import lru_cache
from typing import TypeAlias

import base58
from blake3 import blake3
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from pulsecast.protocol.errors import InviteError

PeerId: TypeAlias = str

SEED_BYTES = 32
SECRET_BYTES = 16
# An identity multihash of libp2p's protobuf for an Ed25519 public key.
_ID_PREFIX = bytes.fromhex("002408011220")


class Key:
    """A node's Ed25519 key, from which its peer id comes."""

    def __init__(self, seed: bytes) -> None:
        self.seed = seed
        self._signer = SigningKey(seed)
        self.peer_id = peer_id_of(bytes(self._signer.verify_key))

    def sign(self, message: bytes) -> bytes:
        return self._signer.sign(message).signature

    def secret(self, generation: int) -> bytes:
        """The swarm's secret. It is derived, so that the key alone can bring a publisher back."""
        material = self.seed + generation.to_bytes(8, "little")
        return blake3(material, derive_key_context="pulsecast swarm secret 1").digest(SECRET_BYTES)


def peer_id_of(public_key: bytes) -> PeerId:
    return base58.b58encode(_ID_PREFIX + public_key).decode()


@lru_cache(maxsize=4096)
def public_key_of(peer: PeerId) -> bytes:
    try:
        raw = base58.b58decode(peer) if len(peer) == 52 else b""
    except ValueError:
        raw = b""
    if len(raw) != len(_ID_PREFIX) + 32 or not raw.startswith(_ID_PREFIX):
        raise InviteError(f"{peer[:60]!r} is not a peer id; those are 52 characters, 12D3Koo...")
    return raw[len(_ID_PREFIX) :]


def is_signed_by(peer: PeerId, message: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(public_key_of(peer)).verify(message, signature)
    except (BadSignatureError, ValueError):
        return False
    return True
