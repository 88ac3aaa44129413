"""Live torch modules, under the names and in the shapes that their checkpoints use."""

import copy
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.errors import NodeError

ADAPTER_FILE = "adapter_model.safetensors"
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)


def is_module(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)


def is_peft(module: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def is_pretrained(module: Any) -> bool:
    modelling = sys.modules.get("transformers.modeling_utils")
    return modelling is not None and isinstance(module, modelling.PreTrainedModel)


def unwrap(module: Any) -> Any:
    """The model inside DDP, DataParallel and `torch.compile`."""
    torch = sys.modules["torch"]
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def live_tensors(model: Any) -> dict[str, Any]:
    """The parameters and buffers themselves, so that tied ones are one object."""
    state = {_WRAPPERS.sub("", name): t for name, t in model.state_dict(keep_vars=True).items()}
    if is_peft(model):
        state = sys.modules["peft"].get_peft_model_state_dict(model, state, model.active_adapter)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {n: t for n, t in state.items() if n not in unsaved and hasattr(t, "shape")}


def as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Undo what transformers does on loading, such as fusing the experts of a layer."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not is_pretrained(model):
        return state
    with sys.modules["torch"].no_grad():
        return loading.revert_weight_conversion(model, state)  # type: ignore[no-any-return]


def checkpoint_tensors(model: Any, merge_adapter: bool) -> Iterator[tuple[str, Any]]:
    """What `save_pretrained` would write. Sharded tensors are gathered, so all ranks must ask."""
    deltas: dict[str, Any] = {}
    if is_peft(model) and merge_adapter:
        model = model.get_base_model()
        state, deltas = _without_adapter(model)
    else:
        state = live_tensors(model)
    state = _untied(model, state)

    def whole(name: str) -> Any:
        tensor = state[name].detach()
        if name in deltas:
            with sys.modules["torch"].no_grad():
                tensor = (tensor + deltas[name]()).to(tensor.dtype)
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    torch = sys.modules["torch"]
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    untouched = {id(shape): name for name, shape in shapes.items()}
    for saved, shape in as_saved(model, shapes).items():
        if id(shape) in untouched:
            yield saved, whole(untouched.pop(id(shape)))
    # The rest are converted a module at a time, so that no more than that is gathered at once.
    groups: dict[str, list[str]] = {}
    for name in untouched.values():
        layer = re.match(r".*?\.\d+\.", name)
        groups.setdefault(layer[0] if layer else "", []).append(name)
    for names in groups.values():
        yield from as_saved(model, {name: whole(name) for name in names}).items()


def contribute(model: Any, merge_adapter: bool = False) -> None:
    """Under FSDP2, call this on every other rank whenever one rank publishes `model`."""
    for _ in checkpoint_tensors(unwrap(model), merge_adapter):
        pass


def fp32_patterns(model: Any, target: str) -> list[str]:
    names = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if target == "F16":
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    return [pattern for name in names for pattern in (f"*.{name}", f"*.{name}.*", f"{name}.*")]


def side_files(model: Any, merge_adapter: bool) -> dict[str, bytes]:
    if is_peft(model) and not merge_adapter:
        config = copy.deepcopy(model.peft_config[model.active_adapter])
        config.inference_mode = True
        return saved_files(config)
    model = model.get_base_model() if is_peft(model) else model
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    generation = saved_files(model.generation_config) if model.can_generate() else {}
    return saved_files(config) | generation


def saved_files(saveable: Any) -> dict[str, bytes]:
    """What a config's or a tokenizer's `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        saveable.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def tied_names(model: Any) -> dict[str, str]:
    """Each alias that the model declares, and its owner."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def _untied(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Ties are found before casting or gathering, both of which would hide them."""
    aliases, first = tied_names(model), dict[object, str]()
    for name in sorted(state, key=lambda name: name in aliases):
        tensor = state[name]
        is_plain = tensor.numel() and not hasattr(tensor, "full_tensor")
        first.setdefault(
            Tensor(name, tensor).place if is_plain else (id(tensor), name * (not tensor.numel())),
            name,
        )
    kept = set(first.values())
    return {name: tensor for name, tensor in state.items() if name in kept}


def _without_adapter(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The base tensors, and how to get each one's LoRA delta. Merging in place would round them."""
    deltas = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "modules_to_save") or any(getattr(layer, "use_dora", {}).values()):
            raise NodeError("only plain LoRA can be merged; publish the adapter itself instead")
        if hasattr(layer, "base_layer") and not getattr(layer, "merged", False):
            if not hasattr(layer, "lora_A") or hasattr(layer, "parameter_name"):
                raise NodeError("only plain LoRA can be merged; publish the adapter itself instead")
            active = [a for a in layer.active_adapters if a in layer.scaling]
            deltas[f"{name}.weight"] = lambda layer=layer, active=active: sum(
                map(layer.get_delta_weight, active)
            )
    state = live_tensors(model).items()
    return {n.replace(".base_layer.", "."): t for n, t in state if ".lora_" not in n}, deltas
