"""Which files of a checkpoint folder belong to the model, and whether they are all there."""

import contextlib
import errno
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pulsecast.codec.errors import CheckpointError, IncompleteCheckpointError
from pulsecast.codec.files.header import PICKLE_ADVICE
from pulsecast.codec.files.listing import (
    INDEX_SUFFIX,
    MAX_FILES,
    SINGLE_FILE,
    SINGLE_INDEX,
    WEIGHTS_SUFFIX,
)
from pulsecast.codec.files.reading import read_whole

# As named by transformers and TRL, verl, prime-rl, OpenRLHF (`global_step10_hf`), slime
# (`weight_v000001`) and NeMo (`epoch_0_step_10`).
STEP_FOLDER = re.compile(
    r"(?:(?:global_?|epoch_\d+_)?step|checkpoint|ckpt|iter(?:ation)?|epoch|weight_v)?"
    r"[-_=]?(\d+)(?:_hf)?",
    re.I,
)
MAX_INDEX_BYTES = 128_000_000  # over a million tensors
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.pickle", "*.distcp")
_TRAINER_STATE = (
    *("optimizer*", "scheduler.*", "rng_state*", "random_states*", "scaler.*"),
    *("trainer_state.json", "global_step*", "checkpoint-*", "events.out.*", "latest"),
)
_OTHER_WEIGHTS = ("*.onnx*", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite", "*.bin.index.json")
_SCRATCH = (".*", "*.tmp", "*.part", "*.incomplete", "__pycache__", "NCCL_READY")  # prime-rl's
_LEFT_OUT = re.compile(
    "|".join(map(fnmatch.translate, _PICKLES + _TRAINER_STATE + _OTHER_WEIGHTS + _SCRATCH))
)
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
_SLICES = re.compile(r"/shard-\d+-model-[^/]*\.safetensors$")
# Other copies of the model, which `from_pretrained` passes over for `model.safetensors`.
_OTHER_COPIES = re.compile(
    r"model(\.(bf16|fp\d+|(non_)?ema))?(-\d+-of-\d+)?\.safetensors(\.index(\.\w+)?\.json)?"
)


def candidate_files(folder: Path) -> list[str]:
    """Relative names of all files that may be the model's. Trainer state is never among them.

    It stops soon after `MAX_FILES`, which no checkpoint may pass.
    """
    return sorted(islice(filter(_may_belong, walk(folder)), MAX_FILES + 1))


def walk(folder: Path) -> Iterator[str]:
    """Relative names of the files outside trainer state's folders. Links are followed, once."""
    for root, folders, files in os.walk(folder, followlinks=True):
        here = Path(root)
        folders[:] = [n for n in folders if not _LEFT_OUT.match(n) and not _leads_back(here / n)]
        base = here.relative_to(folder)
        yield from ((base / name).as_posix() for name in files)


def model_files(folder: Path) -> list[str]:
    """The candidates, less the safetensors files that `from_pretrained` would take for stale."""
    names = candidate_files(folder)
    if len(names) > MAX_FILES:
        raise CheckpointError(f"{folder} has over {MAX_FILES:,} files; move the others out of it")
    names = _without_other_copies(folder, _without_ranks_slices(names))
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


def _may_belong(name: str) -> bool:
    """A model's own code may be called anything, `optimizer_utils.py` for one."""
    last = name.rpartition("/")[2]
    return not _LEFT_OUT.match(last) or (last.endswith(".py") and last[0] != ".")


def _leads_back(folder: Path) -> bool:
    if not folder.is_symlink():
        return False
    target = Path(os.path.realpath(folder))
    return any(above.resolve().is_relative_to(target) for above in folder.absolute().parents)


def _without_ranks_slices(names: list[str]) -> list[str]:
    """torch's `HuggingFaceStorageWriter` leaves those in a folder beside the files it makes."""
    wholes = {Path(name).parent for name in names if name.endswith(WEIGHTS_SUFFIX)}
    return [n for n in names if not (_SLICES.search(n) and Path(n).parent.parent in wholes)]


def _without_other_copies(folder: Path, names: list[str]) -> list[str]:
    """A whole `model.safetensors` wins over an index beside it, unless it is one of its shards."""
    if SINGLE_FILE not in names:
        return names
    stale: set[str] = set()
    if SINGLE_INDEX in names:
        with contextlib.suppress(CheckpointError):
            stale = _shards_named_by(folder, SINGLE_INDEX)
    if SINGLE_FILE in stale:
        return names
    stale.update(name for name in names if name != SINGLE_FILE and _OTHER_COPIES.fullmatch(name))
    return [name for name in names if name not in stale]


def _shards_named_by(folder: Path, index: str) -> set[str]:
    try:
        shards = json.loads(read_whole(folder / index, MAX_INDEX_BYTES))["weight_map"].values()
        return {(Path(index).parent / shard).as_posix() for shard in set(shards)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise IncompleteCheckpointError(f"{folder / index} is truncated or malformed") from None
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        raise CheckpointError(f"{folder / index}: {error.strerror}") from None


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
