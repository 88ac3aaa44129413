"""prime-rl's own broadcast from two FSDP2 ranks, and its orchestrator's call to the servers.

It runs where prime-rl's source is on the path, with what those import. The server is a stand-in,
which fails as the real one does when it cannot find the folder.
"""

import asyncio
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pulsecast.codec import hash_checkpoint
from tests.integrations.tiny import model_of
from tests.node.publish.sharded.ranks import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("prime_rl"), reason="no prime-rl")

GPU_ONLY = ("trainer.lora", "trainer.models", "trainer.models.base", "trainer.parallel_dims")
GPU_ONLY += ("transports.weights.nccl", "transports.weights.nixl")


def train(rank, root):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    for name in GPU_ONLY:
        sys.modules[f"prime_rl.{name}"] = mock.MagicMock(PreTrainedModelPrimeRL=type("Own", (), {}))
    import httpx
    from prime_rl.configs.trainer import FileSystemWeightBroadcastConfig
    from prime_rl.transports.weights.filesystem import FileSystemWeightBroadcast
    from prime_rl.utils.client import update_weights

    model, mesh, loaded = model_of("tied"), init_device_mesh("cpu", (2,)), []
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)

    def answer(request):
        if request.url.path == "/update_weights":
            ours = httpx.Response(200, content=request.content).json()["weight_dir"]
            theirs = root / "engine" / os.path.relpath(ours, root)
            if not theirs.exists():
                return httpx.Response(500)
            loaded.append((hash_checkpoint(theirs), hash_checkpoint(ours)))
        return httpx.Response(200)

    server = httpx.AsyncClient(base_url="http://engine", transport=httpx.MockTransport(answer))
    broadcast = FileSystemWeightBroadcast(root / "output", FileSystemWeightBroadcastConfig())
    for step in (1, 2, 3):
        with torch.no_grad():
            model.model.norm.weight.mul_(1.5)
        broadcast.broadcast_weights(model, step)
        if rank == 0:
            asyncio.run(
                update_weights([server], root / f"output/broadcasts/step_{step}", step=step)
            )
    return loaded


def test_the_orchestrators_retries_find_each_step_on_the_engines_host(fleet):
    (fleet.root / "output").mkdir()
    fleet.run_dir = fleet.root / "output/broadcasts"
    (there := fleet.root / "engine/output/broadcasts").mkdir(parents=True)
    link = f'ln -sfn "$PULSECAST_FOLDER" {there}/step_$PULSECAST_STEP'
    node = fleet.worker("node", fleet.publisher().invite, "--on-update", link)
    theirs, ours = zip(*on_ranks(2, fleet.root, train, fleet.root)[0], strict=True)
    assert theirs == ours
    assert len(set(ours)) == 3
    assert node.status.patches_applied == 2
