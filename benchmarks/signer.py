"""A sharded trainer's first rank, with a 1T model's frames: python -m benchmarks.signer

It puts the owners' frames in order, and makes the patch, its signed segments and its table. The
frames are made up, and their way over gloo is left out. A pass is BLAKE3 over the patch.
"""

import time
from collections import deque
from types import SimpleNamespace

import click
import numpy as np

from benchmarks.measuring import machine, show
from pulsecast.codec.model.layout import BLOCK_BYTES, Layout, TensorSpec
from pulsecast.codec.model.table import BlockTable, Hashes, digest
from pulsecast.codec.patch import differ
from pulsecast.codec.patch.container import PatchWriter
from pulsecast.codec.patch.frames import Method
from pulsecast.node.publish.segmenter import Segmenter
from pulsecast.node.publish.sharded.owner import ANSWER_BYTES, Answer
from pulsecast.node.publish.sharded.remote import in_order
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.records import piece_bytes_for
from pulsecast.protocol.wire.segments import StreamHeader

RUN_BLOCKS = 16  # that an owner codes at once


def sign(blocks: int, ranks: int, frame_bytes: int) -> tuple[float, float]:
    """The CPU time, and that of a pass."""
    rng = np.random.default_rng(0)
    weights = SimpleNamespace(layout=Layout([TensorSpec("w", "U8", (blocks, BLOCK_BYTES))]))
    base = BlockTable(weights.layout, Hashes.unknown(len(weights.layout.blocks)))
    indices = [np.arange(rank, blocks, ranks) for rank in range(ranks)]
    data = memoryview(bytes([Method.CHECKED_FAST]) * (RUN_BLOCKS * frame_bytes))

    def answers(count: int) -> deque[Answer]:
        sizes = (
            np.full(min(RUN_BLOCKS, count - at), frame_bytes) for at in range(0, count, RUN_BLOCKS)
        )
        return deque(Answer(rng.bytes(32 * len(s)), s.tobytes(), data[: s.sum()]) for s in sizes)

    waiting = [answers(len(own)) for own in indices]
    header = StreamHeader(1, 2, 0, bytes(32), piece_bytes_for(blocks * frame_bytes))
    segmenter = Segmenter(header, blocks * frame_bytes, Key(bytes(32)), lambda _: None)

    def take(rank: int) -> list[Answer]:
        count = min(len(waiting[rank]), ANSWER_BYTES // len(data) + 1)
        return [waiting[rank].popleft() for _ in range(count)]

    started, writer = time.process_time(), PatchWriter(segmenter.wrote, blocks, segmenter.framed)
    differ.assemble(
        differ.Side(weights, base), differ.Side(weights), in_order(indices, take), writer
    )
    assert segmenter.finish() and min(writer.frames) > 0
    signed, piece = time.process_time(), bytes(4 << 20)
    deque(map(digest, [piece] * 100), maxlen=0)
    return signed - started, (time.process_time() - signed) * blocks * frame_bytes / (
        100 * len(piece)
    )


@click.command(help=__doc__)
def main() -> None:
    sign(5000, 8, 100)  # which loads the kernels
    rows = [("blocks", "ranks", "patch", "CPU", "for a block", "passes")]
    for blocks, frame_bytes in ((50_000, 50), (500_000, 50), (500_000, 3000), (500_000, 30_000)):
        cpu_s, pass_s = sign(blocks, 512, frame_bytes)
        costs = f"{cpu_s:.2f} s", f"{cpu_s / blocks * 1e6:.1f} µs", f"{cpu_s / pass_s:.1f}"
        rows.append((f"{blocks:,}", 512, f"{blocks * frame_bytes / 1e6:,.0f} MB", *costs))
    show(machine(), rows)


if __name__ == "__main__":
    main()
