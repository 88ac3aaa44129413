"""What each layer of a live model computes, seen in one forward pass. It needs only torch.

Every tensor that passes into or out of a module is noted, and then replaced by fixed noise. So
what a module is seen to compute depends on its own weights and on no other module's. One pass
then shows which layers differ, and reaches those behind attention, which a dummy batch skips.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES = 1024  # of each tensor
TOLERANCE = 0.01  # of a tensor's norm; kernels that add atomically are off by a rounding or two
WIDE_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Outputs:
    """The outputs of `model`'s modules while `run` makes it compute. Modules go by their names."""

    def __init__(self, model: Any, run: Callable[[], object]) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._seen: dict[str, list[Any]] = defaultdict(list)
        self._calls: list[str] = []
        self._handed_to: dict[str, str] = {}  # as an output head is, which is not called itself
        with contextlib.ExitStack() as hooks, _ZeroedMemory():
            for module, name in self._names.items():
                before, after = partial(self._enter, name), partial(self._leave, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            run()
        self._seen = {name: seen for name, seen in self._seen.items() if seen}

    def has_run(self, module: str) -> bool:
        """Whether it was called, or handed to a module that was."""
        return self._handed_to.get(module, module) in self._seen

    def user_of(self, module: str) -> str:
        """The module whose outputs show this one's weights: itself, or the nearest that has run."""
        while module and not self.has_run(module):
            module = module.rpartition(".")[0]
        return self._handed_to.get(module, module)

    def differing(self, other: "Outputs") -> set[str]:
        return {
            name
            for name in self._seen.keys() | other._seen.keys()
            if not _are_close(self._seen.get(name, []), other._seen.get(name, []))
        }

    def _enter(self, name: str, _: Any, args: Any, kwargs: Any) -> Any:
        for value in tree_leaves((args, kwargs)):
            # Other layers are handed to activations too, which only look at their type.
            if hasattr(value, "num_embeddings") and value in self._names:
                self._handed_to[self._names[value]] = name
        noise = self._replace((args, kwargs), self._calls[-1] if self._calls else None)
        self._calls.append(name)
        return noise

    def _leave(self, name: str, _: Any, __: Any, output: Any) -> Any:
        self._calls.pop()
        return self._replace(output, name)

    def _replace(self, values: Any, made_by: str | None) -> Any:
        generator = torch.Generator("cpu").manual_seed(0)
        drawn = {"generator": generator, "device": "cpu"}

        def replace(tensor: Any) -> Any:
            if tensor.dtype not in WIDE_FLOATS or not tensor.numel():
                return tensor
            places = torch.randint(tensor.numel(), (SAMPLES,), **drawn).to(tensor.device)
            if made_by is not None:
                sample = tensor.detach().reshape(-1)[places].cpu().double()
                self._seen[made_by].append(sample.nan_to_num(0.0, 0.0, 0.0))
            if isinstance(tensor, torch.nn.Parameter):
                return tensor
            return torch.randn(tensor.shape, dtype=torch.float32, **drawn).to(tensor)

        return tree_map_only(torch.Tensor, replace, values)


class _ZeroedMemory(TorchFunctionMode):  # type: ignore[misc]
    """A kernel that a dummy batch skips leaves its output as it was allocated."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_fresh = function in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return result.zero_() if is_fresh and result.dtype in WIDE_FLOATS else result


def _are_close(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(
        (a - b).norm() <= TOLERANCE * a.norm() for a, b in zip(one, other, strict=True)
    )
