"""`diff`, `apply`, `hash` and `inspect`: the codec on files, with no network."""

import dataclasses
import json
from pathlib import Path

import click

from pulsecast.cli import options
from pulsecast.cli.options import PATH
from pulsecast.cli.render import progress


@click.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The patch to write.")
@options.threads
def diff(old: Path, new: Path, output: Path, threads: int) -> None:
    """Make the patch from one checkpoint to another.

    A checkpoint is a .safetensors file, or a folder of them with its config and tokenizer.

    \b
    Example:
      pulsecast diff run/step_0021 run/step_0022 -o 22.patch
    """
    from pulsecast.codec import diff_checkpoints
    from pulsecast.codec.units import human_bytes

    with progress.bar("diff") as shown:
        info = diff_checkpoints(old, new, output, threads, on_progress=shown)
    share = info.patch_bytes / max(info.model_bytes, 1)
    sizes = f"{human_bytes(info.patch_bytes)}, {share:.2%} of {human_bytes(info.model_bytes)}"
    click.echo(f"{output}: {sizes}, {info.base[:12]} -> {info.result[:12]}")


@click.command()
@click.argument("old", type=PATH)
@click.argument("patch", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The checkpoint to write.")
@options.threads
def apply(old: Path, patch: Path, output: Path, threads: int) -> None:
    """Apply a patch to a checkpoint, and write the verified result.

    \b
    Example:
      pulsecast apply run/step_0021 22.patch -o step_0022
    """
    from pulsecast.codec import apply_to_checkpoint

    with progress.bar("apply") as shown:
        version = apply_to_checkpoint(old, patch, output, threads, on_progress=shown)
    click.echo(f"{output}: {version}")


@click.command("hash")
@click.argument("checkpoint", type=PATH)
@options.threads
def hash_command(checkpoint: Path, threads: int) -> None:
    """Print a checkpoint's version hash, which does not depend on its sharding.

    \b
    Example:
      pulsecast hash state/current
    """
    from pulsecast.codec import hash_checkpoint

    with progress.bar("hash") as shown:
        version = hash_checkpoint(checkpoint, threads, on_progress=shown)
    click.echo(version)


@click.command()
@click.argument("patch", type=PATH)
@options.as_json
def inspect(patch: Path, as_json: bool) -> None:
    """Check a patch and say what is in it.

    \b
    Example:
      pulsecast inspect 22.patch
    """
    from pulsecast.codec import inspect_patch
    from pulsecast.codec.units import human_bytes

    info = inspect_patch(patch)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(info), indent=2))
        return
    methods = ", ".join(f"{count} by {method}" for method, count in info.frames.items())
    rows = {
        "base": info.base,
        "result": info.result,
        "size": f"{info.patch_bytes:,} bytes, for a model of {human_bytes(info.model_bytes)}",
        "blocks": f"{sum(info.frames.values())} of {info.blocks} change: {methods or 'none'}",
        "tensors": "added, removed or reshaped" if info.layout_changed else "the same as before",
        "files": ", ".join(info.files) or "none",
        "format": info.format_version,
    }
    for label, value in rows.items():
        click.echo(f"{label:8} {value}")
