"""Real ZeRO-3, on DeepSpeed's CPU accelerator."""

import importlib.util
import os
import types

import pytest
import torch

from pulsecast.codec import hash_checkpoint
from pulsecast.integrations.trainer import PulsecastCallback
from tests.fleet import LOOPBACK
from tests.integrations.tiny import model_of
from tests.node.publish.sharded.ranks import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")


def train(rank, folder, kind):
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    import deepspeed

    model, whole = model_of(kind, dtype=torch.float32), model_of(kind, dtype=torch.float32)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 200}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-5),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )
    callback, hashes = PulsecastCallback(folder / "state", listen=LOOPBACK), []
    state = types.SimpleNamespace(is_world_process_zero=rank == 0, global_step=0)
    args = types.SimpleNamespace(ddp_timeout=120, load_best_model_at_end=False)
    callback.on_train_begin(args, state, None, model=model)
    for state.global_step in (1, 2):
        tokens = torch.arange(rank, rank + 64)[None]
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        assert any(not weight.numel() for weight in model.parameters())
        callback.on_step_end(args, state, None, model=model)
        with deepspeed.zero.GatheredParameters([*model.parameters()]):
            whole.load_state_dict(model.state_dict())
        whole.bfloat16().save_pretrained(folder / f"saved-{rank}")
        version = callback._part.publisher._last.result()
        hashes.append((version.hash, hash_checkpoint(folder / "saved-0") if not rank else None))
    callback.on_train_end(
        types.SimpleNamespace(load_best_model_at_end=False), state, None, model=model
    )
    return hashes


@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_the_callback_publishes_what_deepspeed_gathers(tmp_path, kind):
    (first, saved_first), (second, saved_second) = on_ranks(2, tmp_path, train, tmp_path, kind)[0]
    assert saved_first == first != second == saved_second
