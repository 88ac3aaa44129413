"""Measuring this machine's rates, with the code that nodes run, as a scenario's `[machine]`."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.sim.costs import time_share
from pulsecast.sim.scenario import RATED_CORES, Machine
from pulsecast.sim.stepping import Stepper

TENSORS, WEIGHTS = 8, 1 << 24  # 268 MB, which no cache holds; large models' tensors are this large
STEP = 3e-7  # the size of an update that changes about 1.2% of such weights, as RL steps do
ROUNDS = 10
DOUBTFUL_SERIAL_SHARE = 0.7  # at which a second core adds under a fifth
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class _Times(NamedTuple):
    """Seconds for one version."""

    compare_s: float
    hash_s: float
    scan_s: float  # to decode a small patch of few changes, which reads the whole model
    small_s: float  # the mean of both ends, without those two
    fast_s: float


class _Bench:
    """A random model, with a usual step and one of few changes."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        master = rng.standard_normal(WEIGHTS, np.float32) * np.float32(0.02)
        noise = rng.standard_normal(WEIGHTS, np.float32) * np.float32(STEP)
        self.old, self._next, self._near = (
            {f"layers.{n}": np.roll(side, n).astype(ml_dtypes.bfloat16) for n in range(TENSORS)}
            for side in (master, master + noise, master + noise / 200)
        )
        self._stepper = Stepper(self.old)
        self.model_mb = self._stepper.layout.size_bytes / 1e6
        self.patch_mb: dict[bool, float] = {}  # by whether it is the fast method's

    def times(self, counts: set[int]) -> dict[int, _Times]:
        """The best, by count of threads. The counts take turns, since a machine's speed drifts."""
        rounds = [{threads: self._round(threads) for threads in counts} for _ in range(ROUNDS)]
        return {
            threads: _Times(*map(min, zip(*(found[threads] for found in rounds), strict=True)))
            for threads in counts
        }

    def _round(self, threads: int) -> _Times:
        stepper = self._stepper

        def timed(work: Callable[..., Any], *given: Any) -> tuple[Any, float]:
            started = time.perf_counter()
            return work(*given, threads), time.perf_counter() - started

        def code(weights: dict[str, Any], is_fast: bool) -> tuple[float, float, float]:
            stepper.rewind()
            new, compare_s = timed(stepper.capture, weights)
            coded, encode_s = timed(stepper.encode, new, is_fast)
            data, places = stepper.patch_of(coded)
            self.patch_mb[is_fast] = len(data) / 1e6
            del new
            stepper.rewind()
            return compare_s, encode_s, timed(stepper.decode, data, places)[1]

        scan_s, hash_s = code(self._near, False)[2], timed(stepper.hash)[1]
        (compare_s, *small), (_, *fast) = code(self._next, False), code(self._next, True)
        small_s, fast_s = (sum(small) - hash_s) / 2 - scan_s, (sum(fast) - hash_s) / 2
        return _Times(compare_s, hash_s, scan_s, max(small_s, scan_s / 9), max(fast_s, scan_s / 9))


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
        return scale * bench.patch_mb[is_fast] / seconds

    return {
        "receive_mb_s": _receive_rate(bench.old, threads),
        "hand_over_mb_s": scale * bench.model_mb / many.compare_s,
        "encode_mb_s": scale * bench.model_mb / many.hash_s,
        "apply_mb_s": scale * bench.model_mb / many.scan_s,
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
