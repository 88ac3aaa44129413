"""A checkpoint on this machine, such as the base model, that blocks are sent as differences from.

Nothing about it is trusted. A block of it is named by its hash, and whatever is made of it is
checked against the signed table.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from cachetools import LRUCache, TTLCache

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.model.layout import Block
from pulsecast.codec.model.table import Bytes, Weights, digest
from pulsecast.codec.patch import frames
from pulsecast.node.options import PathLike
from pulsecast.node.store.local import read_or_none

SHARED_BYTES = 64 << 20  # of differences, kept for the next joiner that asks for the same
OPEN_S = 30.0  # after its last use; then its files are closed, so that deleting them frees the disk


class Seed:
    """Any thread may use it."""

    def __init__(self, open_weights: Callable[[], Weights]) -> None:
        self._open, self._opening = open_weights, threading.Lock()
        self._opened = TTLCache[None, Weights | None](1, OPEN_S)
        self._frames = LRUCache[tuple[bytes, bytes], bytes](SHARED_BYTES, getsizeof=len)
        self._lock, self._hashes = threading.Lock(), dict[Block, bytes]()

    @classmethod
    def at(cls, path: PathLike) -> "Seed":
        """Raises `CheckpointError` unless a checkpoint is there now."""
        found = find_model(path)
        if not (found.exists() or Path(path).expanduser().is_absolute()):
            raise CheckpointError(f"{found} does not exist, nor is it in the Hugging Face cache")
        Checkpoint(found).close()
        return cls(partial(Checkpoint, found))

    def read(self, block: Block) -> Bytes | None:
        """What it has in the place of a block of any layout. Tensors that it lacks are zeros."""
        if (weights := self._weights()) is None:
            return None
        layout = weights.layout
        is_there = [
            layout.sizes.get(name, 0) >= start + size and layout.tensors[name].dtype == block.dtype
            for name, start, size in block.spans
        ]
        if all(is_there) or not any(is_there):
            return read_or_none(weights, block) if is_there[0] else None
        parts = []
        for span, has_it in zip(block.spans, is_there, strict=True):
            own = Block(block.dtype, span.size_bytes, (span,))
            part = read_or_none(weights, own) if has_it else None
            parts.append(np.zeros(span.size_bytes, np.uint8) if part is None else part)
        return np.concatenate(parts)

    def read_exactly(self, block: Block, base: bytes) -> Bytes | None:
        """None unless it has that hash."""
        data = self.read(block)
        if data is not None and digest(data) == base:
            return data
        if self._hashes.get(block) == base:  # it has changed
            self._hashes = {}
        return None

    def hash_of(self, block: Block) -> bytes | None:
        if (known := self._hashes.get(block)) is None and (data := self.read(block)) is not None:
            self._hashes[block] = known = digest(data)
        return known

    def difference(
        self, block: Block, base: bytes, result: bytes, read: Callable[[], Bytes], is_fast: bool
    ) -> bytes | None:
        """A frame from the block with hash `base` to the one that `read` gives, if it has that."""
        with self._lock:
            frame = self._frames.get((base, result))
        if frame and (is_fast or frames.method_of(frame) != frames.Method.CHECKED_FAST):
            return frame
        if (old := self.read_exactly(block, base)) is None:
            return None
        self.share(base, frame := frames.encode_for_nodes(block, old, read(), result, is_fast))
        return frame

    def share(self, base: bytes, frame: bytes) -> None:
        """Keep a difference that is known to be sound."""
        with self._lock:
            self._frames[base, frames.result_hash(frame)] = frame

    def rest(self) -> None:
        """Close its files and drop its differences, unless it was used lately."""
        with self._opening, self._lock:
            if self._opened.expire():
                self._frames.clear()

    def _weights(self) -> Weights | None:
        with self._opening:
            if (weights := self._opened.get(None)) is None and None not in self._opened:
                self._opened[None] = None
                with contextlib.suppress(CheckpointError, OSError):
                    weights = self._open()
            if weights:
                self._opened[None] = weights
            return weights


def find_model(name: PathLike) -> Path:
    """For a path, or a model's id in the Hugging Face cache. It need not exist."""
    return _newest_in_cache(_folder_of(os.fspath(name)).absolute())


def _folder_of(name: str) -> Path:
    if (path := Path(name).expanduser()).is_absolute() or path.exists():
        return path
    home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", home), "hub")
    cached = Path(cache, "--".join(["models", *name.split("/")])).expanduser()
    return cached if cached.exists() else path


def _newest_in_cache(path: Path) -> Path:
    """The revision to use, if this is a model's folder in that cache."""
    if not (path.name.startswith("models--") and (revisions := [*path.glob("snapshots/*")])):
        return path
    with contextlib.suppress(OSError):
        if (main := path / "snapshots" / (path / "refs/main").read_text().strip()) in revisions:
            return main
    return max(revisions, key=lambda revision: revision.stat().st_mtime)
