"""Runs inside vLLM, to take weights from `pulsecast node --store memory`. It needs only torch.

vllm serve MODEL --worker-extension-cls pulsecast.integrations.vllm.WorkerExtension
"""

import json
import socket
from collections.abc import Iterator
from typing import Any

import torch

__all__ = ["WorkerExtension"]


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
