"""Real nodes at sites behind shaped links, beside the simulator. `benchmarks.network` runs it."""

import time

from benchmarks.fleets import Round, by_pulsecast, middle, save_versions, swarm
from benchmarks.hosts import Lan
from benchmarks.measuring import cpu_times, show
from pulsecast.node import read_status
from pulsecast.sim import load_scenario, simulate

SITES, MEMBERS, SITE_MBIT, RTT_MS, ROUNDS = 3, 4, 10, 100, 5


def real_sites() -> None:
    rows = [("origin's uplink", "", "sites", "delivery", "x bound", "to current", "copies a site")]
    notes = []
    for origin_mbit in (5 * SITE_MBIT, SITE_MBIT):
        with Lan() as lan:
            hosts, routers = [lan.add(origin_mbit, RTT_MS)], []
            for _ in range(SITES):
                router, members = lan.add_site(MEMBERS, SITE_MBIT, RTT_MS)
                routers.append(router)
                hosts += members
            save_versions(lan, ROUNDS)
            origin, workers = swarm(lan, hosts, lan.folder / "0.safetensors")
            time.sleep(20)

            def wire(lan: Lan = lan, routers: list = routers) -> float:
                return sum(map(lan.received_bytes, routers)) / SITES

            before = cpu_times()
            real, size = by_pulsecast(lan, origin, workers, wire, ROUNDS)
            busy_s, stolen_s = (now - then for now, then in zip(cpu_times(), before, strict=True))
            found = sum(bool(site.workers) for site in read_status(origin.folder).sites)
        simulated, bound_s = _simulated(origin_mbit, size)
        each = ", ".join(f"{one.delivery_s / bound_s:.2f}" for one in real)
        cpu = (
            f"{busy_s / ROUNDS:.1f} s of CPU and {stolen_s / ROUNDS:.1f} s stolen by the hypervisor"
        )
        notes.append(f"At {origin_mbit} Mbit/s: {each}; for each patch, {cpu}")
        for name, rounds, count in (("real", real, found), ("simulated", simulated, "")):
            usable_s, last_s, copies = middle(rounds)
            times = f"{last_s:.2f} s", f"{last_s / bound_s:.2f}", f"{usable_s:.2f} s"
            rows.append((f"{origin_mbit} Mbit/s", name, str(count), *times, f"{copies:.2f}"))
    show(f"{SITES} sites of {MEMBERS} behind {SITE_MBIT} Mbit/s, {RTT_MS} ms apart", rows)
    print(*notes, sep="\n")


def _simulated(origin_mbit: float, size: int) -> tuple[list[Round], float]:
    site = {"count": MEMBERS, "regions": ["us-east-1"], "up_mbit": 1e4, "down_mbit": 1e4}
    site |= {"site_mbit": SITE_MBIT, "site_rtt_ms": RTT_MS / 2}
    same = {"workers": [site] * SITES, "model_mb": 16, "patch_mb": size / 1e6, "settle_s": 20}
    same |= {"origin.up_mbit": origin_mbit, "origin.extra_rtt_ms": RTT_MS / 2}
    same |= {"network.local_rtt_ms": 0.2}
    runs = [simulate(load_scenario("thin-links", same | {"seed": seed})) for seed in range(5)]
    return [Round(r.usable_last_s, r.last_s, r.site_copies or 0) for r in runs], runs[0].bound_s
