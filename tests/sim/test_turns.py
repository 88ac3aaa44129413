"""Mates whose links are no wider than the origin's, so that any wait shows at the end."""

import pytest

from pulsecast.protocol.masks import members
from pulsecast.protocol.wire import messages
from pulsecast.sim import load_scenario, simulate
from pulsecast.sim.world import World


def last_of_the_rest_s(upset):
    changes = {"workers": 20, "workers.regions": ["us-east-1"], "settle_s": 12, "model_mb": 100}
    world = World(load_scenario("geo-1000", changes))
    for host in world.hosts[1:3]:
        host.honest = False  # so that the run does not wait for it
        upset(world, host)
    world.run(lambda _: None)
    *_, spread = world.run_log.propagations.values()
    return max(at for number, at in spread.delivered_at.items() if number > 2) - spread.signed_at


@pytest.fixture(scope="module")
def calm_s():
    return last_of_the_rest_s(lambda *_: None)


@pytest.mark.parametrize("seed", range(2))
def test_a_mate_that_falls_behind_is_not_left_until_last(seed):
    result = simulate(load_scenario("geo-1000", {"workers": 100, "settle_s": 15, "seed": seed}))
    assert result.last_s < 1.65 * result.bound_s


@pytest.mark.parametrize("slowdown", [2, 20])
def test_mates_that_are_always_behind_cost_the_rest_little(calm_s, slowdown):
    def throttle(_, host):
        host.place.down.rate /= slowdown

    assert last_of_the_rest_s(throttle) < 1.35 * calm_s


def test_mates_that_hide_what_they_hold_and_ask_for_ever_cost_a_short_delay(calm_s):
    asked = []

    def hog(world, host):
        send = host.send
        host.send = lambda peer, m: None if isinstance(m, messages.Have) else send(peer, m)
        host.place.down.rate *= 50

        def ask(_):
            newest = host.core.history.newest.id
            for mate in host.core.sites.mates:
                if held := list(members(mate.pieces.get(newest, 0) & (1 << 256) - 1)):
                    asked.append(held[0])
                    send(mate.id, messages.Want(newest, held[:1]))
            world.clock.at(world.clock.now + 0.01, ask)

        world.clock.at(world.scenario.settle_s + 0.1, ask)

    assert last_of_the_rest_s(hog) < 2 * calm_s
    assert len(asked) > 2000
