"""Real nodes on shaped links, beside libtorrent and one HTTP origin: python -m benchmarks.network

Needs root, iproute2, nftables, vde-switch, vde-wirefilter and the `bench` extra.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import click
import libtorrent
from safetensors.numpy import save_file

from benchmarks import baselines
from benchmarks.agents import PORT
from benchmarks.hosts import Lan, TestHost
from benchmarks.measuring import machine, show
from benchmarks.weights import models
from pulsecast.codec import diff
from pulsecast.node import read_status
from pulsecast.sim import load_scenario, simulate

WORKERS, UP_MBIT, ROUNDS = 8, 10, 3


class Agent:
    def __init__(self, lan: Lan, host: TestHost, kind: str, folder: Path | None = None) -> None:
        self.host, self.folder = host, folder or lan.folder / f"{kind}-{host.ip}"
        command = [sys.executable, "-m", "benchmarks.agents", kind, host.ip, self.folder]
        errors = subprocess.DEVNULL if kind == "http" else None
        self.process = lan.start(
            host, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        )

    def tell(self, **fields: Any) -> None:
        print(json.dumps(fields, default=str), file=self.process.stdin, flush=True)

    def hear(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())


def ready(lan: Lan, hosts: list[TestHost], kind: str, folder: Path | None = None) -> list[Agent]:
    agents = [Agent(lan, host, kind, folder) for host in hosts]
    for agent in agents:
        agent.hear()
    return agents


def end(agents: list[Agent]) -> None:
    for agent in agents:
        agent.process.kill()
        agent.process.wait()


def swarm(lan: Lan, hosts: list[TestHost], model: Path) -> tuple[Agent, list[Agent]]:
    (origin,), workers = ready(lan, hosts[:1], "publisher"), ready(lan, hosts[1:], "worker")
    origin.tell(path=model)
    origin.hear()
    for worker in workers:
        worker.tell(invite=origin.folder / "invite", seed=model)
    for worker in workers:
        worker.hear()
    return origin, workers


def by_torrent(agents: list[Agent], file: Path) -> float:
    """From the moment that all hold the torrent and are told of each other."""
    files = libtorrent.list_files(str(file))
    creator = libtorrent.create_torrent(files, 0, libtorrent.create_torrent.v1_only)
    libtorrent.set_piece_hashes(creator, str(file.parent))
    torrent = file.with_suffix(".torrent")
    torrent.write_bytes(libtorrent.bencode(creator.generate()))
    for number, agent in enumerate(agents):
        agent.tell(torrent=torrent, **({} if number else {"source": file.parent}))
        agent.hear()
    started = time.monotonic()
    for number, agent in enumerate(agents):
        agent.tell(peers=[other.host.ip for other in agents[:number]])
    return float(max(agent.hear()["done"] for agent in agents) - started)


def save_versions(lan: Lan) -> list[Any]:
    versions = [weights for weights, _ in zip(models(16), range(ROUNDS + 1), strict=False)]
    for number, weights in enumerate(versions):
        save_file(weights, lan.folder / f"{number}.safetensors")
    return versions


def by_pulsecast(
    lan: Lan, origin: Agent, workers: list[Agent]
) -> tuple[list[tuple[float, float]], int]:
    """For each patch, the last worker's time and the origin's copies; and a patch's size."""
    found = []
    for number in range(1, ROUNDS + 1):
        sent = lan.sent_bytes(origin.host)
        origin.tell(path=lan.folder / f"{number}.safetensors")
        published, last = origin.hear(), max(worker.hear()["done"] for worker in workers)
        size = published["patch_bytes"]
        found.append((last - published["started"], (lan.sent_bytes(origin.host) - sent) / size))
        time.sleep(2)
    end([origin, *workers])
    return found, size


def patch_run(rtt_ms: float) -> None:
    with Lan() as lan:
        hosts = [lan.add(UP_MBIT, rtt_ms) for _ in range(WORKERS + 1)]
        versions = save_versions(lan)
        origin, workers = swarm(lan, hosts, lan.folder / "0.safetensors")
        time.sleep(5)
        (ours, size), theirs = by_pulsecast(lan, origin, workers), []

        agents = ready(lan, hosts, "torrent")
        for number in range(1, ROUNDS + 1):
            (file := lan.folder / f"{number}.patch").write_bytes(
                diff(*versions[number - 1 : number + 1])
            )
            sent = lan.sent_bytes(hosts[0])
            theirs.append((by_torrent(agents, file), (lan.sent_bytes(hosts[0]) - sent) / size))
        end(agents)

        (lan.folder / "pulse").write_bytes(baselines.pulse_diff(*versions[:2])[0])
        agents = ready(lan, hosts, "http", lan.folder)
        sent, started = lan.sent_bytes(hosts[0]), time.monotonic()
        for agent in agents[1:]:
            agent.tell(url=f"http://{hosts[0].ip}:{PORT}/pulse")
        http_s = max(agent.hear()["done"] for agent in agents[1:]) - started
        http = [(http_s, (lan.sent_bytes(hosts[0]) - sent) / size)]

    same = {"workers": WORKERS, "model_mb": 16, "patch_mb": size / 1e6, "settle_s": 10}
    same |= {"workers.regions": ["us-east-1"], "network.local_rtt_ms": rtt_ms or 0.2}
    same |= {"origin.up_mbit": UP_MBIT, "workers.up_mbit": UP_MBIT, "workers.down_mbit": 1e4}
    same |= {"network.slow_start_after_idle": True}
    runs = [simulate(load_scenario("geo-1000", same | {"seed": seed})) for seed in range(5)]
    bound_s = runs[0].bound_s
    rows = [("", "last worker", "x bound", "origin's bytes, in our patches")]
    simulated = [(run.usable_last_s, run.origin_copies) for run in runs]
    for name, found in (
        ("pulsecast", ours),
        ("simulated", simulated),
        ("libtorrent", theirs),
        ("PULSE by HTTP", http),
    ):
        last_s, copies = map(median, zip(*found, strict=True))
        rows.append((name, f"{last_s:.2f} s", f"{last_s / bound_s:.2f}", f"{copies:.2f}"))
    title = f"{WORKERS} workers, {UP_MBIT} Mbit/s up, {rtt_ms:g} ms, {size / 1e6:.2f} MB"
    show(f"{title}: the bound is {bound_s:.2f} s", rows)


