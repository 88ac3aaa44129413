"""Real nodes on shaped links, beside libtorrent and one HTTP origin: python -m benchmarks.network

Needs root, iproute2, nftables, vde-switch, vde-wirefilter and the `bench` extra.
"""

import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import libtorrent
from safetensors.numpy import load_file, save_file

from benchmarks import baselines, sites, torrents
from benchmarks.agents import PORT
from benchmarks.fleets import (
    ROUNDS,
    Agent,
    Round,
    by_pulsecast,
    end,
    middle,
    ready,
    save_versions,
    swarm,
)
from benchmarks.hosts import Lan, TestHost
from benchmarks.measuring import anonymous_bytes, machine, show
from benchmarks.weights import models
from pulsecast.codec import diff
from pulsecast.node import read_status
from pulsecast.sim import load_scenario, simulate

WORKERS, UP_MBIT = 8, 10
JOINS = 7  # the first few are slowed by the kernel finding memory


def by_torrent(agents: list[Agent], file: Path, tuning: torrents.Tuning, parts: int = 1) -> float:
    """From when connected peers start to want the file, until the last has checked it."""
    files = libtorrent.list_files(str(file))
    creator = libtorrent.create_torrent(
        files, tuning.piece_bytes, libtorrent.create_torrent.v1_only
    )
    libtorrent.set_piece_hashes(creator, str(file.parent))
    torrent = file.with_suffix(".torrent")
    torrent.write_bytes(libtorrent.bencode(creator.generate()))
    for number, agent in enumerate(agents):
        role = {} if number else {"source": file.parent, "is_super": tuning.is_super}
        agent.tell(torrent=torrent, settings=tuning.settings, part=(number % parts, parts), **role)
        agent.hear()
    for number, agent in enumerate(agents):
        agent.tell(dial=[other.host.ip for other in agents[:number]], expect=len(agents) - 1)
    for agent in agents:
        agent.hear()
    time.sleep(2)
    started = time.monotonic()
    for agent in agents:
        agent.tell(go=True)
    seconds = float(max(agent.hear()["done"] for agent in agents) - started)
    for agent in agents:
        agent.tell(remove=True)
    return seconds


def patch_run(rtt_ms: float) -> None:
    with Lan() as lan:
        hosts = [lan.add(UP_MBIT, rtt_ms) for _ in range(WORKERS + 1)]
        versions, wire = save_versions(lan), partial(lan.sent_bytes, hosts[0])
        origin, workers = swarm(lan, hosts, lan.folder / "0.safetensors")
        time.sleep(8)
        ours, size = by_pulsecast(lan, origin, workers, wire)
        end([origin, *workers])
        results = {"pulsecast": ours}

        agents = ready(lan, hosts, "torrent")
        for place, tuning in enumerate(torrents.FOR_PATCHES):
            found = results[f"libtorrent, {tuning.name}"] = []
            for number in range(1, ROUNDS + 1):
                file, before = lan.folder / f"{place}-{number}.patch", wire()
                file.write_bytes(diff(*versions[number - 1 : number + 1]))
                found.append(Round(0, by_torrent(agents, file, tuning), (wire() - before) / size))
        end(agents)

        (lan.folder / "pulse").write_bytes(baselines.pulse_diff(*versions[:2])[0])
        agents = ready(lan, hosts, "http", lan.folder)
        before, started = wire(), time.monotonic()
        for agent in agents[1:]:
            agent.tell(url=f"http://{hosts[0].ip}:{PORT}/pulse")
        http_s = max(agent.hear()["done"] for agent in agents[1:]) - started
        results["PULSE by HTTP"] = [Round(0, http_s, (wire() - before) / size)]

    same = {"workers": WORKERS, "model_mb": 16, "patch_mb": size / 1e6, "settle_s": 10}
    same |= {"workers.regions": ["us-east-1"], "network.local_rtt_ms": rtt_ms or 0.2}
    same |= {"origin.up_mbit": UP_MBIT, "workers.up_mbit": UP_MBIT, "workers.down_mbit": 1e4}
    same |= {"network.slow_start_after_idle": True}
    runs = [simulate(load_scenario("geo-1000", same | {"seed": seed})) for seed in range(5)]
    results["simulated"] = [Round(0, run.last_s, run.origin_copies) for run in runs]
    bound_s = runs[0].bound_s
    rows = [("", "delivery", "x bound", "publish to current", "origin's bytes, in our patches")]
    for name, found in results.items():
        usable_s, last_s, copies = middle(found)
        times = f"{last_s:.2f} s", f"{last_s / bound_s:.2f}", f"{usable_s:.2f} s" * bool(usable_s)
        rows.append((name, *times, f"{copies:.2f}"))
    title = f"{WORKERS} workers, {UP_MBIT} Mbit/s up, {rtt_ms:g} ms, {size / 1e6:.2f} MB"
    show(f"{title}: the bound is {bound_s:.2f} s", rows)


