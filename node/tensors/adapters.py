"""PEFT adapters: their own tensors, and the model that merging them would give.

The merge is PEFT's own, run on a copy of one layer at a time. The trainer's model is never
touched, because merging and unmerging in place would round its base weights.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import modules

_EMBEDDINGS = ("embed_tokens", "lm_head")  # which PEFT saves whole if an adapter targets them


def is_peft_model(module: Any) -> bool:
    return any(modules.is_instance(module, "peft", k) for k in ("PeftModel", "PeftMixedModel"))


def saves_as_adapter(model: Any) -> bool:
    """Whether `save_pretrained` would write the adapter alone."""
    return is_peft_model(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def active_config(model: Any) -> tuple[str, Any]:
    """The name and config of the one adapter that is in use."""
    names = model.active_adapters if is_peft_model(model) else model.active_adapters()
    if len(names) != 1:
        raise NodeError(
            f"the adapters {names} are active, and a version holds one; activate one, or pass "
            "merge_adapter=True"
        )
    return names[0], model.peft_config[names[0]]


def adapter_tensors(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Those of the model's live tensors that go in an adapter's file, under their names there."""
    name, config = active_config(model)
    found = sys.modules["peft"].get_peft_model_state_dict(
        model, state, name, save_embedding_layers=_saves_embeddings(model, config)
    )
    prefix = "" if is_peft_model(model) else "base_model.model."
    return {prefix + name: tensor for name, tensor in found.items()}


def _saves_embeddings(model: Any, config: Any) -> bool:
    """PEFT's own choice, without the request to the model hub that it would make for it."""
    if not getattr(config, "trainable_token_indices", None) and any(
        _is_tuner_layer(layer) and modules.plain_name(name).rstrip(".").endswith(_EMBEDDINGS)
        for name, layer in model.named_modules()
    ):
        return True
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if size and config.base_model_name_or_path:
        with contextlib.suppress(OSError, ValueError):
            base = type(model.config).from_pretrained(
                config.base_model_name_or_path, local_files_only=True
            )
            return bool(base.vocab_size != size)
    return False


def base_model(module: Any) -> Any:
    """The model that PEFT has wrapped, or else the module itself."""
    module = modules.innermost(module)
    if not is_peft_model(module):
        return module
    if not any(map(_is_adapted, module.modules())):
        raise NodeError("this kind of adapter cannot be merged; publish it without merge_adapter")
    try:
        module.base_model._check_merge_allowed()
    except ValueError as error:
        raise NodeError(f"{error}; publish the adapter without merge_adapter") from None
    return modules.innermost(module.base_model.model)


