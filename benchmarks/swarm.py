"""Simulated delivery, as medians over seeds: python -m benchmarks.swarm"""

import multiprocessing
import random
import resource
import time
from statistics import median
from typing import Any

import click

from benchmarks.measuring import machine
from pulsecast.sim import Result, load_scenario, simulate
from pulsecast.sim.regions import REGIONS

SMALL_MODEL = {"model_mb": 2000}  # a 14 GB snapshot takes many minutes to simulate
JOINERS = {"faults": [{"kind": "joiners", "count": 100, "at_s": -10}]}
LATER = {"versions": 2, "step_s": 30}  # the origin learns from the first
UNEVEN = {"patch_mb": 60, "versions": 2, "step_s": 20, "settle_s": 18}
WARM = {"network.slow_start_after_idle": False}
FAULTY = {"workers": 300}  # geo-1000's faults are tried on a fleet that is quicker to simulate
NEW_SITE = {"kind": "joiners", "count": 32, "new_site": True, "regions": ["ap-south-1"], "at_s": 5}


def site(count: int, region: str, mbit: float) -> dict[str, Any]:
    links = {"up_mbit": 1e4, "down_mbit": 1e4, "site_mbit": mbit, "site_rtt_ms": 10}
    return {"count": count, "regions": [region], **links}


def mix(seed: int) -> dict[str, Any]:
    """2 to 20 sites of 1 to 100 workers, with as many small ones as large."""
    rng = random.Random(seed)
    sizes = [round(100 ** rng.random()) for _ in range(rng.randint(2, 20))]
    links = [100, 200, 500, 1000]
    return {"workers": [site(count, rng.choice(REGIONS), rng.choice(links)) for count in sizes]}


def uneven(seed: int) -> dict[str, Any]:
    """2 to 7 named sites of 1 to 12 workers. In every other fleet, the last is a lone worker."""
    rng = random.Random(seed)
    sizes = [round(12 ** rng.random()) for _ in range(rng.randint(2, 7))]
    sizes[-1] = 1 if seed % 2 else sizes[-1]
    links, facts = [100, 100, 250, 400, 1000], {"named_sites": True, "site_rtt_ms": 0}
    workers = [site(count, rng.choice(REGIONS), rng.choice(links)) | facts for count in sizes]
    return {"workers": workers, "origin.up_mbit": rng.choice([300, 600, 1000, 2000])}


GEO: dict[str, dict[str, Any]] = {
    "10": {"workers": 10},
    "100": {"workers": 100},
    "calm": {},
    "slow-start": {"network.slow_start_after_idle": True},
    "300": FAULTY,
    "108MB": FAULTY | {"patch_mb": 108},
    "replaced": FAULTY | SMALL_MODEL | {"faults": [{"kind": "churn", "share": 0.01}]},
    "silent": FAULTY | {"faults": [{"kind": "silent"}]},
    "liars": FAULTY | {"faults": [{"kind": "liars"}]},
    "joiners": FAULTY | SMALL_MODEL | JOINERS,
}
SITES: dict[str, dict[str, Any]] = {
    "thin-links": {},
    "thin-warm": WARM,
    "thin-origin": {"origin.up_mbit": 200} | LATER,
    "origin-inside": {"origin.in_site": True, "origin.region": "us-west-2"} | LATER,
    "mix": {},
    "mix-warm": WARM,
    "uneven": UNEVEN,
    "uneven-warm": UNEVEN | WARM,
    "slow-site": {
        "workers": [site(16, *p) for p in zip(REGIONS[1:], (10, 200, 200), strict=False)]
    },
    "cold-site": SMALL_MODEL | {"workers": 16, "faults": [NEW_SITE]},
    "deaths": {"faults": [{"kind": "deaths", "at_s": 0.5}]},
    "site-liars": {"faults": [{"kind": "liars"}]},
    "impostors": {"faults": [{"kind": "impostors", "at_s": -10}]},
}
TWENTY = {"workers": [site(500, REGIONS[n % 8], 200) for n in range(20)], "settle_s": 60}
ON_REQUEST = {"10000": TWENTY}  # joining through one address takes half of that minute


def one(job: tuple[str, int]) -> dict[str, float]:
    name, seed = job
    changes = (GEO | SITES | ON_REQUEST)[name]
    if made := {"mix": mix, "uneven": uneven}.get(name.removesuffix("-warm")):
        changes = changes | made(seed)
    started = time.process_time()
    base = "geo-1000" if name in GEO else "thin-links"
    result: Result = simulate(load_scenario(base, changes | {"seed": seed}))
    figures = {
        "p99_s": result.p99_s,
        "last_s": result.last_s,
        "bound_s": result.bound_s,
        "last/bound": result.last_s / result.bound_s,
        "origin_copies": result.origin_copies,
        "overhead_%": 100 * (result.duplicate_bytes + result.control_bytes) / result.payload_bytes,
        "cpu_s": time.process_time() - started,
        "memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    if result.versions > 1:
        figures["later/bound"] = result.last_s_by_version[-1] / result.bound_s
    if result.site_copies:
        figures["site_copies"] = result.site_copies
        figures["worst_site"] = max(s.copies_in for s in result.sites if s.workers)
        figures["middle_site_s"] = median(s.last_s for s in result.sites if s.workers)
    if result.joiners:
        figures["joiner/bound"] = result.joiners.worst_over_bound
        figures["origin_snapshots"] = result.joiners.origin_snapshots
        figures["site_snapshots"] = max((s.snapshots_in for s in result.sites), default=0)
    return figures


@click.command(help=__doc__)
@click.option("--seeds", default=5, show_default=True)
@click.option("--only", type=click.Choice([*GEO, *SITES, *ON_REQUEST]), multiple=True)
def main(seeds: int, only: tuple[str, ...]) -> None:
    print(machine())
    names = only or [*GEO, *SITES]
    with multiprocessing.Pool(maxtasksperchild=1) as pool:
        runs = pool.imap(one, [(name, seed) for name in names for seed in range(seeds)])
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
