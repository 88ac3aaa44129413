"""Delivery in the simulator, as medians over seeds: python -m benchmarks.swarm"""

import multiprocessing
import resource
import time
from statistics import median
from typing import Any

import click

from benchmarks.measuring import machine
from pulsecast.sim import Result, load_scenario, simulate

# A cold joiner's snapshot takes minutes of simulated time, so faults run on a smaller swarm.
SMALL = {"workers": 200, "model_mb": 2000}
CASES: dict[str, dict[str, Any]] = {
    "10 workers": {"workers": 10},
    "200 workers": SMALL,
    "200, 1% replaced": SMALL | {"faults": [{"kind": "churn", "share": 0.01}]},
    "200, 10% silent": SMALL | {"faults": [{"kind": "silent"}]},
    "200, 10% lie": SMALL | {"faults": [{"kind": "liars"}]},
    "200, 100 joiners": SMALL | {"faults": [{"kind": "joiners", "count": 100, "at_s": -10}]},
    "geo-1000": {},
    "geo-1000, slow start": {"network.slow_start_after_idle": True},
    "geo-1000, 108 MB": {"patch_mb": 108},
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
            found = [next(runs) for _ in range(seeds)]
            cells = [f"{key} {median(run[key] for run in found):.2f}" for key in found[0]]
            print(f"{name:22}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
