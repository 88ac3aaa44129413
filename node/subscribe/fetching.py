"""Getting one version into a folder, by running a worker beside that folder until it is there."""

import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pulsecast.codec.files import durable
from pulsecast.codec.patch.on_disk import require_unused
from pulsecast.node.errors import NodeError
from pulsecast.node.options import Strings
from pulsecast.node.runtime.joining import STILL_TRYING
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.state import is_running
from pulsecast.node.runtime.status import Progress, Status
from pulsecast.node.store.weights import locked
from pulsecast.node.subscribe.subscriber import BlockingSubscriber
from pulsecast.node.subscribe.update import Update
from pulsecast.protocol.records import Order

LOOK_S = 0.1


class _StalledError(NodeError):
    """What has come so far is worth keeping."""


def work_folder(output: Path, step: int | None) -> Path:
    return output.with_name(f".{output.name[:100]}.{'newest' if step is None else step}.fetching")


def fetch(
    invite: Strings,
    output: Path,
    step: int | None,
    timeout_s: float,
    on_progress: Callable[[Progress | None], None],
    **options: Any,
) -> tuple[Update, Status]:
    """`output` appears whole or not at all. A fetch that is cut short goes on from where it was.

    It gives up once nothing has arrived for `timeout_s`, unless that is 0.
    """
    require_unused(output := output.expanduser().absolute())
    state = work_folder(output, step)
    if is_running(state):
        raise NodeError(f"another fetch is writing {output}")
    options |= {"every": 1} if step is None else {"pin": step}  # so that no trainer waits for it
    subscriber = BlockingSubscriber(invite, state, store="disk", **options)
    subscriber._keeps_changes = subscriber._prepares_folders = False
    try:
        with contextlib.ExitStack() as lock, subscriber:
            update = _wait(subscriber, timeout_s, on_progress)
            assert update.folder
            status = subscriber.status()
            lock.enter_context(locked(update.folder))  # or a later version could replace it
    except NodeError as error:
        if not (isinstance(error, _StalledError) and any(state.glob("drafts/snapshot-*"))):
            shutil.rmtree(state, ignore_errors=True)
        raise
    durable.rename(update.folder, output)
    shutil.rmtree(state)
    return update, status


def _wait(
    subscriber: BlockingSubscriber, timeout_s: float, on_progress: Callable[[Progress | None], None]
) -> Update:
    async def look(service: Service) -> tuple[Order | None, object]:
        """What is to be reached, once a source has spoken, and something that changes with work."""
        if (core := service.core) is None:
            return None, None
        target = core.history.target if any(n.head[0] for n in core.context.sources) else None
        arrived = [d.held for d in core.scheduler.downloads if d.held], len(core.blobs.held)
        return target.order if target else None, time.time() if core.follower.working else arrived

    goal, last, moved_at = None, None, time.monotonic()
    while True:
        with contextlib.suppress(TimeoutError):
            subscriber.wait(timeout=LOOK_S)
        (target, work), status = subscriber._running().call(look).result(), subscriber.status()
        # The goal is fixed with the first version, since a fast trainer could outrun it for ever.
        if (
            (update := subscriber.latest)
            and (goal := goal or target)
            and update._local.version.order >= goal
        ):
            return update
        if problem := subscriber._pin_watch.problem:
            raise NodeError(problem)
        on_progress(status.download)
        if work != last:
            last, moved_at = work, time.monotonic()
        elif timeout_s and time.monotonic() - moved_at > timeout_s:
            raise _StalledError(f"nothing has arrived for {timeout_s:g} s: {_cause(status)}")


def _cause(status: Status) -> str:
    mirror, error = status.mirror, (status.last_error or "").removesuffix(STILL_TRYING)
    if mirror and mirror.error and mirror.url not in error:
        return f"the mirror {mirror.url} {mirror.error}" + f"; {error}" * bool(error)
    return error or ("its peers have no version" if status.peers else "no peer answers")
