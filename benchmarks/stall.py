"""How long publishing holds a trainer up: python -m benchmarks.stall

A Llama with random bf16 weights runs real forward and backward passes on one thread, and the
publisher has one more. Its optimizer's step moves 1% of the weights by one place, as RL does. Loops
with and without a publisher take turns. A pass is BLAKE3 over the model, on one thread.

Two cores of one machine slow each other down. So one loop has no publisher, but a thread that
hashes the model three times, which is about a publisher's work. A trainer waits when off its core.
"""

import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import click
import torch
import torch.distributed as dist
import transformers
from blake3 import blake3
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.end_to_end_agents import LOOPBACK
from benchmarks.measuring import Contestant, machine, race, show
from pulsecast.codec.model.arrays import bytes_at
from pulsecast.node import BlockingPublisher, ShardedPublisher
from pulsecast.node.tensors.modules import local_part

BUSY = "a busy neighbour"


class Nudger(torch.optim.Optimizer):
    def __init__(self, weights: Any) -> None:
        super().__init__(weights, {})

    def step(self) -> None:
        for weight in self.param_groups[0]["params"]:
            local_part(weight).detach().view(torch.int16).view(-1)[::101] ^= 1
            weight.grad = None


def random_model(layers: int) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    config = transformers.LlamaConfig(vocab_size=16_000, num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    noise = torch.randn(16_000 * 2048 + 1000).mul(0.02).bfloat16()
    for number, weight in enumerate([*model.parameters(), *model.buffers()]):
        weight.data.view(-1).copy_(noise[number : number + weight.numel()])
    return model


@click.command(help=__doc__)
@click.option("--model", "name", help="A real model, in place of the random one.")
@click.option("--layers", default=4)
@click.option("--tokens", default=256, help="In a step, which must outlast the reading.")
@click.option("--rounds", default=13)
@click.option("--sharded", is_flag=True, help="FSDP2 and a ShardedPublisher, on one rank.")
@click.option("--quantize")
def main(
    name: str | None, layers: int, tokens: int, rounds: int, sharded: bool, quantize: str | None
) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if sharded:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", f"file://{folder}/gloo", rank=0, world_size=1)
        load, batch = (
            transformers.AutoModelForCausalLM.from_pretrained,
            torch.randint(999, (1, tokens)),
        )
        model = load(name, dtype=torch.bfloat16) if name else random_model(layers)
        for module in [*model.model.layers, model] if sharded else ():
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        optimizer, kind = (
            Nudger(model.parameters()),
            ShardedPublisher if sharded else BlockingPublisher,
        )
        weights = [local_part(weight).detach() for weight in model.parameters()]

        def one_pass() -> None:
            for weight in weights:
                blake3(bytes_at(weight.data_ptr(), weight.nbytes).data).digest()

        neighbour = stack.enter_context(ThreadPoolExecutor(1))
        options = {"listen": LOOPBACK, "store": "memory", "threads": 1, "quantize": quantize}
        ways = {"no publisher": None, BUSY: None} | {
            name: stack.enter_context(kind(f"{folder}/{name}", optimizer=given, **options))
            for name, given in (("read at once", None), ("optimizer=", optimizer))
        }
        times = {name: list[tuple[float, float, float]]() for name in ways}
        for number in range(rounds + 2):
            for name, publisher in [*ways.items()][:: 1 if number % 2 else -1]:
                started, cpu_s = time.perf_counter(), time.thread_time()
                hashing = neighbour.submit(
                    lambda n=3 * (name == BUSY): [one_pass() for _ in range(n)]
                )
                publication = publisher and publisher.publish(model)
                returned = time.perf_counter()
                model(batch, labels=batch).loss.backward()
                optimizer.step()
                step_s, cpu_s = time.perf_counter() - started, time.thread_time() - cpu_s
                times[name].append((returned - started, step_s, step_s - cpu_s))
                hashing.result()
                assert not publication or publication.result().patch_bytes or not number
        pass_s = race({"": Contestant(one_pass)}, 3)[""]
    rows = [("", "publish, ms", "passes", "step, s", "slowed by", "waits, ms")]
    for name, found in times.items():
        call_s, step_s, wait_s = map(median, zip(*found[2:], strict=True))
        pairs = zip(found[2:], times["no publisher"][2:], strict=True)
        slowed = median(ours[1] / plain[1] for ours, plain in pairs) - 1
        figures = f"{1e3 * call_s:.1f}", f"{call_s / pass_s:.3f}", f"{step_s:.3f}", f"{slowed:+.1%}"
        rows.append((name, *figures, f"{1e3 * wait_s:.0f}"))
    size = sum(weight.nbytes for weight in weights)
    show(
        f"{machine()}\n{size / 1e9:.2f} GB, a pass {1e3 * pass_s:.0f} ms; medians of {rounds}:",
        rows,
    )


if __name__ == "__main__":
    main()
