"""The options that publishers and workers share."""

import os
import socket
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypedDict, get_args

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.selection import Only, as_patterns
from pulsecast.codec.parallel import usable_cores
from pulsecast.node.errors import NodeError
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.wire.grants import is_name

Strings: TypeAlias = str | Sequence[str]
StoreKind: TypeAlias = Literal["disk", "memory", "on-demand"]  # the last writes folders when asked
PathLike: TypeAlias = str | os.PathLike[str]
KEEP_PATCHES = 64  # at 1% changed, a third of a model: half of what a snapshot costs
MAX_KEEP_PATCHES = 1024  # as many as one `Holdings` message lists


class Keywords(TypedDict, total=False):
    """`Options` as keyword arguments."""

    listen: Strings
    announce: Strings
    name: str
    site: str | None
    store: StoreKind
    seed: PathLike | None
    keep: int
    keep_patches: int
    threads: int
    bulk_lane: bool
    upload_limit: float | None
    download_limit: float | None
    mirror: PathLike | None
    dir_mode: int | None
    is_in_turn: bool
    http: int | str | None
    tuning: Tuning


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every node can be told. Making one raises `NodeError` for a value out of range."""

    listen: Strings = ()  # by default every interface, on a free port that is then kept
    announce: Strings = ()  # addresses to give out instead of those listened on
    name: str = field(default_factory=socket.gethostname)
    site: str | None = None  # shared by the nodes behind one link; by default, found by round trips
    store: StoreKind = "disk"
    seed: PathLike | None = None  # a checkpoint that joiners and sources trade differences from
    keep: int = 2  # version folders: the one that engines load, and the one that they still map
    keep_patches: int = KEEP_PATCHES
    threads: int = field(default_factory=usable_cores)
    bulk_lane: bool = True
    upload_limit: float | None = None  # bytes per second
    download_limit: float | None = None
    mirror: PathLike | None = field(default=None, repr=False)  # its query may be a token
    dir_mode: int | None = None  # of the state folder, which is otherwise private
    http: int | str | None = None  # the port, or HOST:PORT, of the metrics
    has_model: bool = True  # or else the node is only a member, and holds no weights
    is_riding: bool = False  # on the links of the node's first model
    is_in_turn: bool = False  # each of the steps that `every` names waits for the one before
    only: Strings | None = None  # this, `pin` and `every` are for workers only
    pin: int | None = None
    every: int | None = None
    pin_hash: str | None = None  # for `fetch`
    tuning: Tuning = field(default_factory=Tuning, repr=False)

    def __post_init__(self) -> None:
        for name in ("keep", "keep_patches", "threads", "upload_limit", "download_limit", "every"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise NodeError(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("pin", "every"):
            if type(getattr(self, name)) not in (int, type(None)):
                raise NodeError(f"{name} must be an integer, not {getattr(self, name)!r}")
        if self.pin is not None and self.every is not None:
            raise NodeError("a worker takes one step (--pin) or every Kth (--every), not both")
        if self.keep_patches > MAX_KEEP_PATCHES:
            raise NodeError(f"keep_patches can be at most {MAX_KEEP_PATCHES}")
        if self.dir_mode is not None and self.dir_mode not in range(0o700, 0o1000):
            raise NodeError("dir_mode must be octal, and let the owner do all: 0o750, for one")
        if self.store not in get_args(StoreKind):
            raise NodeError(f"store must be 'disk', 'memory' or 'on-demand', not {self.store!r}")
        if self.patterns and self.store != "memory":
            raise NodeError("a part (--only) is no checkpoint, so it needs --store memory")
        if not 0 < len(self.name) <= 100 or not self.name.isprintable():
            raise NodeError("name must be 1 to 100 printable characters")
        if len(self.site_name) > 100 or not self.site_name.isprintable():
            raise NodeError("site must be at most 100 printable characters")

    @property
    def patterns(self) -> Only:
        try:
            return as_patterns(self.only)
        except CheckpointError as error:
            raise NodeError(str(error)) from None

    @property
    def site_name(self) -> str:
        """The same however it was typed on each machine. An empty one is no name."""
        return " ".join(unicodedata.normalize("NFKC", self.site or "").casefold().split())


def checked_model(name: object) -> str:
    if not is_name(text := name.strip() if isinstance(name, str) else name):
        raise NodeError(
            f"{name!r} is not a model's name: use up to 64 letters, digits, dots, dashes and "
            "underscores, and begin with a letter or digit"
        )
    return str(text)


def as_list(strings: Strings) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)