def homes(rtt_ms: float = 100) -> None:
    rows = [("NATs", "links among workers", "last worker", "x bound", "origin's copies")]
    for symmetric in (False, True):
        with Lan() as lan:
            hosts = [lan.add(UP_MBIT, rtt_ms)]
            hosts += [lan.add_behind_nat(UP_MBIT, rtt_ms, symmetric) for _ in range(WORKERS)]
            save_versions(lan)
            origin, workers = swarm(lan, hosts, lan.folder / "0.safetensors")
            time.sleep(20)
            links = sum(read_status(worker.folder).peers - 1 for worker in workers) // 2
            found, size = by_pulsecast(lan, origin, workers)
        last_s, copies = map(median, zip(*found, strict=True))
        figures = f"{last_s:.2f} s", f"{last_s * UP_MBIT * 1e6 / (8 * size):.2f}", f"{copies:.2f}"
        rows.append(("symmetric" if symmetric else "ordinary", str(links), *figures))
    show(f"{WORKERS} workers behind NATs, {UP_MBIT} Mbit/s up, {rtt_ms:g} ms", rows)


def join_s(lan: Lan, host: TestHost, through: Agent) -> float:
    """From being given the invite to a verified `current`."""
    joiner = Agent(lan, host, "worker", lan.folder / f"joiner-{time.monotonic_ns()}")
    joiner.hear()
    started = time.monotonic()
    joiner.tell(invite=through.folder / "invite")
    seconds: float = joiner.hear()["done"] - started
    end([joiner])
    return seconds


def cold_join(size_mb: int = 1000) -> None:
    with Lan() as lan:
        hosts = [lan.add(), lan.add()]
        save_file(next(models(size_mb)), model := lan.folder / "0.safetensors")
        origin, _ = swarm(lan, hosts[:1], model)
        time.sleep(2)
        ours = median(join_s(lan, hosts[1], origin) for _ in range(ROUNDS))
        end([origin])
        theirs = []
        for number in range(ROUNDS):
            agents = ready(lan, hosts, "torrent", lan.folder / f"torrent-{number}")
            theirs.append(by_torrent(agents, model))
            end(agents)
    rows = [
        ("pulsecast", f"{size_mb / ours:.0f}"),
        ("libtorrent", f"{size_mb / median(theirs):.0f}"),
    ]
    show(f"Cold join of {size_mb} MB, unshaped: MB of the model per second", rows)


def many_sources(size_mb: int = 268, up_mbit: int = 100) -> None:
    rows = [("sources", "real", "simulated")]
    for count in (1, 4):
        with Lan() as lan:
            hosts = [lan.add(up_mbit) for _ in range(count)]
            save_file(next(models(size_mb)), model := lan.folder / "0.safetensors")
            origin, workers = swarm(lan, hosts, model)
            while any(read_status(agent.folder).peers < count - 1 for agent in (origin, *workers)):
                time.sleep(0.1)
            seconds = join_s(lan, lan.add(up_mbit), origin)
        same = {"model_mb": size_mb, "patch_mb": 0.001, "settle_s": 5, "origin.up_mbit": up_mbit}
        same |= {"workers": max(count - 1, 1), "workers.regions": ["us-east-1"]}
        same |= {"workers.up_mbit": up_mbit if count > 1 else 0.001, "workers.down_mbit": 1e4}
        joiner = {"faults": [{"kind": "joiners", "count": 1, "at_s": 2}]}
        modelled = simulate(load_scenario("geo-1000", same | joiner)).joiners if count > 1 else None
        rows.append(
            (str(count), f"{seconds:.2f} s", f"{modelled.last_s:.2f} s" if modelled else "-")
        )
    show(f"Cold join of {size_mb} MB from peers with {up_mbit} Mbit/s uplinks", rows)


RUNS = {
    "patch": lambda: patch_run(0),
    "patch-100ms": lambda: patch_run(100),
    "homes": homes,
    "cold": cold_join,
    "sources": many_sources,
}


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(list(RUNS)), multiple=True)
def main(only: tuple[str, ...]) -> None:
    print(machine(), f"(libtorrent {libtorrent.__version__})")
    for name in only or RUNS:
        RUNS[name]()


if __name__ == "__main__":
    main()
