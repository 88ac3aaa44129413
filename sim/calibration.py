"""Measuring this machine's rates, with the code that nodes run, as a scenario's `[machine]`."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pulsecast.codec.model.table import digest
from pulsecast.codec.parallel import ordered_map
from pulsecast.codec.patch.differ import encode_in_place
from pulsecast.codec.patch.host_copy import HostCopy, View
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.publish.sources import SourceReader, TensorSource
from pulsecast.sim.costs import time_share
from pulsecast.sim.scenario import RATED_CORES, Machine

TENSORS, WEIGHTS = 8, 1 << 24  # 268 MB, which no cache holds; large models' tensors are this large
STEP = 3e-7  # the size of an update that changes about 1.2% of such weights, as RL steps do
ROUNDS = 10
DOUBTFUL_SERIAL_SHARE = 0.7  # at which a second core adds under a fifth
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class _Times(NamedTuple):
    """Seconds for one version. Coding is the mean of both ends, each of which also hashes."""

    compare_s: float
    hash_s: float
    small_s: float
    fast_s: float


class _Bench:
    """Two versions of a random model, and a host copy that can be stepped between them."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        master = rng.standard_normal(WEIGHTS, np.float32) * np.float32(0.02)
        after = master + rng.standard_normal(WEIGHTS, np.float32) * np.float32(STEP)
        self.old, self._next = (
            {f"layers.{n}": np.roll(side, n).astype(ml_dtypes.bfloat16) for n in range(TENSORS)}
            for side in (master, after)
        )
        self._reader = SourceReader(None, (), None, False, None, {})
        self._base = self._capture(self.old, None, 1)
        self._host = self._base.host
        self._hashes = [digest(block) for block in self._host.blocks]
        self.model_mb = self._base.layout.size_bytes / 1e6
        self.patch_mb: dict[bool, float] = {}  # by whether it is the fast method's

    def times(self, counts: set[int]) -> dict[int, _Times]:
        """The best, by count of threads. The counts take turns, since a machine's speed drifts."""
        rounds = [{threads: self._round(threads) for threads in counts} for _ in range(ROUNDS)]
        return {
            threads: _Times(*map(min, zip(*(found[threads] for found in rounds), strict=True)))
            for threads in counts
        }

    def _round(self, threads: int) -> _Times:
        host, blocks = self._host, range(len(self._hashes))

        def each(work: Callable[[int], Any]) -> tuple[list[Any], float]:
            started = time.perf_counter()
            return list(ordered_map(work, blocks, threads)), time.perf_counter() - started

        def code(is_fast: bool) -> tuple[float, float]:
            started = time.perf_counter()
            new = self._capture(self._next, host, threads)
            compare_s = time.perf_counter() - started
            coded, encode_s = each(
                lambda i: encode_in_place(self._base, self._hashes[i], new, i, is_fast)
            )
            each(lambda i: host.move_to(i, self._base))
            _, decode_s = each(lambda i: host.apply_frame(i, coded[i].frame))
            each(lambda i: host.move_to(i, self._base))
            self.patch_mb[is_fast] = sum(len(block.frame) for block in coded) / 1e6
            return compare_s, (encode_s + decode_s) / 2

        (compare_s, small_s), (_, fast_s) = code(False), code(True)
        _, hash_s = each(lambda i: digest(host.blocks[i]))
        return _Times(compare_s, hash_s, small_s, fast_s)

    def _capture(self, weights: dict[str, Any], host: HostCopy | None, threads: int) -> View:
        source = TensorSource(self._reader, host, threads)
        source.add(weights)
        view = source.finish()[0]
        assert isinstance(view, View)
        return view


def measure(threads: int, disk: Path | None = None) -> dict[str, float]:
    """Rates on `threads` cores, restated for two with the serial share that was seen."""
    bench = _Bench()
    times = bench.times({1, threads})
    many, serial_share = times[threads], Machine().serial_share
    if threads > 1:
        slowest = sum(many) / sum(times[1])
        serial_share = min(max((slowest - 1 / threads) / (1 - 1 / threads), 0.0), 1.0)
    scale = time_share(threads, serial_share) / time_share(RATED_CORES, serial_share)

    def coding_rate(is_fast: bool, seconds: float) -> float:
        return scale * bench.patch_mb[is_fast] / max(seconds - many.hash_s, seconds / 20)

    return {
        "receive_mb_s": _receive_rate(bench.old, threads),
        "hand_over_mb_s": scale * bench.model_mb / many.compare_s,
        "encode_mb_s": scale * bench.model_mb / many.hash_s,
        "apply_mb_s": scale * bench.model_mb / many.hash_s,
        "code_mb_s": coding_rate(False, many.small_s),
        "fast_code_mb_s": coding_rate(True, many.fast_s),
        "serial_share": serial_share,
        **({"write_mb_s": _write_rate(bench.old, disk)} if disk else {}),
    }


def as_toml(rates: dict[str, float], threads: int) -> str:
    lines = [f"# Measured on {threads} of this machine's cores, and restated for two."]
    if rates["serial_share"] > DOUBTFUL_SERIAL_SHARE:
        lines += [
            "# WARNING: more cores were hardly faster than one, and scenarios will assume so.",
            "# If the machine was busy, measure again when it is idle.",
        ]
    lines += ["[machine]", *(f"{key} = {round(rate, 3)}" for key, rate in rates.items())]
    return "\n".join([*lines, ""])


def _receive_rate(weights: dict[str, Any], threads: int) -> float:
    """Of a cold join on loopback, where the sender takes its share of the cores."""
    shared: dict[str, Any] = {"listen": LOOPBACK, "store": "memory", "threads": threads}
    with tempfile.TemporaryDirectory() as folder, BlockingPublisher(folder, **shared) as publisher:
        publisher.publish(weights, step=1).result()
        with BlockingSubscriber(publisher.invite, **shared) as subscriber:
            while not (status := subscriber.status()).download and status.step is None:
                time.sleep(0.005)
            started, before = time.perf_counter(), status.bytes_received
            subscriber.wait(step=1)
            received = subscriber.status().bytes_received - before
            return received / 1e6 / (time.perf_counter() - started)


def _write_rate(weights: dict[str, Any], disk: Path) -> float:
    with tempfile.TemporaryFile(dir=disk) as file:
        started = time.perf_counter()
        size = sum(file.write(array.view(np.uint8).data) for array in weights.values())
        file.flush()
        os.fsync(file.fileno())
        return size / 1e6 / (time.perf_counter() - started)
