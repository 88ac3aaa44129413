"""Runs inside vLLM, to take weights from the `pulsecast node` on its machine. It needs only torch.

vLLM finds `register` by an entry point, and its weights then change in place. Where pulsecast is
only on its path, `WorkerExtension` takes whole versions from a node with a memory store:

vllm serve MODEL --worker-extension-cls pulsecast.integrations.vllm.WorkerExtension
"""

import contextlib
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


@contextlib.contextmanager
def repacking_experts(model: Any) -> Iterator[None]:
    """Around a reload. The CPU kernels of vLLM 0.32 to 0.35 pack experts only when they start.

    After a reload they would read plain weights as packed ones, and answer wrongly.
    """
    unpacked: dict[Any, Any] = {}
    for layer in model.modules():
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        experts: Any = getattr(kernel, "fused_experts", None)
        if type(experts).__name__.endswith("CPUUnquantizedExperts"):
            unpacked[layer] = experts
    kernels = list(unpacked.values())

    def pack(layer: Any) -> None:
        experts = unpacked.pop(layer)
        type(experts).process_weights_after_loading(experts, layer)

    for experts in kernels:
        experts.process_weights_after_loading = pack  # in case vLLM does so itself
    try:
        yield
    finally:
        for experts in kernels:
            del experts.process_weights_after_loading
    for layer in list(unpacked):
        before = dict(layer.named_parameters(recurse=False))
        pack(layer)
        for name, weight in before.items():  # which keep their addresses
            weight.data.copy_(getattr(layer, name))
            setattr(layer, name, weight)


# The node calls these two on each worker. Errors are answers, since vLLM leaves the other workers'
# answers unread once one has raised.


def _prepare(worker: Any, state_dir: str, hash: str, name: str) -> dict[str, Any]:
    def reload(tensors: Iterator[tuple[str, Any]]) -> None:
        with repacking_experts(worker.get_model()):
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


def _apply(worker: Any, hash: str, found: str) -> dict[str, Any]:
    try:
        return {"is_verified": worker._pulsecast.apply(found, hash=hash)}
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
