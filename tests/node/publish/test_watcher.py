"""Which folders of a trainer's output are taken for new checkpoints."""

import os
import shutil

import pytest

from pulsecast.codec.files import writing
from pulsecast.node.publish import watcher
from pulsecast.node.tuning import Tuning
from tests.fleet import until
from tests.models import Trainee, save


@pytest.fixture
def watching(tmp_path):
    trainee, folder = Trainee(rows=4), watcher.Watcher(tmp_path, Tuning(settle_s=0))
    return folder, lambda name: save(trainee.step(), tmp_path / name)


def test_an_old_folder_counts_again_only_if_its_weights_are_rewritten(watching):
    folder, train = watching
    first = train("step_1")
    assert until(folder.poll).step == 1
    train("checkpoint-2")
    assert until(folder.poll).step == 2
    (first / "eval_results.json").write_text("{}")
    train("ref_model_bf16")
    assert folder.poll() is None
    shutil.rmtree(first)
    train("step_1")
    assert until(folder.poll).step == 1


def test_a_failed_checkpoint_is_not_retried_after_a_later_one(watching):
    folder, train = watching
    train("step_1")
    folder.retry(until(folder.poll))
    train("step_2")
    assert until(folder.poll).step == 2
    assert all(seen.done for seen in folder._seen.values())


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_rewriting_spoils_a_read_but_deleting_does_not(watching, name):
    path = watching[1]("step_1")
    is_intact = writing.guard(path / name)
    with (path / "model.safetensors").open("ab") as file:
        file.write(b"more")
    assert not is_intact()
    is_intact = writing.guard(path / name)
    shutil.rmtree(path)
    assert is_intact()


def test_prime_rls_mark_ends_the_wait_unless_it_is_from_an_earlier_save(tmp_path):
    folder = watcher.Watcher(tmp_path, Tuning(settle_s=1000))
    path = save(Trainee(rows=4).step(), tmp_path / "step_1")
    (path / "config.json").unlink()
    (path / "STABLE").touch()
    os.utime(path / "STABLE", (1, 1))
    assert folder.poll() is None
    (path / "STABLE").touch()
    (path / "NCCL_READY").touch()  # as its orchestrator does, in any mode
    assert set(folder.poll().checkpoint.listing.contents) == {"model.safetensors", "STABLE"}
