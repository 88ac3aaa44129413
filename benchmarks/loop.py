"""The event loop's own CPU for each GB that it sends or receives: python -m benchmarks.loop

Two processes on loopback, with memory stores. A snapshot goes first, and then patches in which
every weight changes. Each is moved several times, since memory that was never used is slow.
"""

import multiprocessing
import tempfile
import time
from statistics import median
from typing import Any

import click
import numpy as np

from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import machine, show
from pulsecast.node import BlockingPublisher, BlockingSubscriber

ROUNDS = 4


def spent(node: Any) -> Any:
    """The CPU time of its loop and of its process, and the bytes that it has moved."""

    async def on_the_loop(_: object) -> float:
        return time.thread_time()

    status = node.status()
    moved = max(status.bytes_sent, status.bytes_received)
    return np.array([node._running().call(on_the_loop).result(), time.process_time(), moved])


def work(invite: str, pipe: Any) -> None:
    for _ in range(ROUNDS):
        with BlockingSubscriber(invite, listen=LOOPBACK) as worker:
            before = spent(worker)
            worker.wait(0)
            pipe.send(spent(worker) - before)
    with BlockingSubscriber(invite, listen=LOOPBACK) as worker:
        for step in range(ROUNDS + 1):
            before = spent(worker)
            worker.wait(step)
            pipe.send(spent(worker) - before)


@click.command(help=__doc__)
@click.option("--size-mb", default=1000)
def main(size_mb: int) -> None:
    rng, context = np.random.default_rng(0), multiprocessing.get_context("spawn")
    weights, (ours, theirs) = {"w": rng.integers(0, 1 << 63, size_mb * 125_000)}, context.Pipe()
    options = {"listen": LOOPBACK, "store": "memory", "codec": "fast"}
    with tempfile.TemporaryDirectory() as folder, BlockingPublisher(folder, **options) as publisher:
        publisher.publish(weights).result()
        context.Process(target=work, args=(publisher.invite, theirs), daemon=True).start()
        theirs.close()
        rounds = []
        for number in range(2 * ROUNDS + 1):
            before = spent(publisher)
            if number > ROUNDS:
                weights["w"] *= 0x2545F4914F6CDD1D
                publisher.publish(weights)
            received = ours.recv()
            rounds.append((spent(publisher) - before, received))
    rows = [("", "the loop", "the whole process")]
    for name, found in (("a snapshot", rounds[1:ROUNDS]), ("patches", rounds[ROUNDS + 2 :])):
        for end, verb in enumerate(("sending", "receiving")):
            costs = (median(1e9 * r[end][n] / r[end][2] for r in found) for n in (0, 1))
            rows.append((f"{verb} {name}", *(f"{seconds:.2f} s" for seconds in costs)))
    show(f"{machine()}; CPU for each GB on the wire, as medians", rows)


if __name__ == "__main__":
    main()
