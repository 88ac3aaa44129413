"""Timings reach the publisher's clock through relays whose clocks are far apart."""

from random import Random

import pytest

from pulsecast.protocol import events
from pulsecast.protocol.actions import Send
from pulsecast.protocol.core import Core
from pulsecast.protocol.events import Spent
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.records import Manifest, Version

KEY = Key(bytes(32))
ONE_WAY_S = 0.2


def version(sequence):
    return Version.sign(Manifest(1, sequence, sequence, bytes(32), 0, bytes(32), 0, 0, ()), KEY, 0)


def node(name, now, *peers):
    core = Core(name, KEY.peer_id, [], Settings(), Random(0), now)
    for peer in peers:
        core.handle(events.Connected(peer, (), True), now)
        core.context.neighbours[peer].rtt_s = 2 * ONE_WAY_S
    core.history.upstream = peers[-1]
    return core


def reports_in(actions):
    sent = (action.message for action in actions if isinstance(action, Send))
    (message,) = [each for each in sent if isinstance(each, messages.Reports)]
    return messages.decode(messages.encode(message))


def test_no_two_clocks_are_compared():
    at_worker, at_relay, heard = 5e8, -3e4, []
    worker, relay = (
        node("worker", at_worker, "relay"),
        node("relay", at_relay, "worker", KEY.peer_id),
    )
    publisher = node(KEY.peer_id, 0.0, "relay")
    publisher.reports.on_timings = lambda *said: heard.append(said)
    worker.reports.stopwatch.downloaded((1, 1), at_worker + 1)
    worker.reports.stopwatch.applied((1, 1), at_worker + 3)
    serving = events.Serving("w", version(1), True, Spent(0.5, 0.25))
    first = reports_in(worker.handle(serving, at_worker + 4))
    relay.handle(events.Received("worker", first), at_relay + 4 + ONE_WAY_S)
    second = reports_in(relay.handle(events.Tick(), at_relay + 5))
    publisher.handle(events.Received("relay", second), 5 + ONE_WAY_S)
    ((report, made_at),) = heard
    assert made_at == pytest.approx(4)
    assert report.timings == (
        messages.Timing((1, 1), 3_000_000, 2_000_000, 250_000, 500_000, 250_000),
    )


def test_a_report_stays_small_however_long_the_run():
    worker = node("worker", 0.0, "relay")
    for sequence in range(1, 500):
        now = sequence / 10
        worker.reports.stopwatch.downloaded((1, sequence), now)
        worker.reports.stopwatch.applied((1, sequence), now)
        sent = reports_in(worker.handle(events.Serving("w", version(sequence)), now))
        assert len(messages.encode(sent)) < 300
    assert not worker.reports.stopwatch.timings(now + 60)
