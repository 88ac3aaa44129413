"""Checkpoints as trainers leave them: where the model lies, and whether it is all there.

The folder names are those of verl 0.9, NeMo Automodel, prime-rl, slime, OpenRLHF 0.11 and TRL.
"""

import json
import re
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath

from pulsecast.codec.caching import per_object
from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.discover import STEP_FOLDER, candidate_files, walk
from pulsecast.codec.files.listing import (
    ADAPTER_FILE,
    INDEX_SUFFIX,
    MAX_FILES,
    SINGLE_INDEX,
    WEIGHTS_SUFFIX,
    Listing,
)
from pulsecast.codec.model.layout import Layout

_OTHER_ROLES = re.compile(r"_?(critic|value|reward|ref|reference|teacher|optim)(_model)?")
_ONE_RANK = re.compile(
    r"^(shard-\d+-model-|(tmp|model)?[-_.]?([tmp]p[-_]?)?rank[-_]?\d|model\d+-mp\d)"
)
_NUMBERED = re.compile(r"(?:model|.*(?=-\d+-of-))-\d{5}(-of-0*(\d+))?\.safetensors")
_DCP_SLICES = "DCP_SHARDING_INFO"  # where torch's distributed checkpoints say what a file holds


def open_model(path: Path) -> Checkpoint:
    """The whole model that a trainer saved at `path`.

    Raises `IncompleteCheckpointError` while more may be to come, and `CheckpointError` for what
    is not a model: one rank's slices, a delta, or placeholders.
    """
    if path.is_file():
        _check_names(path.parent, [path.name])
    elif path.is_dir():
        path = model_folder(path)
        names = [name for name in candidate_files(path) if "/" not in name]
        if not any(name.endswith(INDEX_SUFFIX) for name in names):
            _check_names(path, [name for name in names if _ONE_RANK.search(name)])
    checkpoint = Checkpoint(path)
    listing = checkpoint.listing
    indexes = {
        n: json.loads(text) for n, text in listing.contents.items() if n.endswith(INDEX_SUFFIX)
    }
    for name, index in indexes.items():
        _check_index(path / name, index, listing, name[: name.rfind("/") + 1])
    if not indexes:
        _check_names(path, list(listing.headers), are_all=True)
    for name, found in listing.headers.items():
        if re.search(r"[\[,]\s*[1-9]", found.metadata.get(_DCP_SLICES, "")):
            raise _slices(path / name)
    for name, text in listing.contents.items():
        if name.endswith("config.json") and "/" not in name:
            _check_json(path / name, text)
    check_placeholders(checkpoint.layout)
    return checkpoint


def model_folder(folder: Path) -> Path:
    """`folder`, or the one inside it that holds the policy, such as verl's `actor/huggingface`."""
    names = candidate_files(folder)
    weights = [PurePosixPath(name) for name in names if name.endswith(WEIGHTS_SUFFIX)]
    has_parts = "model_index.json" in names or "modules.json" in names
    if has_parts or any(len(w.parts) == 1 or STEP_FOLDER.fullmatch(w.parts[0]) for w in weights):
        return folder
    weights = [w for w in weights if not any(map(_OTHER_ROLES.fullmatch, w.parts))]
    wholes = [w for w in weights if not _ONE_RANK.search(w.name)]
    models = [w for w in wholes if w.name != ADAPTER_FILE]
    places = {w.parent for w in models or wholes or weights}
    if not places:
        _raise_no_model(folder)
    top = min(places, key=lambda place: len(place.parts))
    return folder / top if all(place.is_relative_to(top) for place in places) else folder


@per_object
def check_placeholders(layout: Layout) -> None:
    """Refuse the empty tensors that ZeRO-3 and FSDP1 leave where they have taken a weight away."""
    for name, _, shape in layout.tensors.values():
        if (shape == (0,) and name.endswith("weight")) or name.endswith("_flat_param"):
            raise CheckpointError(
                f"tensor {name!r} is a placeholder or one rank's part, not a weight; gather the "
                "model first (under ZeRO-3, with stage3_gather_16bit_weights_on_model_save)"
            )


def lacks_index(listing: Listing) -> bool:
    """Whether these are counted shards, which `from_pretrained` would not find without one."""
    shards = [name for name in listing.headers if "/" not in name]
    is_counted = all(name.startswith("model-") and _NUMBERED.fullmatch(name) for name in shards)
    return bool(shards) and is_counted and SINGLE_INDEX not in listing.contents


def index_for(listing: Listing) -> bytes:
    places = {name: place.file for name, place in listing.places.items() if "/" not in place.file}
    size_bytes = sum(listing.layout.sizes[name] for name in places)
    return json.dumps({"metadata": {"total_size": size_bytes}, "weight_map": places}).encode()


def _check_names(folder: Path, names: list[str], are_all: bool = False) -> None:
    """For safetensors files that no index vouches for. `are_all` says that none is missing."""
    for name in names:
        last = name.rpartition("/")[2]
        if last.startswith("tmp") and _ONE_RANK.search(last):
            raise IncompleteCheckpointError(f"{folder / name} is one rank's temporary file")
        if _ONE_RANK.search(last) and last.endswith(WEIGHTS_SUFFIX):
            raise _slices(folder / name)
        numbered = _NUMBERED.fullmatch(last)
        if numbered and numbered[2] is None:
            raise IncompleteCheckpointError(
                f"{folder / name} is one of an unknown number of shards, and there is no "
                f"{SINGLE_INDEX} to list them"
            )
        if numbered and numbered[2] not in (None, "1") and not are_all:
            raise CheckpointError(f"{folder / name} is only one shard; give its folder")


def _check_index(path: Path, index: dict[str, object], listing: Listing, prefix: str) -> None:
    metadata, places = index.get("metadata"), index["weight_map"]
    if isinstance(metadata, dict) and "delta_encoding" in metadata:
        raise CheckpointError(f"{path} lists deltas, not weights; have the trainer write in full")
    assert isinstance(places, dict)
    lacking = filterfalse(listing.places.__contains__, map(prefix.__add__, places))
    for name in (name.removeprefix(prefix) for name in lacking):
        if name != "lm_head.weight":  # which may be tied
            cause = f"puts {name!r} in {places[name]}, which lacks it"
            raise IncompleteCheckpointError(f"{path} {cause}")


def _check_json(path: Path, text: bytes) -> None:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise IncompleteCheckpointError(f"{path} is truncated or malformed") from None


def _slices(path: Path) -> CheckpointError:
    return IncompleteCheckpointError(
        f"{path} holds one rank's slices; have the trainer save a consolidated checkpoint too "
        "(in NeMo, with save_consolidated)"
    )


def _raise_no_model(folder: Path) -> None:
    """If there is nothing but trainer state in subfolders, say how to get a model."""
    for name in islice(walk(folder), MAX_FILES):
        if "/" in name and name.endswith((".pt", ".distcp", WEIGHTS_SUFFIX)):
            raise IncompleteCheckpointError(
                f"{folder} has no .safetensors file of the policy; have the trainer save in "
                "Hugging Face's format too (in verl, add hf_model to save_contents)"
            )
    Checkpoint(folder)  # which says what is wrong
    raise IncompleteCheckpointError(f"{folder} is still being written")
