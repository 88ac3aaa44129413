"""What a node costs while it runs, and whether that grows: python -m benchmarks.endurance"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
from safetensors.numpy import save_file

from benchmarks import intruders
from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import anonymous_bytes, machine, show
from benchmarks.weights import models
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.store.folders import current_folder


def start_node(
    cleanup: ExitStack, invite: str, state: Path, *options: str
) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "pulsecast.cli", "node", "--listen", LOOPBACK, *options]
    environment = os.environ | {"PULSECAST_BOOTSTRAP": invite, "PULSECAST_DIR": str(state)}
    process = cleanup.enter_context(
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
    )
    cleanup.callback(process.kill)
    return process


def peak_until(pid: int, state: Path, step: int) -> int:
    peak = 0
    while not (current := current_folder(state)) or current.step != step:
        peak = max(peak, anonymous_bytes(pid))
        time.sleep(0.005)
    return peak


def cpu_s(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def large_model(root: Path, cleanup: ExitStack) -> None:
    part = np.concatenate(list(next(models(268)).values()))
    weights = {f"copy.{n}": np.roll(part, n) for n in range(10)}
    save_file(weights, root / "model.safetensors")
    publisher = cleanup.enter_context(BlockingPublisher(root / "origin", listen=LOOPBACK, keep=1))
    publisher.publish(root / "model.safetensors", 0).result()
    node = start_node(cleanup, publisher.invite, root / "node")
    rows = [("joining", peak_until(node.pid, root / "node", 0))]
    for array in weights.values():
        array.view("u2")[:, ::100] += 1
    publisher.publish(weights, 1).result()
    rows.append(("applying a patch", peak_until(node.pid, root / "node", 1)))
    weights.clear()  # or the joiner would not fit in 24 GB
    start_node(cleanup, publisher.invite, root / "joiner")
    rows.append(("serving a joiner", peak_until(node.pid, root / "joiner", 1)))
    time.sleep(3)
    before = cpu_s(node.pid)
    time.sleep(20)
    idle = ("CPU when idle", f"{(cpu_s(node.pid) - before) / 20:.2%}")
    cells = [(label, f"{size / 1e6:.0f} MB") for label, size in rows]
    show("A disk-backed node with a 2.7 GB model: peak anonymous memory", [*cells, idle])


def many_versions(root: Path, cleanup: ExitStack) -> None:
    weights = {"w": next(models(4))["layers.0"][:200].copy()}
    visitors = cleanup.enter_context(multiprocessing.get_context("spawn").Pool(1))
    publisher = cleanup.enter_context(BlockingPublisher(root / "origin", listen=LOOPBACK))
    node = start_node(cleanup, publisher.invite, root / "node")
    rows = [
        ("version", *(f"{who}: MB, files, threads, disk kB" for who in ("worker", "publisher")))
    ]
    for step in range(1001):
        weights["w"].view("u2")[step % 200] += 1
        publisher.publish(weights, step).result()
        peak_until(node.pid, root / "node", step)
        if step % 10 == 1:
            visitors.apply(_visit, (str(root / "node/invite"), step))
        if step % 200 == 0 and step:
            time.sleep(1)
            rows.append(
                (str(step), _usage(node.pid, root / "node"), _usage(os.getpid(), root / "origin"))
            )
    show("1,000 versions, with a new peer coming and going every tenth", rows)


def floods(root: Path, cleanup: ExitStack) -> None:
    versions = models(16)
    publisher = cleanup.enter_context(BlockingPublisher(root / "origin", listen=LOOPBACK))
    publisher.publish(next(versions), 0).result()
    node = start_node(cleanup, publisher.invite, root / "node")
    peak_until(node.pid, root / "node", 0)
    invite, rows = (root / "node/invite").read_text(), [("round", "MB, files, threads, disk kB")]
    for step in range(1, 101):
        with ExitStack() as sockets:
            intruders.litter(invite, sockets)
            assert all(intruders.flood(invite, kind) for kind in intruders.FLOODS)
            publisher.publish(next(versions), step).result()
            peak_until(node.pid, root / "node", step)
        time.sleep(1)
        rows.append((str(step), _usage(node.pid, root / "node")))
    show("A worker that follows a version after each round of garbage and floods", rows)


def _visit(invite: str, step: int) -> None:
    with BlockingSubscriber(invite, listen=LOOPBACK) as visitor:
        visitor.wait(step)


def _usage(pid: int, state: Path) -> str:
    files, threads = (len(list(Path(f"/proc/{pid}/{kind}").iterdir())) for kind in ("fd", "task"))
    disk = sum(path.lstat().st_size for path in state.rglob("*") if path.is_file())
    return f"{anonymous_bytes(pid) / 1e6:.1f}, {files}, {threads}, {disk / 1e3:.0f}"


RUNS = {"versions": many_versions, "floods": floods, "large": large_model}


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(list(RUNS)), multiple=True)
@click.option("--scratch", default="/dev/shm", show_default=True, help="Needs 19 GB.")
def main(only: tuple[str, ...], scratch: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its nodes end with it
    print(machine())
    for name in only or RUNS:
        with tempfile.TemporaryDirectory(dir=scratch) as root, ExitStack() as cleanup:
            RUNS[name](Path(root), cleanup)


if __name__ == "__main__":
    main()
