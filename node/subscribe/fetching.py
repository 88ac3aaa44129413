"""Getting one version into a folder, by running a worker beside that folder until it is there."""

import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pulsecast.codec.files import durable
from pulsecast.codec.patch.on_disk import require_unused
from pulsecast.node.errors import NodeError
from pulsecast.node.options import Strings
from pulsecast.node.runtime.joining import STILL_TRYING
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.state import is_running
from pulsecast.node.runtime.status import Progress, Status
from pulsecast.node.store.folders import locked
from pulsecast.node.subscribe.pinning import PATIENCE_S
from pulsecast.node.subscribe.subscriber import BlockingSubscriber, Purpose
from pulsecast.node.subscribe.update import Update
from pulsecast.protocol.wire.records import Version

LOOK_S = 0.1


class _StalledError(NodeError):
    """What has come so far is worth keeping."""


class _Seen(NamedTuple):
    """What the worker knows at one moment."""

    target: Version | None  # once every source has had its say
    is_abandoned: bool
    is_certain: bool  # no version that could show otherwise is still unknown
    work: object  # changes while something arrives


def work_folder(output: Path, wanted: int | str | None) -> Path:
    name = "newest" if wanted is None else wanted
    return output.with_name(f".{output.name[:100]}.{name}.fetching")


def fetch(
    invite: Strings,
    output: Path,
    wanted: int | str | None,
    timeout_s: float,
    on_progress: Callable[[Progress | None], None],
    **options: Any,
) -> tuple[Update, Status]:
    """`output` appears whole or not at all. A fetch that is cut short goes on from where it was.

    `wanted` is a step, the start of a version hash, or None for the newest. It gives up once
    nothing has arrived for `timeout_s`, unless that is 0.
    """
    require_unused(output := output.expanduser().absolute())
    state = work_folder(output, wanted)
    if is_running(state):
        raise NodeError(f"another fetch is writing {output}")
    # It is selective in any case, so that no trainer waits for it.
    options |= (
        {"every": 1}
        if wanted is None
        else {"pin" if isinstance(wanted, int) else "pin_hash": wanted}
    )
    subscriber = _Fetcher(invite, state, store="disk", **options)
    try:
        with contextlib.ExitStack() as lock, subscriber:
            update = subscriber.wait_for_goal(timeout_s, on_progress)
            assert update.folder
            status = subscriber.status()
            lock.enter_context(locked(update.folder))  # or a later version could replace it
    except NodeError as error:
        if not (isinstance(error, _StalledError) and any(state.glob("**/drafts/snapshot-*"))):
            shutil.rmtree(state, ignore_errors=True)
        raise
    durable.rename(update.folder, output)
    shutil.rmtree(state)
    return update, status


class _Fetcher(BlockingSubscriber):
    _purpose: Purpose = "fetch"

    def wait_for_goal(
        self, timeout_s: float, on_progress: Callable[[Progress | None], None]
    ) -> Update:
        is_newest, is_by_step = self._options.every, self._options.pin is not None
        goal, last, moved_at, settled_at = None, None, time.monotonic(), 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                self.wait(timeout=LOOK_S)
            update, seen = self.latest, self._running().call(_look).result()
            status, work = self.status(), seen.work
            # The first version fixes the newest, since a fast trainer could outrun it for ever.
            if seen.target is not goal and not (is_newest and goal and update):
                goal, settled_at = seen.target, time.monotonic() + PATIENCE_S
            is_settled = not is_by_step or seen.is_certain or time.monotonic() > settled_at
            if goal and is_settled and is_by_step and seen.is_abandoned:
                raise NodeError(
                    f"step {goal.manifest.step} was abandoned when the run went back, and has not "
                    "been made again; to fetch it all the same, give "
                    f"--hash {goal.manifest.result.hex()[:16]}"
                )
            if goal and is_settled and update and update.order >= goal.order:
                return update
            if problem := self._role.pin_watch.problem:
                raise NodeError(problem)
            on_progress(status.download)
            if work != last:
                last, moved_at = work, time.monotonic()
            elif timeout_s and time.monotonic() - moved_at > timeout_s:
                raise _StalledError(f"nothing has arrived for {timeout_s:g} s: {_cause(status)}")


async def _look(service: Service) -> _Seen:
    if (core := service.core) is None:
        return _Seen(None, False, False, None)
    history, mirror, listed = core.history, service.mirror, core.mirroring.entries
    arrived = [d.have for d in core.scheduler.downloads if d.have], len(core.blobs.have)
    work = time.time() if core.follower.working else (arrived, mirror and len(mirror.hashes))
    has_all_said = service.is_informed and history.has_heard_from(core.context.sources)
    is_live = core.context.now - history.signed_at < core.context.settings.stale_s
    has_all_said &= is_live or mirror is None or bool(mirror.entries or mirror.error)
    target, in_mirror = history.target, core.mirroring.target
    if not (target and has_all_said) or (in_mirror and in_mirror.order > target.order):
        return _Seen(None, False, False, work)
    unknown = history.path_from(target, history.newest)[1]
    is_abandoned = history.is_abandoned(target) or core.mirroring.shows_abandoned(target)
    return _Seen(target, is_abandoned, unknown is None or unknown in listed, work)


def _cause(status: Status) -> str:
    mirror, error = status.mirror, (status.last_error or "").removesuffix(STILL_TRYING)
    if mirror and mirror.error and mirror.url not in error:
        return f"the mirror {mirror.url} {mirror.error}" + f"; {error}" * bool(error)
    return error or ("its peers have no version" if status.peers else "no peer answers")
