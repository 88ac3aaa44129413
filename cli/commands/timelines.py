"""`timeline`: why a step was slow."""

from pathlib import Path

import click

from pulsecast.cli import options
from pulsecast.cli.options import PATH


@click.command()
@options.state_dir
@options.model
@click.option("--step", type=int, metavar="N", help="Show this step in full.")
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help="Only this many versions.  [default: 20 in a table, 200 in a report, all in JSON]",
)
@options.as_json
@click.option("--report", type=PATH, metavar="FILE.html", help="Also write one HTML page.")
def timeline(
    state_dir: Path,
    model: str | None,
    step: int | None,
    last: int | None,
    as_json: bool,
    report: Path | None,
) -> None:
    """Show where each version's time went, from the trainer to the slowest worker.

    Run it on the publisher's state folder, during the run or after it.

    \b
    Examples:
      pulsecast timeline --dir state
      pulsecast timeline --dir state --step 412
      pulsecast timeline --dir state --report timeline.html
    """
    import msgspec

    from pulsecast.cli.render import timeline_page, timeline_view
    from pulsecast.node.publish.timeline import records
    from pulsecast.node.runtime.state import model_folder, require_publisher
    from pulsecast.protocol.versions.anchors import listed

    require_publisher(state_dir := state_dir.expanduser())
    everything = records.read_all(model_folder(state_dir, model))
    chosen = [each for each in everything if step in (None, each.step)]
    if step is not None and not chosen:
        steps = listed(sorted({each.step for each in everything}))
        raise click.ClickException(f"step {step} has no timeline; these steps do: {steps}")
    if report:
        report.write_text(timeline_page.page(chosen[-(last or 200) :]), encoding="utf-8")
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(chosen[-(last or len(chosen)) :])))
    elif step is None:
        click.echo(timeline_view.overview(chosen[-(last or 20) :]))
    else:
        click.echo("\n\n".join(map(timeline_view.in_full, chosen[-(last or 20) :])))
