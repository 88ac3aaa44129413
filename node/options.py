"""The options that publishers and workers share."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypedDict

from pulsecast.node.errors import NodeError

Strings: TypeAlias = str | Sequence[str]
PathLike: TypeAlias = str | os.PathLike[str]
MAX_KEEP_PATCHES = 1024


class Keywords(TypedDict, total=False):
    """`Options` as keyword arguments."""

    listen: Strings
    announce: Strings
    name: str
    store: Literal["disk", "memory"]
    seed: PathLike | None
    keep: int
    keep_patches: int
    threads: int
    bulk_lane: bool
    upload_limit: float | None
    download_limit: float | None


@dataclass(frozen=True, kw_only=True)
class Options:
    listen: Strings = ()  # by default every interface, on a free port that is then kept
    announce: Strings = ()  # addresses to give out instead of those listened on
    name: str = field(default_factory=socket.gethostname)
    store: Literal["disk", "memory"] = "disk"
    seed: PathLike | None = None  # a checkpoint whose blocks need not be downloaded
    keep: int = 2  # version folders
    keep_patches: int = 64
    threads: int = field(default_factory=lambda: min(os.cpu_count() or 1, 8))
    bulk_lane: bool = True
    upload_limit: float | None = None  # bytes per second
    download_limit: float | None = None

    def __post_init__(self) -> None:
        for name in ("keep", "keep_patches", "threads", "upload_limit", "download_limit"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise NodeError(f"{name} must be above 0, not {getattr(self, name)}")
        if self.keep_patches > MAX_KEEP_PATCHES:
            raise NodeError(f"keep_patches can be at most {MAX_KEEP_PATCHES}")
        if self.store not in ("disk", "memory"):
            raise NodeError(f"store must be 'disk' or 'memory', not {self.store!r}")
        if not 0 < len(self.name) <= 100 or not self.name.isprintable():
            raise NodeError("name must be 1 to 100 printable characters")


def as_list(strings: Strings) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)
