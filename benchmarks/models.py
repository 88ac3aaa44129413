"""What further models cost a node that is at rest: python -m benchmarks.models

Each adapter has a trainer of its own, and four nodes follow all of them, with default settings.
Every trainer needs a link to some node, so the first to join is shown apart from the later ones.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import anonymous_bytes, machine, show
from pulsecast.node import BlockingPublisher, read_status
from pulsecast.node.publish import granting
from pulsecast.node.runtime.state import further_models

NODES = 4
SETTLE_S, REST_S = 15, 30


def start(stack: contextlib.ExitStack, folder: Path, invite: str, count: int) -> int:
    """Returns the node's process id, once it has that many models."""
    command = [sys.executable, "-m", "pulsecast.cli", "node", "--bootstrap", invite]
    command += [
        "--dir",
        str(folder),
        "--listen",
        LOOPBACK,
        "--store",
        "memory",
        "--model",
        "lora-*",
    ]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(process.terminate)
    deadline = time.monotonic() + 120
    while sum(read_status(each).step is not None for each in further_models(folder)) < count:
        if time.monotonic() > deadline:
            raise click.ClickException(f"{folder.name} did not get its {count} models")
        time.sleep(0.2)
    return process.pid


def cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def tcp_sockets(pid: int) -> int:
    lines = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]
    known, count = {f"socket:[{line.split()[9]}]" for line in lines}, 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += str(descriptor.readlink()) in known
    return count


def at_rest(count: int) -> list[tuple[str, ...]]:
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hub = stack.enter_context(BlockingPublisher(root / "swarm", listen=LOOPBACK))
        for number in range(count):
            granting.grant(root / "swarm", f"lora-{number}", root / f"{number}", (), None)
            trainer = BlockingPublisher(root / f"{number}", listen=LOOPBACK)
            weights = np.random.default_rng(number).standard_normal(250_000, np.float32)
            stack.enter_context(trainer).publish({"lora_A.weight": weights}).result()
        pids = [start(stack, root / f"node-{at}", hub.invite, count) for at in range(NODES)]
        time.sleep(SETTLE_S)
        before = [*map(cpu_s, pids)]
        time.sleep(REST_S)
        return [
            (
                f"{count}",
                f"{at + 1}",
                f"{tcp_sockets(pid)}",
                f"{(cpu_s(pid) - before[at]) / REST_S:.1%}",
                f"{len([*Path(f'/proc/{pid}/task').iterdir()])}",
                f"{anonymous_bytes(pid) >> 20} MiB",
            )
            for at, pid in enumerate(pids)
        ]


@click.command(help=__doc__)
@click.option("--count", default=32, show_default=True)
def main(count: int) -> None:
    heads = "models", "node", "TCP sockets", "CPU at rest", "threads", "memory"
    print(machine())
    show("Nodes with no new version to take", [heads, *at_rest(1), *at_rest(count)])


if __name__ == "__main__":
    main()
