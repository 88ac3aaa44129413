"""Runs inside vLLM, to change its weights in place from the `pulsecast node` on its machine.

vllm serve MODEL --worker-extension-cls pulsecast.integrations.vllm.WorkerExtension
"""

import contextlib
import json
import logging
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from pulsecast.integrations._in_place import InPlace

__all__ = ["WorkerExtension"]

log = logging.getLogger("pulsecast")


def register() -> None:
    """vLLM calls this in each of its processes, by an entry point."""
    with contextlib.suppress(ImportError, ValueError):  # it is too old, or has called before
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        module = "pulsecast.integrations._vllm_transfer"
        WeightTransferEngineFactory.register_engine("pulsecast", module, "TransferEngine")


class WorkerExtension:
    """vLLM mixes this into each of its workers, and the node calls it.

    Errors are answers, since vLLM leaves the other workers' answers unread once one has raised.
    """

    _pulsecast: "InPlace | None" = None

    def pulsecast_prepare(self, state_dir: str, hash: str, name: str) -> dict[str, Any]:
        try:
            from pulsecast.integrations._in_place import InPlace

            if self._pulsecast and self._pulsecast.state_dir != state_dir:
                self._pulsecast.close()
                self._pulsecast = None
            model = self.get_model()  # type: ignore[attr-defined]
            self._pulsecast = self._pulsecast or InPlace(
                model, self._pulsecast_reload, state_dir, name
            )
        except Exception as error:
            return {"unattached": str(error)}
        try:
            return {"is_ready": self._pulsecast.prepare(hash=hash)}
        except Exception as error:
            return {"error": str(error)}

    def pulsecast_apply(self, hash: str, torn: str = "") -> dict[str, Any]:
        try:
            assert self._pulsecast, "it has restarted since it was prepared"
            return {"is_verified": self._pulsecast.apply(bool(torn), hash=hash)}
        except Exception as error:
            log.exception("cannot load version %s", hash[:12])
            return {"error": repr(error)}

    def pulsecast_load(self, address: str) -> None:
        """Every tensor, from a node that it cannot attach to."""
        self._pulsecast_reload(_received(address))

    def _pulsecast_reload(self, tensors: Iterator[tuple[str, Any]]) -> None:
        self.reload_weights(weights_iterator=tensors)  # type: ignore[attr-defined]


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
