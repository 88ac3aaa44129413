"""Seeded fault schedules. `simulate` itself checks signatures, order, convergence and the bound."""

import random

import msgspec
import pytest

from pulsecast.sim import load_scenario, simulate
from pulsecast.sim.regions import REGIONS
from pulsecast.sim.scenario import Workers
from pulsecast.sim.stores import SNAPSHOT_SHARE

KINDS = ["churn", "partition", "stragglers", "silent", "liars", "publisher-restart", "joiners"]


def schedule(seed):
    rng = random.Random(seed)
    versions, step_s = rng.randint(1, 6), rng.choice([0.3, 2, 8])
    faults = [
        {
            "kind": rng.choice(KINDS),
            "at_s": rng.uniform(-1, versions * step_s),
            "for_s": rng.choice([0.5, 5, 20]),
            "share": rng.choice([0.1, 0.3]),
            "count": rng.randint(1, 3),
            "one_way": rng.random() < 0.5,
        }
        for _ in range(rng.randint(1, 4))
    ]
    return {
        "seed": seed,
        "real_bytes": seed % 5 == 0,
        "model_mb": 1.5 if seed % 5 == 0 else rng.choice([4, 30]),
        "patch_mb": rng.choice([0.01, 0.2]),
        "versions": versions,
        "step_s": step_s,
        "settle_s": 5,
        "keep_patches": rng.choice([1, 3, 64]),
        "workers": rng.randint(2, 12),
        "workers.regions": rng.sample(REGIONS, rng.randint(1, 3)),
        "workers.up_mbit": rng.choice([10, 200]),
        "workers.dial_out_only": rng.choice([0, 0.5]),
        "network.loss": rng.choice([0, 0.001]),
        "overlap": seed % 2 == 1,
        "codec": "fast" if seed % 3 == 1 else "small",
        "network.slow_start_after_idle": rng.random() < 0.5,
        "faults": faults,
        **({"seed_patch_mb": 0.3, "workers.seeded": rng.choice([0.5, 1])} if seed % 4 == 0 else {}),
    }


@pytest.mark.parametrize("seed", range(300))
def test_every_worker_converges_on_signed_versions(seed):
    scenario = load_scenario("geo-1000", schedule(seed))
    assert simulate(scenario).versions == scenario.versions


@pytest.mark.parametrize("seed", range(2))
def test_a_site_that_has_the_seed_brings_in_one_difference_though_its_neighbours_lack_it(seed):
    site = {"count": 6, "regions": REGIONS[1:2], "site_mbit": 100, "up_mbit": 1000}
    changes = {"seed": seed, "model_mb": 3000, "seed_patch_mb": 200, "patch_mb": 1, "settle_s": 10}
    joiners = {"kind": "joiners", "count": 6, "new_site": True, "regions": REGIONS[3:4]}
    changes["faults"] = [joiners | {"at_s": 5}]
    scenario = load_scenario("thin-links", changes)
    group = msgspec.convert(site, Workers)
    scenario.workers = [group, msgspec.structs.replace(group, seeded=0, regions=REGIONS[2:3])]
    (new,) = (site for site in simulate(scenario).sites if "new" in site.name)
    assert 1 <= new.snapshots_in * 3000 * SNAPSHOT_SHARE / 200 < 1.3
