"""A sharded trainer's memory, CPU time and traffic: python -m benchmarks.sharded

gloo ranks with one thread each go back and forth between the two steps of the late trace,
repeated to 1.6 GB. One process with the whole model, and a gather to rank 0, are the baselines.
All have memory stores, so that no folder is being written meanwhile.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import click
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks import traces
from benchmarks.end_to_end_agents import LOOPBACK, PeakMemory
from benchmarks.measuring import machine, show
from pulsecast.node import BlockingPublisher, ShardedPublisher, contribute

VERSIONS, FIRST_TIMED = 7, 2
CUTS = {"rows": 0, "columns": -1}


class Shards:
    """One rank's part of a module that has a trace's tensors `repeats` times over."""

    def __init__(self, files: list[Path], repeats: int, dim: int, is_whole: bool) -> None:
        self._steps, self._dim, self._parts = [load_file(file) for file in files], dim, []
        self.module, mesh = torch.nn.Module(), init_device_mesh("cpu", (dist.get_world_size(),))
        for copy in range(repeats):
            for name, whole in self._steps[0].items():
                weight = part = self._part_of(whole).contiguous().clone()
                if not is_whole:
                    form = {"shape": whole.shape, "stride": whole.stride()}
                    weight = DTensor.from_local(part, mesh, [Shard(dim % whole.ndim)], **form)
                key = f"{copy}_{name}".replace(".", "_")
                self.module.register_parameter(key, torch.nn.Parameter(weight, False))
                self._parts.append((part, name, copy))

    def step_to(self, number: int) -> None:
        """Each copy has other low bits, so that no two blocks are equal."""
        for part, name, copy in self._parts:
            part.copy_(self._part_of(self._steps[number % 2][name]))
            part.view(torch.int16).add_(copy)

    def _part_of(self, whole: Any) -> Any:
        return whole.chunk(dist.get_world_size(), self._dim)[dist.get_rank()]


def run_rank(rank: int, count: int, way: str, given: dict[str, Any]) -> dict[str, Any]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{given['folder']}/gloo", rank=rank, world_size=count)
    shards = Shards(given["files"], given["repeats"], CUTS.get(way, 0), way == "whole")
    shards.step_to(1)
    memory, rounds, version = PeakMemory(0.05), [], None
    kind = ShardedPublisher if way in CUTS else BlockingPublisher
    options = {"listen": LOOPBACK, "threads": 1, "codec": given["codec"], "store": "memory"}
    publisher = (
        kind(f"{given['folder']}/state", **options).open() if way in CUTS or not rank else None
    )
    links = [publisher._ranks, publisher._owners.ranks] if way in CUTS else []

    def counters() -> tuple[float, float, int]:
        spent_s = time.process_time() - memory.busy_s
        return spent_s, sum(x.busy_s for x in links), sum(x.sent_bytes for x in links)

    for number in range(VERSIONS):
        shards.step_to(number)
        dist.barrier()
        before = counters()
        if publisher:
            version = publisher.publish(shards.module, number).result()
        else:
            contribute(shards.module)
        rounds.append([after - was for was, after in zip(before, counters(), strict=True)])
    if publisher:
        publisher.close()
    timed = rounds[FIRST_TIMED:]
    return {
        "growth": memory.growth_bytes,
        "cpu_s": median(spent - exchange for spent, exchange, _ in timed),
        "exchange_s": median(exchange for _, exchange, _ in timed),
        "sent": (rounds[0][2], rounds[-1][2]),
        "version": version and (version.hash, version.patch_bytes),
    }


def run(count: int, way: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("forkserver").Pool(count) as pool,
    ):
        work = [(rank, count, way, given | {"folder": folder}) for rank in range(count)]
        return pool.starmap(run_rank, work, chunksize=1)


@click.command(help=__doc__)
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
@click.option("--repeats", default=6, help="Copies of the model.")
@click.option("--ranks", type=int, multiple=True, default=(4, 2, 8))
@click.option("--only", "ways", multiple=True, default=(*CUTS, "gathered"))
@click.option("--codec", default="small")
def main(
    root: Path, repeats: int, ranks: tuple[int, ...], ways: tuple[str, ...], codec: str
) -> None:
    multiprocessing.set_forkserver_preload(["benchmarks.traces", "torch.distributed.tensor"])
    files = traces.recorded(root, "late")
    given = {"files": files, "repeats": repeats, "codec": codec}
    size = repeats * files[0].stat().st_size
    heads = (
        "",
        "growth, models",
        "CPU, s",
        "x ideal",
        "exchange, s",
        "sent: first",
        "later",
        "patch",
    )
    rows, whole = [heads], None
    counts = {"gathered": [4]} | dict.fromkeys(CUTS, ranks)
    for way, count in [("whole", 1), *((each, n) for each in ways for n in counts[each])]:
        found = run(count, way, given)
        whole = whole or found[0]
        if found[0]["version"][0] != whole["version"][0]:
            raise click.ClickException(f"{way} on {count} ranks gives another version")
        growth, cpu_s, exchange_s = (max(r[k] for r in found) for k in [*whole][:3])
        sent = (sum(each["sent"][when] for each in found) / size for when in (0, 1))
        rows.append(
            (
                f"{way}, {count}",
                *(f"{x:.2f}" for x in (growth / size, cpu_s, cpu_s * count / whole["cpu_s"])),
                *([f"{exchange_s:.3f}", *(f"{x:.2%}" for x in sent)] if way in CUTS else [""] * 3),
                f"{found[0]['version'][1]:,}",
            )
        )
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    show(f"{machine()}\n{size / 1e9:.2f} GB; the largest or busiest rank, by version:", rows)


if __name__ == "__main__":
    main()
