"""`fetch`: one version as a folder, with no node left running."""

from pathlib import Path
from typing import Any

import click

from pulsecast.cli import logs, options
from pulsecast.cli.options import PATH, option


@click.command()
@option(
    "--bootstrap",
    multiple=True,
    metavar="INVITE",
    help="An invite, a file that holds one, or a public swarm's multiaddr; repeatable.",
)
@options.sources
@click.option("--model", default="default", metavar="NAME", help="Which model.")
@click.option("--step", type=int, metavar="N", help="Exactly this step.  [default: the newest]")
@click.option(
    "--hash",
    "version_hash",
    metavar="HASH",
    help="Exactly this version, even one that the run has abandoned; 8 digits or more.",
)
@click.option("-o", "--output", type=PATH, required=True, help="The folder to make.")
@click.option("--seed", type=PATH, help=options.SEED_HELP)
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="Give up when nothing has arrived for this long; 0 is never.",
)
@click.option("--listen", multiple=True, metavar="MULTIADDR", help="Where to listen meanwhile.")
@option("--site", metavar="NAME", help="As for `node`.")
@option("--download-limit", type=options.Rate(), help="Such as 200Mbit or 25MB, per second.")
@options.threads
def fetch(
    bootstrap: tuple[str, ...],
    output: Path,
    step: int | None,
    version_hash: str | None,
    timeout: float,
    **given: Any,
) -> None:
    """Write one version as a checked, loadable folder, from peers, a mirror or both.

    \b
    Examples:
      pulsecast fetch --bootstrap invite -o eval/newest
      pulsecast fetch --bootstrap invite --mirror s3://bucket/run --step 400 -o eval/step_400
    """
    from pulsecast.cli.render.progress import downloads
    from pulsecast.node.subscribe import fetching
    from pulsecast.node.subscribe.wanted import checked_hash

    if step is not None and version_hash is not None:
        raise click.UsageError("Give --step or --hash, not both.")
    wanted = step if version_hash is None else checked_hash(version_hash)
    logs.silence()  # the error, if there is one, says the cause
    try:
        with downloads() as show:
            update, status = fetching.fetch(bootstrap, output, wanted, timeout, show, **given)
    except KeyboardInterrupt:
        kept = fetching.work_folder(output.expanduser().absolute(), wanted)
        click.echo(f"stopped; the same command goes on from what is in {kept}", err=True)
        raise
    click.echo(f"{output}: step {update.step}, {update.hash}")
    if (mirror := status.mirror) and mirror.error:
        click.echo(f"warning: the mirror {mirror.url} {mirror.error}", err=True)
    if owed := update.owed_weights:
        click.echo(f"warning: under its budget, it lags the trainer by {owed:,} weights", err=True)
