"""What a version costs one rank of eight: python -m benchmarks.ranks

The rank is a process on one core, attached to a node, and uses `apply_to` with its loader. Its
weights are on the host, so their check is counted. The baseline gives that loader every tensor.
"""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import click
import torch

from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import anonymous_bytes, machine, show
from benchmarks.shapes import Rank, Trainer
from pulsecast.codec.patch.frames import warm_up
from pulsecast.node import BlockingPublisher, HostNode, attach, placement_of
from pulsecast.node.subscribe.attaching.reader import _NodesWeights

RANKS, VERSIONS = 8, 8


def work(state: Path, layers: int, pipe: Any) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warm_up(["BF16"], decodes=False)
    read, borrow = [], _NodesWeights.borrow
    _NodesWeights.borrow = lambda own, block: read.append(block.size_bytes) or borrow(own, block)
    rank, fresh, before = Rank(layers, RANKS), Rank(layers, RANKS), anonymous_bytes(os.getpid())
    with attach(state) as host:
        update, started = host.wait(0), time.monotonic()
        update.apply_to(rank, loader=rank.load)
        found = {"first_s": time.monotonic() - started, "read": sum(read)}
        used = (n for n, route in placement_of(rank).routes.items() if route.startswith("in place"))
        found["used"] = sum(update.specs[name].size_bytes for name in used)
        cpus_s, own_bytes = [], sum(tensor.nbytes for tensor in rank.buffers())
        for step in range(1, VERSIONS):
            started = time.process_time()
            pipe.send(None)
            (update := host.wait(step)).apply_to(rank, loader=rank.load)
            cpus_s.append(time.process_time() - started)
        found["memory"] = anonymous_bytes(os.getpid()) - before - own_bytes
        for _ in range(2):
            started = time.process_time()
            fresh.load(update.tensors(as_torch=True))
            found["reload_s"] = time.process_time() - started
    is_right = all(map(torch.equal, rank.buffers(), fresh.buffers()))
    pipe.send(found | {"cpu_s": median(cpus_s), "is_right": is_right})


def run(layers: int, has_experts: bool) -> tuple[str, ...]:
    trainer, context = Trainer(layers, has_experts), multiprocessing.get_context("spawn")
    (ours, theirs), memory = context.Pipe(), {"listen": LOOPBACK, "store": "memory"}
    with (
        tempfile.TemporaryDirectory() as root,
        BlockingPublisher(Path(root, "origin"), codec="fast", **memory) as publisher,
        HostNode(publisher.invite, state := Path(root, "node"), **memory),
    ):
        context.Process(target=work, args=(state, layers, theirs), daemon=True).start()
        theirs.close()
        for step in range(VERSIONS):
            version = publisher.publish(trainer.step(), step).result()
            found = ours.recv()
    if not found["is_right"]:
        raise click.ClickException("the rank is not what a full load gives")
    changes = len(trainer.places)
    return (
        f"{version.model_bytes / 1e9:.2f} GB",
        f"{found['cpu_s'] / changes * 1e9:.1f} ns",
        f"{found['reload_s'] / changes * 1e9:.0f} ns",
        f"{found['memory'] / 1e6:.0f} MB",
        f"{found['read'] / found['used']:.3f}",
        f"{found['first_s']:.1f} s",
    )


@click.command(help=__doc__)
@click.option("--layers", default=4)
def main(layers: int) -> None:
    titles = "model", "CPU for each of the model's changes", "the same by reloading"
    titles += (
        "private memory besides its weights",
        "read at first, times what it uses",
        "first load",
    )
    columns = run(layers, False), run(layers, True)
    rows = [("", "dense", "repacked experts"), *zip(titles, *columns, strict=True)]
    show(f"{machine()}; medians of {VERSIONS - 1} versions", rows)


if __name__ == "__main__":
    main()
