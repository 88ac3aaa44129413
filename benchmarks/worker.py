"""What a version costs a worker's whole process: python -m benchmarks.worker

The worker has a memory store and one core, and takes versions by the fast method from a publisher
on the other core. Its CPU is counted from one version being there to take until the next is. A
pass is BLAKE3 over the model, in the worker's process.
"""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import click
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import machine, show
from pulsecast.codec.model.table import BlockTable, digests
from pulsecast.node import BlockingPublisher, BlockingSubscriber

VERSIONS, FIRST_TIMED = 12, 4
Model = tuple[dict[str, Any], list[tuple[Any, Any, Any]]]  # and (lanes, places, bits to flip)


def traced(root: Path, share: float, repeats: int) -> Model:
    """The late trace, with so much of its step.

    Its copies are the same memory, so that a large model fits beside the two nodes. Each is shifted
    by a weight, so that no block repeats.
    """
    from benchmarks import traces  # which imports torch, and the worker's memory is measured

    old, new = (load_file(file) for file in traces.recorded(root, "late"))
    rng, weights, flips = np.random.default_rng(0), {}, []
    for name, tensor in old.items():
        moves = tensor.view("u2").ravel() ^ new[name].view("u2").ravel()
        places = np.flatnonzero(moves)
        places = places[rng.random(len(places)) < share]
        live = np.resize(tensor, tensor.size + repeats)
        weights |= {f"{copy}.{name}": live[copy:][: tensor.size] for copy in range(repeats)}
        flips.append((live.view("u2"), places, moves[places]))
    return weights, flips


def even(tensors: int, lanes: int, changes: int) -> Model:
    """Tensors of one size, with so many changes in each."""
    rng = np.random.default_rng(0)
    flat = rng.integers(0x3000, 0x3D00, tensors * lanes, np.uint16)
    starts = np.arange(tensors * changes) * (lanes // changes)
    places = starts + rng.integers(0, lanes // changes, len(starts))
    rows = flat.view(ml_dtypes.bfloat16).reshape(tensors, lanes)
    return {f"layers.{n}.weight": row for n, row in enumerate(rows)}, [(flat, places, 1)]


def _memory_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def work(invite: str, pipe: Any, applies: bool, state: Path | None) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    options = {"listen": LOOPBACK, "threads": 1, "store": "disk" if state else "memory"}
    with BlockingSubscriber(invite, state, **options) as subscriber:
        mine = subscriber.wait().weights() if applies else None
        for step in range(VERSIONS):
            update = subscriber.wait(step)
            arrived, arrived_at = time.process_time(), time.monotonic()
            update.apply_to(mine) if applies else update.mark_served()
            pipe.send((arrived, arrived_at, time.process_time() - arrived))
        local, hashes_s, peak_bytes = update._local, [], _memory_bytes()
        blocks = [*map(local.read, local.layout.blocks)] if state else local.weights.host.blocks
        for _ in range(3):
            started = time.thread_time()
            hashes = digests(blocks)
            hashes_s.append(time.thread_time() - started)
        pipe.send((median(hashes_s), peak_bytes, BlockTable(local.layout, hashes).version.hex()))


def run(model: Model, codec: str, applies: bool, disk: Path | None) -> dict[str, float]:
    (weights, flips), context = model, multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    options = {"listen": LOOPBACK, "store": "memory", "codec": codec, "threads": 1}
    with (
        tempfile.TemporaryDirectory(dir=disk) as folder,
        BlockingPublisher(Path(folder, "publisher"), **options) as publisher,
    ):
        given = publisher.invite, theirs, applies, disk and Path(folder, "worker")
        worker = context.Process(target=work, args=given, daemon=True)
        worker.start()
        theirs.close()
        rounds = []
        for step in range(VERSIONS):
            for lanes, places, bits in flips:
                lanes[places] ^= bits
            time.sleep(3 * (step == 1))  # for its kernels to load
            started, version = time.monotonic(), publisher.publish(weights, step).result()
            cpu_s, arrived_at, apply_s = ours.recv()
            rounds.append((cpu_s, arrived_at - started, apply_s))
        hash_s, peak_bytes, found = ours.recv()
        worker.join()
    if found != version.hash:
        raise click.ClickException("the worker has another version")
    cpus, walls, applyings = np.array(rounds[FIRST_TIMED - 1 :]).T
    return {
        "cpu_s": median(np.diff(cpus) - applyings[:-1] * applies),
        "wall_s": median(walls[1:]),
        "apply_s": median(applyings[1:]),
        "hash_s": hash_s,
        "peak": peak_bytes / version.model_bytes,
        "model_bytes": version.model_bytes,
        "patch_bytes": version.patch_bytes,
    }


def cases(root: Path, repeats: tuple[int, ...]) -> Iterator[tuple[str, Callable[[], Model], str]]:
    for count in repeats:
        yield "1.2% changed", lambda count=count: traced(root, 1, count), "fast"
        yield "0.1% changed", lambda count=count: traced(root, 0.1 / 1.18, count), "fast"
    yield "1.2%, small method", lambda: traced(root, 1, repeats[0]), "small"
    yield "4,000 blocks, one change each", lambda: even(4000, 128 << 10, 1), "fast"
    yield "100,000 tensors, 1.2% changed", lambda: even(100_000, 4096, 49), "fast"


@click.command(help=__doc__)
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
@click.option("--repeats", type=int, multiple=True, default=[1], help="Copies of the trace.")
@click.option("--only", default="", help="The cases whose names begin so.")
@click.option("--apply", "applies", is_flag=True, help="Also time `apply_to` on a mapping.")
@click.option("--disk", type=click.Path(path_type=Path), help="Give it a disk store under this.")
def main(root: Path, repeats: tuple[int, ...], only: str, applies: bool, disk: Path | None) -> None:
    rows = [("", "model", "patch", "CPU", "passes", "from publish", "peak memory", "apply_to")]
    for name, make, codec in cases(root, repeats):
        if name.startswith(only):
            found = run(make(), codec, applies, disk)
            rows.append(
                (
                    name,
                    f"{found['model_bytes'] / 1e9:.2f} GB",
                    f"{found['patch_bytes']:,}",
                    f"{found['cpu_s'] * 1000:.1f} ms",
                    f"{found['cpu_s'] / found['hash_s']:.2f}",
                    f"{found['wall_s'] * 1000:.0f} ms",
                    f"{found['peak']:.2f} models",
                    f"{found['apply_s'] / found['hash_s']:.2f} passes" * applies,
                )
            )
    show(f"{machine()}; medians of {VERSIONS - FIRST_TIMED} versions", rows)


if __name__ == "__main__":
    main()
