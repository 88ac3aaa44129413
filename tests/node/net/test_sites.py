"""Sites among real nodes. The star needs root, iproute2 and nftables."""

import contextlib
import time
import urllib.request

import numpy as np
import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.exchange.patches import Patches
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import parts
from pulsecast.protocol.wire.parts import WIDE_CONNECTIONS
from tests.fleet import LOOPBACK, free_port, run, until

ANY = "/ip4/0.0.0.0/tcp/4100"


def test_named_sites_take_one_copy_each_and_status_and_metrics_show_them(fleet):
    port = free_port()
    publisher = fleet.publisher("--site", "trainer", "--http", port)
    typed = {
        "a1": "Paris",
        "a2": " paris ",
        "a3": "PARIS",
        "b1": "são paulo",
        "b2": "sa\u0303o  Paulo",
    }
    workers = [fleet.worker(name, publisher.invite, "--site", site) for name, site in typed.items()]
    fleet.train(1)
    for worker in workers:
        fleet.holds(worker, 1)
        worker.until(
            lambda worker=worker: (
                sum(n.same_site for n in worker.status.neighbours)
                == (2 if worker.state.name[0] == "a" else 1)
            )
        )
    time.sleep(2)  # for each to tell the publisher that it is a gateway
    before = [worker.status for worker in workers]
    fleet.train(2, rate=0.01)
    for worker in workers:
        fleet.holds(worker, 2)
    size = workers[0].status.patch_bytes

    def copies(field, members):
        return (
            sum(getattr(workers[n].status, field) - getattr(before[n], field) for n in members)
            / size
        )

    until(lambda: copies("bytes_received", range(3)) >= 3)
    assert 1 <= copies("site_bytes_in", range(3)) < 2

    def sites():
        return {site.name: (site.workers, site.behind) for site in publisher.status.sites}

    publisher.until(lambda: sites() == {"paris": (3, 0), "são paulo": (2, 0), "trainer": (0, 0)})
    publisher.until(lambda: publisher.status.sites[0].bytes_in > size)
    assert {worker.site for worker in publisher.status.fleet} == {"paris", "são paulo"}
    assert "são paulo" in run("status", "--dir", publisher.state).stdout
    assert "paris, as a gateway" in run("status", "--dir", workers[0].state).stdout
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert 'pulsecast_site_workers{site="paris"} 3.0' in metrics
    assert 'pulsecast_site_in_bytes{site="são paulo"}' in metrics
    assert "pulsecast_star 0.0" in metrics


def test_nodes_on_one_machine_are_one_site_with_no_setting(tmp_path):
    with (
        BlockingPublisher(tmp_path, listen=LOOPBACK, name="trainer") as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK, name="w", site="") as worker,
    ):
        publisher.publish({"w": np.ones(1 << 18, np.float16)})
        worker.wait(timeout=30)
        until(lambda: [(s.name, s.workers) for s in publisher.status().sites] == [("w", 1)])
        until(lambda: [n.same_site for n in worker.status().neighbours] == [True])
    with pytest.raises(NodeError, match="site must be"):
        BlockingPublisher(tmp_path, site="x" * 101)


def test_a_long_link_between_sites_is_widened_and_carries_patches(tmp_path, monkeypatch):
    far = {"listen": LOOPBACK, "tuning": Tuning(long_path_s=0, protocol=Settings(long_link_s=0))}
    rng, counts, add = np.random.default_rng(0), set(), parts.PieceJoiner.add
    monkeypatch.setattr(
        parts.PieceJoiner, "add", lambda j, part: counts.add(part.count) or add(j, part)
    )
    with (
        BlockingPublisher(tmp_path, site="here", **far) as publisher,
        BlockingSubscriber(publisher.invite, site="there", **far) as worker,
    ):
        for node in (worker, publisher):
            until(
                lambda n=node: [x.connections for x in n.status().neighbours] == [WIDE_CONNECTIONS]
            )
        for step in range(4):
            weights = rng.standard_normal(1 << 24).astype(np.float16)
            publisher.publish({"w": weights}, step)
            assert np.array_equal(worker.wait(step, timeout=30).weights()["w"], weights)
        assert worker.status().snapshots_applied == 1
    assert max(counts) == WIDE_CONNECTIONS - 1


def test_sites_pass_pieces_on_for_a_publisher_with_a_thin_uplink(tmp_path, monkeypatch):
    passed, on_pass_on = [], Patches.on_pass_on
    monkeypatch.setattr(
        Patches, "on_pass_on", lambda *args: passed.extend(args[2].indices) or on_pass_on(*args)
    )
    rng = np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        publisher = BlockingPublisher(tmp_path, listen=LOOPBACK, site="home", upload_limit=2e6)
        stack.enter_context(publisher).publish({"w": np.zeros(1 << 21, np.float16)}, 0)
        workers = [
            stack.enter_context(BlockingSubscriber(publisher.invite, listen=LOOPBACK, site=site))
            for site in "abc"
        ]
        for worker in workers:
            worker.wait(0, timeout=30)
        reach = publisher._running().service.core.links.partners.reach
        until(lambda: [len(each) for each in list(reach.values())] == [2] * 3)
        before, weights = (
            publisher.status().bytes_sent,
            rng.standard_normal(1 << 21).astype(np.float16),
        )
        size = publisher.publish({"w": weights}, 1).result().patch_bytes
        for worker in workers:
            assert np.array_equal(worker.wait(1, timeout=60).weights()["w"], weights)
        assert len(passed) > 200
        assert publisher.status().bytes_sent - before < 2 * size


def test_a_fleet_that_is_a_star_is_told_what_to_do(lan, fleet):
    publisher = fleet.publisher(listen=ANY, prefix=lan.add().prefix)
    homes = [lan.add_behind_nat(symmetric=True).prefix for _ in range(2)]
    workers = [
        fleet.worker(f"w{n}", publisher.invite, listen=ANY, prefix=p) for n, p in enumerate(homes)
    ]
    fleet.train(1)
    publisher.until(lambda: "2 of 2 workers" in (publisher.status.star or ""))
    assert "Open the port" in run("status", "--dir", publisher.state).stdout
    assert "no member but the publisher" in workers[0].status.star

    fleet.worker("reachable", publisher.invite, listen=ANY, prefix=lan.add().prefix)
    publisher.until(lambda: publisher.status.star is None)
