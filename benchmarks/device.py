"""Both ends on a GPU, beside a load from pinned memory: python -m benchmarks.device

A trainer and an engine share the device, with real nodes between them. The engine's model is one
whole rank, and gets its versions by `apply_to` with its loader. It needs nothing but torch.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import click
import torch

from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import machine, show
from benchmarks.shapes import Rank, Trainer
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.tensors import twins

VERSIONS, FIRST_TIMED = 7, 2


def run(layers: int, has_experts: bool, device: str) -> dict[str, str]:
    trainer, rank = Trainer(layers, has_experts, device), Rank(layers, 1, device)
    times_s, staged, is_gpu = defaultdict(list), [], device != "cpu"
    library, memory = getattr(torch, device), {"listen": LOOPBACK, "store": "memory"}

    def timed(name: str, work: Callable[..., object], *given: object, **more: object) -> None:
        library.synchronize()
        started = time.perf_counter()
        work(*given, **more)
        library.synchronize()
        times_s[name].append(time.perf_counter() - started)

    with (
        tempfile.TemporaryDirectory() as root,
        BlockingPublisher(root, codec="fast", **memory) as publisher,
        BlockingSubscriber(publisher.invite, **memory) as subscriber,
    ):
        for step in range(VERSIONS):
            weights = trainer.step()
            held = library.memory_allocated() if is_gpu else 0
            timed("hand-over", publisher.publish, weights, step)
            if is_gpu:
                library.reset_peak_memory_stats()
            (update := subscriber.wait(step)).prepare(rank)
            timed("pause", update.apply_to, rank, loader=rank.load)
            staged.append(library.max_memory_allocated() - held if is_gpu else 0)
            timed("verification alone", update.verify, rank)
    found = {name: tensor.to("cpu", copy=True) for name, tensor in rank.state_dict().items()}
    rank.load(weights.items())
    if not all(torch.equal(t.cpu(), found[name]) for name, t in rank.state_dict().items()):
        raise click.ClickException("the model is not what a full load gives")
    pinned = {name: tensor.pin_memory() if is_gpu else tensor for name, tensor in found.items()}
    for _ in range(VERSIONS):
        timed("load_state_dict from pinned memory", rank.load_state_dict, pinned)
    medians = {name: median(each[FIRST_TIMED:]) for name, each in times_s.items()}
    medians["scatter: the pause less that"] = medians["pause"] - medians["verification alone"]
    medians["the first version"] = times_s["pause"][0]
    return {
        "model": f"{sum(tensor.nbytes for tensor in weights.values()) / 1e9:.1f} GB",
        **{name: f"{seconds * 1000:.1f} ms" for name, seconds in medians.items()},
        "staged on the device": f"{max(staged[FIRST_TIMED:]) / 1e6:.0f} MB",
    }


@click.command(help=__doc__)
@click.option("--layers", default=16, help="Each has 0.44 GB, or 0.6 with experts.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
def main(layers: int, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("torch sees no GPU; --device cpu only tries this program out")
    dense, experts = run(layers, False, device), run(layers, True, device)
    name = torch.cuda.get_device_name() if device == "cuda" else "no GPU"
    has_triton = twins.kernels_for(torch.zeros(1, device=device).device) is not None
    rows = [("", "dense", "repacked experts"), *((key, dense[key], experts[key]) for key in dense)]
    show(f"{machine()}; {name}, {'with' if has_triton else 'without'} Triton; medians", rows)


if __name__ == "__main__":
    main()
