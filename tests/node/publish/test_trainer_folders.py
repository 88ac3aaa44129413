"""Checkpoints as trainers write them: slowly, in any order, and in layouts of their own."""

import errno
import fcntl
import json
import os
import shutil
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from pulsecast.codec import (
    CheckpointError,
    IncompleteCheckpointError,
    hash_checkpoint,
    version_hash,
)
from pulsecast.codec.files import trainers
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.table import BlockTable
from pulsecast.node import BlockingPublisher
from pulsecast.node.publish import watcher
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, published, until
from tests.models import Trainee, save

WEIGHTS = Trainee(rows=8).weights()
OTHER = Trainee(rows=8, seed=1).weights()


def watcher_of(folder, **waits):
    return watcher.Watcher(folder, Tuning(settle_s=0, reopen_s=0, **waits))


@pytest.fixture
def watching(tmp_path):
    (tmp_path / "run").mkdir()
    return watcher_of(tmp_path / "run")


def hash_of(found):
    return BlockTable.of(found.checkpoint).version.hex()


@pytest.mark.parametrize(
    ("folder", "inside", "others"),
    [
        ("checkpoint-7", "", ["optimizer.pt", "global_step7/mp_rank_00_model_states.pt"]),
        (
            "global_step_7",
            "actor/huggingface",
            ["actor/model_world_size_2_rank_0.pt", "critic/huggingface/model.safetensors"],
        ),
        ("weight_v000007", "", []),
        ("global_step7_hf", "", []),
        ("step_7", "", ["STABLE"]),
        (
            "epoch_0_step_7",
            "model/consolidated",
            ["model/shard-00001-model-00001-of-00001.safetensors", "optim/__0_0.distcp"],
        ),
    ],
    ids=["TRL", "verl", "slime", "OpenRLHF", "prime-rl", "NeMo"],
)
def test_each_trainers_layout_gives_the_policy_at_the_top(
    watching, tmp_path, folder, inside, others
):
    root = tmp_path / "run" / folder
    save(WEIGHTS, root / inside, shards=2)
    for name in others:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(OTHER, root / name)
    found = until(watching.poll)
    assert (found.step, hash_of(found)) == (7, version_hash(WEIGHTS))
    assert "config.json" in found.checkpoint.listing.contents


@pytest.mark.parametrize("order", [sorted, lambda files: sorted(files, reverse=True)])
@pytest.mark.parametrize("counted", [True, False])
def test_nothing_is_taken_until_the_last_byte_in_whatever_order(watching, tmp_path, order, counted):
    whole, target = save(WEIGHTS, tmp_path / "whole", shards=3), tmp_path / "run/step_1"
    files = {path.name: path.read_bytes() for path in whole.iterdir()}
    if not counted:
        files = {n.replace("-of-00003", ""): d.replace(b"-of-00003", b"") for n, d in files.items()}
    target.mkdir()
    for name in order(files):
        for part in (b"", files[name][:20], files[name][:-1], files[name]):
            assert watching.poll() is None
            (target / name).write_bytes(part)
    assert hash_of(until(watching.poll)) == version_hash(WEIGHTS)


def test_a_file_that_is_given_its_size_first_is_waited_for(watching, tmp_path):
    weights = Trainee().weights()
    path = save(weights, tmp_path / "run/step_1") / "model.safetensors"
    data = path.read_bytes()
    with path.open("wb", buffering=0) as file:
        file.write(data[:4096])
        file.truncate(len(data))
    assert [watching.poll() for _ in range(3)] == [None] * 3
    with path.open("r+b", buffering=0) as file:
        file.write(data[:-8])
        assert [watching.poll() for _ in range(3)] == [None] * 3
        file.write(data[-8:])
    assert hash_of(until(watching.poll)) == version_hash(weights)


def test_a_checkpoint_that_is_saved_again_is_never_half_old(watching, tmp_path):
    target = save(WEIGHTS, tmp_path / "run/step_1", shards=2)
    until(watching.poll)
    for shard in sorted(save(OTHER, tmp_path / "new", shards=2).glob("*.safetensors")):
        assert [watching.poll() for _ in range(3)] == [None] * 3
        shard.replace(target / shard.name)
    assert hash_of(until(watching.poll)) == version_hash(OTHER)


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("shard-00001-model-00001-of-00001.safetensors", None),
        ("model-rank-0.safetensors", None),
        ("model.safetensors", {"DCP_SHARDING_INFO": '{"w": {"saved_offsets": [4, 0]}}'}),
    ],
)
def test_one_ranks_slices_are_not_a_model(tmp_path, name, metadata):
    save_file(WEIGHTS, tmp_path / name, metadata)
    with pytest.raises(IncompleteCheckpointError, match="one rank"):
        trainers.open_model(tmp_path)


def test_deltas_are_not_a_model(tmp_path):
    index = save(WEIGHTS, tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()) | {"metadata": {"delta_encoding": "xor"}})
    )
    with pytest.raises(CheckpointError, match="deltas"):
        trainers.open_model(tmp_path)


def test_a_whole_file_wins_over_stale_shards_as_in_from_pretrained(watching, tmp_path):
    save(WEIGHTS, save(OTHER, tmp_path / "run/step_1", shards=2))
    assert hash_of(until(watching.poll)) == version_hash(WEIGHTS)


def test_each_checkpoint_that_is_passed_over_gets_a_warning(watching, tmp_path, caplog):
    for when, name in enumerate(("final", "step_1", "step_2")):
        os.utime(save(WEIGHTS, tmp_path / "run" / name) / "model.safetensors", (when + 1, when + 1))
    assert until(watching.poll).step == 2
    until(lambda: watching.poll() or "passing over final" in caplog.text)
    assert "passing over step_1" in caplog.text


