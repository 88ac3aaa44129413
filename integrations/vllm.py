"""The plug-in that runs inside vLLM, to take weights from the `pulsecast node` on its machine.

vLLM finds `register` by an entry point. Nothing here is for users to call.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pulsecast.integrations import PLUG_IN
from pulsecast.integrations.engines.worker.trial import UnfitError
from pulsecast.integrations.engines.worker.vllm_model import VllmModel, workers

__all__: list[str] = []

log = logging.getLogger("pulsecast")


def register() -> None:
    """vLLM calls this in each of its processes. It starts nothing."""
    try:
        from vllm import envs
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.v1.worker.worker_base import WorkerBase

        if not hasattr(WorkerBase, "pulsecast_apply"):
            module = "pulsecast.integrations.engines.worker.vllm_transfer"
            WeightTransferEngineFactory.register_engine("pulsecast", module, "TransferEngine")
            WorkerBase.__init__ = _watching(WorkerBase.__init__)
            for method in (describe, prepare, apply, reload, routes):
                setattr(WorkerBase, f"pulsecast_{method.__name__}", method)
            envs.environment_variables["VLLM_PULSECAST"] = lambda: PLUG_IN  # see /server_info
    except (ImportError, AttributeError) as error:  # which must not keep vLLM from starting
        log.warning("pulsecast cannot change this release of vLLM in place: %s", error)


def _watching(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_watched(worker: Any, *args: Any, **kwargs: Any) -> None:
        start(worker, *args, **kwargs)
        if hasattr(worker, "reload_weights"):
            workers.append(worker)
            VllmModel.of(worker, is_starting=True)

    return start_watched


def _answering(method: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Errors are answers, since vLLM leaves the other workers' answers unread once one has raised.

    Under data parallelism it gives only the first replica's answers, so there they are raised.
    """

    @functools.wraps(method)
    def answer(worker: Any, **arguments: str) -> dict[str, Any]:
        try:
            return method(worker, **arguments)
        except Exception as error:
            is_unfit = isinstance(error, UnfitError)
            log.error("cannot %s: %s", method.__name__, error, exc_info=not is_unfit)
            if worker.parallel_config.data_parallel_index:
                raise
            return {"error": str(error) or repr(error), "is_unfit": is_unfit}

    return answer


# The node calls these on each worker.


@_answering
def describe(worker: Any, with_config: str = "") -> dict[str, Any]:
    engine = VllmModel.of(worker)
    return {"is_touched": engine.is_touched, "config": engine.config if with_config else {}}


@_answering
def prepare(worker: Any, state_dir: str, hash: str, name: str) -> dict[str, Any]:
    try:
        from pulsecast.integrations.engines.worker.in_place import InPlace

        known = vars(worker).pop("_pulsecast", None)
        worker._pulsecast = InPlace.attached(known, VllmModel.of(worker), state_dir, name)
    except Exception as error:
        return {"unattached": str(error)}
    return {"is_ready": worker._pulsecast.prepare(hash=hash)}


@_answering
def apply(worker: Any, hash: str, found: str) -> dict[str, Any]:
    return {"unverified": worker._pulsecast.apply(found, hash=hash)}


@_answering
def routes(worker: Any) -> dict[str, Any]:
    known = vars(worker).get("_pulsecast")
    return {"routes": known.routes() if known else {}}


@_answering
def reload(worker: Any, folder: str) -> dict[str, Any]:
    """A whole version, for a worker that cannot attach."""
    engine, variants = VllmModel.of(worker), functools.partial(_stored, folder)
    if engine.reads_folders:
        engine.load_whole(variants, lambda: engine.load_folder(folder))
    else:
        engine.load_whole(variants, lambda: engine.load(variants(lambda _, tensor: tensor)))
    return {"is_loaded": True}


def _stored(folder: str, alter: Callable[[str, Any], Any]) -> Iterator[tuple[str, Any]]:
    from safetensors import safe_open

    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, alter(name, file.get_tensor(name))) for name in file.offset_keys())
