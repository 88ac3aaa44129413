"""NATs, names, IPv6, the choice of lane and rate limits. NAT tests need root and nftables."""

import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

from benchmarks import hosts
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.net import greeting, lane
from tests.fleet import LOOPBACK, run, until
from tests.models import Trainee, bits

ANY = "/ip4/0.0.0.0/tcp/4100"
NAT_RULES = """
table ip home {
  chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
  chain self { type filter hook input priority 0; iifname "wan" drop; }
  chain through { type filter hook forward priority 0; iifname "wan" ct state new drop; }
}"""


@pytest.fixture
def lan():
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    with hosts.Lan() as lan:
        yield lan


def behind_nat(lan):
    router, number = lan.add(), len(lan.hosts)
    home = hosts.TestHost(lan.namespace(f"home{number}"), f"192.168.{number}.2")
    hosts.sh(
        f"ip -n {router.namespace} link add in up type veth peer name wan netns {home.namespace}"
    )
    hosts.sh(f"ip -n {router.namespace} addr add 192.168.{number}.1/24 dev in")
    hosts.sh(f"ip -n {home.namespace} addr add {home.ip}/24 dev wan")
    hosts.sh(f"ip -n {home.namespace} link set wan up")
    hosts.sh(f"ip -n {home.namespace} route add default via 192.168.{number}.1")
    hosts.sh(f"{' '.join(router.prefix)} sysctl -w net.ipv4.ip_forward=1")
    subprocess.run([*router.prefix, "nft", "-f", "-"], input=NAT_RULES, text=True, check=True)
    return home


def test_a_publisher_and_workers_behind_nats_meet_through_one_reachable_node(lan, fleet):
    state = fleet.root / "publisher"
    invite = run("init", "--dir", state, "--listen", LOOPBACK).stdout
    relay = fleet.worker("relay", invite, listen=ANY, prefix=lan.add().prefix)
    homes = [fleet.worker(n, relay.invite, listen=ANY, prefix=behind_nat(lan).prefix) for n in "ab"]
    fleet.publisher("--bootstrap", relay.invite, listen=ANY, prefix=behind_nat(lan).prefix)
    fleet.train(1)
    for node in (relay, *homes):
        fleet.holds(node, 1)
    homes[0].until(lambda: {"b", "publisher"} <= {peer.name for peer in homes[0].status.neighbours})

    relay.popen.kill()  # what is left are the punched links
    sent = sum(home.status.bytes_sent for home in homes)
    fleet.train(2, rate=0.01)
    for home in homes:
        fleet.holds(home, 2)
    assert sum(home.status.bytes_sent for home in homes) - sent > homes[0].status.patch_bytes / 2


def test_a_partition_is_called_stale_and_heals(lan, fleet):
    near, far = lan.add(), lan.add()
    publisher = fleet.publisher(listen=ANY, prefix=near.prefix)
    worker = fleet.worker("worker", publisher.invite, listen=ANY, prefix=far.prefix)
    fleet.train(1)
    fleet.holds(worker, 1)
    hosts.sh(f"ip -n {near.namespace} route add blackhole {far.ip}")
    fleet.train(2)
    worker.until(lambda: worker.status.stale and "stale" in worker.log)
    assert "STALE" in run("status", "--dir", worker.state).stdout
    hosts.sh(f"ip -n {near.namespace} route del blackhole {far.ip}")
    fleet.holds(worker, 2)
    worker.until(lambda: not worker.status.stale)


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
    monkeypatch.setattr(greeting, "Certificate", lambda: next(kinds)())
    assert synced(tmp_path)[0].neighbours[0].lane == "libp2p"


@pytest.mark.parametrize("side", ["upload", "download"])
def test_a_rate_limit_is_not_exceeded(tmp_path, side):
    limit = {f"{side}_limit": 500_000}
    status, seconds = synced(tmp_path, **limit if side == "upload" else {"worker": limit})
    assert status.bytes_received / seconds < 550_000


def test_a_long_full_path_gets_more_connections_and_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(greeting, "LONG_PATH_S", 0)
    monkeypatch.setattr(greeting, "FULL_PIPE_BYTES", 0)
    trainee = Trainee(rows=2048, layers=8)
    with (
        BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as worker,
    ):
        for node in (worker, publisher):
            until(lambda node=node: [n.connections for n in node.status().neighbours] == [4])
        for step in range(3):
            weights = trainee.step(0.01)
            publisher.publish(weights, step)
            assert bits(worker.wait(step, timeout=30).weights()) == bits(weights)
        assert [n.connections for n in worker.status().neighbours] == [4]
        assert worker.status().last_error is None
