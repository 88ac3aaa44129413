"""The callback and TRL's asynchronous trainer on sharded models, and slime's hook."""

import json
import shutil
import threading
import types

import datasets
import pytest
import torch
import transformers
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.integrations import slime
from pulsecast.integrations.trainer import PulsecastCallback
from pulsecast.integrations.trl import use_pulsecast
from pulsecast.node import NodeError, read_status
from tests.fleet import LOOPBACK, published, run
from tests.integrations.tiny import model_of, nudge, same, tokenizer_of
from tests.node.publish.quantizing import by_the_library, saved_tensors
from tests.node.publish.sharded.ranks import on_ranks


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


def unchanged(name, tensor):
    yield name, tensor


def call_back(rank, state_dir, options):
    callback = PulsecastCallback(state_dir, listen=LOOPBACK, **options)
    args = types.SimpleNamespace(ddp_timeout=60, load_best_model_at_end=False)
    state = transformers.TrainerState(is_world_process_zero=rank == 0)
    callback.on_train_begin(args, state, None, model=sharded(model_of("tied", 0, torch.float32)))
    assert callback.publisher is None if rank else callback.publisher.status().role == "publisher"
    kind, state.global_step = type(callback._part.publisher).__name__, 1
    callback.on_train_end(args, state, None, model=sharded(model_of("tied", 1, torch.float32)))
    return kind


@pytest.mark.parametrize(
    ("options", "kinds"),
    [({}, ["ShardedPublisher"] * 2), ({"transform": unchanged}, ["BlockingPublisher", "NoneType"])],
    ids=["in shards", "gathered for a transform"],
)
def test_the_callback_chooses_its_way_under_fsdp2(tmp_path, options, kinds):
    assert on_ranks(2, tmp_path, call_back, tmp_path / "state", options) == kinds
    model_of("tied", 1).save_pretrained(tmp_path / "saved")
    assert hash_checkpoint(tmp_path / "state/current") == hash_checkpoint(tmp_path / "saved")


def test_the_callback_quantises_shards(tmp_path):
    options = {"quantize": "FP8_BLOCK"}
    kinds = on_ranks(2, tmp_path, call_back, tmp_path / "state", options)
    assert kinds == ["ShardedPublisher"] * 2
    expected = by_the_library(saved_tensors(model_of("tied", 1)), "FP8_BLOCK")
    assert hash_checkpoint(tmp_path / "state/current") == version_hash(expected)


class Meddler(transformers.TrainerCallback):
    """Comes after the callback, and lets each reading end only once it has had its turn."""

    def __init__(self, writes):
        self.writes, self.went_on, self.may_read = writes, [], threading.Semaphore(0)

    def hold_up(self, name, tensor):
        if (
            name == "model.norm.weight"
            and threading.current_thread() is not threading.main_thread()
        ):
            is_awaited = self.writes and self.went_on  # so its turn cannot come
            self.went_on.append(not is_awaited and self.may_read.acquire(timeout=60))
        yield name, tensor

    def on_step_end(self, args, state, control, model, **_):
        if self.writes and state.global_step == 1:
            model.model.embed_tokens.weight.data[0, 0] += 1
        self.may_read.release()


@pytest.mark.parametrize(
    ("writes", "more", "went_on"),
    [
        (False, {}, [True] * 3),
        (True, {}, [True, False, False]),
        (False, {"optim": "adafactor"}, []),
    ],
    ids=["plain", "a callback that writes", "Adafactor"],
)
def test_a_real_trainer_goes_on_while_it_is_read_if_that_is_safe(tmp_path, writes, more, went_on):
    model, tokens = model_of("tied", dtype=torch.float32), list(range(16))
    options = {"listen": LOOPBACK, "quantize": "FP8_DYNAMIC"}
    meddler = Meddler(writes)
    callback = PulsecastCallback(tmp_path / "state", transform=meddler.hold_up, **options)
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    transformers.Trainer(
        model,
        transformers.TrainingArguments(str(tmp_path), max_steps=3, **quiet, **more),
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 24,
        callbacks=[callback, meddler],
    ).train()
    assert meddler.went_on == went_on and read_status(tmp_path / "state").step == 3
    expected = published(tmp_path / "plain", model, dtype="bfloat16", quantize="FP8_DYNAMIC")
    assert hash_checkpoint(tmp_path / "state/current") == hash_checkpoint(expected)


