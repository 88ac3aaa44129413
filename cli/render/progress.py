"""Progress bars with rate and time left, when there is a terminal to show them on."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

    from pulsecast.node import BlockingSubscriber, Update
    from pulsecast.node.runtime.status import Progress as Download

REFRESH_S = 0.2


@contextlib.contextmanager
def bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """What to call with the bytes done and in all, or None if nobody could see it."""
    if not sys.stderr.isatty():
        yield None
        return
    with _bars(auto_refresh=True) as bars:
        task = bars.add_task(title, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)


def follow(
    subscriber: "BlockingSubscriber", on_update: "Callable[[Update], None]", with_bar: bool
) -> None:
    """Show a worker's downloads, until the node fails or is interrupted."""
    while not (with_bar and sys.stderr.isatty()):
        on_update(subscriber.wait())

    with downloads() as show:
        while True:
            with contextlib.suppress(TimeoutError):
                on_update(subscriber.wait(timeout=REFRESH_S))
            show(subscriber.status().download)


@contextlib.contextmanager
def downloads() -> "Iterator[Callable[[Download | None], None]]":
    """What to call with a node's download, as its status gives it."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with _bars(auto_refresh=False) as bars:
        task, shown = bars.add_task("", visible=False), None

        def show(download: "Download | None") -> None:
            nonlocal shown
            title = f"{download.kind} of step {download.step}" if download else None
            if title != shown:
                total = download.total_bytes if download else None
                bars.reset(task, total=total, description=title, visible=title is not None)
                shown = title
            if download:
                bars.update(
                    task, completed=download.done_bytes, total=download.total_bytes, refresh=True
                )

        yield show


def _bars(auto_refresh: bool) -> "Progress":
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    return progress.Progress(*columns, console=console, transient=True, auto_refresh=auto_refresh)
