"""A recorded step, sent under a byte budget until nothing is owed: python -m benchmarks.budget"""

import tempfile
from itertools import count
from pathlib import Path

import click

from benchmarks import traces
from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import show
from pulsecast.codec import hash_checkpoint
from pulsecast.node import BlockingPublisher, BlockingSubscriber, Budget

BUDGET_BYTES = 250_000


@click.command(help=__doc__)
@click.option("--traces", "recorded", type=click.Path(path_type=Path), default="traces")
def main(recorded: Path) -> None:
    old, new = traces.recorded(recorded, "early")
    budget, rows = Budget(size_bytes=BUDGET_BYTES), [("version", "bytes", "weights still owed")]
    with (
        tempfile.TemporaryDirectory() as state,
        BlockingPublisher(state, listen=LOOPBACK, budget=budget) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber,
    ):
        subscriber.wait(publisher.publish(old, 0).step)
        for step in count(1):
            version = publisher.publish(new, step).result()
            assert subscriber.wait(step).hash == version.hash
            figures = version.sequence, version.patch_bytes, version.owed_weights
            rows.append(tuple(f"{figure:,}" for figure in figures))
            if not version.owed_weights:
                break
    assert version.hash == hash_checkpoint(new)
    show(f"A budget of {BUDGET_BYTES:,} bytes; the last version is the trainer's", rows)


if __name__ == "__main__":
    main()
