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

NAME_FILE, UNNAMED = "adapter_name.txt", "default"  # PEFT's own files do not say which it is
_EMBEDDINGS = ("embed_tokens", "lm_head")  # which PEFT saves whole if an adapter targets them


def is_peft_model(module: Any) -> bool:
    return any(modules.is_instance(module, "peft", k) for k in ("PeftModel", "PeftMixedModel"))


def saves_as_adapter(model: Any) -> bool:
    """Whether `save_pretrained` would write the adapter alone."""
    return is_peft_model(model) or bool(getattr(model, "_hf_peft_config_loaded", False))


def active_names(model: Any) -> list[str]:
    if not saves_as_adapter(model):
        return []
    return list(model.active_adapters if is_peft_model(model) else model.active_adapters())


def active_config(model: Any) -> tuple[str, Any]:
    """The name and config of the one adapter that is in use."""
    names = active_names(model)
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


def prompt_table(model: Any) -> dict[str, Any]:
    """Where a learned prompt lives, if it is kept as it is saved. PEFT saves a computed copy."""
    name, config = active_config(model)
    weights = [*model.prompt_encoder[name].parameters()] if config.is_prompt_learning else []
    return {"prompt_embeddings": weights[0]} if len(weights) == 1 else {}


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
        self._state = self.live = modules.live_tensors(model)
        self._paths = {id(m): modules.plain_name(f"{n}.") for n, m in model.named_modules()}
        self._paths[id(model)] = ""
        self._paths = {key: path.lstrip(".") for key, path in self._paths.items()}
        self._under: dict[str, list[str]] = {}  # the live names under each module's path
        for name in self._state:
            for end in [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]:
                self._under.setdefault(name[:end], []).append(name)
        found = [*self._unloaded(model)]
        self.tensors = {name: tensor for name, tensor, _ in found}
        # By name, since an adapter on one end of a tie leaves the other end as it was.
        self._layers = {name: layer for name, _, layer in found if layer is not None}
        self._merged: dict[str, Any] = {}
        self.adapted = self._layers.keys()  # those that `read` has to work out
        for name in self.adapted:
            _check_mergeable(name, self.tensors[name])

    def adapter_of(self, name: str) -> frozenset[int]:
        """Equal for two tied tensors if they stay equal in the merge, as with tied adapters."""
        layer = self._layers.get(name)
        under = self._under.get(self._paths[id(layer)], ()) if layer is not None else ()
        return frozenset(modules.local_part(self._state[each]).data_ptr() for each in under)

    def read(self, name: str) -> Any:
        """The whole merged value of one of `tensors`. Every rank must ask, in the same order."""
        if (layer := self._layers.get(name)) is None:
            return modules.gathered(self.tensors[name])
        if name not in self._merged:
            with sys.modules["torch"].no_grad():
                merged = _merge(self._copy(layer, {})).state_dict()
            own = [inner for inner, _, _ in self._unloaded(layer)]
            path = name.removesuffix(max((n for n in own if name.endswith(n)), key=len))
            self._merged |= {path + inner: merged[inner] for inner in own}
        return self._merged.pop(name)

    def _unloaded(self, module: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each tensor that is left under `module` once PEFT's layers are taken out of it.

        With it comes the outermost of those layers that it was in, if any.
        """
        if (inner := _inside(module)) is not None:
            yield from ((name, tensor, module) for name, tensor, _ in self._unloaded(inner))
            return
        module = base_model(module)
        path = self._paths[id(module)]
        children = {n: m for n, m in module._modules.items() if m is not None and _has_peft(m)}
        for name in self._under.get(path, ()):
            if name[len(path) :].partition(".")[0] not in children:
                yield name[len(path) :], self._state[name], None
        for child_name, child in children.items():
            yield from ((f"{child_name}.{n}", t, layer) for n, t, layer in self._unloaded(child))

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
