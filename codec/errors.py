"""What can go wrong in the codec, split by whose fault it is."""

from typing import Any

import msgspec


class PortableError(Exception):
    """Pickles whatever its constructor takes, as Ray and multiprocessing need."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error


class CodecError(PortableError, ValueError):
    """Base of every error that the codec raises for bad input."""


class CheckpointError(CodecError):
    """The weights or their files cannot be read as a model."""


class IncompleteCheckpointError(CheckpointError):
    """The checkpoint lacks files or bytes; it may still be being written."""


class DamagedBlockError(CheckpointError):
    """Stored bytes no longer match their hash."""


class OutsidePartError(CheckpointError):
    """The node holds only a part of the model, and this is not in it."""


class PatchError(CodecError):
    """The patch is damaged, or is not a patch."""


class UnknownMethodError(PatchError):
    """A frame is of a kind that a later release added."""


class WrongBaseError(CodecError):
    """The patch is sound, but was made for other weights."""


# What msgspec raises for bytes that are not the structure that was asked for.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
