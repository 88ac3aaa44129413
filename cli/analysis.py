"""The PULSE paper's sparsity study, on the checkpoints of one run."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from pulsecast.cli import pulse
from pulsecast.cli.quantized import QuantizedStep, measure
from pulsecast.codec import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files.trainers import open_model
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Span
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.differ import Side, write_patch
from pulsecast.node.publish.sources import SourceReader
from pulsecast.node.publish.watcher import checkpoint_folders, step_of
from pulsecast.node.tensors.read.cast_checkpoint import CastCheckpoint, CastPlan
from pulsecast.node.tensors.read.casting import Cast

MAX_GAP = 32
# Checkpoints that are quantised side by side. Each may take a sixteenth of the file descriptors.
MAX_OPEN = 12
GPU_USE = 0.9
DENSE = 0.1
_LAYER = re.compile(r"(.*?\.\d+)\.")


@dataclass
class Step:
    """How one checkpoint differs from the one before it."""

    from_step: int
    step: int
    changed: float  # share of the weights
    patch_bytes: int
    pulse_bytes: int
    full_bytes: int
    quantized: QuantizedStep | None = None


@dataclass
class Gap:
    """How much differs across a number of steps."""

    k: int  # in optimizer steps
    changed: float


@dataclass
class Layer:
    """How much of one layer changes."""

    name: str
    weights: int
    changed: float


@dataclass
class Analysis:
    """What `pulsecast analyze` found in a run; these are the fields of `--json`."""

    step_time_s: float
    steps: list[Step] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    sparsity: float = 0.0  # this and the sizes are means over `steps`
    patch_bytes: int = 0
    pulse_bytes: int = 0
    model_bytes: int = 0
    bandwidth_bit_s: dict[str, float] = field(default_factory=dict)  # for 90% GPU use
    advice: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


Track = Callable[[list[Any], str], Iterator[Any]]


def analyse(
    run_dir: Path,
    step_time_s: float,
    dtype: str | None,
    threads: int,
    track: Track,
    quantize: str | None = None,
    keep_unquantized: Sequence[str] = (),
) -> Analysis:
    result, cast = Analysis(step_time_s), Cast(dtype) if dtype else None
    folders = _usable(run_dir, result.skipped)
    reader = SourceReader(dtype, (), None, False, None, {}, quantize, keep_unquantized)
    changed: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    for old, new in track(list(pairwise(folders)), "steps"):
        result.steps.append(_measure(old, new, cast, threads, changed, seen))
    if quantize:
        for first in track(list(range(0, len(result.steps), MAX_OPEN - 1)), "quantising"):
            opened = (_quantized(folder, reader) for folder in folders[first : first + MAX_OPEN])
            for step, quantized in zip(result.steps[first:], measure(*opened), strict=False):
                step.quantized = quantized

    by_step = {step_of(folder): folder for folder in folders}
    pairs = [
        [(folder, by_step[step + k]) for step, folder in by_step.items() if step + k in by_step]
        for k in _gaps(list(by_step))
    ]
    for options in track(pairs, "gaps"):
        sample = {options[0], options[-1]}  # all pairs would take 32 times as long as the steps
        share = mean(_share_changed(_open(old, cast), _open(new, cast)) for old, new in sample)
        result.gaps.append(Gap(step_of(options[0][1]) - step_of(options[0][0]), share))

    count = len(result.steps)
    names = sorted(seen, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(9), name))
    result.layers = [Layer(name, seen[name] // count, changed[name] / seen[name]) for name in names]
    result.sparsity = 1 - mean(step.changed for step in result.steps)
    result.patch_bytes = round(mean(step.patch_bytes for step in result.steps))
    result.pulse_bytes = round(mean(step.pulse_bytes for step in result.steps))
    result.model_bytes = result.steps[-1].full_bytes
    # A GPU works for a step and then waits for a transfer: use = step / (step + bits / rate).
    wait_s = step_time_s * (1 - GPU_USE) / GPU_USE
    sizes = {
        "pulsecast": result.patch_bytes,
        "pulse": result.pulse_bytes,
        "full": result.model_bytes,
    }
    if found := [
        sum(step.quantized.patch_bytes.values()) for step in result.steps if step.quantized
    ]:
        sizes = {"quantized": round(mean(found))} | sizes
    result.bandwidth_bit_s = {name: round(8 * size / wait_s) for name, size in sizes.items()}
    result.advice = _advice(result, folders, cast)
    return result


def _usable(run_dir: Path, skipped: list[str]) -> list[Path]:
    if not run_dir.is_dir():
        raise CheckpointError(f"{run_dir} is not a folder; give the one that holds the checkpoints")
    folders = []
    for folder in checkpoint_folders(run_dir):
        try:
            open_model(folder).close()
            folders.append(folder)
        except IncompleteCheckpointError as error:
            skipped.append(str(error))
    if len(folders) < 2:
        raise CheckpointError(
            f"{run_dir} has {len(folders)} whole checkpoints, and two are needed; they are "
            "folders named like step_0021 or checkpoint-500"
        )
    return folders


def _open(folder: Path, cast: Cast | None) -> Weights:
    model = open_model(folder)
    return CastCheckpoint(model, CastPlan(model.listing, cast)) if cast else model


def _quantized(folder: Path, reader: SourceReader) -> Any:
    if not hasattr(weights := reader.of_checkpoint(open_model(folder))[0], "recipes"):
        raise CheckpointError(f"{folder} is quantised already; analyze it without --quantize")
    return weights


def _gaps(steps: list[int]) -> list[int]:
    return sorted({later - steps[0] for later in steps[1 : MAX_GAP + 1]})


def _spans(old: Weights, new: Weights) -> Iterator[tuple[Span, NDArray[Any], NDArray[Any]]]:
    """Each span's new bit patterns, and which of them differ from the old ones."""
    for block in new.layout.blocks:
        kind = f"u{max(DTYPES[block.dtype].bits // 8, 1)}"
        after, offset = new.read(block).view(kind), 0
        comparable = block in old.layout.block_index
        differs = old.read(block).view(kind) != after if comparable else np.ones(len(after), bool)
        for span in block.spans:
            end = offset + span.size_bytes // after.itemsize
            yield span, after[offset:end], differs[offset:end]
            offset = end