@pytest.mark.parametrize("scheme", [None, "W4A16"])
def test_trls_async_trainer_labels_rollouts_only_once_the_version_is_served(
    fleet, monkeypatch, scheme
):
    from trl.trainer import async_grpo_trainer

    monkeypatch.setattr(async_grpo_trainer, "WeightTransferClient", dict)  # which needs vLLM
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)  # CUDA
    invite = run("init", "--dir", fleet.root / "trainer", "--listen", LOOPBACK).stdout
    sidecar, labels = fleet.worker("sidecar", invite), []
    trainer = async_grpo_trainer.AsyncGRPOTrainer(
        model_of("tied", dtype=torch.float32),
        lambda completions, **_: [0.0] * len(completions),
        trl.AsyncGRPOConfig(
            str(fleet.run_dir), use_cpu=True, bf16=False, report_to="none", disable_tqdm=True
        ),
        datasets.Dataset.from_dict({"prompt": ["w5 w6"] * 8}),
        tokenizer_of(),
    )

    def label(_, version):
        served = transformers.AutoModelForCausalLM.from_pretrained(sidecar.state / "current")
        if scheme:
            plain = {name: each.bfloat16() for name, each in saved_tensors(trainer.model).items()}
            expected = version_hash(by_the_library(plain, scheme))
            is_right = hash_checkpoint(sidecar.state / "current") == expected
            assert served.dtype == torch.bfloat16 and served.config.quantization_config
        labels.append((version, is_right if scheme else same(served, trainer.model)))

    monkeypatch.setattr(type(trainer.rollout_worker), "update_model_version", label)
    use_pulsecast(trainer, fleet.root / "trainer", timeout=60, quantize=scheme)
    trainer.weight_transfer.init_weight_transfer()
    for trainer.state.global_step in range(3):
        nudge(trainer.model)
        trainer._sync_weight()
    trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    assert labels == [(1, True), (2, True), (3, True)]
    assert (sidecar.state / "current/tokenizer.json").exists()
    with pytest.raises(NodeError, match="PulsecastCallback"):
        use_pulsecast(object(), fleet.root)


def sync_as_slime(rank, root):
    """Its disk transport writes a folder, calls the hook on each rank, and deletes the folder."""
    with pytest.raises(NodeError, match="update-weight-mode full"):
        slime.publish(types.SimpleNamespace(update_weight_mode="delta"), "", [])
    given = {"DIR": str(root / "trainer"), "WAIT_FOR": " 1 "}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in given.items():
            patch.setenv(f"PULSECAST_{name}", value)
        for version in (1, 2):
            folder = root / f"weight_v{version:06d}"
            model_of("tied", version).save_pretrained(folder)
            slime.publish(types.SimpleNamespace(update_weight_mode="full"), str(folder), [])
            if rank == 0:
                assert hash_checkpoint(root / "engine" / folder.name) == hash_checkpoint(folder)
                shutil.rmtree(folder)
            torch.distributed.barrier()


def test_slimes_hook_returns_once_the_folder_is_on_the_engines_host(fleet):
    invite = run("init", "--dir", fleet.root / "trainer", "--listen", LOOPBACK).stdout
    (fleet.root / "engine").mkdir()
    link = f'ln -sfn "$PULSECAST_FOLDER" {fleet.root}/engine/weight_v$(printf %06d $PULSECAST_STEP)'
    sidecar = fleet.worker("sidecar", invite, "--on-update", link)
    on_ranks(2, fleet.root, sync_as_slime, fleet.root)
    assert json.loads(run("status", "--dir", sidecar.state, "--json").stdout)["step"] == 2
