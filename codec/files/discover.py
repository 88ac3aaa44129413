"""Which files of a checkpoint folder belong to the model, and whether they are all there."""

import fnmatch
import json
import os
import re
from pathlib import Path

from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files.header import PICKLE_ADVICE
from pulsecast.codec.files.listing import INDEX_SUFFIX, MAX_FILES, WEIGHTS_SUFFIX

STEP_FOLDER = re.compile(
    r"(?:(?:global_?)?step|checkpoint|ckpt|iter(?:ation)?|epoch)?[-_=]?(\d+)", re.I
)
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.pickle", "*.distcp")
_TRAINER_STATE = (
    *("optimizer*", "scheduler.*", "rng_state*", "random_states*", "scaler.*"),
    *("trainer_state.json", "global_step*", "checkpoint-*", "events.out.*", "latest"),
)
_OTHER_WEIGHTS = ("*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite", "*.bin.index.json")
_SCRATCH = (".*", "*.tmp", "*.part", "*.incomplete", "__pycache__")
_LEFT_OUT = re.compile(
    "|".join(map(fnmatch.translate, _PICKLES + _TRAINER_STATE + _OTHER_WEIGHTS + _SCRATCH))
)
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


def candidate_files(folder: Path) -> list[str]:
    """Relative names of all files that may be the model's. Trainer state is never among them."""
    names = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _LEFT_OUT.match(name)]
        base = Path(root).relative_to(folder)
        names += [(base / name).as_posix() for name in files if not _LEFT_OUT.match(name)]
    return sorted(names)


def model_files(folder: Path) -> list[str]:
    """The candidates, less safetensors files that an index beside them does not name."""
    names = candidate_files(folder)
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    indexed = {shard for index in indexes for shard in _shards_named_by(folder, index)}
    indexed_folders = {Path(index).parent for index in indexes}
    names = [
        name
        for name in names
        if not name.endswith(WEIGHTS_SUFFIX)
        or name in indexed
        or Path(name).parent not in indexed_folders
    ]
    weights = [name for name in names if name.endswith(WEIGHTS_SUFFIX)]
    missing = indexed.difference(weights) | _absent_shards(weights)
    if missing:
        raise IncompleteCheckpointError(f"{folder} lacks the shard {min(missing)}")
    if not weights:
        raise _no_weights(folder)
    if all(STEP_FOLDER.fullmatch(Path(name).parts[0]) for name in weights):
        example = folder / Path(weights[-1]).parts[0]
        raise CheckpointError(f"{folder} holds a run's checkpoints; name one, such as {example}")
    return names


def _shards_named_by(folder: Path, index: str) -> set[str]:
    try:
        shards = json.loads((folder / index).read_bytes())["weight_map"].values()
        return {(Path(index).parent / shard).as_posix() for shard in set(shards)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise IncompleteCheckpointError(f"{folder / index} is truncated or malformed") from None


def _absent_shards(weights: list[str]) -> set[str]:
    """What names like `model-00001-of-00003.safetensors` promise and `weights` lacks."""
    absent = set()
    series = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_SHARD.fullmatch, weights) if m}
    for stem, width, tail, count in series:
        first = 0 if f"{stem}{0:0{width}d}{tail}" in weights else 1
        numbers = range(first, first + min(count, MAX_FILES))
        absent |= {f"{stem}{number:0{width}d}{tail}" for number in numbers}
    return absent.difference(weights)


def _no_weights(folder: Path) -> CheckpointError:
    for pattern in _PICKLES:
        for path in sorted(folder.glob(pattern)):
            if "model" in path.name or "consolidated" in path.name or pattern == "*.distcp":
                return CheckpointError(f"{path} is a pickle checkpoint. {PICKLE_ADVICE}")
    return IncompleteCheckpointError(f"{folder} has no .safetensors file")