def _share_changed(old: Weights, new: Weights) -> float:
    counts = [(int(np.count_nonzero(differs)), len(differs)) for _, _, differs in _spans(old, new)]
    return sum(changed for changed, _ in counts) / max(sum(size for _, size in counts), 1)


def _measure(
    old_folder: Path,
    new_folder: Path,
    cast: Cast | None,
    threads: int,
    changed: Counter[str],
    seen: Counter[str],
) -> Step:
    old, new = _open(old_folder, cast), _open(new_folder, cast)
    before = changed.total(), seen.total()
    packer, pulse_bytes = zstandard.ZstdCompressor(pulse.ZSTD_LEVEL).compressobj(), 0
    for span, values, differs in _spans(old, new):
        positions, layer = np.flatnonzero(differs), _LAYER.match(span.name)
        name = layer[1] if layer else span.name
        changed[name] += len(positions)
        seen[name] += len(values)
        columns = pulse.columns_of(new.layout.tensors[span.name].shape)
        gaps = pulse.coordinates(positions + span.start // values.itemsize % columns, columns)
        pulse_bytes += sum(len(packer.compress(a.tobytes())) for a in (*gaps, values[positions]))
    sizes: list[int] = []
    write_patch(Side(old), Side(new), lambda part: sizes.append(len(part)), threads)
    share = (changed.total() - before[0]) / max(seen.total() - before[1], 1)
    totals = sum(sizes), pulse_bytes + len(packer.flush()), new.layout.size_bytes
    return Step(step_of(old_folder), step_of(new_folder), share, *totals)


def _advice(result: Analysis, folders: list[Path], cast: Cast | None) -> list[str]:
    changed, layout = 1 - result.sparsity, _open(folders[-1], cast).layout
    saving = f"{result.model_bytes / result.patch_bytes:.3g}x"
    if changed == 0:
        return ["No weight changes between these checkpoints. Check that the run is training."]
    if changed < DENSE:
        return [f"This run is sparse: pulsecast sends {saving} less than full sync."]
    advice = [f"This run is dense: {changed:.0%} of the weights change, so patches save {saving}."]
    for dtype in ("F32", "F16"):
        if 2 * layout.bytes_by_dtype[dtype] > layout.size_bytes:
            old, new = (_open(folder, Cast("bfloat16")) for folder in folders[-2:])
            changed = _share_changed(old, new)
            advice.append(
                f"The checkpoints are {DTYPES[dtype].array_name}, fine enough to register most "
                f"updates. Cast to bf16, {changed:.2%} change: if workers serve bf16, publish "
                "and analyze with --dtype bfloat16."
            )
    if changed < DENSE:
        return advice
    spacing = median(step.step - step.from_step for step in result.steps)
    if spacing > 1:
        advice.append(
            f"Checkpoints are {spacing:g} steps apart, and updates add up. Publishing more often "
            "makes each patch smaller."
        )
    if (folders[-1] / "adapter_config.json").exists():
        advice.append("This is an adapter: it changes densely, but it is small to begin with.")
    advice.append(
        "Updates are larger than the gap between neighbouring values, which points to a high "
        "learning rate; RL runs near 1e-6 change about 1%. Lower it if the run allows, or cap "
        "the bytes with `publish --budget`. The swarm still takes the load off the trainer."
    )
    return advice
