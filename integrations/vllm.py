"""Runs inside vLLM, to take weights from the `pulsecast node` on its machine. It needs only torch.

vLLM finds `register` by an entry point, and its weights then change in place. Where pulsecast is
only on its path, `WorkerExtension` takes whole versions from a node with a memory store:

vllm serve MODEL --worker-extension-cls pulsecast.integrations.vllm.WorkerExtension
"""

import json
import logging
import socket
from collections.abc import Iterator
from typing import Any

import torch

__all__ = ["WorkerExtension"]

log = logging.getLogger("pulsecast")


def register() -> None:
    """vLLM calls this in each of its processes. It starts nothing."""
    try:
        from vllm import envs
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.v1.worker.worker_base import WorkerBase

        if not hasattr(WorkerBase, "pulsecast_apply"):
            module = "pulsecast.integrations._vllm_transfer"
            WeightTransferEngineFactory.register_engine("pulsecast", module, "TransferEngine")
            WorkerBase.pulsecast_prepare, WorkerBase.pulsecast_apply = _prepare, _apply
            envs.environment_variables["VLLM_PULSECAST"] = lambda: 1  # which /server_info shows
    except (ImportError, AttributeError) as error:  # which must not keep vLLM from starting
        log.warning("pulsecast cannot change this release of vLLM in place: %s", error)


# The node calls these two on each worker. Errors are answers, since vLLM leaves the other workers'
# answers unread once one has raised.


def _prepare(worker: Any, state_dir: str, hash: str, name: str) -> dict[str, Any]:
    def reload(tensors: Iterator[tuple[str, Any]]) -> None:
        worker.reload_weights(weights_iterator=tensors)

    try:
        from pulsecast.integrations._in_place import InPlace

        known = vars(worker).pop("_pulsecast", None)
        if known and known.state_dir != state_dir:
            known.close()
            known = None
        worker._pulsecast = known or InPlace(worker.get_model(), reload, state_dir, name)
    except Exception as error:
        return {"unattached": str(error)}
    try:
        return {"is_ready": worker._pulsecast.prepare(hash=hash)}
    except Exception as error:
        return {"error": str(error)}


def _apply(worker: Any, hash: str, torn: str = "") -> dict[str, Any]:
    try:
        return {"is_verified": worker._pulsecast.apply(bool(torn), hash=hash)}
    except Exception as error:
        log.exception("cannot load version %s", hash[:12])
        return {"error": repr(error)}


class WorkerExtension:
    """vLLM mixes this into each of its workers."""

    def pulsecast_load(self, address: str) -> None:
        self.reload_weights(weights_iterator=_received(address))  # type: ignore[attr-defined]


def _received(address: str) -> Iterator[tuple[str, Any]]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        with connection.makefile("rb") as stream:
            while (line := stream.readline()) != b"\n":
                name, dtype, shape, size = json.loads(line)
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                if size and stream.readinto(tensor.view(-1).view(torch.uint8).numpy()) != size:
                    raise EOFError(f"the pulsecast node stopped in the middle of {name}")
                yield name, tensor
