"""The plug-in that runs inside SGLang, to take weights from the `pulsecast node` on its machine.

SGLang finds `register` by an entry point. Nothing here is for users to call.

A node applies a version by /plugin_weight_update. That route gives no answer but its success, and
drains a server that is not paused. So the node asks for all else by /set_internal_state, and reads
the answers from /server_info.
"""

import functools
import json
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

from pulsecast.integrations import PLUG_IN
from pulsecast.integrations.engines.worker.trial import UnfitError

__all__: list[str] = []

NAME = "pulsecast"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_WRITERS = ("update_weights_from_disk", "update_weights_from_ipc", "begin_weight_update")

log = logging.getLogger("pulsecast")


def register() -> None:
    """SGLang calls this in each of its processes. It starts nothing."""
    hooks: dict[str, Callable[..., Any]] = {
        f"{_SCHEDULER}.get_internal_state": _report,
        f"{_SCHEDULER}.set_internal_state": _question,
        f"{_UPDATER}.plugin_weight_update": _update,
    } | {f"{_UPDATER}.{method}": _watch for method in _WRITERS}
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        for target in (*hooks, "pulsecast.integrations.engines.worker.sglang_model"):
            pkgutil.resolve_name(target)  # so that it gets all of the hooks or none
    except (ImportError, AttributeError) as error:
        log.warning("pulsecast cannot change this release of SGLang in place: %s", error)
        return
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


class _Rank:
    """One scheduler's part. Every rank gets the same calls, and comes to the same answer."""

    def __init__(self, scheduler: Any) -> None:
        from sglang.srt.platforms import current_platform
        from sglang.srt.runtime_context import get_exec, get_parallel

        from pulsecast.integrations.engines.worker.sglang_model import SglangModel

        self.engine = SglangModel(scheduler.tp_worker.model_runner)
        self.answer: dict[str, Any] = {}  # to the node's last call
        self.obstacle: str | None = None  # to all updates in place
        self._in_place: Any = None
        self._is_tested = False
        if get_parallel().num_dp_ranks > 1 or get_parallel().pp_size > 1:
            self.obstacle = "it is data or pipeline parallel"
        elif scheduler.draft_worker is not None:
            self.obstacle = "it has a speculative draft"
        elif get_exec().moe.enable_eplb:
            self.obstacle = "it moves experts between ranks"
        others = current_platform.get_weight_update_handlers
        current_platform.get_weight_update_handlers = lambda: others() | {NAME: self._handle}

    def ask(self, method: Callable[[], dict[str, Any]]) -> None:
        """Only the first rank replies, so each takes every rank's answer into its own."""
        try:
            answer = method()
        except Exception as error:  # whatever a hook raises ends the scheduler
            is_unfit = isinstance(error, UnfitError)
            log.error("cannot do as the node asks: %s", error, exc_info=not is_unfit)
            answer = {"unfit" if is_unfit else "error": str(error) or repr(error)}
        answers = self.engine.share(answer)[::-1]
        self.answer = {key: value for each in answers for key, value in each.items() if value}

    def prepare(self, state_dir: str, hash: str, name: str) -> dict[str, Any]:
        try:
            from pulsecast.integrations.engines.worker.in_place import InPlace

            known, self._in_place = self._in_place, None
            self._in_place = InPlace.attached(known, self.engine, state_dir, name)
        except Exception as error:
            return {"obstacle": f"it cannot attach to this node: {error}"}
        return {"is_busy": not self._in_place.prepare(hash=hash)}

    def routes(self) -> dict[str, Any]:
        return {"routes": self.engine.share(self._in_place.routes() if self._in_place else {})}

    def _apply(self, hash: str, found: str) -> dict[str, Any]:
        if not self._is_tested:
            self.obstacle, self._is_tested = self.engine.why_untestable(), True
        if self.obstacle:
            return {"obstacle": self.obstacle}
        return {"unverified": self._in_place.apply(found, hash=hash)}

    def _handle(self, context: Any, payload: dict[str, str]) -> list[Any]:
        """It leaves SGLang no tensors to load."""
        self.ask(lambda: self._apply(**payload))
        failure = self.answer.get("unfit") or self.answer.get("error")
        if not self.obstacle:  # which has left the weights as they were
            self.engine.model._weights_invalid_error = failure  # SGLang then refuses to compute
        if failure or self.obstacle:
            raise RuntimeError(failure or self.obstacle)
        return []


@functools.cache
def _rank_of(scheduler: Any) -> _Rank | None:
    """None if its insides are not as we know them. It then works as it does without us."""
    try:
        return _Rank(scheduler)
    except Exception as error:
        log.warning("pulsecast cannot change this server in place: %r", error)
        return None


def _report(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    reply = original(scheduler, request)
    if rank := _rank_of(scheduler):
        reply.internal_state[NAME] = {
            "plug_in": PLUG_IN,
            "obstacle": rank.obstacle,
            "is_touched": rank.engine.is_touched,
            "is_torn": bool(getattr(rank.engine.model, "_weights_invalid_error", None)),
            "config": rank.engine.config,
            "answer": rank.answer,
        }
    return reply


def _question(original: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """The route takes only numbers, so the method and its arguments are in a setting's name."""
    from sglang.srt.managers.io_struct import SetInternalStateReqOutput

    name, _, text = next(iter(request.server_args), "").partition(" ")
    if not (rank := _rank_of(scheduler)):
        return original(scheduler, request)
    methods: dict[str, Any] = {f"{NAME}_prepare": rank.prepare, f"{NAME}_routes": rank.routes}
    if name not in methods:
        return original(scheduler, request)
    rank.ask(lambda: methods[name](**json.loads(text)))
    return SetInternalStateReqOutput(updated=not rank.answer.get("is_busy"))


def _update(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    """Its session begins and ends here, so the server drains once, and no node leaves one open.

    The session names the draft, of which there is none. One that named the model would unpack it
    before we test it, and repack it after we have verified it.
    """
    from sglang.srt.managers import io_struct

    if request.handler != NAME or not (rank := _rank_of(updater.scheduler)):
        return original(updater, request)
    rank.answer, refusal = {"obstacle": rank.obstacle}, rank.obstacle
    if not refusal:
        begun = updater.begin_weight_update(io_struct.BeginWeightUpdateReqInput(selector="draft"))
        refusal = None if begun.success else begun.message
    if refusal:
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=refusal)
    reply = original(updater, request)
    updater.end_weight_update(io_struct.EndWeightUpdateReqInput())
    if not reply.success:  # requests that wait for the route's lock must go on waiting
        updater.scheduler.pause_state.pause()
    return reply


def _watch(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    if getattr(request, "selector", None) != "draft" and (rank := _rank_of(updater.scheduler)):
        rank.engine.touch()
    return original(updater, request)
