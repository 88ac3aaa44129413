"""One of two FSDP2 ranks on gloo. Rank 0 prints the version hash of each model."""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pulsecast.node import BlockingPublisher, contribute
from tests.fleet import LOOPBACK
from tests.integrations.tiny import model_of

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
for kind in ("tied", "moe"):
    model = model_of(kind, dtype=torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    if rank:
        contribute(model)
        continue
    with BlockingPublisher(f"{folder}/{kind}", dtype="bfloat16", listen=LOOPBACK) as publisher:
        print(publisher.publish(model).hash)
torch.distributed.destroy_process_group()