def test_a_restored_run_folder_does_not_take_the_fleet_back(fleet):
    publisher = fleet.publisher()
    for step in (1, 2):
        fleet.train(step)
        publisher.reaches(step)
    publisher.stop()
    backup = fleet.run_dir.rename(fleet.root / "backup")
    for later_s, name in enumerate(("step_0002", "step_0001")):
        shutil.copytree(backup / name, fleet.run_dir / name, copy_function=shutil.copyfile)
        os.utime(fleet.run_dir / name / "model.safetensors", (time.time() + later_s,) * 2)
    publisher.start().until(lambda: "passing over step_0001" in publisher.log)
    assert publisher.step == 2


ZERO_AT_FIRST = "q.lora_B.weight", "k.oft_R.weight", "b"


def with_zeros(folder, first_share, last_share):
    """As a writer leaves a file that it has given its size, and has filled only in part."""
    data = (path := folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    first, last = (start + int(share * (len(data) - start)) for share in (first_share, last_share))
    path.write_bytes(data[:first] + bytes(last - first) + data[last:])
    return lambda: path.write_bytes(data)


@pytest.mark.parametrize(
    ("zeros", "last"), [((0, 1), None), ((0.7, 1), OTHER), ((0.3, 0.6), OTHER)]
)
def test_a_file_that_is_still_zeros_is_never_taken(tmp_path, zeros, last):
    fill = with_zeros(save(WEIGHTS, tmp_path / "run/step_1"), *zeros)
    watching = watcher_of(tmp_path / "run", doubt_s=0)
    last = last and ArrayWeights(last)
    assert [watching.poll(last=last) for _ in range(3)] == [None] * 3
    fill()
    assert hash_of(until(lambda: watching.poll(last=last))) == version_hash(WEIGHTS)


def test_zeros_with_nothing_to_compare_are_doubted_for_a_while(watching, tmp_path):
    with_zeros(save(WEIGHTS, tmp_path / "run/step_1"), 0.7, 1)
    assert [watching.poll() for _ in range(3)] == [None] * 3
    assert until(watcher_of(tmp_path / "run", doubt_s=0.2).poll).step == 1


def test_zeros_that_are_meant_are_taken(watching, tmp_path):
    zeroed = WEIGHTS | {name: np.zeros((8, 320), np.float16) for name in ZERO_AT_FIRST}
    save(zeroed, tmp_path / "run/step_1")
    last = ArrayWeights(zeroed | {"q.lora_B.weight": WEIGHTS["layers.0.weight"]})
    assert until(lambda: watching.poll(last=last), 5).step == 1
    folder = save(
        zeroed | {"embed.weight": np.zeros_like(WEIGHTS["embed.weight"])}, tmp_path / "run/step_2"
    )
    assert [watching.poll(last=last) for _ in range(3)] == [None] * 3
    (folder / "STABLE").touch()
    assert until(lambda: watching.poll(last=last), 5).step == 2


def test_publish_refuses_a_blank_file(tmp_path):
    with_zeros(folder := save(WEIGHTS, tmp_path / "step_1"), 0, 1)
    with pytest.raises(IncompleteCheckpointError, match="only zeros"):
        published(tmp_path / "state", folder)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_publish_refuses_a_file_whose_end_is_zeros_unless_it_is_marked(tmp_path, is_adapter):
    names = [f"{layer}.{'lora_B.' * is_adapter}weight" for layer in "ab"]
    weights = dict.fromkeys(names, WEIGHTS["layers.0.weight"])
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK) as publisher:
        publisher.publish(save(weights, tmp_path / "step_1")).result()
        with_zeros(folder := save(weights, tmp_path / "step_2"), 0.5, 1)
        for _ in ("with no mark", "with one from an earlier save"):
            with pytest.raises(IncompleteCheckpointError, match="zeros in place of weights"):
                publisher.publish(folder)
            (folder / "STABLE").touch()
            os.utime(folder / "STABLE", (0, 0))
        (folder / "STABLE").touch()
        assert publisher.publish(folder).hash == hash_checkpoint(folder)


def test_where_no_lease_is_granted_only_a_real_writer_is_waited_for(
    watching, tmp_path, monkeypatch
):
    def without_delegations(file, command, argument, real=fcntl.fcntl):
        if (command, argument) == (fcntl.F_SETLEASE, fcntl.F_RDLCK):
            raise OSError(errno.EAGAIN, "as on NFSv4")
        return real(file, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", without_delegations)
    with (save(WEIGHTS, tmp_path / "run/step_1") / "model.safetensors").open("r+b"):
        assert [watching.poll() for _ in range(3)] == [None] * 3
    assert hash_of(until(watching.poll, 5)) == version_hash(WEIGHTS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_torchs_own_writer(watching, tmp_path, is_distributed):
    import torch
    from torch.distributed import checkpoint

    weights, folder = {"w": torch.randn(8, 8), "b": torch.randn(8)}, tmp_path / "run/step_1"
    options = dict.fromkeys(("save_distributed", "enable_consolidation"), is_distributed)
    checkpoint.save(
        weights, storage_writer=checkpoint.HuggingFaceStorageWriter(str(folder), **options)
    )
    (folder / "config.json").write_text("{}")
    assert (folder / "sharded").exists() == is_distributed
    assert hash_of(until(watching.poll, 5)) == version_hash(weights)
