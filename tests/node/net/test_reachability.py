"""Frozen peers, names, IPv6, the choice of lane and rate limits."""

import signal
import socket
import time

import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.net import handshaking, lane
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, until
from tests.models import Trainee, bits


def test_a_frozen_peer_is_dropped_and_known_peers_survive_a_restart(fleet):
    publisher = fleet.publisher()
    first = fleet.worker("first", publisher.invite)
    second = fleet.worker("second", first.invite)
    second.until(lambda: second.status.peers == 2)
    first.popen.send_signal(signal.SIGSTOP)
    second.until(lambda: second.status.peers == 1, timeout_s=15)
    second.stop()
    fleet.train(1)
    fleet.holds(second.start(), 1)


def synced(tmp_path, bootstrap=lambda publisher: publisher.invite, worker=None, **options):
    """The worker's status, and how long its first version took."""
    with (
        BlockingPublisher(tmp_path, **{"listen": LOOPBACK} | options) as publisher,
        BlockingSubscriber(bootstrap(publisher), **{"listen": LOOPBACK} | (worker or {})) as node,
    ):
        until(lambda: node.status().peers)
        started = time.monotonic()
        assert publisher.publish(Trainee().weights()).hash == node.wait(timeout=30).hash
        return node.status(), time.monotonic() - started


def test_an_announced_name(tmp_path):
    status, _ = synced(tmp_path, announce="/dns4/localhost/tcp/0")
    assert status.neighbours[0].lane == "tls"


def test_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    assert synced(tmp_path, listen="/ip6/::1/tcp/0")[0].step == 0


def test_one_live_bootstrap_address_among_several_is_enough(tmp_path):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))

        def bootstrap(publisher):
            peer = publisher.addresses[0].rpartition("/")[2]
            return [f"/ip4/127.0.0.1/tcp/{dead.getsockname()[1]}/p2p/{peer}", *publisher.addresses]

        assert synced(tmp_path, bootstrap, public=True)[0].step == 0


def test_a_lane_with_the_wrong_certificate_is_refused_and_libp2p_carries_on(tmp_path, monkeypatch):
    class Impostor(lane.Certificate):
        def __init__(self):
            super().__init__()
            self.der = lane.Certificate().der

    kinds = iter([Impostor, lane.Certificate])  # the dialler's is made first
    monkeypatch.setattr(handshaking, "Certificate", lambda: next(kinds)())
    assert synced(tmp_path)[0].neighbours[0].lane == "libp2p"


@pytest.mark.parametrize("side", ["upload", "download"])
def test_a_rate_limit_is_not_exceeded(tmp_path, side):
    limit = {f"{side}_limit": 500_000}
    status, seconds = synced(tmp_path, **limit if side == "upload" else {"worker": limit})
    assert status.bytes_received / seconds < 550_000


def test_a_long_full_path_gets_more_connections_and_the_same_weights(tmp_path):
    far = {"listen": LOOPBACK, "tuning": Tuning(long_path_s=0, full_pipe_bytes=0)}
    trainee = Trainee(rows=2048, layers=8)
    with (
        # On a busy machine they could look far apart, and a link between sites has six at once.
        BlockingPublisher(tmp_path, site="one", **far) as publisher,
        BlockingSubscriber(publisher.invite, site="one", **far) as worker,
    ):
        for node in (worker, publisher):
            until(lambda node=node: [n.connections for n in node.status().neighbours] == [4])
        for step in range(3):
            weights = trainee.step(0.01)
            publisher.publish(weights, step)
            assert bits(worker.wait(step, timeout=30).weights()) == bits(weights)
        assert [n.connections for n in worker.status().neighbours] == [4]
        assert worker.status().last_error is None
