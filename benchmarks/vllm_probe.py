"""Imported by vLLM's workers: ways to look at their parameters from outside.

Unless REPACK is set, the CPU build leaves its linear weights plain, as GPU builds do for bf16.
"""

import os
import signal

import torch
from blake3 import blake3
from vllm import _custom_ops
from vllm.model_executor.layers import utils

from pulsecast.integrations.vllm import repacking_experts
from pulsecast.node.tensors.engine_map import EngineMap

if not os.environ.get("REPACK"):
    _custom_ops._supports_onednn = False
    utils.check_cpu_sgl_kernel = lambda *_: False


class WorkerExtension:
    def probe_hashes(self) -> dict[str, str]:
        return {
            name: blake3(weight.data.contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()
            for name, weight in self.get_model().named_parameters()
        }

    def probe_reload(self, weights_path: str) -> None:
        with repacking_experts(self.get_model()):
            self.reload_weights(weights_path=weights_path)

    def probe_damage(self, name: str) -> None:
        self.get_model().get_parameter(name).data.view(-1)[7] += 1

    def probe_kill_in_update(self, pid: str) -> None:
        """Kill that process, or with 0 this one, once the next changes have been written."""
        real = EngineMap.write

        def write(*arguments: object) -> bool:
            EngineMap.write = real
            real(*arguments)
            os.kill(int(pid) or os.getpid(), signal.SIGKILL)
            return False  # so that it goes on to a full load, which needs the node

        EngineMap.write = write
