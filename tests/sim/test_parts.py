"""Workers that each hold a part of the model, in virtual time."""

import random

import pytest

from pulsecast.protocol.wire.messages import Contact
from pulsecast.sim import load_scenario, simulate
from pulsecast.sim.results import _summary
from pulsecast.sim.world import World

FAR = ["us-west-2", "eu-central-1", "ap-northeast-1"]
QUICK = {"model_mb": 1000, "patch_mb": 10, "versions": 2, "step_s": 10, "settle_s": 18}


def site(count, region, **more):
    links = {"up_mbit": 5000, "down_mbit": 5000, "site_mbit": 200}
    return {"count": count, "regions": [region], "parts": 8, **links, **more}


def scenario(workers, **changes):
    return load_scenario("thin-links", QUICK | {"workers": workers} | changes)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("runs", [1, 12])
def test_eight_parts_bring_one_copy_into_their_site(runs, overlap):
    groups = [site(8, region, part_runs=runs) for region in FAR[:2]]
    parts = simulate(scenario(groups, overlap=overlap))
    whole = simulate(scenario([group | {"parts": 1} for group in groups], overlap=overlap))
    assert parts.part_copies < 0.2
    assert parts.site_copies < 1.12
    assert parts.last_s < 1.3 * whole.last_s


def test_a_site_takes_only_what_its_members_hold():
    result = simulate(scenario([site(2, FAR[0]), site(1, FAR[1])]))
    assert [round(8 * each.copies_in) for each in result.sites] == [2, 1]


def test_members_of_a_large_site_are_served_by_gateways_of_other_parts():
    result = simulate(scenario([site(48, FAR[0])]))
    assert result.part_copies < 0.17
    assert result.site_copies < 1.2
    assert result.last_s < 3 * result.bound_s


def test_parts_carry_patches_for_those_behind_them():
    links = {"regions": [FAR[0]], "up_mbit": 1000, "down_mbit": 1000}
    groups = [{"count": 4, "parts": 8, **links}, {"count": 1, **links}]
    result = simulate(scenario(groups, topology="chain", versions=3, step_s=20))
    assert result.last_s_by_version[-1] < 1  # once it has been learned who leans on whom


def test_parts_give_a_joiner_the_whole_model_with_the_publisher_gone():
    world = World(scenario([site(8, FAR[0])], model_mb=200))
    world.run(lambda _: None)
    world.clock.run_until(world.clock.now + 2)
    world.origin.stop()
    group = load_scenario("thin-links", {"workers": [site(1, FAR[0], parts=1)]}).workers[0]
    joiner = world.add_worker(group, FAR[0])
    joiner.bootstrap = [Contact("w1", ("w1",))]
    joiner.start()
    world.clock.run_until(world.clock.now + 40)
    assert world.run_log.exposed[joiner.number] == world.run_log.exposed[1]


def test_a_part_joins_at_the_cost_of_its_part():
    world = World(scenario([site(1, FAR[0])], versions=1))
    world.run(lambda _: None)
    joiner = world.add_worker(world.scenario.workers[0], FAR[0])
    joiner.start()
    world.clock.run_until(world.clock.now + 20)
    assert joiner.number in world.run_log.exposed
    assert _summary(world).sites[0].snapshots_in == pytest.approx(1 / 8, rel=0.05)


def faults_of(rng):
    kinds = ["deaths", "liars", "rot", "silent", "churn", "partition", "publisher-restart"]
    chosen = {"deaths", "liars", "rot", rng.choice(kinds)}
    return [
        {"kind": kind, "at_s": rng.uniform(0, 6), "for_s": 8, "share": 0.15}
        for kind in sorted(chosen)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_parts_come_through_deaths_liars_and_rot(seed):
    """A run fails if a worker exposes a wrong weight, goes back, or never catches up."""
    rng, is_real = random.Random(seed), seed % 2 == 1
    shape = {"parts": rng.choice([2, 4, 8]), "part_runs": rng.choice([1, 2])}
    groups = [site(rng.choice([4, 8, 18]), FAR[0], **shape), site(3, FAR[1], parts=1)]
    groups.append({"count": 4, "up_mbit": 1000, "down_mbit": 1000, **shape})
    sizes = {"model_mb": 4.2, "patch_mb": 0.2} if is_real else {"model_mb": 200, "patch_mb": 2}
    changes = {"versions": 4, "step_s": 3, "settle_s": 10, "overlap": seed % 3 > 0, "seed": seed}
    result = simulate(
        scenario(groups, real_bytes=is_real, faults=faults_of(rng), **sizes, **changes)
    )
    assert result.versions == 4 and result.usable_last_s > 0
