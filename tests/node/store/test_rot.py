"""A patch is checked only where it changes a block, yet no unchecked byte leaves a node."""

import numpy as np
import pytest

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.codec.model import table
from pulsecast.node import BlockingPublisher, BlockingSubscriber, attach
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, pass_time, sent, until, with_options
from tests.models import Trainee, bits, copy_of

UNSCRUBBED = {"tuning": Tuning(scrub_rate=0, scrub_s=float("inf"))}
NAME = "layers.0.weight"
each_method = with_options(*(({"codec": codec}, UNSCRUBBED) for codec in ("fast", "small")))


def rot(update, place):
    """The lowest bit, which leaves the weight in its exponent's class."""
    host = update._local.weights.host
    index, offset = host.layout.places[NAME]
    host.blocks[index][offset + 2 * place] ^= 1


def places(old, new):
    """One that the step changes, and one that it does not."""
    differs = (old[NAME].view("u2") != new[NAME].view("u2")).ravel()
    return {"changed": int(differs.argmax()), "unchanged": int(differs.argmin())}


@each_method
@pytest.mark.parametrize("where", ["changed", "unchanged"])
def test_a_flipped_bit_never_reaches_a_model_that_follows_the_changes(pair, where):
    trainee = Trainee()
    update = sent(pair, old := copy_of(trainee.weights()))
    update.apply_to(model := update.weights())
    listed = copy_of(model)
    rot(update, places(old, new := trainee.step(1e-5))[where])
    update = sent(pair, new)
    for name, indices, values in update.changes():
        listed[name].reshape(-1)[indices] = values
    update.apply_to(model)
    assert bits(model) == bits(listed) == bits(new)
    assert pair[1].status().snapshots_applied == 1 + (where == "changed")  # which repairs it


@with_options(({"codec": "fast"}, UNSCRUBBED))
@pytest.mark.parametrize("way", ["weights", "tensors", "changes", "apply_to", "verify", "save"])
def test_a_block_that_leaves_whole_is_checked_and_then_repaired(pair, way, tmp_path):
    trainee = Trainee()
    first = sent(pair, old := copy_of(trainee.weights()))
    rot(first, places(old, new := trainee.step(1e-5))["unchanged"])
    update = sent(pair, new)
    given = {"apply_to": [copy_of(old)], "verify": [new], "save": [tmp_path / "out"]}
    with pytest.raises(CheckpointError, match=r"stored block of .* is damaged"):
        list(getattr(update, way)(*given.get(way, ())))
    assert bits(pair[1].wait(timeout=30).weights()) == bits(new)


def test_neither_a_peer_nor_an_attached_process_is_given_a_flipped_bit(tmp_path):
    weights, options = Trainee().weights(), {"listen": LOOPBACK, **UNSCRUBBED}
    with (
        BlockingPublisher(tmp_path / "p", **options) as publisher,
        BlockingSubscriber(publisher.invite, tmp_path / "w", **options) as worker,
        attach(tmp_path / "w") as host,
    ):
        rot(sent((publisher, worker), weights), 5)
        with pytest.raises(CheckpointError, match="damaged"):
            host.wait(timeout=30).weights()
        assert bits(host.wait(timeout=30).weights()) == bits(weights)
        publisher.close()
        rot(worker.latest, 5)
        with BlockingSubscriber(worker.invite, tmp_path / "j", store="disk", **options) as joiner:
            until(lambda: worker.status().damaged)
            assert joiner.latest is None and joiner.status().peers  # it was sent nothing to ban for
            publisher.open()
            assert hash_checkpoint(joiner.wait(timeout=60).folder) == version_hash(weights)


def test_rot_that_nothing_reads_is_found_by_the_scrub(pair):
    rot(sent(pair, weights := Trainee().weights()), 5)
    until(lambda: pass_time(1, *pair) or pair[1].status().snapshots_applied == 2)
    assert bits(pair[1].wait(timeout=30).weights()) == bits(weights)


@each_method
def test_a_worker_hashes_and_reads_no_block_for_a_step(pair, monkeypatch):
    trainee, read, real = Trainee(), [], table.digest
    update = sent(pair, trainee.weights())
    update.apply_to(model := update.weights())
    listed = copy_of(model)
    for module in ("node.store.local", "codec.patch.frames"):
        monkeypatch.setattr(f"pulsecast.{module}.digest", lambda d: read.append(len(d)) or real(d))
    for _ in range(4):  # so the reader is several versions behind
        update = sent(pair, weights := trainee.step(1e-6))
    for name, indices, values in update.changes():
        assert len(np.unique(indices)) == len(indices)
        listed[name].reshape(-1)[indices] = values
    update.apply_to(dict(model))
    assert bits(model) == bits(listed) == bits(weights)
    assert max(read, default=0) <= 8  # which is the warm-up's
