"""`diff`, `apply` and `version_hash` on checkpoint files, in bounded memory."""

import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from pulsecast.codec.errors import CheckpointError, PatchError, WrongBaseError
from pulsecast.codec.files import durable
from pulsecast.codec.files.checkpoint import Checkpoint, CheckpointWriter
from pulsecast.codec.files.listing import WEIGHTS_SUFFIX, Listing, describes_shards
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.table import BlockTable, Bytes
from pulsecast.codec.patch import frames
from pulsecast.codec.patch.chain import layout_after, patched_blocks
from pulsecast.codec.patch.container import FORMAT_VERSION, MAGIC, Patch
from pulsecast.codec.patch.differ import Side, write_patch

PathLike: TypeAlias = str | os.PathLike[str]
OnProgress: TypeAlias = Callable[[int, int], object]  # bytes of the model done, and in all


@dataclass(frozen=True)
class PatchInfo:
    """What a patch says of itself."""

    format_version: int
    base: str
    result: str
    patch_bytes: int
    model_bytes: int
    blocks: int
    frames: dict[str, int]  # how many blocks each method codes
    layout_changed: bool
    files: list[str]  # of the result; none for a patch made from mappings


class _Progress:
    """A checkpoint that reports how much of it has been read."""

    def __init__(self, source: Checkpoint, on_progress: OnProgress | None) -> None:
        self.layout = source.layout
        self._source, self._on_progress = source, on_progress
        self._lock, self._done_bytes = threading.Lock(), 0

    def read(self, block: Block) -> Bytes:
        data = self._source.read(block)
        if self._on_progress:
            with self._lock:
                self._done_bytes += block.size_bytes
                self._on_progress(self._done_bytes, self.layout.size_bytes)
        return data


def hash_checkpoint(
    path: PathLike, threads: int = 1, *, on_progress: OnProgress | None = None
) -> str:
    """The version hash of a .safetensors file or a checkpoint folder."""
    with Checkpoint(path) as checkpoint:
        return BlockTable.of(_Progress(checkpoint, on_progress), threads).version.hex()


def diff_checkpoints(
    old: PathLike,
    new: PathLike,
    out: PathLike,
    threads: int = 1,
    *,
    on_progress: OnProgress | None = None,
) -> PatchInfo:
    """Write the patch from `old` to `new` at `out`, which may replace only another patch."""
    target = Path(out)
    if target.exists() and not _is_patch_or_empty(target):
        raise FileExistsError(f"{target} exists and is not a patch; choose another output")
    with Checkpoint(old) as before, Checkpoint(new) as after, _staging(target) as scratch:
        with scratch.open("xb") as file:
            result = Side(_Progress(after, on_progress), listing=after.listing)
            write_patch(Side(before, listing=before.listing), result, file.write, threads)
            file.flush()
            durable.sync_file(file.fileno())
        durable.rename(scratch, target)
    return inspect_patch(target)


def apply_to_checkpoint(
    old: PathLike,
    patch: PathLike,
    out: PathLike,
    threads: int = 1,
    *,
    on_progress: OnProgress | None = None,
) -> str:
    """Write the patched checkpoint at `out`, whole or not at all, and return its version hash."""
    target = Path(out)
    require_unused(target)
    with open_patch(patch) as opened, Checkpoint(old) as base, _staging(target) as scratch:
        listing = _listing_after(base, opened, layout_after(base, opened))
        as_file = target.name.endswith(WEIGHTS_SUFFIX) or not (
            base.is_folder or target.is_dir() or len(listing.contents) > 1
        )
        if as_file and len(listing.contents) > 1:
            raise CheckpointError(f"the result has several files; give a folder, not {target}")
        with CheckpointWriter(scratch, listing) as writer:
            done_bytes = 0
            for block, decoded in patched_blocks(base, opened, threads, with_unchanged=True):
                writer.write(block, decoded.data)
                done_bytes += block.size_bytes
                if on_progress:
                    on_progress(done_bytes, listing.layout.size_bytes)
            writer.sync()
        durable.rename(scratch / next(iter(listing.contents)) if as_file else scratch, target)
        return opened.index.result.hex()


def copy_checkpoint(source: Path, out: Path, hash_prefix: str) -> str:
    """Copy a folder, whole or not at all, if its version hash begins as expected."""
    require_unused(out)
    with _staging(out) as scratch:
        shutil.copytree(source, scratch)
        found = hash_checkpoint(scratch)
        if not found.startswith(hash_prefix):
            raise CheckpointError(f"{source} is damaged: its weights do not match its hash")
        durable.rename(scratch, out)
    return found


def inspect_patch(path: PathLike) -> PatchInfo:
    """Check a patch file's checksum and describe it."""
    with open_patch(path) as patch:
        methods = map(frames.Method, patch.headers()[patch.sizes > 0, 0].tolist())
        return PatchInfo(
            format_version=FORMAT_VERSION,
            base=patch.index.base.hex(),
            result=patch.index.result.hex(),
            patch_bytes=patch.size_bytes,
            model_bytes=patch.index.model_bytes,
            blocks=len(patch.sizes),
            frames=dict(Counter(method.name.lower() for method in methods)),
            layout_changed=patch.index.layout is not None,
            files=[entry.name for entry in patch.index.files or []],
        )


@contextmanager
def open_patch(path: PathLike) -> Iterator[Patch]:
    if Path(path).is_dir():
        raise PatchError(f"{path} is a folder, not a patch")
    with Path(path).open("rb") as file:
        try:
            yield Patch.from_descriptor(file.fileno())
        except PatchError as error:
            raise PatchError(f"{path}: {error}") from None


def require_unused(target: Path) -> None:
    if target.is_symlink() or target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise FileExistsError(f"{target} already exists; remove it or choose another output")


def _is_patch_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")


def _listing_after(base: Checkpoint, patch: Patch, layout: Layout) -> Listing:
    if patch.index.base_ties and patch.new_layout:
        raise CheckpointError("this patch reties tensors; apply it to the mapping it was made for")
    if patch.index.files is None:
        if patch.new_layout is None:
            return base.listing
        return Listing.for_layout(layout, base.listing.contents)
    contents = {}
    for entry in patch.index.files:
        blob = patch.blob(entry)
        if blob is None:
            blob = base.listing.blobs.get(entry.blob)
        if blob is not None:
            contents[entry.name] = blob
        elif base.is_folder or describes_shards(entry.name):  # a lone file has no side files
            raise WrongBaseError(f"wrong base: {entry.name} differs from the patch's, or is absent")
    listing = Listing(contents)
    if listing.layout.hash != layout.hash or not listing.headers:
        raise PatchError("the patch is malformed: its files do not hold its tensors")
    return listing


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = durable.scratch_beside(target)
    try:
        yield scratch
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        else:
            scratch.unlink(missing_ok=True)
