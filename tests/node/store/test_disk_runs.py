"""A folder is written in runs of blocks, and every block is still hashed on its way."""

import ctypes
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.codec.files import extents
from pulsecast.codec.files.checkpoint import Checkpoint, CheckpointWriter
from pulsecast.codec.kernels import runs
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.patch import frames
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.tensors.read.cast_checkpoint import CastCheckpoint, CastPlan
from pulsecast.node.tensors.read.casting import Cast
from tests.fleet import LOOPBACK, exported, sent, with_options
from tests.models import BF16, Trainee, bits, copy_of, files_of, save

ON_DISK = {"store": "disk"}
each_method = with_options(*(({"codec": codec}, ON_DISK) for codec in ("fast", "small")))


@pytest.fixture
def singly(monkeypatch):
    """The blocks that have been written to a folder one by one."""
    blocks, real = [], CheckpointWriter.write
    monkeypatch.setattr(CheckpointWriter, "write", lambda *a: blocks.append(a[1]) or real(*a))
    return blocks


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([1, 7, 3000, 140_000, 300_000]), min_size=3), st.randoms())
def test_a_run_is_its_blocks_end_to_end_however_the_files_are_cut(tmp_path_factory, sizes, random):
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("runs")
    kinds = np.uint8, np.int16, np.int32
    weights = {
        f"t{random.random()}.{number}": rng.integers(0, 99, size).astype(random.choice(kinds))
        for number, size in enumerate(sizes)
    }
    with Checkpoint(save(weights, root / "old", shards=random.randint(1, 3))) as old:
        count = len(old.layout.blocks)
        some = np.array(sorted(random.sample(range(count), random.randint(1, count))))
        expected = np.concatenate([old.read(old.layout.blocks[index]) for index in some])
        assert np.array_equal(old.read_run(some), expected)
        with CheckpointWriter(root / "new", old.listing) as new:
            for blocks in filter(len, (some, np.setdiff1d(np.arange(count), some))):
                new.write_run(blocks, old.read_run(blocks))
        names = (span.name for index in some for span in old.layout.blocks[index].spans)
        shards = old.listing.weight_files
        assert extents.files_of(shards, some) == {shards.places[name].file for name in names}
    assert files_of(root / "new") == files_of(root / "old")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([1, 7, 3000, 140_000]), min_size=3), st.randoms())
def test_a_run_that_is_cast_is_what_numpy_makes_of_each_tensor(tmp_path_factory, sizes, random):
    rng, kinds = np.random.default_rng(0), (np.float32, np.float16, np.float64, BF16, np.int32)
    weights = {"large": rng.normal(size=2_200_000).astype(np.float32)}
    for size in sizes:
        weights[f"t{random.random()}"] = (9 * rng.normal(size=size)).astype(random.choice(kinds))
    cast = ArrayWeights(
        {n: a if a.dtype.kind == "i" else a.astype(BF16) for n, a in weights.items()}
    )
    with Checkpoint(save(weights, tmp_path_factory.mktemp("cast"), shards=2)) as source:
        found = CastCheckpoint(source, CastPlan(source.listing, Cast("bfloat16")))
        count = len(cast.layout.blocks)
        some = np.array(sorted(random.sample(range(count), random.randint(1, count))))
        expected = np.concatenate([cast.read(cast.layout.blocks[index]) for index in some])
        assert np.array_equal(found.read_run(some), expected)


@with_options(({"dtype": "float16"}, {}), (ON_DISK | {"dtype": "float16"}, {}))
def test_a_cast_that_overflows_within_a_run_names_its_tensor(pair, tmp_path):
    weights = Trainee().master
    sent(pair, save(weights, tmp_path / "0"))
    weights["layers.1.bias"][5] = 1e9
    with pytest.raises(CheckpointError, match=r"'layers\.1\.bias' has values too large"):
        pair[0].publish(save(weights, tmp_path / "1")).result()
    with pytest.raises(CheckpointError):  # it is told at the next call too
        pair[0].close()


def test_a_write_that_the_system_takes_only_some_of_is_finished(tmp_path, monkeypatch):
    real = os.pwrite
    with Checkpoint(save(Trainee().weights(), tmp_path / "old")) as old:
        monkeypatch.setattr(os, "pwrite", lambda file, data, at: real(file, data[:999], at))
        with CheckpointWriter(tmp_path / "new", old.listing) as new:
            new.write_run(blocks := np.arange(len(old.layout.blocks)), old.read_run(blocks))
    assert files_of(tmp_path / "new") == files_of(tmp_path / "old")


