"""A mixture of experts under FSDP2, published in fp8 to workers that each hold half of its experts.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp_moe_fp8.py

Each rank quantises its own shards while the next forward and backward pass runs, and nothing is
gathered. The model is small and random, and learns to count. Put your own in `make_model`.
"""

import argparse
import multiprocessing
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from pulsecast.node import BlockingSubscriber, ShardedPublisher

LOOPBACK = "/ip4/127.0.0.1/tcp/0"  # leave `listen` out to be reached from other machines
EXPERTS, WORKERS, VOCABULARY = 8, 2, 512
SHARED = ["*embed_tokens*", "*norm*", "*.self_attn.*", "*.mlp.gate.*", "lm_head.*"]


def worker(number: int, invite: str, last_step: int) -> None:
    """It fetches and keeps only its own experts, and the tensors that every worker needs."""
    torch.set_num_threads(1)
    own = range(number * EXPERTS // WORKERS, (number + 1) * EXPERTS // WORKERS)
    only = SHARED + [f"*.experts.{expert}.*" for expert in own]
    weights: dict[str, Any] = {}  # fp8 codes and their scales; an engine would hold these
    with BlockingSubscriber(invite, name=f"experts-{number}", only=only, listen=LOOPBACK) as node:
        step = -1
        while step < last_step:
            update = node.wait(timeout=120)
            weights = weights or {name: t.clone() for name, t in update.tensors(as_torch=True)}
            update.apply_to(weights)
            update.verify(weights)
            step, size = update.step, sum(tensor.nbytes for tensor in weights.values())
            print(
                f"worker {number} holds {size:,} bytes of step {step}, {update.hash[:12]}\n", end=""
            )


def make_model() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(vocab_size=VOCABULARY, **sizes, **heads, **experts)
    model, mesh = (
        AutoModelForCausalLM.from_config(config),
        init_device_mesh("cpu", (dist.get_world_size(),)),
    )
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


def train(state_dir: str, steps: int) -> None:
    model, is_first, spawn = (
        make_model(),
        dist.get_rank() == 0,
        multiprocessing.get_context("spawn"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
    with ShardedPublisher(
        state_dir, dtype="bfloat16", quantize="FP8_BLOCK", optimizer=optimizer, listen=LOOPBACK
    ) as publisher:
        workers = [
            spawn.Process(target=worker, args=(number, publisher.invite, steps), daemon=True)
            for number in range(WORKERS if is_first else 0)
        ]
        for process in workers:
            process.start()
        publication = publisher.publish(model, step=0)
        publisher.wait_for(publication, workers=WORKERS, timeout=120)
        for step in range(1, steps + 1):
            tokens = (torch.arange(64)[None] + 64 * step + dist.get_rank()) % VOCABULARY
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()  # waits, if the last version is still being read
            optimizer.zero_grad()
            publication = publisher.publish(model, step)  # returns at once
        version = publication.result()
        for process in workers:
            process.join()
            if process.exitcode:
                raise SystemExit("a worker has failed")
    if is_first:
        print(
            f"step {version.step}, {version.hash[:12]}: a patch of {version.patch_bytes:,} bytes "
            f"for a model of {version.model_bytes:,}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="An FSDP2 mixture in fp8; use torchrun.")
    parser.add_argument("--steps", type=int, default=5)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as state_dir:
        train(state_dir, steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
