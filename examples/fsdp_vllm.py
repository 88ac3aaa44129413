"""GRPO under FSDP2, with rollouts from a vLLM server that a node keeps current.

    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --host 127.0.0.1 --served-model-name policy &
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp_vllm.py

At each step the trainer works out the log-probabilities of the tokens that vLLM has sampled, and
stops unless they are vLLM's own. To show that this could fail, it also gives the gap to the
weights of the step before.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from grpo import LOOPBACK, reward
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulsecast.node import ShardedPublisher

SAMPLES, NEW_TOKENS = 4, 12  # for each rank
NOISE = 0.08  # between two kinds of bf16 arithmetic, in nats a token


@contextlib.contextmanager
def node_beside(url: str, state: Path) -> Iterator[None]:
    command = [sys.executable, "-m", "pulsecast.cli", "node", "--vllm", url, "--store", "memory"]
    command += ["--bootstrap", state / "trainer/invite", "--dir", state / "node"]
    with subprocess.Popen([*command, "--listen", LOOPBACK]) as node:
        try:
            yield
        finally:
            node.terminate()


def sample(url: str, prompt: list[int], seed: int) -> tuple[Any, Any]:
    """Rollouts, and the log-probability that vLLM gave each new token."""
    body = {"model": "policy", "prompt": prompt, "n": SAMPLES, "max_tokens": NEW_TOKENS}
    body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True, "seed": seed}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        choices = json.load(response)["choices"]
    tokens = torch.tensor([prompt + choice["token_ids"] for choice in choices])
    return tokens, torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices])


def log_probabilities(model: Any, tokens: Any) -> Any:
    logits = model(tokens).logits[:, -NEW_TOKENS - 1 : -1].float()
    return logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None])[..., 0]


def mean_gap(one: Any, other: Any) -> float:
    dist.all_reduce(gap := (one - other).detach().abs().mean())
    return float(gap) / dist.get_world_size()


def train(args: argparse.Namespace, publisher: ShardedPublisher) -> None:
    tokenizer, problems = AutoTokenizer.from_pretrained(args.model), random.Random(dist.get_rank())
    model, before = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype="float32") for _ in "ab"
    )
    in_bf16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)  # as it is served
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.model.layers, model, *before.model.layers, before):
        fully_shard(part, mesh=mesh, mp_policy=in_bf16, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0)
    for step in range(args.steps):
        version = publisher.publish(model, step).result()
        publisher.wait_for(version, workers=1, timeout=600)
        left, right = problems.randint(11, 99), problems.randint(11, 99)
        prompt = tokenizer(f"What is {left} + {right}?\nAnswer:").input_ids
        tokens, sampled = sample(args.vllm, prompt, seed=step)
        with torch.no_grad():
            stale = mean_gap(log_probabilities(before, tokens), sampled)
        before.load_state_dict(model.state_dict())
        gap = mean_gap(own := log_probabilities(model, tokens), sampled)
        if dist.get_rank() == 0:
            text = f"step {step}: vLLM is {gap:.3f} from the trainer"
            more = f", and {stale:.3f} from the step before; patch of {version.patch_bytes:,} bytes"
            print(text + more * bool(step), flush=True)
        if gap > NOISE:
            sys.exit(f"step {step}: vLLM does not answer as the trainer does")
        texts = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        rewards = torch.tensor([reward(text, left + right) for text in texts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-advantages[:, None] * own).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description="FSDP2 GRPO into vLLM; use torchrun.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--lr", type=float, default=1.5e-4, help="high, so that each step shows")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    with (
        tempfile.TemporaryDirectory() as state,
        ShardedPublisher(Path(state, "trainer"), dtype="bfloat16", listen=LOOPBACK) as publisher,
        node_beside(args.vllm, Path(state)) if dist.get_rank() == 0 else contextlib.nullcontext(),
    ):
        train(args, publisher)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
