"""Checking, when one rank publishes a sharded module, that its plain tensors are every rank's."""

import sys
import zlib
from collections.abc import Mapping
from typing import Any

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.tensors import checksums, modules

BUCKETS = 256  # of names, so that every rank sends as much, and a culprit can still be named


def require_alike(state: Mapping[str, Any]) -> None:
    """A collective, if there are DTensors. Raises `CheckpointError` on every rank, or on none."""
    meshes = [tensor.device_mesh for tensor in state.values() if hasattr(tensor, "full_tensor")]
    if not meshes:
        return
    from torch.distributed.tensor import DTensor, Shard

    mesh, totals = max(meshes, key=lambda mesh: mesh.size()), [0] * BUCKETS
    plain = {name: Tensor(name, t) for name, t in state.items() if not modules.is_sharded(t)}
    for name, found in checksums.of_tensors(plain).items():
        totals[_bucket(name)] = (totals[_bucket(name)] + found) % (1 << 63)
    own = sys.modules["torch"].tensor([totals], device=mesh.device_type)
    everyones = DTensor.from_local(own, mesh, [Shard(0)] * mesh.ndim).full_tensor()
    if any(differs := (everyones != own).any(0).tolist()):
        name = next((name for name in plain if differs[_bucket(name)]), "a tensor")
        raise CheckpointError(
            f"the ranks disagree on {name!r}, so one rank's cannot stand for all; make it a "
            "DTensor, or the same on every rank"
        )


def _bucket(name: str) -> int:
    return zlib.crc32(name.encode()) % BUCKETS
