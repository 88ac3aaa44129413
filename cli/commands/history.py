"""`wait`, `versions`, `export` and `rollback`: commands on the versions that a node keeps."""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pulsecast.cli import logs, options
from pulsecast.cli.options import PATH
from pulsecast.cli.render.tables import table

if TYPE_CHECKING:
    from pulsecast.node.store.folders import VersionFolder


@click.command()
@options.state_dir
@options.model
@click.option("--step", type=int, metavar="N", help="Wait for this step or a later one.")
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Fail after this.")
def wait(state_dir: Path, model: str | None, step: int | None, timeout: float | None) -> None:
    """Wait until STATE/current holds weights, check them, and print their folder.

    The node keeps that folder for an hour, so that an engine has time to start on it.

    \b
    Example:
      pulsecast wait --dir state --timeout 600
    """
    from pulsecast.codec import CodecError, hash_checkpoint
    from pulsecast.codec.parallel import usable_cores
    from pulsecast.node import read_status
    from pulsecast.node.runtime.state import is_running, read_facts, require_folders
    from pulsecast.node.store import leases
    from pulsecast.node.store.content import has_signed_files
    from pulsecast.node.store.folders import current_folder, locked

    state_dir = _folder(state_dir, model)

    @functools.cache  # a repair makes another folder
    def is_sound(found: "VersionFolder") -> bool:
        with contextlib.suppress(CodecError, OSError), locked(found.path):
            hashed = hash_checkpoint(found.path, threads=usable_cores())
            return hashed.startswith(found.hash) and has_signed_files(state_dir, found)
        return False

    def objection(found: "VersionFolder | None") -> str | None:
        if found is None:
            return "it has no version on disk"
        if step is not None and found.step < step:
            return f"it has step {found.step}"
        status = read_status(state_dir)  # which may not have caught up with the folder yet
        if step is not None and status.abandoned and (status.hash or "").startswith(found.hash):
            return f"it has step {found.step}, which the run has abandoned"
        if status.damaged or not is_sound(found):
            return f"its copy of step {found.step} is damaged"
        return None

    def look() -> "VersionFolder | None":
        found = current_folder(state_dir)
        newest = read_status(state_dir).step if found and step is not None else None
        if newest is None or step is None or newest >= step:  # or each step would be written
            _ask_for_folder(state_dir, None, timeout)
        return current_folder(state_dir)

    if timeout is None and not read_facts(state_dir):  # or a mistyped folder would hang in silence
        click.echo(f"{state_dir} is not a state folder yet; waiting for a node there", err=True)
    started = time.monotonic()
    while reason := objection(found := look()):
        if is_running(state_dir) and read_facts(state_dir):
            require_folders(state_dir)
        if timeout is not None and time.monotonic() - started >= timeout:
            status = read_status(state_dir)
            cause = status.last_error if status.running else "the node is not running"
            reasons = "; ".join(filter(None, (reason, cause)))
            raise click.ClickException(f"timed out after {timeout:g} s: {reasons}")
        time.sleep(0.05)
    assert found
    try:
        leases.take(found.path)
    except OSError as error:
        click.echo(f"warning: this folder may be pruned soon: {error}", err=True)
    click.echo(found.path.absolute())


