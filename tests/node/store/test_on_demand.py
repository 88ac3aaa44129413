"""A worker that keeps its weights in memory, and writes a folder only when one is needed."""

import numpy as np
import pytest

from pulsecast.codec import CheckpointError, hash_checkpoint
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.store.folders import version_folders
from tests.fleet import LOOPBACK, free_port, run, sent
from tests.models import Trainee, bits, files_of, save


def test_a_node_that_drives_an_engine_writes_a_folder_only_when_asked(fleet):
    url = f"http://127.0.0.1:{free_port()}"
    node = fleet.worker("node", fleet.publisher().invite, "--vllm", url)
    for step in (1, 2, 3):
        folder = fleet.train(step)
        node.until(lambda step=step: node.status.step == step)
    assert not any(node.state.glob("*/*/*.safetensors"))
    printed = run("wait", "--dir", node.state, "--step", 3, "--timeout", 30).stdout.strip()
    assert files_of(node.state / printed) == files_of(folder)
    fleet.train(4)
    node.until(lambda: node.status.step == 4)
    node.stop()
    folder = fleet.train(5)
    node.start().until(lambda: node.status.step == 5)
    assert (node.step, node.status.snapshots_applied) == (3, 0)
    assert run("export", "--dir", node.state, "-o", fleet.root / "out").returncode == 0
    assert files_of(fleet.root / "out") == files_of(folder)


def test_a_folder_that_has_rotted_is_written_again(tmp_path):
    options, trainee = {"listen": LOOPBACK, "store": "on-demand"}, Trainee()
    with (
        BlockingPublisher(tmp_path / "origin", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, tmp_path / "worker", **options) as worker,
    ):
        first = sent((publisher, worker), trainee.step())
        update = sent((publisher, worker), weights := trainee.step())
        assert update.folder is None
        assert hash_checkpoint(first.write_folder()) == first.hash
        assert update.write_folder() == update.write_folder()
        np.memmap(update.folder / "model.safetensors")[-1] ^= 1
        with pytest.raises(CheckpointError, match="damaged"):
            update.check_folder()
        assert hash_checkpoint(update.write_folder()) == update.hash
        assert bits(update.weights()) == bits(weights)


def test_a_publisher_that_is_given_folders_writes_only_their_patches(pair, tmp_path):
    trainee = Trainee()
    for step in range(4):
        weights = trainee.step()
        assert bits(sent(pair, save(weights, tmp_path / f"{step}")).weights()) == bits(weights)
    assert [folder.step for folder in version_folders(tmp_path / "publisher")] == [0]
