"""The trainer and the worker of `benchmarks.end_to_end`, for each way of syncing weights.

Each takes JSON lines on stdin and answers on stdout. Times are `time.monotonic()`, which all
processes on one machine share.
"""

import importlib.util
import json
import os
import re
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from safetensors.torch import load_file

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
ANSWERS = os.fdopen(os.dup(1), "w")  # libraries may print to stdout


class Trace:
    """A module with a trace's tensors `repeats` times over, which can take either of its steps."""

    def __init__(self, files: list[str], repeats: int) -> None:
        self.steps = [{n: t.clone() for n, t in load_file(file).items()} for file in files]
        self.module, self._tensors = torch.nn.Module(), []
        for copy in range(repeats):
            for name, tensor in self.steps[0].items():
                weight = torch.nn.Parameter(torch.zeros_like(tensor), requires_grad=False)
                self.module.register_parameter(f"{copy}_{name}".replace(".", "_"), weight)
                self._tensors.append((weight, name, copy))

    def expected(self, number: int) -> Iterator[tuple[Any, Any]]:
        """Each copy is rotated, so that no two blocks are equal."""
        for weight, name, copy in self._tensors:
            live, values = weight.data.view(-1), self.steps[number % 2][name].view(-1)
            yield live[:copy], values[len(values) - copy :]  # as views, which take no memory
            yield live[copy:], values[: len(values) - copy]

    def step_to(self, number: int) -> None:
        for weight, values in self.expected(number):
            weight.copy_(values)

    def is_at(self, number: int) -> bool:
        pairs = self.expected(number)
        return all(torch.equal(a.view(torch.int16), b.view(torch.int16)) for a, b in pairs)

    def hash_s(self) -> float:
        started = time.monotonic()
        for weight in self.module.parameters():
            blake3(weight.data.view(torch.uint8).numpy().data).digest()
        return time.monotonic() - started


class PeakMemory:
    """The most that this process's own memory has grown by, looked at every so often."""

    def __init__(self, every_s: float = 0.005) -> None:
        self._every_s = every_s
        self._start = self._peak = self._now()
        self.busy_s = 0.0  # the CPU time that watching has taken
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def growth_bytes(self) -> int:
        return self._peak - self._start

    def _watch(self) -> None:
        while True:
            time.sleep(self._every_s)
            self._peak, self.busy_s = max(self._peak, self._now()), time.thread_time()

    def _now(self) -> int:
        sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
        return 1024 * sum(map(int, sizes))


def say(**fields: Any) -> None:
    print(json.dumps(fields), file=ANSWERS, flush=True)


