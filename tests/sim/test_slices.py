"""Joiners of a model of few blocks, which pass each on while it is still arriving."""

import msgspec
import pytest

from pulsecast.protocol import messages, scheduler, slices
from pulsecast.protocol.address_book import AddressBook
from pulsecast.sim import faults, load_scenario, results
from pulsecast.sim.host import Host
from pulsecast.sim.world import World

BOUND_S = 16.7 * 0.67 * 8 / 10  # four blocks, once, on the origin's uplink


def joined(*more, seed=0):
    plan = [
        {"kind": "deaths", "share": 1, "at_s": -13},
        {"kind": "joiners", "count": 8, "at_s": 1},
        *more,
    ]
    links = {"origin.up_mbit": 10, "workers.up_mbit": 10, "workers.regions": ["us-east-1"]}
    fields = {"workers": 1, "model_mb": 16.7, "patch_mb": 0.001, "settle_s": 20, "faults": plan}
    world = World(load_scenario("geo-1000", fields | links | {"seed": seed}))
    for fault in world.scenario.faults:
        faults.schedule(world, fault)
    world.run(lambda _: None)
    return world, results._summary(world).joiners


@pytest.mark.parametrize("seed", range(3))
def test_eight_joiners_take_little_longer_than_one(seed):
    _, joiners = joined(seed=seed)
    assert joiners.last_s < 1.5 * BOUND_S
    assert joiners.origin_snapshots <= 1.3


def test_whole_blocks_still_serve_those_that_ask_for_them(monkeypatch):
    monkeypatch.setattr(scheduler, "FEW_BLOCKS", 0)
    assert 1.75 * BOUND_S < joined()[1].last_s < 3 * BOUND_S


@pytest.mark.parametrize("seed", range(4))
def test_a_lie_that_is_passed_on_gets_no_honest_member_banned(monkeypatch, seed):
    banned, spoilt, send, ban = [], [], Host.send, AddressBook.ban
    monkeypatch.setattr(AddressBook, "ban", lambda *args: banned.append(args[1]) or ban(*args))

    def spoil(host, peer, message):
        if host.number in (2, 3) and isinstance(message, messages.Slice) and message.data:
            spoilt.append(message)
            message = msgspec.structs.replace(message, data=message.data[::-1])
        send(host, peer, message)

    monkeypatch.setattr(Host, "send", spoil)
    world, joiners = joined(seed=seed)
    assert any(part.is_unchecked for part in spoilt)
    assert set(banned) <= {world.hosts[2].id, world.hosts[3].id}
    assert joiners.last_s < 3 * BOUND_S


@pytest.mark.parametrize("seed", range(4))
def test_a_death_up_the_line_leaves_no_answer_unfinished(seed):
    world, joiners = joined({"kind": "deaths", "share": 0.25, "at_s": 4}, seed=seed)
    assert joiners.last_s < 3 * BOUND_S
    for host in (host for host in world.hosts if host.honest):
        living = [n for n in host.core.context.neighbours.values() if world.by_id[n.id].honest]
        assert [n.sending[True] for n in living] == [0] * len(living)


def test_those_after_a_slow_member_ask_another_too(monkeypatch):
    def others_s(seed):
        world, _ = joined({"kind": "stragglers", "share": 0.13, "at_s": 1.001}, seed=seed)
        quick = [host for host in world.hosts[2:] if host.slowdown == 1]
        return max(world.run_log.first_usable_at[h.number] - h.started_at for h in quick)

    with_patience_s = sum(map(others_s, range(6)))
    monkeypatch.setattr(slices, "PATIENCE_S", 1e3)
    assert with_patience_s < 0.95 * sum(map(others_s, range(6)))
