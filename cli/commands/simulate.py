"""`sim` and `calibrate`: size a deployment before renting it."""

import dataclasses
import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import click

from pulsecast.cli import options
from pulsecast.cli.options import PATH
from pulsecast.cli.render.tables import table


@click.command()
@click.argument("scenario", required=False)
@click.option("--seed", type=int, help="The same seed gives the same run.")
@click.option("--workers", type=int, metavar="N", help="Workers in each of the scenario's groups.")
@click.option("--topology", help="Force star, chain, tree or random, instead of auto.")
@click.option("--analysis", type=PATH, help="Take sizes from `pulsecast analyze --json` output.")
@click.option("--machine", type=PATH, help="Take rates from what `pulsecast calibrate` wrote.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change any key.")
@click.option("--report", type=PATH, help="Also write one self-contained HTML page.")
@options.as_json
def sim(
    scenario: str | None,
    analysis: Path | None,
    machine: Path | None,
    settings: tuple[str, ...],
    report: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Simulate a swarm. SCENARIO is a TOML file or a built-in name; leave it out for the list.

    \b
    Examples:
      pulsecast sim geo-1000 --report geo.html
      pulsecast sim home-uplinks --workers 50 --set network.loss=0.001 --json
    """
    from pulsecast import sim as simulator
    from pulsecast.sim import loading
    from pulsecast.sim import report as view

    if scenario is None:
        click.echo(table([(n, loading.load_scenario(n).about) for n in loading.built_in_names()]))
        return
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise click.ClickException(f"{report} must be a file in a folder that exists")
    try:
        changes = loading.sizes_from_analysis(analysis) if analysis else {}
        changes |= loading.rates_from_calibration(machine) if machine else {}
        changes |= {key: value for key, value in given.items() if value is not None}
        loaded = simulator.load_scenario(scenario, changes | dict(map(_setting, settings)))
        with click.progressbar(
            length=1000, label=loaded.name, file=sys.stderr, hidden=not sys.stderr.isatty()
        ) as bar:
            result = simulator.simulate(loaded, lambda done: bar.update(int(1000 * done) - bar.pos))
    except (simulator.ScenarioError, simulator.CheckFailedError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        fields = dataclasses.asdict(result)
        del fields["first_version"]
        click.echo(json.dumps(fields, indent=2))
    else:
        parts = view.verdict, view.stages, view.sites, view.comparison, view.details
        tables = [table(rows) for part in parts if (rows := part(result))]
        click.echo("\n\n".join([view.headline(result), *tables, view.notes(result)]))
    if report:
        report.write_text(simulator.html_report(result), encoding="utf-8")


@click.command()
@click.option("--output", "-o", type=PATH, help="Write the rates to this file.")
@click.option("--disk", type=PATH, help="A folder on the workers' disk, to time writing too.")
@options.threads
def calibrate(output: Path | None, disk: Path | None, threads: int) -> None:
    """Measure this machine's rates, for `sim --machine`. It takes under a minute and 2 GB.

    \b
    Examples:
      pulsecast calibrate -o mine.toml
      pulsecast sim 70b --machine mine.toml
    """
    from pulsecast.sim.calibration import as_toml, measure

    if output and (output.is_dir() or not output.parent.is_dir()):
        raise click.ClickException(f"{output} must be a file in a folder that exists")
    if disk and not disk.is_dir():
        raise click.ClickException(f"--disk must be a folder, and {disk} is not")
    text = as_toml(measure(threads, disk), threads)
    if output:
        output.write_text(text, encoding="utf-8")
    click.echo(text, nl=False, err=output is not None)


def _setting(text: str) -> tuple[str, Any]:
    key, found, value = (part.strip() for part in text.partition("="))
    if not found:
        raise click.BadParameter(
            f"{text!r} is not KEY=VALUE, such as patch_mb=108.", param_hint="--set"
        )
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
