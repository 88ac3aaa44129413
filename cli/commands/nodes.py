"""`publish` and `node`: the commands that run until they are stopped."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from pulsecast.cli import logs, options
from pulsecast.cli.options import PATH, option

STOP_S = 1.5  # so that a signal stops a node within 2 s

log = logging.getLogger("pulsecast")


@click.command()
@click.argument("run_dir", type=PATH)
@options.state_dir
@options.public
@option("--dtype", help="Cast floating-point weights, to bfloat16 for instance.")
@option("--keep-fp32", multiple=True, metavar="PATTERN", help="Tensors that --dtype leaves alone.")
@options.quantize
@option("--bootstrap", multiple=True, metavar="INVITE", help="A member to dial, if behind NAT.")
@option("--key-file", type=PATH, help="The signing key, if it is not STATE/key or $PULSECAST_KEY.")
@option(
    "--new-layout",
    is_flag=True,
    help="Also publish checkpoints that have less than the last one, or than their config says.",
)
@option(
    "--codec",
    type=click.Choice(["auto", "small", "fast"]),
    default="auto",
    show_default=True,
    help="Smaller patches, or quicker to make and apply; auto goes by the workers' links.",
)
@option(
    "--budget",
    type=options.Amount(),
    help="Send only the largest differences, up to a share (0.5%) or size (20MB) per version.",
)
@option("--budget-exempt", multiple=True, metavar="PATTERN", help="Tensors always sent in full.")
@option("--budget-weight", multiple=True, type=options.Weighting(), help="Favour some tensors.")
@option(
    "--mirror", metavar="URL", help="Also write to this folder, or s3://, gs:// or az:// bucket."
)
@option(
    "--mirror-keep",
    type=click.IntRange(0),
    metavar="N",
    help="The mirror keeps at least this many versions; 0 is all.  [default: 64]",
)
@option(
    "--mirror-snapshot-every",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Versions between the mirror's snapshots, at most.  [default: 64]",
)
@options.running
def publish(run_dir: Path, state_dir: Path, log_format: str, verbose: bool, **given: Any) -> None:
    """Publish each checkpoint that appears in RUN_DIR.

    Checkpoints are folders named like step_0021 or checkpoint-500. The invite that workers join
    by is written to STATE/invite.

    \b
    Examples:
      pulsecast publish runs/grpo --dir state --listen /ip4/0.0.0.0/tcp/4100
      pulsecast publish runs/grpo --dir state --dtype bfloat16 --quantize FP8_BLOCK
    """
    logs.set_up(log_format, verbose)
    with _until_signalled():
        from pulsecast.codec.collector import spare_what_is_loaded
        from pulsecast.node import BlockingPublisher, Budget
        from pulsecast.node.publish.watcher import check_run_dir
        from pulsecast.node.runtime.state import require_facts

        check_run_dir(run_dir)
        if given["mirror"] is None and any(n.startswith("mirror_") for n in _chosen(given)):
            raise click.UsageError("--mirror-keep and --mirror-snapshot-every need a --mirror.")
        exempt, weights = given.pop("budget_exempt"), dict(given.pop("budget_weight"))
        if (exempt or weights) and not given["budget"]:
            raise click.UsageError("--budget-exempt and --budget-weight need a --budget.")
        if given["budget"]:
            given["budget"] = Budget(**given["budget"], exempt=exempt, weights=weights)
        given["store"] = given["store"] or "disk"
        with BlockingPublisher(state_dir, **_chosen(given)) as publisher:
            spare_what_is_loaded()
            log.info("listening on %s", publisher.addresses[0])
            log.info("watching %s; workers join by the invite in %s", run_dir, state_dir / "invite")
            if require_facts(state_dir).public:
                log.info("the swarm is public: anyone can join by the address above")
            publisher.watch(run_dir)


@click.command()
@option(
    "--bootstrap",
    multiple=True,
    metavar="INVITE",
    help="An invite, a file that holds one, or a public swarm's multiaddr; repeatable. "
    "It is remembered in the state folder.",
)
@options.state_dir
@options.sources
@click.option(
    "--model",
    "patterns",
    multiple=True,
    metavar="NAME",
    help="Follow this model, or all that match a pattern; repeatable. Name the largest first.  "
    "[default: default]",
)
@option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Hold and fetch just these tensors, or rows such as 'NAME[0:16]'; repeatable. "
    "With `auto`, also whatever engines and attached processes ask for.",
)
@option("--pin", type=int, metavar="STEP", help="Hold this step, and only pass later ones on.")
@option("--every", type=click.IntRange(1), metavar="K", help="Take only steps that K divides.")
@option(
    "--join-timeout",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Give up if no peer lets us in; 0 is never.  [default: never, or 10 for a bare address]",
)
@option(
    "--vllm",
    multiple=True,
    metavar="[MODEL=]URL",
    help="A vLLM server to keep current; repeatable. By default it gets the first model, and "
    "every adapter.",
)
@option("--sglang", multiple=True, metavar="[MODEL=]URL", help="An SGLang server, likewise.")
@option(
    "--pause-mode",
    type=click.Choice(["keep", "wait", "abort"]),
    default="keep",
    show_default=True,
    help="What an engine does with its running requests before an update. From vLLM 0.33 on, "
    "only `keep` turns no new request away.",
)
@option(
    "--adapter-name",
    default="pulsecast",
    show_default=True,
    help="What an engine calls the default model, if that is a LoRA adapter.",
)
@option(
    "--on-update",
    metavar="COMMAND",
    help="Run for each version, with PULSECAST_STEP, _HASH, _FOLDER and _MODEL set.",
)
@options.running
def node(
    bootstrap: tuple[str, ...], state_dir: Path, log_format: str, verbose: bool, **given: Any
) -> None:
    """Follow a publisher, and keep STATE/current at its newest version.

    \b
    Examples:
      pulsecast node --bootstrap pulsecast1_... --dir state
      pulsecast node --bootstrap /ip4/192.0.2.7/tcp/4100/p2p/12D3Koo... --dir state
      pulsecast node --bootstrap invite --dir state --mirror s3://bucket/run --pin 400
      pulsecast node --bootstrap invite --dir state --only 'model.layers.3.*'
    """
    logs.set_up(log_format, verbose)
    with _until_signalled() as last_calls:
        from pulsecast.cli.hosting import host

        given["only"] = given["only"] or None
        given["store"] = given["store"] or _usual_store(given)
        host(bootstrap, state_dir, _chosen(given), last_calls, with_bar=log_format == "text")


def _usual_store(given: dict[str, Any]) -> str:
    """An engine that is changed in place has no use for a folder of each version."""
    if given["only"]:
        return "memory"
    return "on-demand" if (given["vllm"] or given["sglang"]) and not given["on_update"] else "disk"


def _chosen(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


@contextlib.contextmanager
def _until_signalled() -> Iterator[list[Callable[[], None]]]:
    """SIGINT and SIGTERM are the normal ways to stop a node. It waits for the calls in the list."""
    last_calls: list[Callable[[], None]] = []

    def leave() -> None:
        try:
            for call in last_calls:
                call()
        finally:
            os._exit(0)

    def interrupt(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        # Compiling a kernel cannot be interrupted, and the store is safe against any exit.
        deadline = threading.Timer(STOP_S, leave)
        deadline.daemon = True
        deadline.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        yield last_calls
    except KeyboardInterrupt:
        log.info("stopped")
