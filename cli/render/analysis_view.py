"""An analysis as tables and as plots."""

from pathlib import Path
from typing import Any

import click

from pulsecast.cli.analysis import Analysis
from pulsecast.cli.render.tables import table
from pulsecast.codec.units import human_bytes, human_rate

LABELS = {"pulsecast": "pulsecast", "pulse": "PULSE", "full": "full sync"}


def describe(analysis: Analysis) -> str:
    steps = [("step", "changed", *LABELS.values())] + [
        (
            f"{step.from_step} -> {step.step}",
            f"{step.changed:.3%}",
            *map(human_bytes, (step.patch_bytes, step.pulse_bytes, step.full_bytes)),
        )
        for step in analysis.steps
    ]
    gaps = [("over k steps", "changed")] + [(str(g.k), f"{g.changed:.3%}") for g in analysis.gaps]
    layers = [("layer", "weights", "changed per step")] + [
        (layer.name, f"{layer.weights:,}", f"{layer.changed:.3%}") for layer in analysis.layers
    ]
    needs = [(f"90% GPU use at {analysis.step_time_s:g} s a step", "needs")] + [
        (LABELS.get(name, "pulsecast, quantised"), human_rate(rate))
        for name, rate in analysis.bandwidth_bit_s.items()
    ]
    notes = [f"Left out: {reason}" for reason in analysis.skipped] + analysis.advice
    tables: list[list[Any]] = [layers, gaps, steps, _quantized(analysis), needs]
    return "\n\n".join([*map(table, filter(None, tables)), *map(click.wrap_text, notes)])


def _quantized(analysis: Analysis) -> list[Any]:
    rows = [
        (
            f"{step.from_step} -> {step.step}",
            f"{found.changed:.3%}",
            human_bytes(size := sum(found.patch_bytes.values())),
            human_bytes(sum(found.entropy_bytes.values())),
            f"{size / step.patch_bytes:.0%}",
            f"{found.quantize_s:.1f} s",
        )
        for step in analysis.steps
        if (found := step.quantized)
    ]
    heads = "quantised", "codes changed", "pulsecast", "entropy", "of unquantised", "quantising"
    return [heads, *rows] if rows else []


def plot(analysis: Analysis, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 8), layout="constrained")
    (per_step, per_gap), (per_layer, sizes) = figure.subplots(2, 2)
    steps = [step.step for step in analysis.steps]
    per_step.plot(steps, [100 * step.changed for step in analysis.steps], "o-")
    per_step.set(title="Each step", xlabel="step")
    per_gap.plot([gap.k for gap in analysis.gaps], [100 * g.changed for g in analysis.gaps], "o-")
    per_gap.set(title="Over k steps", xlabel="k")
    per_layer.bar(range(len(analysis.layers)), [100 * layer.changed for layer in analysis.layers])
    per_layer.set(title="Each layer, per step", xlabel="layer, in the order of the table")
    for axes in (per_step, per_gap, per_layer):
        axes.set(ylabel="% of weights changed", ylim=(0, 1.1 * axes.get_ylim()[1]))
    for label, size in zip(
        LABELS.values(), ("patch_bytes", "pulse_bytes", "full_bytes"), strict=True
    ):
        sizes.plot(steps, [getattr(step, size) / 1e6 for step in analysis.steps], "o-", label=label)
    sizes.set(title="Bytes per update", xlabel="step", ylabel="MB", yscale="log")
    sizes.legend()
    figure.savefig(path)
