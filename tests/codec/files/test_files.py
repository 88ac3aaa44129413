"""Patches between checkpoint files and folders."""

import json

import pytest
import torch

from pulsecast.codec import (
    CheckpointError,
    IncompleteCheckpointError,
    PatchError,
    WrongBaseError,
    apply_to_checkpoint,
    diff,
    diff_checkpoints,
    hash_checkpoint,
    version_hash,
)
from pulsecast.codec.files.listing import Listing
from tests.models import Trainee, files_of, save


@pytest.fixture
def pair():
    trainee = Trainee()
    return trainee.weights(), trainee.step()


@pytest.mark.parametrize(("old_shards", "new_shards"), [(1, 1), (3, 3), (1, 2), (3, 1)])
def test_the_result_is_byte_identical_however_it_is_sharded(tmp_path, pair, old_shards, new_shards):
    old = save(pair[0], tmp_path / "old", old_shards)
    new = save(pair[1], tmp_path / "new", new_shards, {"changed": True})
    info = diff_checkpoints(old, new, tmp_path / "patch")
    assert info.patch_bytes < info.model_bytes / 100
    assert info.result == hash_checkpoint(new) == version_hash(pair[1])

    other_base = save(pair[0], tmp_path / "other", 2)
    for base, out in ((old, tmp_path / "a"), (other_base, tmp_path / "b")):
        assert apply_to_checkpoint(base, tmp_path / "patch", out) == info.result
        assert files_of(out) == files_of(new)


def test_single_files(tmp_path, pair):
    old, new = (
        save(w, tmp_path / n) / "model.safetensors" for w, n in zip(pair, "ab", strict=True)
    )
    diff_checkpoints(old, new, tmp_path / "patch")
    apply_to_checkpoint(old, tmp_path / "patch", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == new.read_bytes()


def test_a_patch_made_from_mappings_applies_to_files(tmp_path, pair):
    del pair[1]["norm.weight"]
    (tmp_path / "patch").write_bytes(diff(*pair))
    apply_to_checkpoint(save(pair[0], tmp_path / "old", 2), tmp_path / "patch", tmp_path / "out")
    assert hash_checkpoint(tmp_path / "out") == version_hash(pair[1])
    assert set(files_of(tmp_path / "out")) == {"config.json", "model.safetensors"}


def test_side_files_travel_and_trainer_state_does_not(tmp_path, pair):
    old, new = save(pair[0], tmp_path / "old"), save(pair[1], tmp_path / "new")
    save({"norm.weight": pair[1]["norm.weight"]}, new / "head")
    (new / "empty.txt").touch()
    expected = files_of(new)
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "trainer_state.json"):
        (new / name).write_bytes(b"private")
    diff_checkpoints(old, new, tmp_path / "patch")
    apply_to_checkpoint(old, tmp_path / "patch", tmp_path / "out")
    assert files_of(tmp_path / "out") == expected


def test_a_folder_of_links_like_the_hugging_face_cache(tmp_path, pair):
    blobs, snapshot = save(pair[0], tmp_path / "blobs", 2), tmp_path / "snapshot"
    snapshot.mkdir()
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(path)
    assert hash_checkpoint(snapshot) == version_hash(pair[0])


def test_a_failed_apply_leaves_nothing_behind(tmp_path, pair):
    old, new = save(pair[0], tmp_path / "old"), save(pair[1], tmp_path / "new")
    patch = tmp_path / "patch"
    diff_checkpoints(old, new, patch)
    before = files_of(tmp_path)
    with pytest.raises(WrongBaseError):
        apply_to_checkpoint(new, patch, tmp_path / "out")
    with pytest.raises(FileExistsError):
        apply_to_checkpoint(old, patch, old)
    with pytest.raises(FileExistsError):
        diff_checkpoints(old, new, old / "model.safetensors")
    with pytest.raises(PatchError, match="not a pulsecast patch"):
        apply_to_checkpoint(old, new / "config.json", tmp_path / "out")
    assert files_of(tmp_path) == before
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("keep", [0, 4, 100, -1])
def test_a_truncated_file_is_called_incomplete(tmp_path, pair, keep):
    path = save(pair[0], tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(IncompleteCheckpointError, match="truncated"):
        hash_checkpoint(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("shard", [1, 3])
def test_a_missing_shard_is_named(tmp_path, pair, indexed, shard):
    save(pair[0], tmp_path, 3)
    (tmp_path / f"model-0000{shard}-of-00003.safetensors").unlink()
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(IncompleteCheckpointError, match=f"0000{shard}-of"):
        hash_checkpoint(tmp_path)


def test_pickles_and_lfs_pointers_are_explained(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(CheckpointError, match=r"pickle.*save_pretrained"):
            hash_checkpoint(path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        hash_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]},
        {"dtype": "F99", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": "x"},
    ],
)
def test_a_malformed_header_is_refused(tmp_path, entry):
    text = json.dumps({"w": entry}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        hash_checkpoint(path)


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "a//b", "", "a\\b", "a\0", ".x"])
def test_file_names_cannot_leave_the_folder(name):
    with pytest.raises(CheckpointError, match="safe file name"):
        Listing({name: b""})
