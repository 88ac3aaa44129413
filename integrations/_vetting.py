"""Versions that a running server must not be given, because it would die or mix two models."""

import json
import re

from pulsecast.codec.files.listing import ADAPTER_FILE
from pulsecast.node.store.local import LocalVersion

_ADAPTER_PART = re.compile(r"\.(lora_[A-Za-z_]+|base_layer|modules_to_save)\.")
_NOT_LOADED = re.compile(r"rotary_emb\.(inv_freq|(cos|sin)_cached)$|^mtp\.")  # by either engine


def is_adapter(version: LocalVersion) -> bool:
    """Whether it is a folder that an engine's adapter route takes."""
    return {ADAPTER_FILE, "adapter_config.json"} <= version.listing.contents.keys()


def objection(version: LocalVersion, loaded: LocalVersion | None) -> str | None:
    """What is wrong and what to do, or None. `loaded` is what the server runs, if that is known."""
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
    if loaded is None or is_adapter(loaded) or loaded.layout.hash == version.layout.hash:
        return None
    before, after = _shapes(loaded), _shapes(version)
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name, "absent"), after.get(name, "absent")
        if old != new and not (name == "lm_head.weight" and _is_tied(version) and _is_tied(loaded)):
            return f"{name!r} was {old} and is now {new}; restart the engine on the new version"
    return None


def _shapes(version: LocalVersion) -> dict[str, object]:
    tensors = version.layout.tensors.values()
    return {
        t.name: list(t.shape)
        for t in tensors
        if "/" not in t.name and not _NOT_LOADED.search(t.name)
    }


def _is_tied(version: LocalVersion) -> bool:
    try:
        return json.loads(version.listing.contents["config.json"])["tie_word_embeddings"] is True
    except (KeyError, TypeError, ValueError, RecursionError):
        return False
