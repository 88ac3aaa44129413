"""What can go wrong in the protocol, split by whose fault it is."""

import msgspec


class PeerError(Exception):
    """A peer sent something that no honest node would."""


class TooNewError(PeerError):
    """The publisher did sign this, but in a form that is unknown here. No peer is to blame."""


class InviteError(ValueError):
    """An invite, address or peer id that the user gave cannot be used."""


class RefusedError(Exception):
    """Two nodes cannot be neighbours. `reason` is one of the `Refusal` reasons."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type["RefusedError"], tuple[str, str]]:
        return type(self), (self.reason, str(self))


# What msgspec raises for bytes that are not the structure that was asked for.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
