"""Each stage of a version alone, on one thread and on two: python -m benchmarks.stages

The share of the work that holds the GIL is sampled by py-spy, from the `bench` extra.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import ml_dtypes
import numpy as np

from benchmarks.measuring import Contestant, machine, race, show
from benchmarks.worker import Model
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.node.tensors.write.binding import PlainPlacement
from pulsecast.sim import calibration
from pulsecast.sim.stepping import Stepper

TENSORS, LANES = 14, 4096 * 14336  # 1.6 GB of an 8B model's largest matrices
SAMPLED_S = 4


class Stages:
    """What nodes do with a step, each part ready to be done again and again."""

    def __init__(self, model: Model) -> None:
        self._weights, self._flips = model
        self._stepper = Stepper(self._weights)
        self._live = {name: array.copy() for name, array in self._weights.items()}
        for lanes, places, bits in self._flips:
            lanes[places] ^= bits

    def all(self, threads: int) -> Iterator[tuple[str, Contestant]]:
        stepper = self._stepper
        yield "BLAKE3", Contestant(lambda: stepper.hash(threads))
        yield "compare", Contestant(lambda: stepper.capture(self._weights, threads), self._rewind)
        for name in ("fast", "small"):

            def encode(is_fast: bool = name == "fast") -> list[Any]:
                return stepper.encode(self._new, is_fast, threads)

            self._hand_over()
            decode = partial(stepper.decode, *stepper.patch_of(encode()), threads)
            yield f"encode, {name}", Contestant(encode, self._hand_over)
            yield f"decode, {name}", Contestant(decode, self._rewind)
        self._rewind()
        layout, log, names = stepper.layout, ChangeLog(stepper.layout), itertools.count()
        placement = PlainPlacement(self._live, Listing.for_layout(layout, {}), None, None)
        before, held = (
            Mark(stepper.host),
            dict(zip(layout.blocks, stepper.host.blocks, strict=True)),
        )

        def write(steps: list[Any]) -> None:
            for changes in steps:
                log.add(changes.blocks, changes)
            mark = Mark(log, b"%d" % next(names))
            assert not placement.write(SimpleNamespace(mark=mark, fetch=held.get), threads)

        write([])
        decode()
        forth = Mark(stepper.host, b"next").since(before).steps
        back = [changes.reverse() for changes in forth]
        write(forth)
        yield "into the model", Contestant(lambda: write(forth), lambda: write(back))

    def _rewind(self) -> None:
        self._new = None
        self._stepper.rewind()

    def _hand_over(self) -> None:
        self._rewind()
        self._new = self._stepper.capture(self._weights, 1)


def timed_work(work: Callable[[], object]) -> None:
    """Samples are counted under this function's name."""
    work()


def gil_share(stage: Contestant) -> float:
    counts = []
    for only in (["--gil"], []):
        with tempfile.NamedTemporaryFile("r") as out:
            spy = [Path(sys.executable).with_name("py-spy"), "record", "--pid", str(os.getpid())]
            spy += [
                "-f",
                "raw",
                "-o",
                out.name,
                "-d",
                str(SAMPLED_S),
                "-r",
                "1000",
                "--nonblocking",
            ]
            sampler = subprocess.Popen([*spy, *only], stdout=subprocess.DEVNULL)
            while sampler.poll() is None:
                stage.prepare()
                timed_work(stage.work)
            counts.append(sum(int(line.split()[-1]) for line in out if "timed_work" in line))
    return counts[0] / counts[1]


@click.command(help=__doc__)
@click.option("--gil", is_flag=True, help="Also sample the GIL, which takes a minute.")
def main(gil: bool) -> None:
    rng = np.random.default_rng(0)
    master = rng.standard_normal(LANES, np.float32) * np.float32(0.02)
    after = master + rng.standard_normal(LANES, np.float32) * np.float32(calibration.STEP)
    old, new = (side.astype(ml_dtypes.bfloat16) for side in (master, after))
    places = np.flatnonzero(moves := old.view("u2") ^ new.view("u2"))
    weights = {f"layers.{n}": np.roll(old, n) for n in range(TENSORS)}
    flips = [
        (w.view("u2"), (places + n) % LANES, moves[places]) for n, w in enumerate(weights.values())
    ]
    stages = Stages((weights, flips))
    field = {(name, n): stage for n in (1, 2) for name, stage in stages.all(n)}
    times_s, rows = (
        race(field, 5),
        [("", "one thread", "in passes", "two threads", "holds the GIL")],
    )
    for name in [name for name, threads in field if threads == 1]:
        one, two = times_s[name, 1], times_s[name, 2]
        held = f"{gil_share(field[name, 1]):.1%}" if gil else ""
        passes = one / times_s["BLAKE3", 1]
        rows.append((name, f"{one * 1000:.0f} ms", f"{passes:.2f}", f"{one / two:.2f}x", held))
    show(f"{machine()}; the best of 5 rounds", rows)


if __name__ == "__main__":
    main()
