"""Writes that survive a crash. Every write, sync and rename of stored data goes through here."""

import os
import secrets
from collections.abc import Sequence
from itertools import compress, repeat
from operator import lt
from pathlib import Path


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    write_parts(descriptor, [memoryview(data)], [offset])


def write_parts(descriptor: int, parts: Sequence[memoryview], offsets: Sequence[int]) -> None:
    """With no Python between one part and the next, unless the system takes only some of one."""
    sizes = [*map(os.pwrite, repeat(descriptor), parts, offsets)]
    are_short = map(lt, sizes, map(len, parts))
    for part, offset, size in compress(zip(parts, offsets, sizes, strict=True), are_short):
        while size < len(part):
            size += os.pwrite(descriptor, part[size:], offset + size)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    source.replace(target)
    sync_folder(target.parent)


def write_new(path: Path, data: bytes, mode: int = 0o666, sync: bool = True) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        write_at(descriptor, data, 0)
        if sync:
            sync_file(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes, mode: int = 0o666, sync: bool = True) -> None:
    """Readers see the old contents or the new. Without `sync`, a power cut may leave neither."""
    scratch = scratch_beside(path)
    try:
        write_new(scratch, data, mode, sync)
        if sync:
            rename(scratch, path)
        else:
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def replace_link(path: Path, target: Path) -> None:
    scratch = scratch_beside(path)
    scratch.symlink_to(target)
    rename(scratch, path)


def scratch_beside(path: Path) -> Path:
    """An unused name from which one rename leads to `path`."""
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
