"""The codec's size, speed and memory: python -m benchmarks.codec"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from benchmarks import baselines, traces
from benchmarks.baselines import Arrays, lanes
from benchmarks.measuring import Contestant, machine, race, show, watched
from pulsecast.codec import apply, diff, version_hash
from pulsecast.codec.files import header
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.codec.model.table import BlockTable, digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch.differ import Side, write_patch

METHODS: dict[str, tuple[Callable[..., Any], Callable[..., None], Callable[[Any], int]]] = {
    "pulsecast": (diff, apply, len),
    "pulsecast, 2 threads": (partial(diff, threads=2), partial(apply, threads=2), len),
    "PULSE, unverified": (baselines.pulse_diff, baselines.pulse_apply, lambda patch: len(patch[0])),
    "XOR + zstd, unverified": (baselines.xor_diff, baselines.xor_apply, lambda p: sum(map(len, p))),
    "full zstd, unverified": (
        baselines.full_diff,
        baselines.full_apply,
        lambda p: sum(map(len, p)),
    ),
}


def copy_into(target: Arrays, source: Arrays) -> None:
    for name, array in source.items():
        lanes(target[name])[:] = lanes(array)


def contestants(old: Arrays, new: Arrays, method: str) -> tuple[int, Contestant, Contestant]:
    """A method's patch size, and its diff and its apply, checked once and ready to be timed."""
    encode, decode, size_of = METHODS[method]
    held, patch = {name: array.copy() for name, array in old.items()}, encode(old, new)
    decode(held, patch)
    assert version_hash(held) == version_hash(new)
    applying = Contestant(lambda: decode(held, patch), lambda: copy_into(held, old))
    return size_of(patch), Contestant(lambda: encode(old, new)), applying


def regime(name: str, old: Arrays, new: Arrays) -> None:
    known = Side(ArrayWeights(old), BlockTable.of(ArrayWeights(old)))
    scratch, sizes = {name: array.copy() for name, array in old.items()}, {}
    flat = [array.reshape(-1).view(np.uint8) for array in new.values()]
    field = {
        "hash": Contestant(lambda: list(map(digest, flat))),
        "hash, 2 threads": Contestant(lambda: list(ordered_map(digest, flat, threads=2))),
        "memcpy": Contestant(lambda: copy_into(scratch, new)),
        "pulsecast, old hashes known": Contestant(
            lambda: write_patch(known, Side(ArrayWeights(new)), len)
        ),
    }
    for method in METHODS:
        sizes[method], field[method], field[f"{method} apply"] = contestants(old, new, method)
    times_s = race(field)
    passes = {n: f"{s * 1000:.0f} ms = {s / times_s['hash']:.2f}" for n, s in times_s.items()}
    size = sum(array.nbytes for array in new.values())
    changed = sum(int(np.count_nonzero(lanes(old[n]) != lanes(new[n]))) for n in new)
    entropy = baselines.entropy_bytes(old, new)
    rows = [("", "bytes", "per change", "x entropy", "diff, BLAKE3 passes", "apply")]
    for method, patch in sizes.items():
        ratios = f"{patch / changed:.2f}", f"{patch / entropy:.3f}"
        rows.append((method, f"{patch:,}", *ratios, passes[method], passes[f"{method} apply"]))
    for other in ("pulsecast, old hashes known", "memcpy", "hash, 2 threads"):
        rows.append((other, "", "", "", passes[other], ""))
    whole = len(diff({}, new)) / size
    facts = f"{2 * changed / size:.2%} changed, BLAKE3 {size / times_s['hash'] / 1e9:.1f} GB/s"
    show(f"{name}: {facts}, entropy {entropy:,.0f} bytes, whole blocks {whole:.1%} of raw", rows)


