"""From publishing to served, in a real vLLM server, by each route: python -m benchmarks.engine

PYTHON is the interpreter of an environment that has vLLM. The server listens on loopback.
"""

import json
import os
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
import torch
from transformers import AutoConfig

from benchmarks import traces
from benchmarks.endurance import start_node
from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import machine, show
from pulsecast.integrations._feed import feeding
from pulsecast.node import BlockingPublisher, BlockingSubscriber, Update

ROOT = Path(__file__).parent.parent
URL = "http://127.0.0.1:8123"
VERSIONS = 6  # the first is a snapshot, and is not counted


def call(route: str, **body: Any) -> Any:
    data, headers = (
        json.dumps(body).encode() if body else None,
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.loads(opener.open(urllib.request.Request(URL + route, data, headers)).read() or "0")


def log_probabilities() -> list[float]:
    prompt = "Question: What is 312 + 455? " * 2 + "\nAnswer:"
    answer = call("/v1/completions", prompt=prompt, max_tokens=4, temperature=0, logprobs=1)
    return answer["choices"][0]["logprobs"]["token_logprobs"]


@contextmanager
def server(python: str, folder: Path) -> Iterator[None]:
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", folder]
    command += ["--tokenizer", traces.MODEL, "--dtype", "bfloat16", "--max-model-len", "1024"]
    command += ["--host", "127.0.0.1", "--port", URL.rpartition(":")[2], "--enforce-eager"]
    command += ["--worker-extension-cls", "benchmarks.sparse_route.WorkerExtension"]
    settings = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}
    settings |= {"VLLM_HOST_IP": "127.0.0.1", "PYTHONPATH": f"{ROOT}:{ROOT / '.links'}"}
    process = subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.DEVNULL, process_group=0
    )
    try:
        while True:
            assert process.poll() is None, "vLLM did not start"
            try:
                call("/health")
                break
            except OSError:
                time.sleep(0.5)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def by_node(
    publisher: BlockingPublisher, store: str, root: Path, files: list[Path]
) -> Iterator[float]:
    with ExitStack() as cleanup:
        options = ["--vllm", URL, "--store", store, "--name", store]
        start_node(cleanup, publisher.invite, root / store, *options)
        for file in files:
            started = time.monotonic()
            publisher.wait_for(publisher.publish(file.parent), [store], timeout=120)
            yield time.monotonic() - started


def load_dense(update: Update, root: Path) -> None:
    with feeding(update) as address:
        call("/collective_rpc", method="pulsecast_load", kwargs={"address": address})


def load_sparse(update: Update, root: Path) -> None:
    parts, patches = defaultdict(list), {}
    for name, indices, values in update.changes():
        parts[name].append((indices, values.view(np.int16)))
    for name, pairs in parts.items():
        indices, bits = (
            torch.from_numpy(np.concatenate(side)) for side in zip(*pairs, strict=True)
        )
        patches[name] = update._local.layout.tensors[name].shape, indices, bits.view(torch.bfloat16)
    torch.save(patches, root / "sparse")
    call("/collective_rpc", method="load_sparse", kwargs={"path": str(root / "sparse")})


def by_loader(
    publisher: BlockingPublisher, how: str, root: Path, files: list[Path]
) -> Iterator[float]:
    with BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber:
        for number, file in enumerate(files):
            update = subscriber.wait(publisher.publish(file.parent).step)
            time.sleep(1)  # for the publisher to finish writing its own copy
            started = time.monotonic()
            (load_sparse if number and how == "sparse" else load_dense)(update, root)
            seconds = time.monotonic() - started
            call("/reset_prefix_cache", unused=None)
            yield seconds


@click.command(help=__doc__)
@click.argument("python")
@click.option("--traces", "recorded", type=click.Path(path_type=Path), default="traces")
def main(python: str, recorded: Path) -> None:
    print(machine())
    old, new = traces.recorded(recorded.absolute(), "early")
    for file in (old, new):
        AutoConfig.from_pretrained(traces.MODEL).save_pretrained(file.parent)
    files, rows = [old, new] * (VERSIONS // 2), []
    runs = {
        "publish to served, folder route": (by_node, "disk"),
        "publish to served, memory route": (by_node, "memory"),
        "loading alone, dense": (by_loader, "dense"),
        "loading alone, sparse": (by_loader, "sparse"),
    }
    with (
        server(python, new.parent),
        tempfile.TemporaryDirectory(dir="/dev/shm") as root,
        BlockingPublisher(Path(root) / "origin", listen=LOOPBACK) as publisher,
    ):
        fresh = log_probabilities()
        for label, (run, kind) in runs.items():
            times_s = []
            for number, seconds in enumerate(run(publisher, kind, Path(root), files)):
                assert (log_probabilities() == fresh) == (files[number] == new), label
                times_s.append(seconds)
            rows.append((label, f"{median(times_s[1:]):.2f} s"))
    show("SmolLM2-135M in vLLM; each time, log-probabilities were checked", rows)


if __name__ == "__main__":
    main()
