"""NATs and partitions, in network namespaces. These need root, iproute2 and nftables."""

import subprocess

from benchmarks import hosts
from tests.fleet import LOOPBACK, run

ANY = "/ip4/0.0.0.0/tcp/4100"
# A firewall that drops the bulk lane's preamble, which follows a TCP header of 32 bytes.
NO_LANE_BUT_TO = """
table ip strict {
  chain up { type filter hook output priority 0; ip daddr != %(ip)s @th,256,32 0x0050434c drop; }
  chain down { type filter hook input priority 0; ip saddr != %(ip)s @th,256,32 0x0050434c drop; }
}"""
# A NAT that never again carries the first pair of ports that is tried towards an address.
FIRST_PORTS_SPOILT = """
table ip grudge {
  set spoilt { type inet_service . inet_service; flags dynamic; size 1; }
  chain through {
    type filter hook forward priority 0;
    ip daddr %(ip)s add @spoilt { tcp sport . tcp dport };
    tcp sport . tcp dport @spoilt drop;
  }
}"""


def test_a_publisher_and_workers_behind_nats_meet_through_one_reachable_node(lan, fleet):
    state = fleet.root / "publisher"
    invite = run("init", "--dir", state, "--listen", LOOPBACK).stdout
    relay = fleet.worker("relay", invite, listen=ANY, prefix=lan.add().prefix)
    near, far, trainer = (lan.add_behind_nat() for _ in range(3))
    rules = NO_LANE_BUT_TO % {"ip": lan.hosts[0].ip}
    subprocess.run([*far.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)
    hosts.sh(f"ip -n {far.namespace} route add blackhole {lan.hosts[-1].ip}")  # the trainer's NAT
    a = fleet.worker("a", relay.invite, listen=ANY, prefix=near.prefix)
    b = fleet.worker("b", relay.invite, listen=ANY, prefix=far.prefix)
    fleet.publisher("--bootstrap", relay.invite, listen=ANY, prefix=trainer.prefix)
    fleet.train(1)
    for node in (relay, a, b):
        fleet.holds(node, 1)
    a.until(lambda: lanes(a) == {"relay": "tls", "publisher": "tls", "b": "libp2p"})

    relay.popen.kill()  # what is left is a chain of two punched links, one of each kind
    b.until(lambda: lanes(b) == {"a": "libp2p"})
    fleet.train(2, rate=0.01)
    fleet.holds(b, 2)
    assert b.status.patches_applied == 1
    a.until(lambda: a.status.bytes_sent > b.status.patch_bytes)


def test_a_neighbour_on_the_same_lan_can_be_the_relay(lan, fleet):
    """It sees us at a private address, so the one to punch to must come from another link."""
    publisher = fleet.publisher(listen=ANY, prefix=lan.add().prefix)
    site, far_site = lan.add_behind_nat(), lan.add_behind_nat()
    far = fleet.worker("far", publisher.invite, listen=ANY, prefix=far_site.prefix)
    far.until(lambda: lanes(far))
    # The later one calls, so `far` will have to punch again from a link that it only answered.
    mate = fleet.worker("mate", publisher.invite, listen=ANY, prefix=site.prefix)
    far.until(lambda: "mate" in lanes(far))
    outside = fleet.worker("outside", publisher.invite, listen=ANY, prefix=lan.add().prefix)
    far.until(lambda: "outside" in lanes(far) and "outside" in lanes(mate))
    # From here on, the mate is the only neighbour that `far` and a newcomer can share.
    publisher.popen.kill()
    hosts.sh(f"ip -n {far_site.namespace} route add blackhole {lan.hosts[-1].ip}")
    far.until(lambda: list(lanes(far)) == ["mate"] and "far" not in lanes(outside))
    newcomer = fleet.worker("newcomer", mate.invite, listen=ANY, prefix=lan.add_beside(site).prefix)
    newcomer.until(lambda: lanes(newcomer) == {"mate": "tls", "outside": "tls", "far": "tls"})


def test_a_punch_that_failed_is_tried_again_from_another_port(lan, fleet):
    publisher = fleet.publisher(listen=ANY, prefix=lan.add().prefix)
    sites = {name: lan.add_behind_nat().prefix for name in "ab"}
    nft, rules = [*lan.hosts[1].prefix, "nft"], FIRST_PORTS_SPOILT % {"ip": lan.hosts[2].ip}
    subprocess.run([*nft, "-f", "-"], input=rules, text=True, check=True)
    a, _ = (fleet.worker(name, publisher.invite, listen=ANY, prefix=sites[name]) for name in sites)
    a.until(lambda: lanes(a) == {"publisher": "tls", "b": "tls"}, 90)
    assert "elements" in subprocess.check_output([*nft, "list", "ruleset"], text=True)


def lanes(node):
    return {peer.name: peer.lane for peer in node.status.neighbours}


def test_where_no_hole_opens_a_relay_that_cannot_store_the_model_carries_it(lan, fleet):
    invite = run("init", "--dir", fleet.root / "publisher", "--listen", LOOPBACK).stdout
    (disk := fleet.root / "relay").mkdir()
    hosts.sh(f"mount -t tmpfs -o size=256k tmpfs {disk}")
    lan.cleanup.callback(hosts.sh, f"umount --lazy {disk}")
    relay = fleet.worker("relay", invite, listen=ANY, prefix=lan.add().prefix)
    first, second = (lan.add_behind_nat(symmetric=True).prefix for _ in range(2))
    home = fleet.worker("home", relay.invite, listen=ANY, prefix=first)
    fleet.publisher("--bootstrap", relay.invite, listen=ANY, prefix=second)
    for step in (1, 2):
        fleet.train(step)
        fleet.holds(home, step)
    home.until(lambda: lanes(home) == {"relay": "tls", "publisher": "relay"})
    assert relay.step is None

    hosts.sh(f"mount -o remount,size=256m {disk}")
    fleet.holds(relay, 2)
    assert relay.status.bytes_sent > 0.9 * home.status.bytes_received
    home.until(lambda: lanes(home) == {"relay": "tls"})
    fleet.train(3)
    fleet.holds(home, 3)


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


def test_a_worker_on_the_publishers_port_waits_for_it(lan, fleet):
    """An invite also lists addresses that every machine has. There the worker finds itself."""
    machines = lan.add(), lan.add()
    for machine in machines:
        hosts.sh(f"ip -n {machine.namespace} link add containers up type bridge")
        hosts.sh(f"ip -n {machine.namespace} addr add 172.17.0.1/16 dev containers")
    publisher = fleet.publisher(listen=ANY, prefix=machines[0].prefix)
    invite = publisher.invite
    publisher.stop()
    worker = fleet.worker("worker", invite, listen=ANY, prefix=machines[1].prefix)
    worker.until(lambda: "failed" in worker.log)
    assert f"{machines[0].ip}/tcp/4100: connection refused" in worker.log
    publisher.start()
    fleet.train(1)
    fleet.holds(worker, 1)
