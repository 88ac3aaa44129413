"""`grant` and `rotate`: the commands that need the swarm's own key."""

import fnmatch
import re
from pathlib import Path

import click

from pulsecast.cli import options
from pulsecast.cli.options import PATH, option

_reaching = options.several(
    option(
        "--bootstrap",
        multiple=True,
        metavar="INVITE",
        help="A running member, if no publisher runs on this folder; repeatable.",
    ),
    option("--key-file", type=PATH, help="The swarm's key, if it is not STATE/key."),
)


@click.command()
@options.state_dir
@click.option("--model", required=True, metavar="NAME", help="The model that it may publish.")
@click.option("-o", "--output", type=PATH, help="The new trainer's state folder, to make.")
@click.option("--withdraw", is_flag=True, help="Let no key publish the model.")
@click.option("--mirror", metavar="URL", help="Also tell the workers that read only this mirror.")
@_reaching
def grant(
    state_dir: Path,
    model: str,
    output: Path | None,
    withdraw: bool,
    mirror: str | None,
    bootstrap: tuple[str, ...],
    key_file: Path | None,
) -> None:
    """Admit a trainer for one model. Any earlier key for that model is refused from then on.

    \b
    Examples:
      pulsecast grant --dir state --model math -o math-state
      pulsecast grant --dir state --model math --withdraw
    """
    from pulsecast.node.mirror import opening, places
    from pulsecast.node.options import checked_model
    from pulsecast.node.publish import granting
    from pulsecast.node.runtime.state import require_facts
    from pulsecast.protocol.wire.grants import Grant, folder_of

    if withdraw == (output is not None):
        raise click.UsageError("Give either -o or --withdraw.")
    model, state_dir = checked_model(model), state_dir.expanduser()
    place = opening.open_writable(mirror, folder_of(model)) if mirror else None
    if output:
        told = granting.grant(state_dir, model, output, bootstrap, key_file)
        replaces = ", in place of the last key" * bool(Grant.unverified(told.grant).former)
        click.echo(f"{output} may publish {model!r}{replaces}; move it to the trainer's machine")
    else:
        told = granting.withdraw(state_dir, model, bootstrap, key_file)
        click.echo(f"no key may publish {model!r}")
    try:
        if place:
            opening.write_grant(place, told.grant, require_facts(state_dir).publisher or "")
    except places.MirrorError as error:
        raise click.ClickException(
            f"the mirror {mirror and place and place.shown} {error}"
        ) from None
    if Grant.unverified(told.grant).former and not (told.neighbours or place):
        if withdraw:
            raise click.ClickException(
                "no member could be told; start a publisher on this folder, or give one's invite "
                "as --bootstrap"
            )
        click.echo("warning: workers will hear of it only once the new trainer joins", err=True)


@click.command()
@options.state_dir
@click.option(
    "--keep",
    multiple=True,
    metavar="WORKER",
    help="A worker that gets the new secret as it runs: its id, or a pattern for names in this "
    "publisher's fleet view; repeatable.",
)
@_reaching
def rotate(
    state_dir: Path, keep: tuple[str, ...], bootstrap: tuple[str, ...], key_file: Path | None
) -> None:
    """Change the swarm's secret, and print the new invite.

    Workers that are kept, or restarted with it, go on by patches. The others get no later version.

    \b
    Examples:
      pulsecast rotate --dir state
      pulsecast rotate --dir state --keep 'gpu-*'
    """
    from pulsecast.codec.text import printable
    from pulsecast.node import read_status
    from pulsecast.node.publish import granting
    from pulsecast.node.runtime import grant_book
    from pulsecast.node.runtime.endpoint import stored_invite

    kept, status = dict[str, str](), read_status(state_dir)
    for text in map(str.strip, keep):
        found = {w.id: w.name for w in status.fleet if fnmatch.fnmatchcase(w.name, text)}
        if not (found or re.fullmatch(r"(12D3Koo\w{33})?[1-9A-HJ-NP-Za-km-z]{12}", text)):
            cause = (
                "no live worker has such a name"
                if status.running
                else f"no publisher runs on {state_dir} to know workers' names; "
                "take their ids from `fleet` in a trainer's `status --json`"
            )
            raise click.ClickException(f"{text!r} is no id, and {cause}")
        kept |= found or {text: "by its id"}
    told = granting.rotate(state_dir.expanduser(), [*kept], bootstrap, key_file)
    for peer, name in kept.items():
        click.echo(f"kept {printable(peer)}: {printable(name)}", err=True)
    if kept and (state_dir.expanduser() / grant_book.FILE).exists():
        click.echo("workers that follow only other models stay only if given by id", err=True)
    if kept and not told.neighbours:
        click.echo("warning: none of them could be reached; give them the new invite", err=True)
    click.echo(stored_invite(state_dir))
