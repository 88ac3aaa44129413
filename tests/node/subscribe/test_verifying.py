"""`apply_to(only=)` and `verify`."""

import pickle

import numpy as np
import pytest
import torch

from pulsecast.codec import CheckpointError
from pulsecast.codec.model.arrays import Tensor
from pulsecast.node import WrongWeightsError
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.tensors import checksums, twins
from tests.fleet import sent, until
from tests.integrations.tiny import model_of, nudge, same
from tests.models import Trainee, bits, copy_of

UP = "model.layers.1.mlp.up_proj.weight"
DAMAGE = {
    "the last bit of one weight": lambda w: w.view(torch.int16)[-1, -1].bitwise_xor_(1),
    "two signs": lambda w: w[0, :2].neg_(),
    "two weights swapped": lambda w: w[3, :2].copy_(w[3, :2].flip(0)),
    "rows moved": lambda w: w.copy_(w.roll(32, 0)),
    "transposed": lambda w: w.copy_(w.T.clone()),
    "zeroed": lambda w: w.zero_(),
}


@pytest.fixture(params=["host", "device"])
def place(request, device):
    """Where the model goes. The `device` fixture makes CPU tensors look out of reach."""
    if request.param == "host":
        if device != "cpu":
            pytest.skip("done with the other device")
        request.getfixturevalue("monkeypatch").undo()
    return device


def test_any_damage_is_named_and_the_next_update_heals_it(pair, place):
    trainer, worker = model_of("tied"), model_of("tied", 1).to(place)
    for kind, damage in DAMAGE.items():
        nudge(trainer)
        update = sent(pair, trainer)
        update.apply_to(worker)
        assert pair[1].status().verified_step is None
        update.verify(worker)
        assert pair[1].status().verified_step == update.step
        damage(worker.get_parameter(UP).data)
        with pytest.raises(WrongWeightsError, match=f"not step {update.step}.*{UP}") as caught:
            update.verify(worker)
        assert pickle.loads(pickle.dumps(caught.value)).tensors == [UP], kind
        assert pair[1].status().served_step is None
    update.apply_to(worker)
    update.verify(worker)
    until(lambda: [w.verified for w in pair[0].status().fleet] == [True])
    assert same(trainer, worker.cpu())


def test_only_a_check_of_all_that_is_served_counts_and_any_failure_takes_it_back(pair):
    update = sent(pair, Trainee().weights())
    mine = update.weights()
    update.mark_served()
    update.verify(mine, only="norm.*")
    assert pair[1].status().verified_step is None
    update.verify(mine)
    assert pair[1].status().verified_step == 0
    mine["norm.weight"][0] += 1
    with pytest.raises(WrongWeightsError):
        update.verify(mine)
    assert pair[1].status().verified_step is None


def test_on_a_device_only_the_changes_are_read_after_the_first_time(pair, device, monkeypatch):
    trainer, worker = model_of("moe"), model_of("moe", 1).to(device)
    read, real = [], LocalVersion.fetch
    monkeypatch.setattr(LocalVersion, "fetch", lambda *a, **k: read.append(a[0]) or real(*a, **k))
    for step in range(5):
        nudge(trainer, 1.0 if step == 3 else 0.005)
        update = sent(pair, trainer)
        if step:
            with pytest.raises(WrongWeightsError):
                update.verify(worker)
        update.apply_to(worker)
        update.verify(worker)
        assert (update._local in read) == (step in (0, 3))
        read.clear()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_the_host_and_a_device_agree_on_a_checksum(device, dtype):
    columns = twins.CHUNK_LANES // 4 + 1  # so that each row of it is cut, too
    tensor = (torch.randn(6, 2, columns) * 90).to(dtype).permute(1, 0, 2)[:, :5]
    lanes = Tensor("w", tensor).data.view(f"i{min(dtype.itemsize, 4)}")
    expected = checksums.of_lanes(lanes)
    assert expected != checksums.of_lanes(np.roll(lanes, 4096))
    assert checksums.of_tensors({"w": Tensor("w", tensor.to(device))}) == {"w": expected}


def test_a_head_that_has_come_untied_and_a_widened_tensor_are_checked_too(pair):
    worker = model_of("tied", 1)
    worker.lm_head.weight = torch.nn.Parameter(worker.lm_head.weight.clone())
    worker._keep_in_fp32_modules_strict = ["model.norm"]
    worker.model.norm.float()
    update = sent(pair, model_of("tied"))
    update.apply_to(worker)
    update.verify(worker)
    worker.lm_head.weight.data[5, 5] += 1
    worker.model.norm.weight.data[0] += 1e-6  # which rounding to bf16 would hide
    with pytest.raises(WrongWeightsError) as caught:
        update.verify(worker)
    assert caught.value.tensors == ["lm_head.weight", "model.norm.weight"]


@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_only_some_tensors_of_a_module(pair, place, kind, caplog):
    trainer, worker, before = model_of(kind), model_of(kind, 1).to(place), model_of(kind, 1)
    stage = model_of(kind, 1).to(place)
    stage.model.layers[0].to("meta")
    stage.model.embed_tokens = stage.lm_head = stage.model.norm = None
    for _ in range(3):
        nudge(trainer)
        update = sent(pair, trainer)
        for model in (worker, stage):
            update.apply_to(model, only=["model.layers.1.*"])
        update.verify(stage)
        update.verify(worker, only="model.layers.1.*")
    with pytest.raises(WrongWeightsError, match=r"embed_tokens"):
        update.verify(worker)
    assert same(worker.cpu().model.layers[1], trainer.model.layers[1])
    assert same(worker.model.layers[0], before.model.layers[0])
    assert "something else has written" not in caplog.text
    update.apply_to(worker)
    assert same(worker, trainer)


def test_only_some_tensors_of_a_mapping_and_mistakes_in_patterns(pair):
    weights = Trainee().weights()
    update, mine = sent(pair, weights), {"norm.weight": weights["norm.weight"] * 0}
    before = copy_of(mine)
    for only, told in [
        (["norm.*", "layer.3.*"], "'layer.3.*' matches no tensor"),
        ("norm", "whole names"),
        ([], "is empty"),
        (["norm.*", "layers.0.*"], "'layers.0.bias', which the model lacks"),
    ]:
        with pytest.raises(CheckpointError, match=told):
            update.apply_to(mine, only=only)
    assert bits(mine) == bits(before)
    update.apply_to(mine, only="norm.*")
    mine["norm.weight"].flags.writeable = False
    update.verify(mine)
    assert bits(mine) == bits({"norm.weight": weights["norm.weight"]})
    with pytest.raises(CheckpointError, match="which the model lacks"):
        update.verify(dict(mine))
