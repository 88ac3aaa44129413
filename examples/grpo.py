"""Disaggregated GRPO: one trainer, and rollout workers that follow it through a swarm.

    python examples/grpo.py              # train by pulsecast, then by full copies, and compare

Rollouts come back over a pipe, tagged with the version that made them. The trainer waits until
all workers serve each version, so the run is on-policy, and its losses and final weights are
bit for bit those of a run that sends every weight.
"""

import argparse
import contextlib
import multiprocessing
import random
import re
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulsecast.codec import version_hash
from pulsecast.node import BlockingPublisher, BlockingSubscriber

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
SAMPLES, NEW_TOKENS = 4, 8


def rollout_worker(model_name: str, name: str, invite: str | None, trainer: Connection) -> None:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).eval()
    joined = BlockingSubscriber(invite, name=name, listen=LOOPBACK) if invite else None
    with joined or contextlib.nullcontext():
        while order := trainer.recv():
            step, weights = order
            if joined:
                update = joined.wait(step)
                update.apply_to(model)
                step = update.step
            else:
                model.load_state_dict(weights)
            prompt, seed = trainer.recv()
            torch.manual_seed(seed)
            length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
            tokens = model.generate(prompt.repeat(SAMPLES, 1), do_sample=True, top_k=0, **length)
            trainer.send((step, tokens.tolist()))


def reward(text: str, answer: int) -> float:
    numbers = re.findall("[0-9]+", text)
    return 1 / (1 + abs(int(numbers[-1]) - answer)) if numbers else 0.0


def learn(model: Any, optimizer: Any, tokens: Any, rewards: Any) -> float:
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    log_probs = model(tokens).logits[:, -NEW_TOKENS - 1 : -1].log_softmax(-1)
    chosen = log_probs.gather(-1, tokens[:, -NEW_TOKENS:, None])[..., 0]
    loss = -(advantages[:, None] * chosen).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def train(
    model_name: str, steps: int, workers: int, publisher: BlockingPublisher | None
) -> tuple[list[float], str]:
    tokenizer, problems = AutoTokenizer.from_pretrained(model_name), random.Random(0)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
    spawn, pipes, losses = multiprocessing.get_context("spawn"), [], []
    for number in range(workers):
        ours, theirs = spawn.Pipe()
        arguments = model_name, f"rollout-{number}", publisher and publisher.invite, theirs
        spawn.Process(target=rollout_worker, args=arguments, daemon=True).start()
        pipes.append(ours)

    for step in range(steps):
        copied = None if publisher else {n: t.bfloat16() for n, t in model.state_dict().items()}
        for pipe in pipes:
            pipe.send((step, copied))
        note = "full copy"
        if publisher:
            version = publisher.publish(model, step)
            publisher.wait_for(version, workers=workers, timeout=300)
            note = f"{version.hash[:12]}, patch of {version.result().patch_bytes:,} bytes"
        left, right = problems.randint(11, 99), problems.randint(11, 99)
        prompt = tokenizer(f"Question: What is {left} + {right}?\nAnswer:", return_tensors="pt")
        for pipe in pipes:
            pipe.send((prompt.input_ids, problems.getrandbits(32)))
        tagged = [pipe.recv() for pipe in pipes]
        tokens = torch.tensor([row for _, rows in tagged for row in rows])
        texts = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        rewards = torch.tensor([reward(text, left + right) for text in texts])
        losses.append(learn(model, optimizer, tokens, rewards))
        tags = [tag for tag, _ in tagged]
        print(f"step {step}: rollouts from {tags}, loss {losses[-1]:+.9f}, {note}", flush=True)
    for pipe in pipes:
        pipe.send(None)
    return losses, version_hash(model.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description="Disaggregated GRPO through pulsecast.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as state,
        BlockingPublisher(state, dtype="bfloat16", listen=LOOPBACK) as publisher,
    ):
        by_patches = train(args.model, args.steps, args.workers, publisher)
    by_copies = train(args.model, args.steps, args.workers, None)
    if by_patches != by_copies:
        sys.exit(f"the runs differ: {by_patches} against {by_copies}")
    print(f"Losses and final fp32 weights ({by_patches[1][:12]}) are bit-identical in both runs.")


if __name__ == "__main__":
    main()
