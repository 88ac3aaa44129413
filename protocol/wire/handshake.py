"""Who may be a neighbour.

Noise has already proved both peer ids. The dialler then proves that it knows the secret, and only
after that does the listener say anything. A proof names both ids and its own direction, so it is
useless on any other connection.
"""

import hmac
from dataclasses import dataclass, field

from blake3 import blake3

from pulsecast.protocol.errors import InviteError, PeerError, RefusedError
from pulsecast.protocol.wire.grants import SHORT_ID
from pulsecast.protocol.wire.identity import PeerId, public_key_of
from pulsecast.protocol.wire.messages import Hello, Message, Refusal

WIRE_VERSION = 2
MAX_HELLO_BYTES = 8192
_EXPLANATIONS = {
    "older": "it runs an older release; upgrade pulsecast there, and restart it",
    "newer": "it runs a newer release; upgrade pulsecast on this machine, and restart it",
    "secret": "the invite's secret is wrong or was rotated; get a new one with `pulsecast invite`",
    "private": "the swarm is private; join with an invite, not a bare address",
    "swarm": "it follows another publisher; check the invite or --publisher",
    "unready": "it does not know its publisher yet",
    "duplicate": "a node with this identity is already running, so this state folder is a copy; "
    "delete its `key` file, and start it again",
    "full": "it has no room for more neighbours",
}
LASTING_REASONS = ("version", "secret", "private", "swarm", "duplicate")  # no retry will help


@dataclass
class Credentials:
    """What a node proves its membership with, and checks that of others against."""

    me: PeerId
    publisher: PeerId | None  # None until a public swarm's first peer has named it
    secret: bytes | None = field(repr=False)  # None in a public swarm
    former: bytes | None = field(default=None, repr=False)  # the secret before, which still lets in
    stays: frozenset[str] = frozenset()  # these, until they have been given the new one
    _behind: set[PeerId] = field(default_factory=set)

    def secret_for(self, peer: PeerId) -> bytes | None:
        """The one that the peer has last shown that it knows, or is taken to."""
        return self.former if peer in self._behind else self.secret

    def rotate(self, secret: bytes, stays: frozenset[str]) -> None:
        self.former, self.secret, self.stays, self._behind = self.secret, secret, stays, set()

    def hello(self, peer: PeerId, addresses: tuple[str, ...], dialling: bool) -> Hello:
        secret = self.secret if dialling else self.secret_for(peer)
        proof = _proof(secret, self.me, peer, dialling, self.publisher)
        return Hello(WIRE_VERSION, self.publisher, proof, addresses)

    def admit(self, peer: PeerId, message: Message, dialling: bool) -> Hello:
        """Check the other side's first message. `dialling` says that we dialled it."""
        if isinstance(message, Refusal):
            raise refused(message.reason, message.wire_version)
        if not isinstance(message, Hello):
            raise PeerError("did not begin with a greeting") if dialling else refused("private")
        self._behind.discard(peer)
        if peer[-SHORT_ID:] in self.stays and not dialling:
            old = _proof(self.former, peer, self.me, True, self.publisher) or b""
            self._behind |= {peer} if hmac.compare_digest(old, message.proof or b"-") else set()
        expected = _proof(self.secret_for(peer), peer, self.me, not dialling, self.publisher)
        if expected is not None and message.proof is None:
            raise refused("secret" if dialling else "private")
        if expected is not None and not hmac.compare_digest(expected, message.proof or b""):
            raise refused("secret" if message.publisher == self.publisher else "swarm")
        if expected is None and message.proof is not None:
            raise refused("secret")
        if message.wire_version != WIRE_VERSION:  # only now, so that no outsider can cause an alarm
            raise refused("version", message.wire_version)
        if self.publisher is None:
            if not dialling or message.publisher is None:
                raise refused("unready")
            try:
                public_key_of(message.publisher)
            except InviteError:
                raise refused("swarm") from None
            self.publisher = message.publisher
        if message.publisher not in (self.publisher, None):
            raise refused("swarm")
        return message


def _proof(
    secret: bytes | None, prover: PeerId, verifier: PeerId, dialling: bool, swarm: PeerId | None
) -> bytes | None:
    if secret is None:
        return None
    key = blake3(secret, derive_key_context="pulsecast membership 1").digest()
    role = "dial" if dialling else "answer"
    return blake3(f"{role} {prover} {verifier} {swarm}".encode(), key=key).digest()


def refused(reason: str, wire_version: int = WIRE_VERSION) -> RefusedError:
    """`wire_version` is the other side's."""
    which = "older" if wire_version < WIRE_VERSION else "newer"
    text = _EXPLANATIONS.get(which if reason == "version" else reason)
    return RefusedError(reason, text or "it gave a reason that is unknown here")