def densities(weights: Arrays) -> None:
    rng = np.random.default_rng(0)
    old = np.concatenate([a.reshape(-1) for a in list(weights.values())[-20:]])[: 4 << 20]
    kinds = {
        "one step": (lanes(old) + 1).view(old.dtype),
        "low bit flipped": (lanes(old) ^ 1).view(old.dtype),
        "noise": (old.astype("f4") + rng.normal(0, 0.01, len(old))).astype(old.dtype),
        "redrawn": rng.permutation(old),
        "zeroed": np.zeros_like(old),
    }
    shares = (0.0001, 0.001, 0.01, 0.1, 0.3, 0.5, 0.9, 1)
    rows = [("change", *(f"{share:.2%}" for share in shares))]
    headers = len(diff({"w": old}, {"w": old})) + 2 * 36
    for kind, changed in kinds.items():
        ratios = []
        for share in shares:
            pair = {"w": old}, {"w": np.where(rng.random(len(old)) < share, changed, old)}
            rival = min(len(baselines.xor_diff(*pair)[0]), len(diff({}, pair[1])) - headers)
            ratios.append(f"{(len(diff(*pair)) - headers) / rival:.3f}")
        rows.append((kind, *ratios))
    show("Patch size over the smaller of XOR + zstd and whole blocks, by density", rows)


def many_tensors(old: Arrays, new: Arrays) -> None:
    flat = [np.concatenate([side[n].reshape(-1) for n in sorted(side)]) for side in (old, new)]
    field = {}
    for count in (300, 18_000):
        pair = [
            {f"t.{i:05}": a.copy() for i, a in enumerate(np.array_split(f, count))} for f in flat
        ]
        _, field[f"diff, {count:,}"], field[f"apply, {count:,}"] = contestants(*pair, "pulsecast")
    rows = [(name, f"{seconds * 1000:.0f} ms") for name, seconds in sorted(race(field).items())]
    show("The same bytes in 300 tensors and in 18,000", rows)


def file_commands(old: Arrays, new: Arrays, repeats: tuple[int, ...], scratch: Path) -> None:
    rows: list[tuple[str, ...]] = [("model", "hash", "diff", "apply")]
    for times in repeats:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            paths = [Path(folder) / f"{name}.safetensors" for name in ("old", "new", "out")]
            for path, weights in zip(paths, (old, new), strict=False):
                _write_repeated(path, weights, times)
            patch, size = Path(folder) / "patch", paths[0].stat().st_size
            run = [sys.executable, "-m", "pulsecast.cli"]
            results = [
                watched([*run, "hash", paths[1]]),
                watched([*run, "diff", *paths[:2], "-o", patch]),
            ]
            paths[1].unlink()
            results.append(watched([*run, "apply", paths[0], patch, "-o", paths[2]]))
        cells = [f"{seconds:.1f} s, {peak / 1e6:.0f} MB" for seconds, peak in results]
        rows.append((f"{size / 1e9:.2f} GB", *cells))
    show("File commands: time with start-up, and peak anonymous memory", rows)


def _write_repeated(path: Path, weights: Arrays, times: int) -> None:
    """The model `times` over, each copy rotated so that no two blocks are equal."""
    flat = np.concatenate([lanes(weights[name]) for name in sorted(weights)])
    layout = Layout(TensorSpec(f"copy.{n:03}", "BF16", flat.shape) for n in range(times))
    with path.open("wb") as file:
        file.write(header.build(layout))
        for copy in range(times):
            file.write(np.roll(flat, copy).data)


@click.command(help=__doc__)
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
@click.option(
    "--only", type=click.Choice(["regimes", "densities", "tensors", "files"]), multiple=True
)
@click.option("--repeats", type=int, multiple=True, default=[1, 10], help="52 makes 14 GB.")
def main(root: Path, only: tuple[str, ...], repeats: tuple[int, ...]) -> None:
    print(machine(), f"(bf16 by ml_dtypes {ml_dtypes.__version__})")

    def pair(name: str) -> list[Arrays]:
        return [{n: a.copy() for n, a in load_file(f).items()} for f in traces.recorded(root, name)]

    for name in traces.REGIMES if "regimes" in only or not only else ():
        regime(name, *pair(name))
    old, new = pair("early")
    if "densities" in only or not only:
        densities(old)
    if "tensors" in only or not only:
        many_tensors(old, new)
    if "files" in only or not only:
        file_commands(old, new, repeats, root)


if __name__ == "__main__":
    main()