@each_method
def test_a_step_writes_no_block_by_itself_and_readers_still_get_its_changes(
    pair, singly, monkeypatch
):
    trainee = Trainee(layers=12)
    update = sent(pair, trainee.weights())
    update.apply_to(model := update.weights())
    singly.clear()
    for _ in range(3):
        weights = trainee.step() | {"embed.weight": model["embed.weight"].copy()}
        update = sent(pair, weights)
        assert hash_checkpoint(update.folder) == version_hash(weights)
    monkeypatch.delattr(LocalVersion, "read")
    update.apply_to(model)
    assert (bits(model), singly) == (bits(weights), [])


def test_of_a_chain_only_a_block_with_a_dense_step_goes_by_itself(tmp_path, singly):
    trainee = Trainee(layers=12)
    with BlockingPublisher(tmp_path / "publisher", listen=LOOPBACK, store="memory") as publisher:
        given = publisher.invite, tmp_path / "worker"
        publisher.publish(trainee.weights())
        with BlockingSubscriber(*given, listen=LOOPBACK, **ON_DISK) as worker:
            worker.wait(timeout=30)
        for step in range(1, 5):
            trainee.master["layers.3.weight"] *= -1.7 if step == 2 else 1
            publisher.publish(weights := trainee.step()).result()
        singly.clear()
        with BlockingSubscriber(*given, listen=LOOPBACK, pin=4, **ON_DISK) as worker:
            assert hash_checkpoint(worker.wait(4, timeout=30).folder) == version_hash(weights)
            assert worker.status().snapshots_applied == 0
    assert [block.spans[0].name for block in singly] == ["layers.3.weight"]


@with_options((ON_DISK, {}))
def test_an_export_from_memory_goes_in_runs(pair, singly, tmp_path):
    trainee = Trainee(layers=12)
    sent(pair, trainee.weights())
    singly.clear()
    sent(pair, weights := trainee.step())
    assert hash_checkpoint(exported(tmp_path / "publisher", 1)) == version_hash(weights)
    assert singly == []


@with_options(*((ON_DISK | {"codec": codec}, {}) for codec in ("fast", "small")))
@pytest.mark.parametrize("fault", [None, "rot", "truncation"])
def test_a_publisher_of_folders_codes_them_in_runs(pair, tmp_path, monkeypatch, fault):
    trainee, singles, real = Trainee(layers=12), [], frames.encode_for_nodes
    counts = {"counts": np.arange(300_001, dtype=np.uint8), "steps": np.arange(99, dtype=np.int32)}
    sent(pair, save(trainee.weights() | counts, tmp_path / "0", shards=3))
    file = max(exported(tmp_path / "publisher", 0).glob("*.safetensors"))
    if fault == "rot":
        np.memmap(file, np.uint8, "r+")[-9::100_000] ^= 1
    elif fault:
        os.truncate(file, 1000)
    trainee.master["layers.3.weight"] *= -1.7
    counts["counts"][7], counts["steps"][3] = 0, 0
    weights = trainee.step() | counts
    monkeypatch.setattr(
        frames, "encode_for_nodes", lambda *a, **k: singles.append(a[0]) or real(*a, **k)
    )
    update = sent(pair, save(weights, tmp_path / "1", shards=3))
    assert bits(update.weights()) == bits(weights)
    if not fault:
        assert {block.spans[0].name for block in singles} - {""} == {"layers.3.weight"}
        assert pair[1].status().patch_bytes < 400_000  # most of which is that one


@each_method
@pytest.mark.parametrize("where", ["changed", "unchanged", "an unchanged block"])
def test_a_flipped_bit_in_one_folder_is_not_copied_to_the_next(pair, where):
    trainee, name = Trainee(), "layers.1.weight"
    update = sent(pair, old := copy_of(trainee.weights()))
    new = trainee.step(1e-5) | ({name: old[name]} if where == "an unchanged block" else {})
    differs = (old[name].view("u2") != new[name].view("u2")).ravel()
    at = int(differs.argmax() if where == "changed" else differs.argmin())
    file, offset = update._local.listing.places[name]
    np.memmap(update.folder / file, np.uint8, "r+")[offset + 2 * at] ^= 1
    assert hash_checkpoint(sent(pair, new).folder) == version_hash(new)


@with_options(({"codec": "fast", "store": "memory"}, ON_DISK))
def test_a_decoder_that_errs_after_its_own_check_spoils_no_folder(pair, monkeypatch):
    trainee, real, errors = Trainee(), runs.apply, []
    sent(pair, trainee.weights())

    def errs(data, places, addresses, *rest):
        found = real(data, places, addresses, *rest)
        if len(found[0]) and len(data) > 1000 and not errors:  # which no warm-up has
            ctypes.c_uint8.from_address(int(addresses[found[0][0]])).value ^= 1
            errors.append(1)
        return found

    monkeypatch.setattr(runs, "apply", errs)
    assert hash_checkpoint(sent(pair, new := trainee.step(1e-5)).folder) == version_hash(new)
    assert errors