def pulsecast_trainer(trace: Trace, given: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    from pulsecast.node import BlockingPublisher

    options = given["publisher"] | {"listen": LOOPBACK, "threads": 1}
    publisher = BlockingPublisher(Path(given["folder"]) / "publisher", **options).open()
    say(address=publisher.invite)

    def publish(number: int) -> dict[str, Any]:
        publication = publisher.publish(trace.module, number)
        handed_over, size = time.monotonic(), publication.result().patch_bytes
        return {"handed_over": handed_over, "encoded": time.monotonic(), "bytes": size}

    return publish


def pulsecast_worker(trace: Trace, given: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    from pulsecast.node import BlockingSubscriber

    options = given["worker"] | {"listen": LOOPBACK, "threads": 1}
    state = Path(given["folder"]) / "worker"
    subscriber = BlockingSubscriber(given["address"], state, **options).open()

    def receive(number: int) -> dict[str, Any]:
        update = subscriber.wait(number)
        arrived = time.monotonic()
        update.apply_to(trace.module)
        return {"arrived": arrived}

    return receive


def skyrl_trainer(trace: Trace, given: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    from safetensors.torch import save_file

    folder = Path(given["folder"])
    (folder / "base").mkdir()
    trace.step_to(0)
    save_file(trace.module.state_dict(), folder / "base/model.safetensors")
    places = (str(folder / name) for name in ("base", "sync", "staging"))
    publisher = _skyrl(given["skyrl"]).DeltaCheckpointPublisher(*places, publish_num_workers=1)
    os.mkfifo(folder / "bell")
    bell = os.open(folder / "bell", os.O_RDWR)  # stands for its call to the engine
    say(address="")

    def publish(number: int) -> dict[str, Any]:
        if number:
            publisher.publish(publisher.create_delta_files(trace.module.state_dict().items()))
        done = time.monotonic()
        os.write(bell, b".")
        newest = max(
            (folder / "sync").glob("*/"), key=lambda path: path.stat().st_mtime, default=None
        )
        size = sum(path.stat().st_size for path in newest.iterdir()) if newest else 0
        return {"handed_over": done, "encoded": done, "bytes": size}

    return publish


def skyrl_worker(trace: Trace, given: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    folder = Path(given["folder"])
    store = _skyrl(given["skyrl"]).LocalCheckpointStore(str(folder / "base"), str(folder / "local"))
    bell = os.open(folder / "bell", os.O_RDWR)

    def receive(number: int) -> dict[str, Any]:
        os.read(bell, 1)
        if number:
            store.fetch(number, str(folder / "sync"))
        arrived = time.monotonic()
        for file in (folder / ("local/weights" if number else "base")).glob("*.safetensors"):
            trace.module.load_state_dict(load_file(file), strict=False)
        return {"arrived": arrived}

    return receive


def broadcast_trainer(trace: Trace, given: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    say(address="")
    return _broadcaster(trace, given, rank=0)


def broadcast_worker(trace: Trace, given: dict[str, Any]) -> Callable[[int], dict[str, Any]]:
    return _broadcaster(trace, given, rank=1)


def _broadcaster(trace: Trace, given: dict[str, Any], rank: int) -> Callable[[int], dict[str, Any]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{given['folder']}/gloo"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    weights = [weight.data for weight in trace.module.parameters()]

    def broadcast(_: int) -> dict[str, Any]:
        for work in [torch.distributed.broadcast(w, 0, async_op=True) for w in weights]:
            work.wait()
        stages = dict.fromkeys(
            ("arrived",) if rank else ("handed_over", "encoded"), time.monotonic()
        )
        return stages | {"bytes": sum(weight.nbytes for weight in weights)}

    return broadcast


def _skyrl(installed_in: str) -> Any:
    """Its delta sync alone, since importing its packages would need ray."""
    sys.path.append(installed_in)
    path = ["skyrl", "backends", "skyrl_train", "weight_sync", "delta"]
    for depth in range(1, len(path) + 1):
        package = sys.modules[".".join(path[:depth])] = types.ModuleType(".".join(path[:depth]))
        package.__path__ = [str(Path(installed_in, *path[:depth]))]
    return importlib.import_module(".".join([*path, "checkpoint"]))


def main(given: dict[str, Any]) -> None:
    os.sched_setaffinity(0, {given["core"]})
    torch.set_num_threads(1)
    trace = Trace(given["files"], given["repeats"])
    trace.step_to(1)
    if given["method"] == "pulsecast":
        importlib.import_module("pulsecast.node")  # growth counts from just before it is used
    memory = PeakMemory() if given["watch_memory"] else None
    sync = globals()[f"{given['method']}_{given['role']}"](trace, given)
    say(ready=True)
    for order in map(json.loads, sys.stdin):
        number = order["number"]
        if order["do"] == "step":
            trace.step_to(number)
            say()
        elif order["do"] == "sync":
            started = time.monotonic()
            say(**sync(number), started=started, done=time.monotonic())
        elif order["do"] == "check":
            say(is_right=trace.is_at(number), growth=memory and memory.growth_bytes)
        elif order["do"] == "memory":
            say(growth=memory and memory.growth_bytes)
        elif order["do"] == "yardsticks":
            state = trace.module.state_dict() if order["load"] else {}
            state, started = {n: t.clone() for n, t in state.items()}, time.monotonic()
            trace.module.load_state_dict(state, strict=False)
            say(load_s=time.monotonic() - started, hash_s=trace.hash_s())
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
