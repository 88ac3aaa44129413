"""TCP multiaddrs: parsing them, listening on them, and choosing which to give out."""

import contextlib
import errno
import ipaddress
import logging
import socket
from pathlib import Path
from typing import NamedTuple

import ifaddr
from multiaddr import Multiaddr

from pulsecast.node import forks
from pulsecast.node.errors import NodeError
from pulsecast.protocol.wire.messages import MAX_ADDRESSES

# Bridges for containers and virtual machines, whose addresses other hosts seldom reach.
_LOCAL_INTERFACES = ("docker", "br-", "veth", "virbr", "cni", "lxc", "lxd", "podman")
_FAMILIES = {
    "ip4": socket.AF_INET,
    "dns4": socket.AF_INET,
    "ip6": socket.AF_INET6,
    "dns6": socket.AF_INET6,
    "dns": socket.AF_UNSPEC,
}

log = logging.getLogger("pulsecast")


class Address(NamedTuple):
    """A TCP address: an IP address or a name, and a port."""

    kind: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            # Containers' names have underscores, which resolvers take and multiaddr does not.
            plain = Multiaddr(text.strip().replace("_", "x"))
            parts = [(protocol.name, value) for protocol, value in plain.items()]
        except Exception:  # multiaddr's codecs raise errors of many kinds
            parts = []
        if parts and parts[0][0].startswith("dns") and "_" in text:
            parts[0] = parts[0][0], text.strip().split("/")[2]
        if len(parts) == 1 and parts[0][0] == "dnsaddr":
            return cls("dnsaddr", str(parts[0][1]), 0)
        if len(parts) != 2 or parts[0][0] not in _FAMILIES or parts[1][0] != "tcp":
            raise NodeError(
                f"bad address {text!r}: expected a multiaddr such as /ip4/192.0.2.7/tcp/4100, "
                "/ip6/::1/tcp/4100 or /dns/trainer.example/tcp/4100"
            )
        return cls(parts[0][0], str(parts[0][1]), int(parts[1][1]))

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        return cls("ip6" if ":" in host else "ip4", host.partition("%")[0], port)

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}" + f"/tcp/{self.port}" * (self.kind != "dnsaddr")

    @property
    def family(self) -> socket.AddressFamily:
        return _FAMILIES[self.kind]

    @property
    def is_loopback(self) -> bool:
        if self.kind.startswith("dns"):
            return self.host == "localhost"
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_this_machine(self) -> bool:
        if self.kind.startswith("dns"):
            return self.is_loopback
        with contextlib.suppress(OSError), socket.socket(self.family) as probe:
            probe.bind((self.host, 0))
            return True
        return False

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


def listen_on(address: Address, preferred_port: int = 0) -> socket.socket:
    """Port 0 means the preferred port if it is free, so that old invites go on working."""
    if address.kind.startswith("dns"):
        raise NodeError(f"bad address {address}: listen on /ip4 or /ip6, and announce the name")
    if not address.port and preferred_port:
        try:
            return listen_on(address._replace(port=preferred_port))
        except NodeError:
            pass
    try:
        listener = socket.create_server(address[1:], family=address.family, backlog=512)
    except OSError as error:
        causes = {
            errno.EADDRINUSE: f"port {address.port} is already in use",
            errno.EADDRNOTAVAIL: "this machine has no such address; see --announce",
        }
        cause = causes.get(error.errno or 0, error.strerror)
        raise NodeError(f"cannot listen on {address}: {cause}") from None
    listener.setblocking(False)
    forks.withhold(listener.fileno())
    return listener


def default_listen() -> list[str]:
    """Every IPv4 interface, and every IPv6 one if the machine has any that others could reach."""
    has_ip6 = any(a.kind == "ip6" and not a.is_loopback for a in _interfaces())
    return ["/ip4/0.0.0.0/tcp/0", *["/ip6/::/tcp/0"] * has_ip6]


def reachable_at(listeners: list[socket.socket]) -> list[Address]:
    """The addresses that the listeners answer on, the likeliest to be reached first."""
    bound = [Address.of(*listener.getsockname()[:2]) for listener in listeners]
    found = [address for address in bound if not address.is_wildcard]
    for interface in _interfaces():
        wildcards = (a for a in bound if a.is_wildcard and a.kind == interface.kind)
        found += [interface._replace(port=address.port) for address in wildcards]
    found = sorted(dict.fromkeys(found), key=lambda address: address.is_loopback)
    if left_out := [a.host for a in found[MAX_ADDRESSES:] if not a.is_loopback]:
        log.warning(
            "only %d addresses can be given out, so %s will not be; choose with --announce",
            *(MAX_ADDRESSES, ", ".join(left_out[:8]) + " and others" * (len(left_out) > 8)),
        )
    return found[:MAX_ADDRESSES]


def _interfaces() -> list[Address]:
    """This machine's addresses: those on the way out first, and containers' bridges last."""
    outward = _default_interfaces()
    adapters = sorted(
        ifaddr.get_adapters(),
        key=lambda a: (a.name not in outward, str(a.name).startswith(_LOCAL_INTERFACES)),
    )
    hosts = [ip.ip if isinstance(ip.ip, str) else ip.ip[0] for a in adapters for ip in a.ips]
    addresses = [Address.of(host, 0) for host in hosts]
    return [a for a in addresses if not ipaddress.ip_address(a.host).is_link_local]


def _default_interfaces() -> set[str]:
    """Those with a default route, where Linux says."""
    found = set()
    for table, name_at, prefix_at in (("route", 0, 7), ("ipv6_route", -1, 1)):
        with contextlib.suppress(OSError), Path("/proc/thread-self/net", table).open() as lines:
            found |= {r[name_at] for r in map(str.split, lines) if not r[prefix_at].strip("0")}
    return found


def usable_from_here(claimed: tuple[str, ...], seen_at: Address | None) -> tuple[str, ...]:
    """A peer's addresses, less malformed ones and, unless it is on this machine, loopback."""
    local = seen_at is not None and seen_at.is_loopback
    addresses = [
        a for a in parse_all(claimed) if not a.is_wildcard and (local or not a.is_loopback)
    ]
    return tuple(map(str, addresses[:MAX_ADDRESSES]))


def parse_all(texts: tuple[str, ...]) -> list[Address]:
    addresses = []
    for text in texts:
        try:
            addresses.append(Address.parse(text))
        except NodeError:
            continue  # perhaps a transport that a later release added
    return addresses


def publicity(local: Address, seen_at: Address | None) -> tuple[bool, bool]:
    """Higher for a connection that is seen from further outside our NATs: the one to punch from."""
    if seen_at is None:
        return False, False
    return ipaddress.ip_address(seen_at.host).is_global, seen_at != local


def to_punch(named: tuple[str, ...], local: Address, told_by: Address) -> Address | None:
    """The first of a peer's addresses that a socket bound to `local` could dial."""
    return next(
        (a for a in parse_all(usable_from_here(named, told_by)) if a.kind == local.kind), None
    )


def tune(connection: socket.socket) -> None:
    """Keep the kernel's unsent queue short, so that urgent messages are not stuck behind bulk."""
    forks.withhold(connection.fileno())
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 32 << 10)


def tune_outbound(connection: socket.socket) -> None:
    """Before it dials, so that a hole can be punched from the same port while it is open."""
    tune(connection)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
