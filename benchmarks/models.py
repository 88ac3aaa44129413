"""What further models cost a node that is at rest: python -m benchmarks.models

Each adapter has a trainer of its own. They can be reached only by one relay, as at a distant site,
and the node that is measured is that relay's neighbour.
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

NOWHERE = "/ip4/127.0.0.1/tcp/1"
SETTLE_S, REST_S = 15, 30


def start(stack: contextlib.ExitStack, folder: Path, invite: str, pattern: str, count: int) -> int:
    """Returns the node's process id, once it has that many models."""
    command = [sys.executable, "-m", "pulsecast.cli", "node", "--bootstrap", invite]
    command += ["--dir", str(folder), "--listen", LOOPBACK, "--store", "memory", "--model", pattern]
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


@click.command()
@click.option("--count", default=32, show_default=True)
def main(count: int) -> None:
    rows = [("models", "neighbours", "TCP sockets", "CPU at rest", "threads", "memory")]
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hub = stack.enter_context(BlockingPublisher(root / "swarm", listen=LOOPBACK))
        for number in range(count):
            granting.grant(root / "swarm", f"lora-{number}", root / f"{number}", (), None)
            trainer = BlockingPublisher(root / f"{number}", listen=LOOPBACK, announce=NOWHERE)
            weights = np.random.default_rng(number).standard_normal(250_000, np.float32)
            stack.enter_context(trainer).publish({"lora_A.weight": weights}).result()
        start(stack, root / "relay", hub.invite, "lora-*", count)
        invite = (root / "relay/invite").read_text()
        for pattern, models in (("lora-0", 1), ("lora-*", count)):
            with contextlib.ExitStack() as node:
                folder = root / f"node-{models}"
                pid = start(node, folder, invite, pattern, models)
                time.sleep(SETTLE_S)
                before_s = cpu_s(pid)
                time.sleep(REST_S)
                share = f"{(cpu_s(pid) - before_s) / REST_S:.1%}"
                counts = models, read_status(folder).peers, tcp_sockets(pid)
                threads = len([*Path(f"/proc/{pid}/task").iterdir()])
                rows.append(
                    (*map(str, counts), share, f"{threads}", f"{anonymous_bytes(pid) >> 20} MiB")
                )
    print(machine())
    show("A node with no new version to take", rows)


if __name__ == "__main__":
    main()
