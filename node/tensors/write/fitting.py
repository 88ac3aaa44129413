"""Whether a live model would compute what the trainer's does, once it has a version's weights."""

import math
import re
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.node.tensors import adapters, configs, modules

# An adapter's settings that only matter in training, or that its tensors' names and shapes show.
_IMMATERIAL = re.compile(
    r"dropout|init|path|revision|version|inference_mode|task_type|auto_mapping|fan_in_fan_out"
    r"|target_|exclude_|layers_|modules_to_save|_config$|^megatron|^r$|^rank_pattern$|^bias$"
)
_REWRITES_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga")  # of `init_lora_weights`
_LAYER_SETTINGS = "merged_adapters", "_disable_adapters", "scaling", "r", "lora_alpha", "use_rslora"

_passed = WeakKeyDictionary[Any, str]()  # those settings of a model, when its layers last passed


def check(target: Any, listing: Listing) -> None:
    """Raises `CheckpointError`, naming the setting, if it would not."""
    if not modules.is_module(target):
        return
    model, files = modules.innermost(target), listing.contents
    if adapters.saves_as_adapter(model) or hasattr(model, "peft_config"):
        _check_adapter(model, listing)
    if hasattr(getattr(model, "config", None), "to_dict") and "config.json" in files:
        given = configs.parse(files["config.json"])
        if found := configs.difference(given, model.config.to_dict(), configs.ARITHMETIC):
            raise CheckpointError(
                f"{found} in the model's; build it from the version's config, or if that is "
                "meant, apply the update to its `state_dict()`"
            )


def _check_adapter(model: Any, listing: Listing) -> None:
    fields: list[Any] = [*map(vars, modules.walk(model))]
    state = repr([[*map(dict.get, fields, repeat(key))] for key in _LAYER_SETTINGS])
    state += repr(adapters.active_names(model))
    layers = [] if _passed.get(model) == state else [*model.named_modules()]
    for name, layer in layers:
        if vars(layer).get("merged_adapters"):
            raise CheckpointError(
                f"an adapter is merged into {name!r}, so a new one would have no effect, and "
                "unmerging rounds the base weights; serve it unmerged, or publish with "
                "merge_adapter=True and serve a plain model"
            )
    given = configs.parse(listing.contents.get("adapter_config.json"))
    if not (given and adapters.saves_as_adapter(model)):
        return
    active, config = adapters.active_config(model)
    named = listing.contents.get(adapters.NAME_FILE, b"").decode(errors="replace").strip()
    named = named or adapters.UNNAMED
    if named != active and (named in model.peft_config or adapters.UNNAMED not in (named, active)):
        raise CheckpointError(
            f"this version is the adapter {named!r}, and the model's active one is {active!r}; "
            f"activate {named!r} with `set_adapter`"
        )
    for name, layer in layers:
        if _is_turned_down(layer, active):
            raise CheckpointError(
                f"the adapter is disabled or rescaled in {name!r}; undo that first, or if it is "
                "meant, apply the update to the adapter's tensors"
            )
    _passed[model], live = state, config.to_dict()
    for key in sorted(given.keys() & live.keys()):
        starts_apart = key == "init_lora_weights" and _REWRITES_BASE.search(
            f"{given[key]} {live[key]}"
        )
        is_same = (given[key] or None) == (configs.as_json(live[key]) or None)
        if not is_same and (starts_apart or not _IMMATERIAL.search(key)):
            raise CheckpointError(
                f"{key!r} is {given[key]!r} in the version's adapter, but {live[key]!r} in the "
                "model's; build it from the version's adapter_config.json"
            )


def _is_turned_down(layer: Any, adapter: str) -> bool:
    fields = vars(layer)
    if type(layer).__module__ == "peft.tuners.lora.layer" and adapter in fields.get("scaling", ()):
        rank = layer.r[adapter] ** (0.5 if layer.use_rslora.get(adapter) else 1)
        if not math.isclose(layer.scaling[adapter], layer.lora_alpha[adapter] / rank):
            return True
    return bool(fields.get("_disable_adapters"))
