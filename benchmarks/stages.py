"""Each stage of a version alone, on one thread and on two: python -m benchmarks.stages

The share of the work that holds the GIL is sampled by py-spy, from the `bench` extra.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import torch

from benchmarks import traces
from benchmarks.end_to_end_agents import Trace
from benchmarks.measuring import Contestant, machine, race, show
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.table import digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.codec.patch.differ import encode_in_place
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.node.publish.sources import SourceReader, TensorSource
from pulsecast.node.tensors.write.binding import PlainPlacement

SAMPLED_S = 5


class Stages:
    """What nodes do with the late trace's step, each part ready to be done again and again."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._reader = trace, SourceReader(None, (), None, False, None, {})
        trace.step_to(0)
        self._old = self._capture(None, 1)
        self._host, self._blocks = self._old.host, range(len(self._old.layout.blocks))
        self._hashes = [digest(block) for block in self._host.blocks]
        trace.step_to(1)

    def all(self, threads: int) -> Iterator[tuple[str, Contestant]]:
        def each(work: Callable[[int], Any]) -> list[Any]:
            return list(ordered_map(work, self._blocks, threads))

        yield "BLAKE3", Contestant(lambda: each(lambda i: digest(self._host.blocks[i])))
        yield "compare", Contestant(lambda: self._capture(self._host, threads), self._rewind)
        for name in ("fast", "small"):

            def encode(is_fast: bool = name == "fast") -> list[Any]:
                old, new = self._old, self._new
                return each(lambda i: encode_in_place(old, self._hashes[i], new, i, is_fast).frame)

            self._hand_over()
            frames = encode()

            def decode(frames: list[Any] = frames) -> list[Any]:
                return each(lambda i: frames[i] and self._host.apply_frame(i, frames[i]))

            yield f"encode, {name}", Contestant(encode, self._hand_over)
            yield f"decode, {name}", Contestant(decode, self._rewind)
        self._rewind()
        layout, log = self._host.layout, ChangeLog(self._host.layout)
        forth = {index: changes for index, changes in enumerate(decode()) if changes}
        back = {index: changes.reverse() for index, changes in forth.items()}
        listing, names = Listing.for_layout(layout, {}), itertools.count()
        placement = PlainPlacement(self._trace.module, listing, None, None)
        held = dict(zip(layout.blocks, self._host.blocks, strict=True))

        def write(step: dict[int, Any]) -> None:
            for index, changes in step.items():
                log.add(index, [changes], b"")
            mark = Mark(log, b"%d" % next(names))
            version: Any = SimpleNamespace(mark=mark, fetch=lambda block, **_: held[block])
            assert not placement.write(version, threads)

        write({})
        yield "into the model", Contestant(lambda: write(forth), lambda: write(back))

    def _capture(self, host: HostCopy | None, threads: int) -> View:
        source = TensorSource(self._reader, host, threads)
        source.add(self._trace.module)
        return source.finish()[0]

    def _rewind(self) -> None:
        self._new = None
        for index in self._blocks:
            self._host.move_to(index, self._old)

    def _hand_over(self) -> None:
        self._rewind()
        self._new = self._capture(self._host, 1)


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
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
@click.option("--gil", is_flag=True, help="Also sample the GIL, which takes a minute.")
def main(root: Path, gil: bool) -> None:
    torch.set_num_threads(1)
    stages = Stages(Trace([str(file) for file in traces.recorded(root, "late")], 1))
    field = {(name, n): stage for n in (1, 2) for name, stage in stages.all(n)}
    times_s, rows = (
        race(field, 15),
        [("", "one thread", "in passes", "two threads", "holds the GIL")],
    )
    for name in [name for name, threads in field if threads == 1]:
        one, two = times_s[name, 1], times_s[name, 2]
        held = f"{gil_share(field[name, 1]):.1%}" if gil else ""
        passes = one / times_s["BLAKE3", 1]
        rows.append((name, f"{one * 1000:.0f} ms", f"{passes:.2f}", f"{one / two:.2f}x", held))
    show(f"{machine()}; the best of 15 rounds", rows)


if __name__ == "__main__":
    main()