@click.command()
@options.option("--dir", "state_dir", type=PATH, help="The node's state folder.")
@click.option("--mirror", metavar="URL", help="List this mirror instead.")
@options.model
@options.as_json
def versions(state_dir: Path | None, mirror: str | None, model: str | None, as_json: bool) -> None:
    """List the version folders that a node keeps, or what a mirror has, oldest first.

    \b
    Examples:
      pulsecast versions --dir state
      pulsecast versions --mirror s3://bucket/run
    """
    if mirror is not None:
        _list_mirror(mirror, model, as_json)
        return
    if state_dir is None:
        raise click.UsageError("Give --dir or --mirror.")
    kept = _kept(_folder(state_dir, model))
    if as_json:
        rows = [
            {"step": v.step, "hash": v.hash, "folder": str(v.path), "current": v is kept[-1]}
            for v in kept
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    cells = [("*" * (v is kept[-1]), str(v.step), v.hash, str(v.path)) for v in kept]
    click.echo(table([("", "step", "hash", "folder"), *cells]))


@click.command()
@options.state_dir
@options.model
@click.option("--step", type=int, metavar="N", help="The version to copy.  [default: the current]")
@click.option("-o", "--output", type=PATH, required=True, help="The folder to make.")
def export(state_dir: Path, model: str | None, step: int | None, output: Path) -> None:
    """Copy a kept version out, and check the copy against its signed hash.

    \b
    Example:
      pulsecast export --dir state --step 40 -o eval/step_40
    """
    from pulsecast.codec.patch.on_disk import copy_checkpoint
    from pulsecast.node.store.folders import locked

    folder = _chosen(_folder(state_dir, model), step)
    with locked(folder.path):
        version_hash = copy_checkpoint(folder.path, output, folder.hash)
    click.echo(f"{output}: step {folder.step}, {version_hash}")


@click.command()
@click.argument("checkpoint", type=PATH, required=False)
@options.state_dir
@options.model
@click.option(
    "--step",
    type=int,
    metavar="N",
    help="One that is kept or mirrored, or the label for CHECKPOINT.",
)
@click.option("--hold", is_flag=True, help="Publish nothing newer until --release.")
@click.option("--release", is_flag=True, help="End a hold, and go on with the trainer's latest.")
@click.option("--new-layout", is_flag=True, help="Even if CHECKPOINT lacks tensors of the last.")
def rollback(
    checkpoint: Path | None,
    state_dir: Path,
    model: str | None,
    step: int | None,
    hold: bool,
    release: bool,
    new_layout: bool,
) -> None:
    """Have the running publisher publish an older checkpoint again, as an ordinary patch.

    With neither CHECKPOINT nor --step, it goes back to the step before, if that is kept.

    \b
    Examples:
      pulsecast rollback --dir state runs/grpo/checkpoint-500
      pulsecast rollback --dir state --hold
      pulsecast rollback --dir state --release
    """
    from pulsecast.node.publish import commands
    from pulsecast.node.publish.watcher import step_in
    from pulsecast.node.runtime.state import is_running, require_folders, require_publisher

    require_publisher(state_dir)
    state_dir = _folder(state_dir, model)
    if not is_running(state_dir):
        raise click.ClickException(f"no publisher is running on {state_dir}; start it first")
    if release and (checkpoint or hold or step is not None):
        raise click.UsageError("--release takes no CHECKPOINT, --step or --hold.")
    if release:
        click.echo(commands.ask(state_dir, commands.Command("release")))
        return
    command = commands.Command("hold" if hold else "publish", new_layout=new_layout)
    if checkpoint is None and step is None:
        require_folders(state_dir)
    elif checkpoint is None:
        assert step is not None
        path, command.hash = click.get_current_context().with_resource(_had(state_dir, step))
        command.path, command.step = str(path.absolute()), step
    else:
        path = checkpoint.absolute()
        step = step_in((path.parent if path.is_file() else path).name) if step is None else step
        if step is None and path.exists():
            raise click.ClickException(
                f"{checkpoint} has no step in its name; give one with --step"
            )
        command.path, command.step = str(path), step
    click.echo(commands.ask(state_dir, command))


def _folder(state_dir: Path, model: str | None) -> Path:
    from pulsecast.node.runtime.state import model_folder

    return model_folder(state_dir, model)


def _list_mirror(url: str, model: str | None, as_json: bool) -> None:
    from pulsecast.codec.units import human_bytes
    from pulsecast.node.mirror.listing import versions_in

    logs.silence()  # a library could log the URL's token
    found = versions_in(url, model)
    if as_json:
        click.echo(json.dumps([each._asdict() for each in found], indent=2))
        return
    cells = [
        (str(v.step), (v.hash or "-")[:16], human_bytes(v.patch_bytes), "yes" * v.has_snapshot)
        for v in found
    ]
    click.echo(table([("step", "hash", "patch", "snapshot"), *cells]))


@contextlib.contextmanager
def _had(state_dir: Path, step: int) -> Iterator[tuple[Path, str]]:
    """That step's folder and hash: one that the publisher keeps, or else one from its mirror."""
    from pulsecast.cli.render.progress import downloads
    from pulsecast.node import NodeError, read_status
    from pulsecast.node.subscribe.fetching import fetch

    status = read_status(state_dir)
    try:
        folder = _chosen(state_dir, step)
    except (click.ClickException, NodeError):
        if status.mirror is None:
            raise
    else:
        yield folder.path, folder.hash
        return
    logs.silence()
    given = {"mirror": status.mirror.url, "publisher": status.publisher, "model": status.model}
    with tempfile.TemporaryDirectory(prefix=".rollback-", dir=state_dir) as room:
        with downloads() as show:
            output, listen = Path(room, "step"), "/ip4/127.0.0.1/tcp/0"
            update, _ = fetch((), output, step, 30, show, listen=listen, **given)
        yield output, update.hash


def _ask_for_folder(state_dir: Path, step: int | None, timeout_s: float | None) -> None:
    """A node that has its version in memory writes a folder only when it is asked."""
    from pulsecast.node.publish import commands
    from pulsecast.node.runtime.state import is_running, read_facts
    from pulsecast.node.subscribe.attaching import reader

    if facts := is_running(state_dir) and read_facts(state_dir):
        if facts.role == "publisher":
            commands.ask_for_folder(state_dir, step, timeout_s)
        else:
            reader.ask_for_folder(state_dir, timeout_s)


def _kept(state_dir: Path, step: int | None = None) -> "list[VersionFolder]":
    """Oldest first, and the current one last. The node first writes that step's, if it can."""
    from pulsecast.node.runtime.state import require_folders
    from pulsecast.node.store.folders import current_folder, version_folders

    require_folders(state_dir)
    _ask_for_folder(state_dir, step, None)
    current = current_folder(state_dir)
    if current is None:
        return []
    return [*(v for v in version_folders(state_dir) if v.order < current.order), current]


def _chosen(state_dir: Path, step: int | None) -> "VersionFolder":
    kept = _kept(state_dir, step)
    matching = [version for version in kept if step in (None, version.step)]
    if not matching:
        steps = ", ".join(str(version.step) for version in kept) or "none"
        raise click.ClickException(
            f"that version is not kept; steps here: {steps}. See --keep; "
            "`pulsecast fetch` can get an older checkpoint from a mirror"
        )
    return matching[-1]
