"""verl's own manager, rollout worker and Ray groups, with stand-ins for what needs a GPU."""

import json
import os
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("verl")

import ray
from omegaconf import OmegaConf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.distributed import initialize_global_process_group_ray
from verl.utils.fp8_utils import FP8QuantizerHelper
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl.workers.engine.fsdp import transformer_impl

from pulsecast.codec import version_hash
from pulsecast.node import NodeError, read_status
from tests.fleet import LOOPBACK, exported, published, until
from tests.integrations.tiny import model_of, tokenizer_of
from tests.node.publish.quantizing import DEEPSEEK, quantized, saved_tensors


def model_at(step, kind="tied"):
    model = model_of(kind, dtype=torch.float32)
    for weight in model.parameters():
        weight.data.view(-1)[::101] *= 1 + step / 50
    return model


def hash_at(step):
    return version_hash(model_at(step).bfloat16().state_dict())


class Actor(Worker):
    """Makes and calls its checkpoint engine as verl's `ActorRolloutRefWorker` does."""

    def __init__(self, config, kind="tied"):
        super().__init__()
        self.kind = kind
        self.trainer = object.__new__(transformer_impl.FSDPEngine)  # whose constructor needs a GPU
        flags = "_qat_enabled", "_is_offload_param", "_uses_fsdp2_cpu_offload_policy"
        vars(self.trainer).update(dict.fromkeys(flags, False))
        self.trainer.model_config = SimpleNamespace(lora={}, hf_config=model_at(0, kind).config)
        initialize_global_process_group_ray(backend="cpu:gloo")
        self.engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=1 << 20,
            **config.engine_kwargs[config.backend],
        )

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train_to(self, step):
        mesh = init_device_mesh("cpu", (self.world_size,))
        self.trainer.module = fully_shard(model_at(step, self.kind), mesh=mesh)
        self.gathers = step == 3

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode=None):
        on_the_cpu = {"get_device_id": lambda: "cpu", "log_gpu_memory_usage": mock.DEFAULT}
        with mock.patch.multiple(transformer_impl, **on_the_cpu):
            pairs, _ = self.trainer.get_per_tensor_param()
        if self.gathers:  # as for an engine whose shards pulsecast does not know
            tied = "lm_head.weight" if self.kind == "tied" else None
            pairs = ((name, tensor) for name, tensor in pairs if name != tied)
        with CommDebugMode() as collectives:
            metrics = await self.engine.send_weights(pairs, global_steps=global_steps)
        assert bool(collectives.get_total_counts()) == self.gathers
        return metrics

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    """Stands for the adapter of a vLLM server, and shows what it was given as its rank."""

    replica_rank = None

    async def update_weights(self, weights, global_steps, wire_format):
        self.replica_rank = version_hash({name: tensor async for name, tensor in weights})


class Fp8Server(Server):
    """With `rollout.quantization: fp8`, verl quantises whatever it is given, and the last wins."""

    async def update_weights(self, weights, global_steps, wire_format):
        again = FP8QuantizerHelper(DEEPSEEK).quant_weights_by_name(weights)
        await super().update_weights(again, global_steps, wire_format)


def group_of(count, kind, *arguments):
    pool = RayResourcePool(
        [count], use_gpu=False, max_colocate_count=1, name_prefix=os.urandom(4).hex()
    )
    return RayWorkerGroup(
        pool, RayClassWithInitArgs(ray.remote(kind), *arguments), device_name="cpu"
    )


def replica_of(group):
    async def nothing(**_):
        pass

    calls = "abort_all_requests", "release_kv_cache", "resume_kv_cache", "resume_generation"
    return type("Replica", (), {"workers": group.workers, **dict.fromkeys(calls, nothing)})


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("RAY_TMPDIR", tempfile.gettempdir())  # its sockets need short paths
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Without this file Ray asks the clouds' metadata addresses where it is, even with those off.
    (tmp_path.parent / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path.parent))  # one for all tests: Ray keeps a token there
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield
    ray.shutdown()


