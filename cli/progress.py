"""A running worker's download, as a progress bar when there is a terminal to show it on."""

import contextlib
import sys
from collections.abc import Callable

from pulsecast.node import BlockingSubscriber, Update

REFRESH_S = 0.2


def follow(
    subscriber: BlockingSubscriber, on_update: Callable[[Update], None], with_bar: bool
) -> None:
    """Runs until the node fails or is interrupted."""
    while not (with_bar and sys.stderr.isatty()):
        on_update(subscriber.wait())

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bars:
        task, shown = bars.add_task("", visible=False), None
        while True:
            with contextlib.suppress(TimeoutError):
                on_update(subscriber.wait(timeout=REFRESH_S))
            download = subscriber.status().download
            title = f"{download.kind} of step {download.step}" if download else None
            if title != shown:
                bars.reset(task, description=title, visible=title is not None)
                shown = title
            if download:
                bars.update(
                    task, completed=download.done_bytes, total=download.total_bytes, refresh=True
                )
