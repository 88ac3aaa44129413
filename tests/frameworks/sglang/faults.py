"""Plug-ins that make SGLang on a CPU behave as it may on a GPU."""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

METHODS = "sglang.srt.layers.quantization.unquant"
LINEAR, EXPERTS = f"{METHODS}.UnquantizedLinearMethod", f"{METHODS}.UnquantizedFusedMoEMethod"


def around(target):
    return lambda hook: HookRegistry.register(target, hook, HookType.AROUND)


def interleaved_experts():
    """As with SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED: after every load, and nothing undoes it."""

    @around(f"{EXPERTS}.process_weights_after_loading")
    def interleave(_, method, layer):
        weight = layer.w13_weight.data
        weight.copy_(torch.stack(weight.chunk(2, 1), 2).flatten(1, 2))

    @around(f"{EXPERTS}.apply")
    def apply(original, method, layer, *given, **named):
        own = layer.w13_weight.data
        layer.w13_weight.data = torch.cat([own[:, 0::2], own[:, 1::2]], 1)
        try:
            return original(method, layer, *given, **named)
        finally:
            layer.w13_weight.data = own


def private_copies():
    """Linear layers compute with a copy, which they make at the first pass after each load."""
    kept = {}

    @around(f"{LINEAR}.process_weights_after_loading")
    def forget(*_):
        kept.clear()

    @around(f"{LINEAR}.apply")
    def apply(_, method, layer, x, bias=None):
        return torch.nn.functional.linear(x, kept.setdefault(layer, layer.weight.clone()), bias)


def moving_under_graphs():
    """It seems to have captured graphs, and each load gives the linear layers new memory."""

    @around("sglang.srt.managers.scheduler.Scheduler.__init__")
    def start(original, scheduler, *given, **named):
        original(scheduler, *given, **named)
        scheduler.tp_worker.model_runner.decode_cuda_graph_runner = ()

    @around(f"{LINEAR}.process_weights_after_loading")
    def move(_, method, layer):
        layer.weight.data = layer.weight.data.clone()


def no_dummy_pass():
    @around("sglang.srt.model_executor.runner.base_runner.BaseRunner._dummy_run")
    def fail(*_, **__):
        raise NotImplementedError


def no_pinned_memory():
    """Its adapters ask for pinned memory, which torch has only beside a device."""

    def unpinned(make):
        return lambda *given, pin_memory=False, **named: make(*given, **named)

    torch.tensor, torch.zeros, torch.empty = map(unpinned, (torch.tensor, torch.zeros, torch.empty))
    torch.Tensor.pin_memory = lambda tensor: tensor
