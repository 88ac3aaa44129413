"""Versions that a running server must not be given, because it would die or mix two models."""

import re
from collections.abc import Mapping
from typing import Any

from pulsecast.codec.files.listing import ADAPTER_FILE, WEIGHTS_SUFFIX
from pulsecast.node import Update
from pulsecast.node.tensors import configs

_ADAPTER_PART = re.compile(r"\.(lora_[A-Za-z_]+|base_layer|modules_to_save)\.")
_NOT_LOADED = re.compile(r"rotary_emb\.(inv_freq|(cos|sin)_cached)$|^mtp\.")  # by either engine
_RESTART = "restart the engine on the new version"


def is_adapter(update: Update) -> bool:
    """Whether it is a folder that an engine's adapter route takes."""
    return {ADAPTER_FILE, "adapter_config.json"} <= update.files.keys()


def config_of(update: Update) -> dict[str, Any]:
    return configs.parse(update.files.get("config.json"))


def objection(update: Update, loaded: Update | None, started_with: Mapping[str, Any]) -> str | None:
    """What is wrong and what to do, or None.

    `loaded` is what the server runs, and `started_with` its config, as far as those are known.
    """
    files = [name for name in update.files if name.endswith(WEIGHTS_SUFFIX) and "/" not in name]
    if not files:
        return "its weights are all in subfolders; publish the folder that holds the model"
    is_alike = loaded is not None and loaded.specs is update.specs  # which spares a look at each
    part = None if is_alike else next(filter(_ADAPTER_PART.search, _shapes(update)), None)
    if part or ADAPTER_FILE in files:
        return (
            f"it has an adapter ({part or ADAPTER_FILE}), and the engine loads whole models; "
            "publish with merge_adapter=True"
        )
    for name in update.files:
        if update.folder and not (update.folder / name).exists():
            return f"{name} has been deleted from its folder, which the node will repair"
    if cause := _misfit(update, started_with):
        return f"{cause}; {_RESTART}"
    if loaded is None or is_alike or is_adapter(loaded):
        return None
    if (before := _shapes(loaded)) == (after := _shapes(update)):
        return None
    are_tied = all(configs.is_tied(config_of(each)) for each in (update, loaded))
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name, "absent"), after.get(name, "absent")
        if old != new and not (name == "lm_head.weight" and are_tied):
            return f"{name!r} was {old} and is now {new}; {_RESTART}"
    return None


def _misfit(update: Update, started_with: Mapping[str, Any]) -> str | None:
    """No engine reads the config again when it reloads, nor ties or unties its head."""
    config = config_of(update)
    if found := configs.difference(config, started_with, configs.ARITHMETIC_AND_SIZES):
        return f"{found} in the engine's"
    if configs.is_tied(started_with) and update.is_head_tied is False:
        return "it has an output head of its own, and the engine's is tied to the embeddings"
    is_untied = started_with.get(configs.TIED) is False
    if is_untied and configs.is_tied(config) and not update.has_own_head:
        return "its output head is tied to the embeddings, and the engine has one of its own"
    return None


def _shapes(update: Update) -> dict[str, object]:
    own = (spec for name, spec in update.specs.items() if "/" not in name)
    return {spec.name: list(spec.shape) for spec in own if not _NOT_LOADED.search(spec.name)}
