"""Quantised patches on real traces: python -m benchmarks.quantize

For each scheme: the share of codes that a step changes, the patch beside its entropy and beside
bf16's, and the time to publish on one thread. The baseline for that time is compressed-tensors
alone, quantising one whole weight after another.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

from benchmarks import traces
from benchmarks.end_to_end_agents import LOOPBACK
from benchmarks.measuring import machine, show
from pulsecast.cli.quantized import KINDS, measure
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.node import BlockingPublisher
from pulsecast.node.publish.sources import SourceReader

# The trace's rows have 576 weights, which W4A16's usual groups of 128 do not divide.
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
SCHEMES: dict[str, Any] = {
    "FP8_BLOCK": "FP8_BLOCK",
    "FP8_DYNAMIC": "FP8_DYNAMIC",
    "W4A16": {"config_groups": {"int4": {"targets": ["Linear"], "weights": INT4}}},
    "NVFP4A16": "NVFP4A16",
}


def published(steps: list[dict[str, Any]], scheme: Any) -> tuple[int, float]:
    """The second step's patch, and the time until it was signed."""
    options = {"listen": LOOPBACK, "store": "memory", "threads": 1, "codec": "small"}
    with (
        tempfile.TemporaryDirectory() as state,
        BlockingPublisher(state, quantize=scheme, **options) as publisher,
    ):
        publisher.publish(steps[0]).result()
        started = time.perf_counter()
        return publisher.publish(steps[1]).result().patch_bytes, time.perf_counter() - started


def by_the_library(tensors: dict[str, Any], scheme: Any) -> float:
    started, args = time.perf_counter(), scheme.weights
    for weight in (tensor for name, tensor in tensors.items() if name.endswith("proj.weight")):
        rows, columns = weight.shape
        height, width = args.block_structure or (1, args.group_size or columns)
        padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
        cells, state = padded.view(-1, height, padded.shape[1] // width, width), {"weight": weight}
        least, most, shared = cells.amin((1, 3)), cells.amax((1, 3)), None
        if args.strategy == "tensor_group":
            shared = state["weight_global_scale"] = generate_gparam(least.min(), most.max())
        state["weight_scale"] = calculate_qparams(least, most, args, shared)[0].to(weight.dtype)
        BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
    return time.perf_counter() - started


@click.command(help=__doc__)
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
@click.option("--regime", "regimes", multiple=True, default=[*traces.REGIMES])
@click.option("--scheme", "names", multiple=True, default=[*SCHEMES])
def main(root: Path, regimes: tuple[str, ...], names: tuple[str, ...]) -> None:
    torch.set_num_threads(1)
    heads = (
        "",
        "codes changed",
        "patch",
        "/ entropy",
        "/ bf16's",
        *KINDS,
        "publish, s",
        "library, s",
    )
    for regime in regimes:
        files = traces.recorded(root, regime)
        steps = [load_file(file) for file in files]
        plain_bytes, plain_s = published(steps, None)
        rows = [heads, ("bf16", "", f"{plain_bytes:,}", *[""] * 5, f"{plain_s:.2f}", "")]
        for name in names:
            reader = SourceReader(None, (), None, False, None, {}, SCHEMES[name])
            [found] = measure(*(reader.of_checkpoint(Checkpoint(file))[0] for file in files))
            size, seconds = published(steps, SCHEMES[name])
            sizes = [(found.patch_bytes[kind], found.entropy_bytes[kind]) for kind in KINDS]
            rows.append(
                (
                    name,
                    f"{found.changed:.3%}",
                    f"{size:,}",
                    f"{size / sum(found.entropy_bytes.values()):.3f}",
                    f"{size / plain_bytes:.3f}",
                    *(f"{ours:,} / {least:,}" for ours, least in sizes),
                    f"{seconds:.2f}",
                    f"{by_the_library(steps[1], reader.quantization.schemes[0]):.2f}",
                )
            )
        show(f"{machine()}\n{regime}; for each kind of tensor, its frames / its entropy:", rows)


if __name__ == "__main__":
    main()
