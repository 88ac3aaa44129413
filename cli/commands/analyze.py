"""`analyze`: will pulsecast help this run?"""

import dataclasses
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from pulsecast.cli import options
from pulsecast.cli.options import PATH


@click.command()
@click.argument("run_dir", type=PATH)
@click.option(
    "--step-time",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=50.0,
    show_default=True,
    metavar="SECONDS",
    help="Compute time between two of these checkpoints, for the bandwidth figures.",
)
@click.option("--dtype", help="Analyze the weights as cast to this, bfloat16 for instance.")
@options.quantize
@click.option("--plot", type=PATH, help="Also draw plots into this .png, .svg or .pdf file.")
@options.as_json
@options.threads
def analyze(
    run_dir: Path,
    step_time: float,
    dtype: str | None,
    quantize: str | None,
    keep_unquantized: tuple[str, ...],
    plot: Path | None,
    as_json: bool,
    threads: int,
) -> None:
    """Measure how sparse a run's updates are, and what syncing them would cost.

    \b
    Examples:
      pulsecast analyze runs/grpo --step-time 30 --plot sparsity.png
      pulsecast analyze runs/grpo --dtype bfloat16 --json > run.json
      pulsecast analyze runs/grpo --dtype bfloat16 --quantize FP8_BLOCK
    """
    from pulsecast.cli.analysis import analyse
    from pulsecast.cli.render import analysis_view

    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise click.ClickException(f"{plot} must be a .png, .svg or .pdf in a folder that exists")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("plots need matplotlib: run `pip install matplotlib`")
    analysis = analyse(run_dir, step_time, dtype, threads, _track, quantize, keep_unquantized)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(analysis), indent=2))
    else:
        click.echo(analysis_view.describe(analysis))
    if plot:
        analysis_view.plot(analysis, plot)


def _track(items: list[Any], label: str) -> Iterator[Any]:
    with click.progressbar(
        items, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:
        yield from bar
