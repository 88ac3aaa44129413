"""Fuzzing the core: a swarm runs for real, and two members alter fields of their valid messages.

The simulator checks that each worker exposes only signed weights, and that all converge.
"""

from collections import Counter
from random import Random

import msgspec
import pytest

from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.exchange.snapshot import Snapshot
from pulsecast.protocol.wire import messages, records
from pulsecast.sim import host, load_scenario, simulate

SEEDS = range(90)
HOSTILE = (1, 4)  # a worker from the start, and a joiner
HOSTILE_S = 12.0
NEVER_SENT = ("Hello", "Refusal", "Ready", "Part", "Partners", "PassOn")  # by a worker's core
SCENARIO = {
    **{
        "real_bytes": True,
        "model_mb": 1.0,
        "patch_mb": 0.04,
        "workers": 3,
        "workers.up_mbit": 10,
        "settle_s": 5,
    },
    **{"versions": 4, "step_s": 1.5, "keep_patches": 2, "origin.up_mbit": 5},
    "faults": [{"kind": "joiners", "count": 2, "at_s": at_s} for at_s in (0.5, 3.0)],
}


def mutated(value, rng, seen):
    """`value` with one leaf changed, to something that mostly still fits its type."""
    if isinstance(value, list):
        at = rng.randrange(len(value)) if value else 0
        if not value or rng.random() < 0.1:
            return rng.choice([value[1:], value + value])
        return [*value[:at], mutated(value[at], rng, seen), *value[at + 1 :]]
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return max(rng.choice([0, value - 1, value + 1, 2 * value + 64, records.MAX_UNITS - 1]), 0)
    if isinstance(value, bytes) and len(value) == 32:
        return rng.choice([*seen, rng.randbytes(32)])
    if isinstance(value, bytes) and value:
        at = rng.randrange(len(value))
        flipped = value[:at] + bytes([value[at] ^ 1 << rng.randrange(8)]) + value[at + 1 :]
        return rng.choice([flipped, value[:at], value + b"\xff", b"\xff" * len(value)])
    return rng.choice([None, value, *seen[:1]])


def fuzz(monkeypatch, seed, victim=None):
    """Returns how many altered messages of each kind reached a core."""
    rng, seen, reached = Random(seed), [], Counter()
    victims = [kind for kind in messages.KINDS if kind.__name__ not in NEVER_SENT]
    victim = victim or victims[seed % len(victims)]
    deliver = host.End.deliver

    def alter(end, message):
        deliver_too = [message]
        if end.peer.number in HOSTILE and end.host.clock.now < HOSTILE_S:
            end.peer.honest = False  # it may be banned, so it need not converge
            encoded = messages.encode(message)
            fields = msgspec.msgpack.decode(encoded[1:])
            seen.extend(
                f for f in fields if isinstance(f, bytes) and len(f) == 32 and f not in seen
            )
            # Few kinds in each run, or the first forgery would get it banned before the rest.
            if rng.random() < (0.7 if isinstance(message, victim) else 0.01):
                changed = encoded[:1] + msgspec.msgpack.encode(mutated(fields, rng, seen))
                try:
                    deliver_too = [messages.decode(changed), message][: rng.randint(1, 2)]
                    reached[type(message).__name__] += changed != encoded
                except PeerError:
                    reached["malformed"] += 1
        for each in deliver_too:
            deliver(end, each)

    def dial(self, action, real=host.SimHost._dial):
        if action.contact.peer in self.world.by_id:  # or else it has been made up
            real(self, action)

    with monkeypatch.context() as patch:
        patch.setattr(host.End, "deliver", alter)
        patch.setattr(host.SimHost, "_dial", dial)
        ways = {"overlap": seed // len(victims) % 2 == 1, "codec": ("small", "fast")[seed % 2]}
        simulate(load_scenario("geo-1000", SCENARIO | ways | {"seed": seed}))
    return reached


def test_no_altered_message_crashes_a_core_or_gives_a_wrong_weight(monkeypatch):
    reached = sum((fuzz(monkeypatch, seed) for seed in SEEDS), Counter())
    assert reached.pop("malformed") < reached.total() / 3
    assert {"Piece", "BlockFrame", "Have", "HaveBlocks", "Announce", "Holdings", "Want"} <= set(
        reached
    )
    assert reached["NextSegment"]


def without_range_check(self, neighbour, message, real=Snapshot.on_block):
    if self.download and message.anchor == self.anchor.id and message.index >= self.download.count:
        self._check(message)
    real(self, neighbour, message)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "victim"),
    [
        (records.Manifest, "has_piece", lambda self, i, _: i < self.pieces, messages.Piece),
        (Snapshot, "on_block", without_range_check, messages.BlockFrame),
    ],
    ids=["pieces are not checked", "a block's index is not checked"],
)
def test_it_finds_a_planted_bug(monkeypatch, owner, name, bug, victim):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Exception, match=r"cannot be applied|out of bounds|did not converge|signed"):
        for seed in SEEDS:
            fuzz(monkeypatch, seed, victim)
