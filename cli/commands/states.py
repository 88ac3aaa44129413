"""`init`, `invite` and `status`: commands on a node's state folder."""

import time
from pathlib import Path

import click

from pulsecast.cli import options
from pulsecast.cli.options import PATH, option


@click.command()
@options.state_dir
@options.public
@options.reachability
@option("--key-file", type=PATH, help="Use this signing key instead of making one.")
def init(
    state_dir: Path,
    public: bool | None,
    listen: tuple[str, ...],
    announce: tuple[str, ...],
    key_file: Path | None,
) -> None:
    """Make a publisher's key and print its invite, so that workers can start before it does.

    \b
    Example:
      pulsecast init --dir state --listen /ip4/0.0.0.0/tcp/4100
    """
    from pulsecast.node.options import Options
    from pulsecast.node.runtime.endpoint import open_publisher_endpoint

    endpoint = open_publisher_endpoint(
        state_dir, Options(listen=listen, announce=announce), public, (), key_file
    )
    endpoint.close()
    click.echo(endpoint.invite)


@click.command()
@options.state_dir
def invite(state_dir: Path) -> None:
    """Print an invite that leads through this node. Treat it like a password.

    \b
    Example:
      pulsecast invite --dir state
    """
    from pulsecast.node.runtime.endpoint import stored_invite

    click.echo(stored_invite(state_dir))


@click.command()
@options.state_dir
@options.model
@options.as_json
@click.option("--watch", is_flag=True, help="Show it again every second.")
def status(state_dir: Path, model: str | None, as_json: bool, watch: bool) -> None:
    """Show a node's version, peers and traffic, and on the publisher its fleet.

    \b
    Examples:
      pulsecast status --dir state --watch
      pulsecast status --dir state --json
    """
    import msgspec

    from pulsecast.cli.render.status_view import describe, describe_models
    from pulsecast.node import read_status
    from pulsecast.node.runtime.state import further_models

    while True:
        found = read_status(state_dir, model)
        if as_json:
            click.echo(msgspec.json.format(msgspec.json.encode(found), indent=0 if watch else 2))
        else:
            if watch:
                click.clear()
            click.echo(describe(found))
            if not model and (others := further_models(state_dir.expanduser())):
                click.echo(f"\n{describe_models([*map(read_status, others)])}")
        if not watch:
            return
        time.sleep(1.0)