def homes(rtt_ms: float = 100) -> None:
    rows = [
        ("NATs", "reachable workers", "delivery", "x bound", "origin's copies", "theirs", "star")
    ]
    for symmetric, reachable in ((False, 0), (True, 0), (True, 2)):
        with Lan() as lan:
            hosts = [lan.add(UP_MBIT, rtt_ms) for _ in range(1 + reachable)]
            hosts += [lan.add_behind_nat(UP_MBIT, rtt_ms, symmetric) for _ in range(WORKERS)]
            save_versions(lan)
            origin, workers = swarm(lan, hosts, lan.folder / "0.safetensors")
            time.sleep(25)
            is_star, before = read_status(origin.folder).star, list(map(lan.sent_bytes, lan.hosts))
            found, size = by_pulsecast(lan, origin, workers, partial(lan.sent_bytes, hosts[0]))
            sent = [lan.sent_bytes(hosts[n]) - before[n] for n in range(1, 1 + reachable)]
        _, last_s, copies = middle(found)
        theirs = ", ".join(f"{count / size / ROUNDS:.2f}" for count in sent)
        figures = f"{last_s:.2f} s", f"{last_s * UP_MBIT * 1e6 / (8 * size):.2f}", f"{copies:.2f}"
        kind = "symmetric" if symmetric else "ordinary"
        rows.append((kind, str(reachable), *figures, theirs, "said" if is_star else "no"))
    show(f"{WORKERS} workers behind NATs, {UP_MBIT} Mbit/s up, {rtt_ms:g} ms", rows)


def join_s(
    lan: Lan, host: TestHost, through: Agent, store: str = "disk", seed: Path | None = None
) -> float:
    """From its first link to a verified version."""
    joiner = Agent(lan, host, "worker", lan.folder / f"joiner-{time.monotonic_ns()}")
    joiner.hear()
    joiner.tell(invite=through.folder / "invite", store=store, seed=seed)
    word = joiner.hear()
    end([joiner])
    shutil.rmtree(joiner.folder)  # as libtorrent's is; memory that was never used is far slower
    return float(word["done"] - word["connected"])


def torrent_join_s(lan: Lan, hosts: list[TestHost], model: Path, tuning: torrents.Tuning) -> float:
    with tempfile.TemporaryDirectory(dir=lan.folder) as folder:
        agents = ready(lan, hosts, "torrent", Path(folder))
        seconds = by_torrent(agents, model, tuning)
        end(agents)
    return seconds


def cold_join(size_mb: int = 1000) -> None:
    """The ways take turns, since the machine's speed drifts."""
    with Lan() as lan:
        ours, theirs = [lan.add(), lan.add()], [lan.add(), lan.add()]
        save_file(next(models(size_mb)), model := lan.folder / "0.safetensors")
        origin, _ = swarm(lan, ours[:1], model)
        time.sleep(2)
        ways = {
            f"pulsecast, to {store}": partial(join_s, lan, ours[1], origin, store)
            for store in ("disk", "memory")
        }
        for tuning in torrents.FOR_MODELS:
            ways[f"libtorrent, {tuning.name}"] = partial(torrent_join_s, lan, theirs, model, tuning)
        rounds = [[size_mb / way() for way in ways.values()] for _ in range(JOINS)]
    rows = [("", "median", "least", "most")]
    for name, rates in zip(ways, zip(*rounds, strict=True), strict=True):
        rows.append((name, *(f"{pick(rates):.0f}" for pick in (median, min, max))))
    show(f"Cold join of {size_mb} MB, unshaped, once connected: MB of the model per second", rows)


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


def from_the_base(up_mbit: int = 100, rtt_ms: float = 50) -> None:
    """To step 25 of the late trace, from the model that it began with, which is not published."""
    from huggingface_hub import snapshot_download

    from benchmarks import traces

    base = Path(snapshot_download(traces.MODEL, allow_patterns=["*.json", "model.safetensors"]))
    model = traces.recorded(Path("traces"), "late")[1].absolute()
    direct = len(diff(load_file(base / "model.safetensors"), load_file(model)))
    rows = [("", "time", "on the wire", "times the direct patch")]
    with Lan() as lan:
        hosts = [lan.add(up_mbit, rtt_ms) for _ in range(2)]
        (origin,) = ready(lan, hosts[:1], "publisher")
        origin.tell(path=model, seed=base)
        origin.hear()

        def measure(name: str, way: Callable[[], float]) -> None:
            before, seconds = lan.sent_bytes(hosts[0]), way()
            sent = lan.sent_bytes(hosts[0]) - before
            rows.append((name, f"{seconds:.1f} s", f"{sent / 1e6:.1f} MB", f"{sent / direct:.2f}"))

        measure("with the seed", partial(join_s, lan, hosts[1], origin, "memory", base))
        measure("a snapshot", partial(join_s, lan, hosts[1], origin, "memory"))
        end([origin])
        model = Path(shutil.copy(model, lan.folder))
        for tuning in torrents.FOR_MODELS:
            measure(
                f"libtorrent, {tuning.name}", partial(torrent_join_s, lan, hosts, model, tuning)
            )
    show(f"A join on {up_mbit} Mbit/s and {rtt_ms:g} ms; the direct patch is {direct:,}", rows)


