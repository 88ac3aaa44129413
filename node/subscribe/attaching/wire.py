"""What a node and an attached process say to each other.

A reader keeps one connection on which it sends `State`. Each other connection is for one version:
`Wait`, `Open`, and any number of `ReadBlock`s. The node keeps that version until it is closed.
"""

from typing import Annotated, TypeAlias

import msgspec

from pulsecast.protocol.wire.records import Order

MAX_REQUEST_BYTES = 1 << 20


Seconds: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _Message(msgspec.Struct, tag=True):
    """Both ends must be of one release."""


class State(_Message):
    """What a reader serves."""

    name: str
    serving: Order | None = None
    is_verified: bool = False
    pause_s: Seconds = 0.0
    verification_s: Seconds = 0.0


class Wait(_Message):
    """For a version, as in `Subscriber.wait`; or else for any whose serial is above `after`."""

    step: int | None = None
    max_lag: int | None = None
    hash: str | None = None
    timeout_s: float | None = None
    after: int = 0


class Chosen(_Message):
    """The version that this connection is now for."""

    order: Order
    serial: int  # the count of arrivals in this run of the node


class Open(_Message):
    """Answered with an `Offer`."""

    base: str | None  # the hash of the version that the reader wants the changes from
    listing: bytes  # the hash of one that the reader has


class Offer(_Message):
    """A version. Its descriptors are a buffer of one block, and its changes if they are known."""

    manifest: bytes
    signed_head: bytes
    table: bytes
    listing: bytes
    contents: dict[str, bytes] | None  # unless the reader has them
    folder: str | None  # under the state folder
    has_changes: bool
    is_part: bool  # so the table has only the hashes of the blocks that the node holds


class ReadBlock(_Message):
    """Put this block in the buffer."""

    index: int


class Grow(_Message):
    """The reader needs these blocks, which the node's part lacks. Answered with `Grown`."""

    name: str  # of a tensor in them
    blocks: bytes  # a bit for each


class Grown(_Message):
    table: bytes


class Export(_Message):
    """Write the folder of the latest version, if that can be done."""


class Done(_Message):
    """The answer to a `ReadBlock` or an `Export`, and to a reader's first `State`."""


class Failure(_Message):
    """In place of any answer."""

    text: str
    kind: str  # the name of the error's class


Request: TypeAlias = State | Wait | Open | ReadBlock | Grow | Export
Answer: TypeAlias = Chosen | Offer | Grown | Done | Failure
