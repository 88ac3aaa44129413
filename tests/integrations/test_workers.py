"""Updates reach live models, and the publisher knows who serves what."""

import numpy as np
import pytest
import torch

from pulsecast.codec import CheckpointError, apply, diff
from pulsecast.node import BlockingPublisher, BlockingSubscriber, StragglersError
from pulsecast.node.tensors.write.parts import Slot
from tests.fleet import LOOPBACK, sent, until
from tests.integrations.tiny import model_of, nudge, same
from tests.models import Trainee, bits, save


@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_skipped_updates_fresh_models_and_outside_writes_all_come_out_right(
    pair, kind, monkeypatch
):
    trainer, worker = model_of(kind), model_of(kind, seed=1)
    first = sent(pair, trainer)
    first.apply_to(worker)
    assert same(worker, trainer)
    for _ in range(3):
        nudge(trainer)
        update = sent(pair, trainer)
    with monkeypatch.context() as patch:
        patch.setattr(Slot, "fill", None)  # so it can only be sparse
        update.apply_to(worker)
    assert same(worker, trainer)

    first.apply_to(worker)
    assert same(worker, model_of(kind))
    update.apply_to(worker)
    worker.load_state_dict(model_of(kind, seed=2).state_dict())
    for model in (worker, torch.compile(fresh := model_of(kind, seed=3))):
        update.apply_to(model)
    assert same(worker, trainer)
    assert same(fresh, trainer)


def test_a_mismatch_is_an_error_before_anything_is_written(pair):
    update = sent(pair, model_of("tied"))
    extra, narrow = model_of("tied", seed=1), model_of("tied", seed=1)
    extra.head = torch.nn.Linear(2, 2)
    narrow.model.norm.float()
    for model, cause in (
        (extra, "head.weight"),
        (narrow, "F32"),
        (model_of("moe"), "lacks|in the model"),
    ):
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with pytest.raises(CheckpointError, match=cause):
            update.apply_to(model)
        assert all(torch.equal(t, before[n]) for n, t in model.state_dict().items())

    untied = {name: torch.rand_like(t) for name, t in model_of("tied").state_dict().items()}
    with pytest.raises(CheckpointError, match="ties"):
        sent(pair, untied).apply_to(model_of("tied"))


def test_changes_bring_another_engine_along(pair):
    trainee = Trainee()
    extra = {"counter": np.arange(5000), "scalar": np.float32(1)}
    engine = {name: np.zeros_like(array) for name, array in (trainee.weights() | extra).items()}
    counts = []
    for step in range(3):
        extra["counter"][step] += 1 << 40
        pair[0].publish(trainee.step() | extra).result()
        update, count = sent(pair, weights := trainee.step() | extra), 0
        for name, indices, values in update.changes():
            engine[name].reshape(-1)[indices] = values
            count += len(indices)
        assert bits(engine) == bits(weights)
        update.mark_served()
        counts.append(count)
    assert counts[2] < counts[0] / 10


def test_wait_for_counts_live_serving_workers_and_names_stragglers(tmp_path):
    weights = Trainee().weights()
    with (
        BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK, name="quick") as quick,
        BlockingSubscriber(quick.invite, listen=LOOPBACK, name="slow") as slow,
        BlockingSubscriber(quick.invite, listen=LOOPBACK, name="relay"),
    ):
        version = publisher.publish(weights, 0)
        for worker in (quick, slow):
            worker.wait(0, timeout=30).mark_served()
        assert publisher.wait_for(version, workers=2, timeout=30) == ["quick", "slow"]

        version = publisher.publish(weights, 1)
        quick.wait(1, timeout=30).mark_served()
        assert slow.wait(1, timeout=30, max_lag=0).step == 1  # downloaded, but not served
        assert publisher.wait_for(version, share=0.5, timeout=30) == ["quick"]
        with pytest.raises(StragglersError, match=r"slow \(at step 0\)"):
            publisher.wait_for(version, timeout=0.3)
        until(lambda: [w.name for w in publisher.status().fleet] == ["slow", "quick", "relay"])
        slow.close()
        assert publisher.wait_for(version, timeout=5) == ["quick"]


def test_a_seed_spares_the_snapshot(tmp_path):
    weights = Trainee().weights()
    seed = save(weights, tmp_path / "base", shards=2)
    weights["norm.weight"] = -weights["norm.weight"]
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK, seed=seed) as subscriber,
    ):
        assert bits(sent((publisher, subscriber), weights).weights()) == bits(weights)
        assert subscriber.status().bytes_received < 20_000


@pytest.mark.parametrize("how", ["apply_to", "the codec"])
def test_our_own_writes_through_a_state_dict_are_noticed(pair, how):
    trainer, worker = (torch.nn.Linear(400, 400).bfloat16() for _ in range(2))
    first, before = sent(pair, trainer), {n: t.clone() for n, t in trainer.state_dict().items()}
    trainer.weight.data[0] += 1
    second = sent(pair, trainer)
    second.apply_to(worker)
    if how == "apply_to":
        first.apply_to(worker.state_dict())
    else:
        apply(worker.state_dict(), diff(trainer.state_dict(), before))
    second.apply_to(worker)
    assert torch.equal(worker.weight, trainer.weight)
