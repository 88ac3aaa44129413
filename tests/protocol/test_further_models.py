"""A node's further models must cost it few sockets, and wake it seldom."""

from random import Random

import pytest

from pulsecast.protocol import events
from pulsecast.protocol.actions import Send, Widen
from pulsecast.protocol.core import Core
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.records import Manifest, Version

KEY = Key(bytes(32))
RIDING, ONE_WAY_S = Settings(is_riding=True), 0.05


def run(worker_settings, started_at=0.0, wall_s=1e9):
    """A trainer and a distant worker for a minute. Yields who did what, and when."""
    now = started_at
    cores = {
        KEY.peer_id: Core(
            KEY.peer_id, KEY.peer_id, [], RIDING, Random(0), now, None, (KEY, wall_s)
        ),
        "worker": Core("worker", KEY.peer_id, [], worker_settings, Random(0), now),
    }
    manifest = Manifest(1, 1, 1, bytes(32), 0, bytes(32), 0, 0, ())
    due = [
        (now, KEY.peer_id, events.Published(Version.sign(manifest, KEY, 0), True, None)),
        (now, KEY.peer_id, events.Connected("worker", (), False)),
        (now, "worker", events.Connected(KEY.peer_id, ("/ip4/192.0.2.1/tcp/1",), True)),
        (now, "worker", events.Serving("worker", None)),
    ]
    while now < started_at + 60:
        ticks = [(core.deadline, name, events.Tick()) for name, core in cores.items()]
        now, name, event = chosen = min(due + ticks, key=lambda each: each[0])
        due = [each for each in due if each is not chosen]
        for action in cores[name].handle(event, now):
            if isinstance(action, Send):
                due.append((now + ONE_WAY_S, action.peer, events.Received(name, action.message)))
            yield name, action, now - started_at


@pytest.mark.parametrize("settings", [Settings(), RIDING], ids=["first", "further"])
def test_only_a_workers_first_model_widens_the_link_to_its_trainer(settings):
    widened = {name for name, action, _ in run(settings) if isinstance(action, Widen)}
    assert widened == (set() if settings.is_riding else {"worker", KEY.peer_id})


def test_trainers_beat_together_and_a_nodes_models_report_together():
    def times(kind, sender, started_at, clock_s):
        """Of the second half of the minute, on a clock that read `clock_s` at the start."""
        sent = run(RIDING, started_at, 1e9 + clock_s)
        return [
            round(clock_s + at, 2)
            for name, action, at in sent
            if name == sender and isinstance(getattr(action, "message", 0), kind)
            if 30 < clock_s + at < 55
        ]

    beats = times(messages.Announce, KEY.peer_id, 0.0, 0.0)
    assert len(beats) == 8 and beats == times(messages.Announce, KEY.peer_id, 777.7, 1.3)
    reports = times(messages.Reports, "worker", 0.1, 0.1)
    assert len(reports) == 4 and reports == times(messages.Reports, "worker", 2.2, 2.2)
