"""Delivery in variants of geo-1000, as medians over seeds: python -m benchmarks.swarm"""

import multiprocessing
import resource
import time
from statistics import median
from typing import Any

import click

from benchmarks.measuring import machine
from pulsecast.sim import Result, load_scenario, simulate

SMALL_MODEL = {"model_mb": 2000}  # a 14 GB snapshot takes many minutes to simulate
JOINERS = {"faults": [{"kind": "joiners", "count": 100, "at_s": -10}]}
CASES: dict[str, dict[str, Any]] = {
    "10": {"workers": 10},
    "100": {"workers": 100},
    "calm": {},
    "slow-start": {"network.slow_start_after_idle": True},
    "108MB": {"patch_mb": 108},
    "replaced": SMALL_MODEL | {"faults": [{"kind": "churn", "share": 0.01}]},
    "silent": {"faults": [{"kind": "silent"}]},
    "liars": {"faults": [{"kind": "liars"}]},
    "joiners": SMALL_MODEL | JOINERS,
    "joiners-14GB": JOINERS,
}


def one(changes: dict[str, Any]) -> dict[str, float]:
    started = time.process_time()
    result: Result = simulate(load_scenario("geo-1000", changes))
    figures = {
        "p50_s": result.p50_s,
        "p99_s": result.p99_s,
        "last/bound": result.last_s / result.bound_s,
        "origin_copies": result.origin_copies,
        "overhead_%": 100 * (result.duplicate_bytes + result.control_bytes) / result.payload_bytes,
        "cpu_s": time.process_time() - started,
        "memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    if result.joiners:
        figures["joiner/bound"] = result.joiners.worst_over_bound
        figures["origin_snapshots"] = result.joiners.origin_snapshots
    return figures


@click.command(help=__doc__)
@click.option("--seeds", default=5, show_default=True)
@click.option("--only", type=click.Choice(list(CASES)), multiple=True)
def main(seeds: int, only: tuple[str, ...]) -> None:
    print(machine())
    names = only or list(CASES)
    with multiprocessing.Pool(maxtasksperchild=1) as pool:
        runs = pool.imap(
            one, [CASES[name] | {"seed": seed} for name in names for seed in range(seeds)]
        )
        for name in names:
            found = []
            for seed in range(seeds):
                found.append(next(runs))
                print(f"  seed {seed}", *_cells(found[-1:]), sep="  ", flush=True)
            print(f"{name:8}", *_cells(found), sep="  ", flush=True)


def _cells(runs: list[dict[str, float]]) -> list[str]:
    return [f"{key} {median(run[key] for run in runs):.2f}" for key in runs[0]]


if __name__ == "__main__":
    main()
