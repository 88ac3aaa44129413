"""The demo itself. Workers are ordinary `pulsecast node` processes, checked by their files."""

import logging
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from pulsecast.cli.demo.policy import Arrays, Policy
from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.codec.patch.frames import warm_up
from pulsecast.codec.units import human_bytes
from pulsecast.node import BlockingPublisher
from pulsecast.node.store.folders import current_folder

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
NAMES = ("worker-1", "worker-2", "worker-3")
WARM_UP_STEPS = 20  # Adam's first updates are unusually large
PATIENCE_S = 60.0


class _Worker:
    """One of the demo's worker processes."""

    def __init__(self, root: Path, name: str, cleanup: ExitStack) -> None:
        self.name, self.state, self._log = name, root / name, root / f"{name}.log"
        command = [sys.executable, "-m", "pulsecast.cli", "node", "--name", name, "--store", "disk"]
        command += ["--bootstrap", str(root / "publisher/invite")]
        command += ["--dir", str(self.state), "--listen", LOOPBACK]
        with self._log.open("wb") as log:
            self._process = cleanup.enter_context(subprocess.Popen(command, stderr=log))
        cleanup.callback(self._process.terminate)

    def has(self, step: int) -> bool:
        if self._process.poll() is not None:
            raise click.ClickException(f"{self.name} stopped: {self._log.read_text()}")
        current = current_folder(self.state)
        return current is not None and current.step == step


def run(steps: int) -> None:
    logging.getLogger("pulsecast").setLevel(logging.WARNING)
    click.echo("Warming up a policy and the codec (compiled on first use) ...")
    policy = Policy()
    for _ in range(WARM_UP_STEPS):
        policy.train()
    old = policy.weights()
    warm_up(["BF16"])

    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pulsecast-demo-")))
        publisher = cleanup.enter_context(BlockingPublisher(root / "publisher", listen=LOOPBACK))
        workers = [_Worker(root, name, cleanup) for name in NAMES[:2]]
        columns = "".join(f"  {name:>19}" for name in NAMES)
        click.echo(f"\nstep  reward  changed    patch / model      hash{columns}")
        patch_bytes = 0
        for step in range(steps + 1):
            reward, new = policy.train(), policy.weights()
            if step == steps // 2:
                workers.append(_Worker(root, NAMES[2], cleanup))
            started_at = time.monotonic()
            version = publisher.publish(new, step=step).result()
            cells = _arrivals(workers, step, started_at, version_hash(new))
            changed = f"{_share_changed(old, new):.2%}" if step else "-"
            sent = human_bytes(version.patch_bytes) if step else "snapshot"
            sizes = f"{sent} / {human_bytes(version.model_bytes)}"
            click.echo(
                f"{step:4}  {reward:6.4f}  {changed:>7} {sizes:>18}  {version.hash[:8]}{cells}"
            )
            old, patch_bytes = new, patch_bytes + version.patch_bytes
    click.echo(
        f"\nEvery worker's files matched the trainer's bits at every step. {steps} patches took "
        f"{human_bytes(patch_bytes)}, {steps * version.model_bytes / patch_bytes:.0f}x less than "
        f"full sync.\nA worker's first two delays include its start-up. {NAMES[2]} joined "
        f"late, at step {steps // 2}, by a snapshot."
    )


def _arrivals(workers: list[_Worker], step: int, started_at: float, expected: str) -> str:
    """Each worker's delay, and the hash of what is really in its `current` folder."""
    delays_s: dict[_Worker, float] = {}
    while len(delays_s) < len(workers):
        time.sleep(0.002)
        waited_s = time.monotonic() - started_at
        if waited_s > PATIENCE_S:
            raise click.ClickException(f"step {step} did not reach every worker")
        delays_s |= {w: waited_s for w in workers if w not in delays_s and w.has(step)}
    cells = ""
    for worker in workers:
        found = hash_checkpoint(worker.state / "current")
        if found != expected:
            raise click.ClickException(f"{worker.name} has {found}, not {expected}")
        cells += f"  {delays_s[worker] * 1000:6.0f} ms  {found[:8]}"
    return cells


def _share_changed(old: Arrays, new: Arrays) -> float:
    changed = sum(int((old[name].view("u2") != new[name].view("u2")).sum()) for name in new)
    return changed / sum(array.size for array in new.values())
