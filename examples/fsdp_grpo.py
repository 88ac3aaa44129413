"""GRPO under FSDP2, published in shards to two rollout workers, one of which joins late.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp_grpo.py

Publishing gathers nothing. The example does, at every step, to check that each worker's live
model equals the trainer's full state dict bit for bit.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from grpo import LOOPBACK, NEW_TOKENS, SAMPLES, learn, reward
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulsecast.codec import version_hash
from pulsecast.node import BlockingSubscriber, ShardedPublisher


def rollout_worker(model_name: str, name: str, invite: str, trainer: Connection) -> None:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).eval()
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    with BlockingSubscriber(invite, name=name, listen=LOOPBACK) as subscriber:
        while order := trainer.recv():
            wanted, prompt = order
            subscriber.wait(hash=wanted).apply_to(model)
            prompts = torch.tensor([prompt] * SAMPLES)
            tokens = model.generate(prompts, do_sample=True, top_k=0, **length)
            trainer.send((version_hash(dict(model.named_parameters())), tokens.tolist()))


def start_worker(model_name: str, name: str, invite: str) -> Connection:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    arguments = model_name, name, invite, theirs
    spawn.Process(target=rollout_worker, args=arguments, daemon=True).start()
    return ours


def train(model_name: str, steps: int, publisher: ShardedPublisher) -> None:
    tokenizer, problems = AutoTokenizer.from_pretrained(model_name), random.Random(0)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
    pipes, joiners = [], {0: "early", steps // 2: "late"} if dist.get_rank() == 0 else {}
    for step in range(steps):
        version = publisher.publish(model, step).result()
        if step in joiners:
            pipes.append(start_worker(model_name, joiners[step], publisher.invite))
        left, right = problems.randint(11, 99), problems.randint(11, 99)
        for pipe in pipes:
            pipe.send((version.hash, tokenizer(f"What is {left} + {right}?\nAnswer:").input_ids))
        full = version_hash({n: p.full_tensor().bfloat16() for n, p in model.named_parameters()})
        shared = [[pipe.recv() for pipe in pipes]]
        dist.broadcast_object_list(shared)
        if any(served != full for served, _ in shared[0]):
            sys.exit(f"step {step}: a worker's weights are not the trainer's")
        tokens = torch.tensor([row for _, rows in shared[0] for row in rows])
        texts = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        loss = learn(
            model, optimizer, tokens, torch.tensor([reward(t, left + right) for t in texts])
        )
        if pipes:
            print(
                f"step {step}: {len(pipes)} of 2 workers have joined, and equal {full[:12]}; "
                f"patch of {version.patch_bytes:,} bytes; loss {loss:+.6f}",
                flush=True,
            )
    for pipe in pipes:
        pipe.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description="FSDP2 GRPO through pulsecast; use torchrun.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    with (
        tempfile.TemporaryDirectory() as state,
        ShardedPublisher(state, dtype="bfloat16", listen=LOOPBACK) as publisher,
    ):
        train(args.model, args.steps, publisher)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
