"""Versions that a running server must not be given, because it would die or mix two models."""

import re
from collections.abc import Mapping
from typing import Any

from pulsecast.codec.files.listing import ADAPTER_FILE
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.tensors import configs, ties

_ADAPTER_PART = re.compile(r"\.(lora_[A-Za-z_]+|base_layer|modules_to_save)\.")
_NOT_LOADED = re.compile(r"rotary_emb\.(inv_freq|(cos|sin)_cached)$|^mtp\.")  # by either engine
_RESTART = "restart the engine on the new version"


def is_adapter(version: LocalVersion) -> bool:
    """Whether it is a folder that an engine's adapter route takes."""
    return {ADAPTER_FILE, "adapter_config.json"} <= version.listing.contents.keys()


def config_of(version: LocalVersion) -> dict[str, Any]:
    return configs.parse(version.listing.contents.get("config.json"))


def objection(
    version: LocalVersion, loaded: LocalVersion | None, started_with: Mapping[str, Any]
) -> str | None:
    """What is wrong and what to do, or None.

    `loaded` is what the server runs, and `started_with` its config, as far as those are known.
    """
    files = [name for name in version.listing.headers if "/" not in name]
    if not files:
        return "its weights are all in subfolders; publish the folder that holds the model"
    part = next(filter(_ADAPTER_PART.search, _shapes(version)), None)
    if part or ADAPTER_FILE in files:
        return (
            f"it has an adapter ({part or ADAPTER_FILE}), and the engine loads whole models; "
            "publish with merge_adapter=True"
        )
    for name in version.listing.contents if version.folder else ():
        if version.folder and not (version.folder / name).exists():
            return f"{name} has been deleted from its folder, which the node will repair"
    if cause := _misfit(version, started_with):
        return f"{cause}; {_RESTART}"
    if loaded is None or is_adapter(loaded) or loaded.layout.hash == version.layout.hash:
        return None
    before, after = _shapes(loaded), _shapes(version)
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name, "absent"), after.get(name, "absent")
        if old != new and not (name == "lm_head.weight" and _is_tied(version) and _is_tied(loaded)):
            return f"{name!r} was {old} and is now {new}; {_RESTART}"
    return None


def _misfit(version: LocalVersion, started_with: Mapping[str, Any]) -> str | None:
    """No engine reads the config again when it reloads, nor ties or unties its head."""
    config = config_of(version)
    if found := configs.difference(config, started_with, configs.ARITHMETIC_AND_SIZES):
        return f"{found} in the engine's"
    pair = ties.head_and_embeddings(version.layout)
    if configs.is_tied(started_with) and pair and not ties.are_equal(version, version.table, *pair):
        return "it has an output head of its own, and the engine's is tied to the embeddings"
    if started_with.get("tie_word_embeddings") is False and configs.is_tied(config) and not pair:
        return "its output head is tied to the embeddings, and the engine has one of its own"
    return None


def _shapes(version: LocalVersion) -> dict[str, object]:
    tensors = version.layout.tensors.values()
    return {
        t.name: list(t.shape)
        for t in tensors
        if "/" not in t.name and not _NOT_LOADED.search(t.name)
    }


def _is_tied(version: LocalVersion) -> bool:
    return configs.is_tied(config_of(version))
