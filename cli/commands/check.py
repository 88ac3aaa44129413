"""`check`: proving on the user's own hardware that updates reach an engine's answers."""

import importlib.util
import os
import tempfile
from pathlib import Path

import click

from pulsecast.cli.options import option

PLAN = """\
This will pause {engine} several times, and replace its weights with MODEL and with
altered versions of it. Send it no other requests meanwhile. It is left on MODEL.
"""


@click.command()
@click.argument("model")
@option("--vllm", metavar="URL", help="A vLLM server on this machine.")
@option("--sglang", metavar="URL", help="An SGLang server on this machine.")
def check(model: str, vllm: str | None, sglang: str | None) -> None:
    """Show that updates reach an engine's answers, before a run depends on it.

    MODEL is a checkpoint's folder, or the name of one in the Hugging Face cache. Versions that
    change every tensor go through a real publisher and node, and the engine's log-probabilities
    are compared with transformers'. It needs 14 bytes of memory for each weight, and room for five
    copies of MODEL in $TMPDIR.

    \b
    Example:
      pulsecast check Qwen/Qwen3-0.6B --vllm http://127.0.0.1:8000
    """
    if not (url := vllm or sglang) or (vllm and sglang):
        raise click.UsageError("Give either --vllm or --sglang.")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise click.ClickException("it needs transformers; run it in the engine's environment")
    from pulsecast.node.store.seeds import find_model

    if not ((folder := find_model(model)) / "config.json").is_file():
        raise click.ClickException(f"{model} is no folder with a config.json, nor a cached model")

    import transformers

    from pulsecast.cli.check import run
    from pulsecast.integrations.engines.interface import KEY_VARIABLE, EngineError
    from pulsecast.integrations.engines.sglang_server import Sglang
    from pulsecast.integrations.engines.vllm_server import Vllm

    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="pulsecast-check-") as root:
        kind = Vllm if vllm else Sglang
        engine = kind(url, "keep", os.environ.get(KEY_VARIABLE), "pulsecast", Path(root, "node"))
        click.echo(PLAN.format(engine=engine.name))
        try:
            run.check(folder, engine, Path(root), click.echo)
        except (EngineError, ValueError) as error:  # transformers raises the second
            raise click.ClickException(str(error)) from None
