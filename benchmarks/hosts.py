"""Test hosts in network namespaces, on one bridge. Needs root, iproute2 and, for delay, VDE."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
QUIET: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)

NAT_RULES = """
table ip home {
  chain out { type nat hook postrouting priority 100; oifname "wan" masquerade %s; }
  chain self { type filter hook input priority 0; iifname "wan" drop; }
  chain through { type filter hook forward priority 0; iifname "wan" ct state new drop; }
}"""


class TestHost(NamedTuple):
    namespace: str
    ip: str

    @property
    def prefix(self) -> list[str]:
        return ["ip", "netns", "exec", self.namespace]


def sh(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def _shape(namespace: str, device: str, mbit: float) -> None:
    """The bucket holds 20 ms. With less, a link falls short of its rate whenever a VM is paused."""
    shaping = f"tbf rate {mbit}mbit burst {max(int(mbit * 2500), 5000)} latency 50ms"
    sh(f"tc -n {namespace} qdisc add dev {device} root {shaping}")


def _route(host: TestHost, router: int) -> None:
    sh(f"ip -n {host.namespace} route add 192.168.{router}.0/24 via 10.77.0.{router}")


class Lan:
    """Everything that it makes or starts is gone when it closes."""

    def __init__(self) -> None:
        self.cleanup = ExitStack()
        self.hosts: list[TestHost] = []
        self._routers: list[int] = []  # of sites, by number
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self._hub = self.namespace("hub")
        sh(f"ip -n {self._hub} link add lan up type bridge")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def namespace(self, label: str) -> str:
        name = f"pulsecast-{os.getpid()}-{label}"
        sh(f"ip netns add {name}")
        self.cleanup.callback(sh, f"ip netns del {name}")
        sh(f"ip -n {name} link set lo up")
        return name

    def add(self, up_mbit: float | None = None, rtt_ms: float = 0) -> TestHost:
        """`rtt_ms` is the round trip between two hosts that are both given it."""
        number, hub = len(self.hosts) + 1, self._hub
        host = TestHost(self.namespace(str(number)), f"10.77.0.{number}")
        sh(f"ip -n {hub} link add v{number} up type veth peer name wan netns {host.namespace}")
        sh(f"ip -n {host.namespace} addr add {host.ip}/24 dev wan")
        sh(f"ip -n {host.namespace} link set wan up")
        if up_mbit:
            _shape(host.namespace, "wan", up_mbit)
        for router in self._routers:
            _route(host, router)
        if rtt_ms:
            self._delay(number, rtt_ms / 4)
        else:
            sh(f"ip -n {hub} link set v{number} master lan")
        self.hosts.append(host)
        return host

    def add_behind_nat(
        self, up_mbit: float | None = None, rtt_ms: float = 0, symmetric: bool = False
    ) -> TestHost:
        """Needs nftables. A symmetric NAT takes a new port for each destination: no hole opens."""
        router, number = self._add_router(up_mbit, rtt_ms), len(self.hosts)
        rules = NAT_RULES % ("fully-random" if symmetric else "")
        subprocess.run([*router.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)
        return self._add_home(number, 2)

    def add_site(self, count: int, mbit: float, rtt_ms: float) -> tuple[TestHost, list[TestHost]]:
        """A router whose link is shaped both ways, and the hosts behind it, which all can reach."""
        router, number = self._add_router(mbit, rtt_ms), len(self.hosts)
        _shape(self._hub, f"v{number}", mbit)
        for host in self.hosts[:-1]:
            _route(host, number)
        self._routers.append(number)
        return router, [self._add_home(number, 2 + place) for place in range(count)]

    def add_beside(self, home: TestHost) -> TestHost:
        """On the same side of the same NAT as `home`, at the next address."""
        number, place = map(int, home.ip.split(".")[2:])
        return self._add_home(number, place + 1)

    def start(self, host: TestHost, command: list[Any], **keywords: Any) -> "subprocess.Popen[str]":
        process = subprocess.Popen([*host.prefix, *map(str, command)], text=True, **keywords)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def sent_bytes(self, host: TestHost) -> int:
        """On the wire, headers included."""
        return int(sh(f"ip netns exec {host.namespace} cat /sys/class/net/wan/statistics/tx_bytes"))

    def received_bytes(self, host: TestHost) -> int:
        return int(sh(f"ip netns exec {host.namespace} cat /sys/class/net/wan/statistics/rx_bytes"))

    def _add_router(self, up_mbit: float | None, rtt_ms: float) -> TestHost:
        router, number = self.add(up_mbit, rtt_ms), len(self.hosts)
        sh(f"ip -n {router.namespace} link add in up type bridge")
        sh(f"ip -n {router.namespace} addr add 192.168.{number}.1/24 dev in")
        sh(f"{' '.join(router.prefix)} sysctl -w net.ipv4.ip_forward=1")
        return router

    def _add_home(self, number: int, place: int) -> TestHost:
        router = self.hosts[number - 1].namespace
        home = TestHost(self.namespace(f"{number}-{place}"), f"192.168.{number}.{place}")
        sh(f"ip -n {router} link add v{place} up type veth peer name wan netns {home.namespace}")
        sh(f"ip -n {router} link set v{place} master in")
        sh(f"ip -n {home.namespace} addr add {home.ip}/24 dev wan")
        sh(f"ip -n {home.namespace} link set wan up")
        sh(f"ip -n {home.namespace} route add default via 192.168.{number}.1")
        return home

    def _delay(self, number: int, each_way_ms: float) -> None:
        """Through wirefilter, for kernels that lack netem."""
        hub, control = TestHost(self._hub, ""), self.folder / f"vde{number}"
        sh(f"ip -n {self._hub} link add edge{number} up type bridge")
        sh(f"ip -n {self._hub} link set v{number} master edge{number}")
        for tap, bridge in ((f"a{number}", f"edge{number}"), (f"b{number}", "lan")):
            sh(f"ip -n {self._hub} tuntap add {tap} mode tap")
            sh(f"ip -n {self._hub} link set {tap} up master {bridge}")
        switch = ["vde_switch", "--hub", "--tap", f"a{number}", "--sock", control]
        process = self.start(hub, switch, stdin=subprocess.PIPE, **QUIET)
        while not (control / "ctl").exists():
            assert process.poll() is None, "vde_switch did not start"
        wire = ["wirefilter", "-v", f"{control}:tap://b{number}", "-d", each_way_ms]
        self.start(hub, wire, stdin=subprocess.PIPE, **QUIET)