class Merger:
    """A model as `merge_and_unload` would leave it, worked out one tensor at a time.

    `tensors` has the merged model's names, each with the live tensor that it starts from.
    """

    def __init__(self, model: Any) -> None:
        self._state = modules.live_tensors(model)
        self._paths = {id(m): modules.plain_name(f"{n}.") for n, m in model.named_modules()}
        self._paths[id(model)] = ""
        self._paths = {key: path.lstrip(".") for key, path in self._paths.items()}
        self._under: dict[str, list[str]] = {}  # the live names under each module's path
        for name in self._state:
            for end in [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]:
                self._under.setdefault(name[:end], []).append(name)
        self._layers: dict[int, list[Any]] = {}  # by the tensors that merging them changes
        self._merged: dict[int, Any] = {}
        self.tensors = dict(self._unloaded(model))
        self.adapted = self._layers.keys()  # the ids of those that `read` has to work out

    def read(self, tensor: Any) -> Any:
        """The whole merged value of one of `tensors`. Every rank must ask, in the same order."""
        if id(tensor) not in self._layers:
            return modules.gathered(tensor)
        if id(tensor) not in self._merged:
            copies: dict[int, Any] = {}  # shared, since two layers may have one weight
            with sys.modules["torch"].no_grad():
                for layer in self._layers[id(tensor)]:
                    merged = _merge(self._copy(layer, copies)).state_dict()
                    for name, start in self._unloaded(layer, note=False):
                        if len(self._layers[id(start)]) == 1 or start is tensor:
                            self._merged[id(start)] = merged[name]
        return self._merged.pop(id(tensor))

    def _unloaded(self, module: Any, note: bool = True) -> Iterator[tuple[str, Any]]:
        """Each tensor that is left under `module` once PEFT's layers are taken out of it."""
        inner = _inside(module)
        if inner is not None:
            for name, tensor in self._unloaded(inner, note=False):
                if note:
                    _check_mergeable(self._paths[id(module)] + name, tensor)
                    self._layers.setdefault(id(tensor), []).append(module)
                yield name, tensor
            return
        module = base_model(module)
        path = self._paths[id(module)]
        children = {n: m for n, m in module._modules.items() if m is not None and _has_peft(m)}
        for name in self._under.get(path, ()):
            if name[len(path) :].partition(".")[0] not in children:
                yield name[len(path) :], self._state[name]
        for child_name, child in children.items():
            yield from ((f"{child_name}.{n}", t) for n, t in self._unloaded(child, note))

    def _copy(self, module: Any, copies: dict[int, Any]) -> Any:
        """A copy with whole tensors of its own, and without wrappers or hooks."""
        torch, module = sys.modules["torch"], modules.innermost(module)
        twin: Any = object.__new__(type(module))
        for key, value in vars(module).items():
            is_container = isinstance(value, dict | list | set)
            vars(twin)[key] = copy.copy(value) if is_container else value
            if is_container and key.endswith("_hooks"):
                vars(twin)[key].clear()
        path = self._paths[id(module)]
        for name in self._under.get(path, ()):
            key, tensor = name[len(path) :], self._state[name]
            if "." not in key:
                if id(tensor) not in copies:
                    whole = modules.gathered(tensor).detach().clone()
                    copies[id(tensor)] = torch.nn.Parameter(whole, requires_grad=False)
                vars(twin).pop(key, None)  # where FSDP1 keeps its views
                store = twin._buffers if key in twin._buffers else twin._parameters
                store[key] = copies[id(tensor)]
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self._copy(child, copies)
        return twin


def _is_tuner_layer(module: Any) -> bool:
    return modules.is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _is_adapted(module: Any) -> bool:
    is_wrapper = modules.is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")
    return is_wrapper or _is_tuner_layer(module)


def _has_peft(module: Any) -> bool:
    return any(_is_adapted(inner) or is_peft_model(inner) for inner in module.modules())


def _inside(module: Any) -> Any:
    """The module that takes a PEFT layer's place in a merge; None for any other module."""
    module = modules.innermost(module)
    if not _is_adapted(module):
        return None
    children = module._modules
    if "modules_to_save" in children:
        saved = [name for name in module.active_adapters if name in children["modules_to_save"]]
        return children["modules_to_save"][saved[0]] if saved else children["original_module"]
    return children["token_adapter" if "token_adapter" in children else "base_layer"]


def _merge(module: Any) -> Any:
    """Merge in place, as `merge_and_unload` does, and return what takes the module's place."""
    while _is_adapted(module):
        try:
            if hasattr(type(module), "unload_and_optionally_merge_module"):
                module = module.unload_and_optionally_merge_module(True, False, None)
            else:
                if set(module.active_adapters) - set(module.merged_adapters):
                    module.merge(safe_merge=False, adapter_names=None)
                module = module.get_base_layer()
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise NodeError(
                f"PEFT cannot merge this adapter ({error}); publish it without merge_adapter"
            ) from error
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _merge(child)
    return module


def _check_mergeable(name: str, tensor: Any) -> None:
    is_packed = hasattr(tensor, "quant_state") or not tensor.dtype.is_floating_point
    if name.endswith("weight") and (is_packed or tensor.dtype.itemsize < 2):
        raise NodeError(
            f"{name!r} is quantised, so merging would round the adapter away; publish the "
            "adapter without merge_adapter"
        )
