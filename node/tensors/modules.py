"""Live torch modules: seeing through their wrappers, and naming their tensors."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse
from operator import attrgetter, methodcaller
from typing import Any

# Older checkpoints have these buffers, which models now work out for themselves.
OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)"
)


def is_module(source: object) -> bool:
    return is_instance(source, "torch.nn", "Module")


def is_pretrained(module: Any) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_megatron(module: Any) -> bool:
    return is_instance(module, "megatron.core.transformer.module", "MegatronModule")


def is_instance(value: object, library: str, class_name: str) -> bool:
    """Without importing the library: whoever holds one of its objects has done so already."""
    kind = getattr(sys.modules.get(library), class_name, None)
    return kind is not None and isinstance(value, kind)


def unwrap(module: Any) -> Any:
    """The model inside DDP, DataParallel, DeepSpeed's engine and `torch.compile`."""
    torch = sys.modules["torch"]
    while True:
        is_parallel = isinstance(
            module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel
        )
        if is_parallel or is_instance(module, "deepspeed", "DeepSpeedEngine"):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def innermost(module: Any) -> Any:
    """The module inside FSDP1 and activation checkpointing too, whose class and config count.

    Its tensors must still be asked of the wrapper, which may have to gather them.
    """
    module = unwrap(module)
    name = next(filter(_WRAPPERS.fullmatch, module._modules.keys()), None)
    return module if name is None else innermost(module._modules[name])


def children_of(parents: Iterable[Any]) -> Iterator[Any]:
    """With no Python for each. TorchScript's modules keep theirs in something that is no dict."""
    return chain.from_iterable(map(methodcaller("values"), map(attrgetter("_modules"), parents)))


def walk(module: Any) -> list[Any]:
    """What `modules()` gives, in another order and with no Python for each."""
    found, level = {None: None}, {module: None}
    while level:
        found |= level
        level = dict.fromkeys(filterfalse(found.__contains__, children_of(level)))
    return [*found][1:]


def plain_name(name: str) -> str:
    """A tensor's or module's name without the parts that wrappers put in it."""
    return _WRAPPERS.sub("", name)


def live_tensors(model: Any) -> dict[str, Any]:
    """The parameters and buffers themselves, so that tied ones are one object."""
    state = model.state_dict(keep_vars=True)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    named = ((plain_name(name), tensor) for name, tensor in state.items())
    return {n: t for n, t in named if n not in unsaved and hasattr(t, "dtype")}


def is_partitioned(tensor: Any) -> bool:
    """Whether it is a ZeRO-3 placeholder that DeepSpeed is here to gather."""
    is_empty = hasattr(tensor, "ds_id") and tensor.shape != whole_shape(tensor)
    return is_empty and hasattr(sys.modules.get("deepspeed"), "zero")


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor") or is_partitioned(tensor)


def local_part(tensor: Any) -> Any:
    """What this rank holds of a sharded tensor, or else the tensor itself."""
    if hasattr(tensor, "ds_tensor"):
        return tensor.ds_tensor
    return tensor._local_tensor if is_sharded(tensor) else tensor


def whole_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def gathered(tensor: Any) -> Any:
    """All of a tensor. For a sharded one this is a collective, so every rank must ask."""
    if is_partitioned(tensor):
        with sys.modules["deepspeed"].zero.GatheredParameters(tensor):
            return tensor.detach().clone()
    if not hasattr(tensor, "full_tensor"):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # it may be offloaded


def as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Undo what transformers does on loading, such as fusing the experts of a layer."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not is_pretrained(model):
        return state
    with sys.modules["torch"].no_grad():
        return loading.revert_weight_conversion(model, state)  # type: ignore[no-any-return]


def saved_shapes(model: Any, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """`as_saved` on shapes alone: every saved tensor, and the live name of those only renamed."""
    torch = sys.modules["torch"]
    shapes = {
        name: torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")
        for name, tensor in state.items()
    }
    live_names = {id(shape): name for name, shape in shapes.items()}
    saved = as_saved(model, dict(shapes))
    return saved, {
        n: live_names[id(shape)] for n, shape in saved.items() if id(shape) in live_names
    }


def tied_names(model: Any) -> dict[str, str]:
    """Each alias that the model declares, and its owner. Its config may have untied its head."""
    if is_pretrained(model) and hasattr(model, "get_expanded_tied_weights_keys"):
        with contextlib.suppress(ValueError):  # wrappers hide names from its patterns
            ties = model.get_expanded_tied_weights_keys(all_submodels=True)
            return {plain_name(alias): plain_name(owner) for alias, owner in ties.items()}
    return dict(getattr(model, "all_tied_weights_keys", None) or {})
