"""A worker extension that gives an engine the faults that real ones have."""

import os
import signal

import torch

from pulsecast.integrations.engines.worker import vllm_model
from pulsecast.node.tensors.write.engine_map import LearnedPlacement


class Faults:
    def fault_private_copy(self, layer, is_renewed):
        """A copy that is made out of sight: at the first pass after each load, or just once."""
        model, kept = self.get_model(), {}
        module, load = model.get_submodule(layer), model.load_weights

        def forward(x, *residual):
            own = module.weight.data
            module.weight.data = kept.setdefault("weight", own.clone())
            try:
                return type(module).forward(module, x, *residual)
            finally:
                module.weight.data = own

        def load_weights(tensors):
            kept.clear()
            return load(tensors)

        module.forward = forward
        if is_renewed == "True":
            model.load_weights = load_weights
        else:
            kept["weight"] = module.weight.data.clone()

    def fault_stale_in_requests(self, layer):
        """Real requests see a copy that was made at the start, which a dummy pass cannot show."""
        module, dummy_run = self.get_model().get_submodule(layer), self.model_runner._dummy_run
        kept = module.weight.data.clone()

        def forward(*given):
            own, module.weight.data = module.weight.data, kept
            try:
                return type(module).forward(module, *given)
            finally:
                module.weight.data = own

        def honest(*given, **named):
            del module.forward
            try:
                return dummy_run(*given, **named)
            finally:
                module.forward = forward

        honest.__wrapped__ = dummy_run
        module.forward, self.model_runner._dummy_run = forward, honest

    def fault_experts_stay_unpacked(self):
        """As vLLM's own reload leaves them."""
        vllm_model._repacking_experts = lambda _: torch.no_grad()

    def fault_no_dummy_pass(self):
        self.model_runner._dummy_run = lambda *_: 1 / 0

    def fault_write(self, name):
        if self.rank == self.parallel_config.world_size - 1:
            self.get_model().get_parameter(name).data.view(-1)[::2] += 1

    def fault_kill_in_update(self, pid):
        """Kill that process, or with 0 this one, once the next changes have been written."""
        real = LearnedPlacement.write

        def write(*arguments):
            LearnedPlacement.write = real
            real(*arguments)
            os.kill(int(pid) or os.getpid(), signal.SIGKILL)
            return {"any"}  # so that it goes on to a full load, which needs the node

        LearnedPlacement.write = write