def site_of_parts(
    count: int = 8, size_mb: int = 256, mbit: int = 200, rtt_ms: float = 50, compares: bool = True
) -> None:
    """A site whose hosts each hold an eighth, beside the same site holding whole copies."""
    rows = [("", "join", "across the link", "a host takes", "its memory")]
    rows[0] += ("a patch", "across the link", "a host takes", "its memory")
    with Lan() as lan:
        source, (router, members) = lan.add(5 * mbit, rtt_ms), lan.add_site(count, mbit, rtt_ms)
        for number, weights in zip(range(ROUNDS + 1), models(size_mb, 1e-6), strict=False):
            save_file(weights, lan.folder / f"{number}.safetensors")
        names, wire = sorted(weights), partial(lan.received_bytes, router)
        own = [names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)]
        wholes = [("whole models", [None] * count)] if compares else []
        for name, parts in (*wholes, ("an eighth each", own)):
            (origin,) = ready(lan, [source], "publisher", lan.folder / name)
            origin.tell(path=lan.folder / "0.safetensors")
            origin.hear()
            workers = [
                Agent(lan, host, "worker", lan.folder / f"{name}{host.ip}") for host in members
            ]

            def each(count: Callable[[Agent], int], workers: list[Agent] = workers) -> float:
                return median(map(count, workers))

            taken = partial(each, lambda agent: read_status(agent.folder).bytes_received)
            memory = partial(each, lambda agent: anonymous_bytes(agent.process.pid))
            for worker in workers:
                worker.hear()
            idle_bytes, before, started = memory(), wire(), time.monotonic()
            for worker, only in zip(workers, parts, strict=True):
                worker.tell(invite=origin.folder / "invite", store="memory", only=only)
            seconds = max(worker.hear()["done"] for worker in workers) - started
            crossed = wire() - before
            time.sleep(10)  # for the site to form
            sizes = crossed, (joined := taken()), memory() - idle_bytes
            row = name, f"{seconds:.1f} s", *(f"{size / 1e6:.0f} MB" for size in sizes)
            rounds, size = by_pulsecast(lan, origin, workers, wire)
            usable_s, _, copies = middle(rounds)
            share = (taken() - joined) / ROUNDS / size
            row += f"{usable_s:.2f} s", f"{copies:.2f} copies", f"{share:.2f} of it"
            rows.append((*row, f"{(memory() - idle_bytes) / 1e6:.0f} MB"))
            end([origin, *workers])
        for tuning in torrents.FOR_MODELS if compares else ():
            folders = [lan.folder / f"{tuning.name}{host.ip}" for host in (source, *members)]
            agents = [
                Agent(lan, h, "torrent", f)
                for h, f in zip((source, *members), folders, strict=True)
            ]
            for agent in agents:
                agent.hear()
            before = wire()
            seconds = by_torrent(agents, lan.folder / "0.safetensors", tuning, count)
            crossed = f"{(wire() - before) / 1e6:.0f} MB"
            rows.append(
                (f"libtorrent, eighths, {tuning.name}", f"{seconds:.1f} s", crossed, *"------")
            )
            end(agents)
    show(f"{count} hosts behind {mbit} Mbit/s; {size_mb} MB, with patches of {size:,} bytes", rows)


RUNS: dict[str, Callable[[], None]] = {
    "patch": lambda: patch_run(0),
    "patch-100ms": lambda: patch_run(100),
    "sites": sites.real_sites,
    "homes": homes,
    "cold": cold_join,
    "base": from_the_base,
    "parts": site_of_parts,
    "parts-1gb": partial(site_of_parts, size_mb=1024, compares=False),
    "sources": many_sources,
}


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(list(RUNS)), multiple=True)
def main(only: tuple[str, ...]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that each Lan is closed
    print(machine(), f"(libtorrent {libtorrent.__version__})")
    for name in only or RUNS:
        RUNS[name]()


if __name__ == "__main__":
    main()
