"""Nodes that can read different things share a swarm, and nobody is blamed for being newer."""

from dataclasses import replace

import msgspec
import pytest
from blake3 import blake3

from pulsecast.codec.patch import frames
from pulsecast.node import BlockingSubscriber
from pulsecast.protocol import actions, messages, records, segments
from pulsecast.protocol.features import FEATURES
from pulsecast.protocol.messages import Announce, NextSegment
from pulsecast.protocol.records import Head, Version
from pulsecast.sim import host, load_scenario
from pulsecast.sim.world import World
from tests.fleet import LOOPBACK, until
from tests.models import Trainee, bits
from tests.protocol.test_core import KEY, MANIFEST, told

FUTURE = msgspec.msgpack.encode("something else")


def from_the_future():
    needy = Version.sign(msgspec.structs.replace(MANIFEST, needs=("teleport",)), KEY, 0)
    head = records.sign_head(Head(1, 2, 3, 0, blake3(FUTURE).digest()), KEY)
    return {
        "a patch": Announce(needy.signed_head, needy.encoded, 0),
        "a manifest": Announce(head, FUTURE, 0),
        "a head": Announce(KEY.sign(records._HEAD_DOMAIN + FUTURE) + FUTURE, None, 0),
        "a segment": NextSegment(KEY.sign(segments._DOMAIN + FUTURE) + FUTURE),
    }


@pytest.mark.parametrize("what", from_the_future())
def test_what_is_signed_but_too_new_asks_for_an_upgrade_and_bans_nobody(what):
    done = {type(action) for action in told(from_the_future()[what])}
    assert actions.Upgrade in done
    assert actions.Drop not in done


def test_a_block_in_an_unknown_method_asks_for_an_upgrade_and_bans_nobody(pair, monkeypatch):
    pair[0].publish(weights := Trainee().weights())
    pair[1].wait(timeout=30)
    real = frames.encode_whole
    monkeypatch.setattr(frames, "encode_whole", lambda *given: b"\x63" + real(*given)[1:])
    with BlockingSubscriber(pair[0].invite, listen=LOOPBACK) as worker:
        until(lambda: "upgrade pulsecast" in (worker.status().last_error or ""))
        monkeypatch.undo()
        assert bits(worker.wait(timeout=60).weights()) == bits(weights)


@pytest.mark.parametrize("seed", range(4))
def test_nobody_is_offered_what_it_cannot_read(monkeypatch, seed):
    """The publisher is kept from hearing of the older nodes, as it is while they join."""
    changes = {"workers": 9, "model_mb": 30, "patch_mb": 0.3, "versions": 3, "step_s": 4}
    changes |= {"codec": "fast", "overlap": True, "settle_s": 5, "seed": seed}
    world = World(load_scenario("geo-1000", changes))
    older = world.hosts[2::3]
    for each in older:
        each.settings = replace(each.settings, features=frozenset())
    monkeypatch.setattr("pulsecast.protocol.reports.FleetReports.all_have", lambda *_: True)
    offers, deliver = {FEATURES: 0, frozenset(): 0}, host.End.deliver

    def count(end, message):
        is_offer = isinstance(message, messages.Have | messages.Piece | NextSegment)
        is_offer |= isinstance(message, messages.Holdings) and bool(message.patches)
        offers[end.host.settings.features] += is_offer
        deliver(end, message)

    monkeypatch.setattr(host.End, "deliver", count)
    world.run(lambda _: None)  # which fails unless the older ones get there too, by blocks
    assert offers[FEATURES] > offers[frozenset()] == 0
