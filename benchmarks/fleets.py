"""Starting agents on test hosts, and timing versions through a fleet of them."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from safetensors.numpy import save_file

from benchmarks.hosts import Lan, TestHost
from benchmarks.weights import models

ROUNDS = 3


class Round(NamedTuple):
    """One patch's way to the last worker."""

    usable_s: float  # from `publish` to the last `current`
    delivery_s: float  # from the first piece being ready to the last one being checked
    copies: float  # of the patch, on the wire that was watched


def middle(rounds: list[Round]) -> Round:
    return Round(*map(median, zip(*rounds, strict=True)))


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


def save_versions(lan: Lan, rounds: int = ROUNDS) -> list[Any]:
    versions = [weights for weights, _ in zip(models(16), range(rounds + 1), strict=False)]
    for number, weights in enumerate(versions):
        save_file(weights, lan.folder / f"{number}.safetensors")
    return versions


def by_pulsecast(
    lan: Lan, origin: Agent, workers: list[Agent], wire: Callable[[], float], rounds: int = ROUNDS
) -> tuple[list[Round], int]:
    """Each patch's figures, and a patch's size. `wire` counts the bytes that are of interest."""
    found = []
    for number in range(1, rounds + 1):
        before = wire()
        origin.tell(path=lan.folder / f"{number}.safetensors")
        sent, heard = origin.hear(), [worker.hear() for worker in workers]
        usable_s = max(word["done"] for word in heard) - sent["started"]
        delivery_s = max(word["delivered"] for word in heard) - sent["sending"]
        found.append(Round(usable_s, delivery_s, (wire() - before) / sent["patch_bytes"]))
        time.sleep(2)
    return found, sent["patch_bytes"]
