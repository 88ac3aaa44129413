"""A worker ends up with the version that it asked for, in every weight of its model."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from safetensors.torch import save_file

from pulsecast.codec import CheckpointError, version_hash
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.tensors.write import binding
from pulsecast.node.tensors.write.parts import Slot
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, run, sent, until, with_options
from tests.integrations.tiny import model_of, nudge, same


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def one_frozen_tensor(model):
    model.model.norm.weight.data.mul_(2)


@pytest.mark.parametrize("write", [fused_step, nudge, one_frozen_tensor])
def test_a_write_that_torch_does_not_count_leads_to_a_full_load(pair, write, caplog):
    trainer, worker = model_of("tied"), model_of("tied", seed=1)
    for step in range(3):
        nudge(trainer.model.layers)
        if step == 2:
            assert not caplog.text
            write(worker)
        sent(pair, trainer).apply_to(worker)
        assert same(worker, trainer)
    assert "something else has written" in caplog.text


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_one_stray_weight_at_a_changed_position_is_noticed(pair, is_contiguous):
    trainer, worker = (torch.nn.Linear(400, 400).bfloat16() for _ in range(2))
    if not is_contiguous:
        worker.weight.data = worker.weight.data.T
    sent(pair, trainer).apply_to(worker)
    worker.weight.data[7, 333:335] += 1
    trainer.weight.data[7, 333] += 2
    sent(pair, trainer).apply_to(worker)
    assert same(worker, trainer)


def test_a_model_that_was_left_half_written_is_not_counted_as_serving(pair, monkeypatch):
    worker = model_of("tied")
    sent(pair, model_of("tied", seed=1)).apply_to(worker)
    update = sent(pair, trainer := model_of("tied", seed=2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Slot, "fill", lambda *_: 1 / 0)
        update.apply_to(worker)
    assert pair[1].status().served_step is None
    update.apply_to(worker)
    assert same(worker, trainer)


def test_what_from_pretrained_passes_over_or_renames_is_taken(pair, tmp_path):
    trainer, worker = model_of("tied"), model_of("tied", seed=1)
    worker._keys_to_ignore_on_load_unexpected = [r"^mtp\."]
    (tmp_path / "saved/ref").mkdir(parents=True)
    for _ in range(2):
        nudge(trainer)
        extra = {
            "mtp.fc.weight": torch.rand(8).bfloat16(),
            "layers.0.rotary_emb.inv_freq": torch.rand(4),
        }
        save_file(trainer.model.state_dict() | extra, tmp_path / "saved/model.safetensors")
        for name in ("ref/adapter_model", "value_head"):
            save_file(
                {"v.weight": torch.rand(4).bfloat16()}, tmp_path / f"saved/{name}.safetensors"
            )
        sent(pair, tmp_path / "saved").apply_to(worker)
        assert same(worker, trainer)


def test_a_tensor_that_the_model_keeps_in_fp32_is_widened(pair):
    trainer, worker = model_of("tied"), model_of("tied", seed=1)
    worker._keep_in_fp32_modules_strict = ["model.norm"]
    worker.model.norm.float()
    for _ in range(2):
        nudge(trainer, share=0.02)
        sent(pair, trainer).apply_to(worker)
        assert same(worker, trainer)
    assert worker.model.norm.weight.dtype == torch.float32


def test_an_adapter_goes_into_a_peft_model(pair):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    trainer, worker = (peft.get_peft_model(model_of("tied"), config) for _ in range(2))
    for source in (trainer, trainer.state_dict()):
        nudge(trainer.base_model.model.model.layers[0].self_attn.q_proj.lora_A, share=0.5)
        sent(pair, source, new_layout=True).apply_to(worker)
        assert same(worker, trainer)


def test_a_state_dict_of_copies_is_refused(pair):
    worker = torch.nn.Linear(4, 4)
    worker.register_state_dict_post_hook(
        lambda _, state, *__: state.update(bias=worker.bias.clone())
    )
    with pytest.raises(CheckpointError, match="only a copy of 'bias'"):
        sent(pair, torch.nn.Linear(4, 4)).apply_to(worker)


def test_waiting_for_a_step_skips_a_version_that_is_known_to_be_abandoned(tmp_path):
    slow = {"listen": LOOPBACK, "download_limit": 300_000, "store": "disk"}
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, tmp_path / "w", **slow) as worker,
    ):
        sent((publisher, worker), {"w": torch.zeros(512, 512)}, step=3)
        resumed = publisher.publish({"w": torch.randn(512, 512)}, step=2)
        until(lambda: worker.status().abandoned)
        assert "step_2-" in run("wait", "--dir", tmp_path / "w", "--step", 2).stdout
        assert worker.wait(step=2, timeout=60).hash == resumed.hash


@with_options(({}, {"tuning": Tuning(missed_s=0.05)}))
def test_waiting_for_a_hash_gives_that_version_or_says_that_it_has_passed(pair):
    first, resumed = sent(pair, {"w": torch.ones(8)}, step=3), {"w": torch.zeros(8)}
    with pytest.raises(TimeoutError, match="no version"):
        pair[1].wait(hash=version_hash(resumed), timeout=0.1)
    pair[0].publish(resumed, step=2)
    assert pair[1].wait(hash=version_hash(resumed)[:12].upper(), timeout=30).step == 2
    for wanted, cause in ((first.hash, "replaced"), ("step 2", "not a version hash")):
        with pytest.raises(NodeError, match=cause):
            pair[1].wait(hash=wanted, timeout=30)


def test_a_submodule_that_is_replaced_is_neither_verified_nor_passed_over(pair):
    trainer, worker = model_of("tied"), model_of("tied", seed=1)
    update = sent(pair, trainer)
    update.apply_to(worker)
    kept, worker.model.layers[0] = worker.model.layers[0], model_of("tied", 2).model.layers[0]
    with pytest.raises(CheckpointError, match=r"differs in 'model\.layers\.0"):
        update.verify(worker)
    update.apply_to(worker)
    worker.model.layers[0] = kept
    nudge(trainer)
    sent(pair, trainer).apply_to(worker)
    assert same(worker, trainer)


def test_a_state_dict_gets_only_the_changes_and_is_not_kept_alive(pair, monkeypatch):
    trainer, worker = model_of("moe"), model_of("moe", seed=1)
    sent(pair, trainer.state_dict()).apply_to(worker.state_dict())
    monkeypatch.setattr(Slot, "fill", None)
    for _ in range(2):
        nudge(trainer)
        sent(pair, trainer.state_dict()).apply_to(worker.state_dict())
        assert same(worker, trainer)
    storage = weakref.ref(worker.lm_head.weight.untyped_storage())
    del worker
    gc.collect()
    assert storage() is None


def test_a_state_dict_on_a_device_is_matched_once_and_not_kept_alive(pair, device, monkeypatch):
    trainer, worker = model_of("moe"), model_of("moe", seed=1).to(device)
    sent(pair, trainer.state_dict()).apply_to(worker.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(binding, "Match", None)
        for _ in range(2):
            nudge(trainer)
            worker.model.norm.weight.data[3] += 1  # which takes a write of the whole tensor
            sent(pair, trainer.state_dict()).apply_to(worker.state_dict())
            assert same(copy.deepcopy(worker).cpu(), trainer)
    storage = weakref.ref(worker.lm_head.weight.untyped_storage())
    worker.lm_head.weight.data = torch.zeros_like(worker.lm_head.weight)
    gc.collect()
    assert storage() is None
    sent(pair, trainer.state_dict()).apply_to(worker.state_dict())
    assert same(worker.cpu(), trainer)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_published_and_written_like_any_other(pair):
    layers = (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)) for _ in range(2))
    trainer, worker = map(torch.jit.script, layers)
    for _ in range(2):
        for weight in trainer.parameters():
            weight.data += 1
        (update := sent(pair, trainer)).apply_to(worker)
        update.verify(worker)
        assert all(map(torch.equal, worker.parameters(), trainer.parameters()))