@pytest.mark.timeout(900)
def test_the_manager_syncs_each_replica_and_one_that_is_added(tmp_path, cluster):
    for part in (model_at(0).config, tokenizer_of()):
        part.save_pretrained(tmp_path / "model")
    options = {"state_dir": str(tmp_path / "state"), "model": str(tmp_path / "model")}
    options |= {"dtype": "bfloat16", "listen": LOOPBACK, "subscriber": {"listen": LOOPBACK}}
    config = CheckpointEngineConfig(backend="pulsecast", engine_kwargs={"pulsecast": options})
    rollout = RolloutConfig(name="vllm", checkpoint_engine=config)
    actor, servers, replicas = group_of(2, Actor, config), [], []

    def nodes():
        found = map(read_status, (tmp_path / "tmp").glob("pulsecast-*/"))
        return [status for status in found if status and status.running]

    manager = CheckpointEngineManager(config, actor, [])
    for weights, step in [(0, 0), (1, 1), (1, 1), (2, 1), (3, None)]:
        if weights in (0, 2):
            servers.append(group_of(1, CheckpointEngineWorker, rollout, None, Server()))
            replicas.append(replica_of(servers[-1]))
            manager.add_replicas(replicas[-1:])
        actor.train_to(weights)
        metrics = manager.update_weights(global_steps=step)
        expected = hash_at(weights)
        assert [server.get_replica_rank() for server in servers] == [[expected]] * len(servers)
        assert weights == 0 or 0 < metrics["pulsecast/patch_bytes"] < 30_000
    until(lambda: [len(node.engines) for node in nodes()] == [2])
    assert len(read_status(tmp_path / "state").fleet) == 1

    manager.remove_replicas([replicas[0]])  # in which the node ran
    ray.kill(servers.pop(0).workers[0])
    until(lambda: not nodes())
    actor.train_to(1)
    manager.update_weights(global_steps=4)
    assert servers[0].get_replica_rank() == [hash_at(1)]
    assert len(nodes()) == 1


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "scheme", "server_kind"),
    [("moe", "NVFP4A16", Server), ("tied", DEEPSEEK, Fp8Server)],
    ids=["NVFP4A16", "DeepSeek"],
)
def test_servers_get_the_quantised_model_from_shards_and_from_gathered_tensors(
    tmp_path, cluster, kind, scheme, server_kind
):
    model_at(0, kind).save_pretrained(tmp_path / "model")
    tokenizer_of().save_pretrained(tmp_path / "model")
    options = {"state_dir": str(tmp_path / "state"), "model": str(tmp_path / "model")}
    options |= {"dtype": "bfloat16", "listen": LOOPBACK, "subscriber": {"listen": LOOPBACK}}
    options |= {"quantize": scheme}
    given = {"backend": "pulsecast", "engine_kwargs": {"pulsecast": options}}
    given["_target_"] = "verl.workers.config.CheckpointEngineConfig"
    config = omega_conf_to_dataclass(OmegaConf.create(given))
    rollout = RolloutConfig(name="vllm", checkpoint_engine=config)
    actor = group_of(2, Actor, config, kind)
    server = group_of(1, CheckpointEngineWorker, rollout, None, server_kind())
    manager = CheckpointEngineManager(config, actor, [replica_of(server)])
    for step in (0, 1, 3):
        actor.train_to(step)
        manager.update_weights(global_steps=step)
        expected = quantized(saved_tensors(model_at(step, kind).bfloat16()), scheme)
        assert server.get_replica_rank() == [version_hash(expected)]
        if not step:
            ours = json.loads((exported(tmp_path / "state", 0) / "config.json").read_text())
    plain = published(tmp_path / "plain", tmp_path / "model", dtype="bfloat16", quantize=scheme)
    assert ours == json.loads((plain / "config.json").read_text()) and ours["dtype"] == "bfloat16"


def test_scales_that_verl_would_spoil_are_refused():
    options = {"state_dir": "s", "is_master": True, "quantize": DEEPSEEK | {"scale_fmt": "ue8m0"}}
    with pytest.raises(NodeError, match="ue8m0"):
        CheckpointEngineRegistry.new("pulsecast", bucket_size=1, model="m", **options)


def test_settings_that_are_missing_are_named():
    with pytest.raises(NodeError, match="state_dir"):
        CheckpointEngineRegistry.new("pulsecast", bucket_size=1)
    with pytest.raises(NodeError, match="must stay fp32"):
        CheckpointEngineRegistry.new("pulsecast", bucket_size=1, state_dir="s", dtype="bf16")
    with pytest.raises(NodeError, match="which layers are linear"):
        CheckpointEngineRegistry.new("pulsecast", bucket_size=1, state_dir="s", quantize="W4A16")
