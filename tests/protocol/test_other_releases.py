"""A node of another release is refused, and nobody is blamed for data that is too new."""

import sys

import msgspec
import pytest
from blake3 import blake3

from pulsecast.codec.patch import frames
from pulsecast.node import BlockingSubscriber
from pulsecast.protocol import actions
from pulsecast.protocol.wire import records, segments
from pulsecast.protocol.wire.messages import Announce, NextSegment
from pulsecast.protocol.wire.records import Head
from tests.fleet import LOOPBACK, until
from tests.models import Trainee, bits
from tests.protocol.test_core import KEY, told

FUTURE = msgspec.msgpack.encode("something else")


def from_the_future():
    head = records.sign_head(Head(1, 2, 3, 0, blake3(FUTURE).digest()), KEY)
    return {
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


@pytest.mark.parametrize(
    ("theirs", "advice"), [(1, "older release; upgrade pulsecast there"), (3, "on this machine")]
)
def test_both_sides_say_which_to_upgrade(fleet, theirs, advice):
    code = f"from pulsecast.protocol.wire import handshake; handshake.WIRE_VERSION = {theirs}; "
    other = [sys.executable, "-c", code + "from pulsecast.cli.main import main; main()"]
    publisher = fleet.publisher()
    worker = fleet.worker("other", publisher.invite, command=other)
    assert worker.popen.wait(60) == 1
    assert ("on this machine" if theirs == 1 else "upgrade pulsecast there") in worker.log
    publisher.until(lambda: advice in (publisher.status.last_error or ""))
