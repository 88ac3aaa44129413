"""A slow worker does not slow the others. Times here are virtual, so they are exact."""

import pytest

from pulsecast.sim import load_scenario
from pulsecast.sim.world import MBIT, World


def slowest_of_the_fast(patch_mb, workers, slow_link):
    changes = {"workers": workers, "patch_mb": patch_mb, "model_mb": 50, "versions": 3, "step_s": 4}
    world = World(load_scenario("geo-1000", changes | {"workers.regions": ["us-east-1"]}))
    slow = world.hosts[1]
    slow.honest = False  # so that the run does not wait for it
    for direction in slow_link:
        getattr(slow.place, direction).rate = 0.2 * MBIT
    exposed, expose = [], world.run_log.expose

    def note(number, version, weights_hash, now):
        if number > 1:
            exposed.append(now - world.run_log.propagations[version.id].signed_at)
        expose(number, version, weights_hash, now)

    world.run_log.expose = note
    world.run(lambda _: None)
    return max(exposed)


@pytest.mark.parametrize("slow_link", [["up"], ["down"], ["up", "down"]], ids="+".join)
@pytest.mark.parametrize("workers", [2, 6])
@pytest.mark.parametrize("patch_mb", [0.012, 5])
def test_the_others_lose_little_time(patch_mb, workers, slow_link):
    calm = slowest_of_the_fast(patch_mb, workers, [])
    assert slowest_of_the_fast(patch_mb, workers, slow_link) < 2 * calm + 1.5
