"""Weights to blocks, hashes and lossless patches, and back. Nothing here uses the network."""

from pulsecast.codec.errors import (
    CheckpointError,
    CodecError,
    IncompleteCheckpointError,
    OutsidePartError,
    PatchError,
    WrongBaseError,
)
from pulsecast.codec.patch.in_memory import apply, diff, version_hash
from pulsecast.codec.patch.on_disk import (
    PatchInfo,
    apply_to_checkpoint,
    diff_checkpoints,
    hash_checkpoint,
    inspect_patch,
)

__all__ = [
    "CheckpointError",
    "CodecError",
    "IncompleteCheckpointError",
    "OutsidePartError",
    "PatchError",
    "PatchInfo",
    "WrongBaseError",
    "apply",
    "apply_to_checkpoint",
    "diff",
    "diff_checkpoints",
    "hash_checkpoint",
    "inspect_patch",
    "version_hash",
]
