"""Attached processes, and checking live weights: python -m benchmarks.attached"""

import multiprocessing
import os
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

from benchmarks.endurance import start_node
from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import anonymous_bytes, machine, show
from pulsecast.node import BlockingPublisher, BlockingSubscriber, attach, read_status

READERS, TENSORS, TENSOR_BYTES, VERSIONS = 4, 8, 50_000_000, 6


def read_one(way: str, source: str, name: str, parent: Connection) -> None:
    mine = {name: np.ones(TENSOR_BYTES // 2, np.uint16)}
    parent.send(anonymous_bytes(os.getpid()))
    with (
        attach(source) if way == "attached" else BlockingSubscriber(source, listen=LOOPBACK) as host
    ):
        for step in range(VERSIONS):
            update = host.wait(step)
            update.apply_to(mine, only=name)
            update.verify(mine)
            parent.send(0 if way == "attached" else host.status().bytes_received)
        parent.recv()


def host_of_four(way: str) -> tuple[str, str, str]:
    rng, spawn = np.random.default_rng(0), multiprocessing.get_context("spawn")
    weights = {f"w{n}": rng.integers(0, 1 << 16, TENSOR_BYTES // 2, "u2") for n in range(TENSORS)}
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        publisher = stack.enter_context(
            BlockingPublisher(root / "p", listen=LOOPBACK, store="memory")
        )
        source, readers = str(root / "node") if way == "attached" else publisher.invite, []
        if way == "attached":
            start_node(stack, publisher.invite, root / "node", "--store", "memory")
        for number in range(READERS):
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=read_one, args=(way, source, f"w{number}", theirs))
            process.start()
            stack.callback(process.kill)
            readers.append((process.pid, ours, ours.recv()))
        growth = 0
        for step in range(VERSIONS):
            for array in weights.values():
                array[rng.integers(0, len(array), len(array) // 100)] += 1
            publisher.publish(weights, step)
            while not all(pipe.poll(0.002) for _, pipe, _ in readers):
                growth = max(growth, *(anonymous_bytes(pid) - was for pid, _, was in readers))
            downloaded = sum(pipe.recv() for _, pipe, _ in readers)
        time.sleep(1)  # for the node's status file
        downloaded = downloaded or read_status(root / "node").bytes_received
    return way, f"{downloaded / (TENSORS * TENSOR_BYTES):.2f}", f"{growth / 1e6:.0f} MB"


def checks(root: Path) -> list[tuple[str, str, str]]:
    import torch

    from benchmarks import traces
    from benchmarks.end_to_end_agents import Trace

    torch.set_num_threads(1)
    trainer, worker = (Trace([str(f) for f in traces.recorded(root, "late")], 1) for _ in range(2))
    times: dict[str, list[float]] = {}

    def timed(name: str, work: Any, *arguments: Any) -> None:
        started = time.perf_counter()
        work(*arguments)
        times.setdefault(name, []).append(time.perf_counter() - started)

    options = {"listen": LOOPBACK, "store": "memory", "threads": 1}
    with (
        tempfile.TemporaryDirectory() as state,
        BlockingPublisher(state, **options) as publisher,
        BlockingSubscriber(publisher.invite, **options) as subscriber,
    ):
        for number in range(24):
            trainer.step_to(number)
            update = subscriber.wait(publisher.publish(trainer.module).step)
            time.sleep(0.2)
            timed("apply_to", update.apply_to, worker.module)
            timed("verify", update.verify, worker.module)
            timed("load_state_dict", worker.module.load_state_dict, trainer.module.state_dict())
            timed("BLAKE3", worker.hash_s)
    found = {name: median(each) for name, each in times.items()}
    return [(n, f"{s * 1000:.1f} ms", f"{s / found['BLAKE3']:.2f}") for n, s in found.items()]


@click.command(help=__doc__)
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
def main(root: Path) -> None:
    heads = "", "models downloaded", "largest growth of a process"
    rows = [heads, *map(host_of_four, ("attached", "subscribers"))]
    show(f"{machine()}\nFour processes, a 400 MB model, {VERSIONS} versions", rows)
    show("The late trace, one thread; medians", [("", "time", "passes"), *checks(root)])


if __name__ == "__main__":
    main()
