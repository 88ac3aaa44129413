"""Addresses as people have them: containers' names, /dnsaddr, many interfaces, IPv6 alone."""

import socketserver
import threading

import dns.message
import dns.resolver
import dns.rrset
import pytest

from benchmarks.hosts import sh
from pulsecast.node import BlockingPublisher, BlockingSubscriber, JoinError
from pulsecast.protocol.wire.invite import Invite
from tests.fleet import LOOPBACK, run, sent
from tests.models import Trainee


@pytest.fixture
def records(monkeypatch):
    """TXT records by name, which a DNS server on loopback gives to the resolver."""
    known = {}

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            answer = dns.message.make_response(dns.message.from_wire(self.request[0]))
            name = answer.question[0].name
            if texts := [f'"dnsaddr={text}"' for text in known.get(name.to_text(True), ())]:
                answer.answer.append(dns.rrset.from_text(name, 0, "IN", "TXT", *texts))
            self.request[1].sendto(answer.to_wire(), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        resolver = dns.resolver.Resolver(configure=False)
        resolver.port, resolver.nameservers = server.server_address[1], ["127.0.0.1"]
        monkeypatch.setattr(dns.resolver, "default_resolver", resolver)
        yield known
        server.shutdown()


@pytest.mark.parametrize("form", ["bare", "with an id", "in an invite"])
def test_dnsaddr(tmp_path, records, form):
    with BlockingPublisher(tmp_path, listen=LOOPBACK, public=True) as first:
        direct, peer = first.addresses[0], first.status().peer_id
    records["_dnsaddr.run.test"] = ["/dnsaddr/site.test", "/dnsaddr/run.test"]
    records["_dnsaddr.site.test"] = [direct, f"/ip4/127.0.0.1/udp/9/quic-v1/p2p/{peer}"]
    with BlockingPublisher(tmp_path, announce="/dnsaddr/run.test") as publisher:
        forms = {"bare": "/dnsaddr/run.test", "with an id": publisher.addresses[0]}
        with BlockingSubscriber(forms.get(form, publisher.invite), listen=LOOPBACK) as worker:
            assert sent((publisher, worker), Trainee(rows=4).weights()).step == 0
    with pytest.raises(JoinError, match=r"name lookup failed: /dnsaddr/other\.test"):
        BlockingSubscriber("/dnsaddr/other.test", listen=LOOPBACK).open()


def test_a_containers_name_is_kept_as_it_is(tmp_path):
    name = "/dns4/run_trainer_1/tcp/4100"
    invite = run("init", "--dir", tmp_path, "--listen", LOOPBACK, "--announce", name).stdout
    assert Invite.decode(invite).bootstrap[0].addresses == (name,)


def test_the_way_out_comes_first_among_many_interfaces_and_the_rest_are_named(lan, fleet):
    host = lan.add()
    for number in range(20):
        sh(f"ip -n {host.namespace} link add a{number} up type bridge")
        sh(f"ip -n {host.namespace} address add 10.9.{number}.1/24 dev a{number}")
    sh(f"ip -n {host.namespace} route replace default dev a19")
    publisher = fleet.publisher(listen="/ip4/0.0.0.0/tcp/0", prefix=host.prefix)
    assert Invite.decode(publisher.invite).bootstrap[0].addresses[0].startswith("/ip4/10.9.19.1/")
    assert "10.9.18.1 will not be" in publisher.log


def test_a_host_with_only_ipv6_is_reached_with_no_options(lan, fleet):
    namespace = lan.namespace("six")
    sh(f"ip -n {namespace} link add six up type bridge")
    sh(f"ip -n {namespace} address add fd00::1/64 dev six nodad")
    prefix = ["ip", "netns", "exec", namespace]
    invite = fleet.publisher(listen=None, prefix=prefix).invite
    assert Invite.decode(invite).bootstrap[0].addresses[0].startswith("/ip6/fd00::1/")
    fleet.train(1)
    fleet.holds(fleet.worker("worker", invite, listen=None, prefix=prefix), 1)
