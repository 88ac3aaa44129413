"""vLLM's pause, changed in place and by its own reload: python -m benchmarks.engine

Run it in an environment that has vLLM. Both go back and forth between the late trace's steps.
"""

import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import click
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import traces
from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import machine, show
from benchmarks.vllm_server import PLAIN, VllmServer
from pulsecast.integrations.engines.driver import Driver
from pulsecast.integrations.engines.servers import QUICK_S
from pulsecast.integrations.engines.vllm_server import Vllm
from pulsecast.node import BlockingPublisher, HostNode

VERSIONS, FIRST_TIMED = 12, 3
PROMPT = [*range(100, 164)]
NOISE = 0.15  # of bf16 against fp32, over 30 layers


class TimedVllm(Vllm):
    """Times the last pause, from asking for it until the server has resumed."""

    pause_s = workers_s = _paused_at = 0.0

    def _call(self, route: str, body: object = None, timeout_s: float = QUICK_S) -> Any:
        started, answer = time.monotonic(), super()._call(route, body, timeout_s)
        if route.startswith("/pause"):
            self._paused_at = started
        elif route == "/collective_rpc":
            self.workers_s = time.monotonic() - started
        elif route == "/resume":
            self.pause_s = time.monotonic() - self._paused_at
        return answer


def _log_probabilities(folder: Path) -> torch.Tensor:
    model, tokens = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        torch.tensor([PROMPT]),
    )
    with torch.no_grad():
        return model(tokens).logits[0, :-1].log_softmax(-1).gather(-1, tokens[0, 1:, None])[:, 0]


@click.command(help=__doc__)
@click.option("--traces", "recorded", type=click.Path(path_type=Path), default="traces")
@click.option("--plain", is_flag=True, help="Keep linear weights unpacked, as GPU builds do.")
def main(recorded: Path, plain: bool) -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        files, memory = traces.recorded(recorded, "late"), {"listen": LOOPBACK, "store": "memory"}
        folders = [shutil.copytree(file.parent, root / file.parent.name) for file in files]
        for kind in (AutoConfig, AutoTokenizer):
            for folder in folders:
                kind.from_pretrained(traces.MODEL).save_pretrained(folder)
        server = stack.enter_context(VllmServer(folders[0], root / "log", *PLAIN * plain))
        expected = [_log_probabilities(folder) for folder in folders[:2]]
        dense_s, ours_s, routes_s, served_s, found = [], [], [], [], {}
        for number in range(VERSIONS):
            started = time.monotonic()
            server.reload(folders[number % 2])
            dense_s.append(time.monotonic() - started)
        publisher = stack.enter_context(BlockingPublisher(root / "origin", **memory))
        node = stack.enter_context(HostNode(publisher.invite, root / "node", **memory))
        engine = TimedVllm(server.url, "keep", None, "", root / "node")
        driver = stack.enter_context(Driver())
        driver.add(node, engine)
        for number in range(VERSIONS):
            started, version = time.monotonic(), publisher.publish(folders[number % 2])
            driver.arrived(node.wait())
            publisher.wait_for(version, 1, timeout=120)
            served_s.append(time.monotonic() - started)
            ours_s.append(engine.pause_s)
            routes_s.append(engine.pause_s - engine.workers_s)
            answer = server.log_probabilities(PROMPT)
            gap = (torch.tensor(answer) - expected[number % 2]).abs().mean()
            if gap > NOISE or found.setdefault(number % 2, answer) != answer:
                raise click.ClickException("the log-probabilities are not those of this version")
        if found[0] == found[1]:
            raise click.ClickException("the log-probabilities do not follow the versions")
        is_verified = node.status().verified_step is not None
    dense, ours, served = (median(each[FIRST_TIMED:]) for each in (dense_s, ours_s, served_s))
    rows = [
        ("pause, vLLM's own reload from tmpfs", f"{dense * 1000:.0f} ms", ""),
        (
            f"pause, in place{' and verified' * is_verified}",
            f"{ours * 1000:.0f} ms",
            f"{ours / dense:.2f}x",
        ),
        ("  of which vLLM's other routes", f"{median(routes_s[FIRST_TIMED:]) * 1000:.0f} ms", ""),
        ("the first, which learns and proves the map", f"{ours_s[0] * 1000:.0f} ms", ""),
        ("from `publish` of a folder until served", f"{served * 1000:.0f} ms", ""),
    ]
    show(f"{machine()}; SmolLM2-135M, one thread; medians", rows)


if __name__ == "__main__":
    main()
