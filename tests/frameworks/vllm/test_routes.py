"""Each kind of model, by each route, on vLLM as it is installed."""

import contextlib
import copy
import os
import signal
import socket
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from benchmarks.vllm_server import PLAIN
from pulsecast.codec.model.layout import SMALL_TENSOR_BYTES
from pulsecast.node.publish.timeline import records
from pulsecast.node.runtime.sockets import address_of
from tests.fleet import free_port
from tests.frameworks.vllm.policies import (
    WITHOUT_PLUG_IN,
    assert_answers_as,
    assert_follows,
    policy,
    refusal,
    serve,
    server_on,
    train,
)
from tests.node.models.swarms import Swarm

EXPERT_MAPS = "--worker-extension-cls", "tests.frameworks.vllm.expert_maps.ExpertMaps"


@pytest.mark.parametrize(
    ("kind", "is_tied", "option", "store"),
    [
        ("qwen2", False, "-tp=1", "memory"),
        ("llama", True, "-tp=2", "disk"),
        ("qwen3_moe", True, "-tp=1", "disk"),
        ("qwen3_moe", False, "-tp=2", "memory"),
        ("qwen2", True, "-pp=2", "memory"),
        ("llama", True, "--model-impl=transformers", "memory"),
        ("gemma2", True, "-tp=1", "memory"),  # whose embeddings are its head
    ],
)
def test_in_place(fleet, publisher, kind, is_tied, option, store):
    model = policy(kind, is_tied)
    with server_on(model, fleet.root, *option.split("=")) as server:
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", store)
        assert_follows(server, publisher, node, model, (0.02, 0.02, 0.3, 0.02))
        log = server.log.read_text()
        assert "cannot be changed in place" in log and node.status.verified_step is None
        for sign in ("cannot test", "does not follow", "wants every tensor", "something else"):
            assert sign not in log
        assert "Failed to load weights" not in log
        assert f"the seed is '{fleet.root / 'start'}'" in node.log
        assert "go through the loader" in node.status.engines[0].unverified
        for rank in server.ask_workers("pulsecast_routes"):
            experts = {route for name, route in rank["routes"].items() if ".experts." in name}
            assert experts <= {"in place", "in place, repacked"}


@contextlib.contextmanager
def on_two_hosts(fleet, publisher, model, *options):
    """Gives the server, and each host's node. The first one drives it."""
    if os.geteuid() != 0:
        pytest.skip("the second host is a mount namespace")
    state = fleet.root / "first"
    ranks = *options, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    head = server_on(model, fleet.root, *ranks, "--node-rank=0")
    other = fleet.worker("second", publisher.invite, "--only", "auto")
    state.mkdir()
    other.until(other.takes_readers)
    elsewhere = "unshare", "-m", "sh", "-c", f'mount --bind {other.state} {state} && exec "$@"', "-"
    with head.other_host(elsewhere, *ranks, "--node-rank=1"), head as server:
        node = fleet.worker("first", publisher.invite, "--only", "auto", "--vllm", server.url)
        yield server, node, other


def test_two_hosts_learn_their_pipeline_stages(fleet, publisher):
    model = policy()
    with on_two_hosts(fleet, publisher, model, "-pp=2") as (server, node, other):
        assert_follows(server, publisher, node, model)
        assert server.log.read_text().count("POST /resume") == 3
        for each in (node, other):
            each.until(lambda each=each: each.status.served_hash == node.status.hash)
            assert 0.3 < each.status.part_bytes / each.status.model_bytes < 0.75
            assert each.status.patches_applied == 2


def test_two_hosts_learn_their_experts_and_change_version_together(fleet, publisher):
    """Each of an expert's tensors is just large enough to be a block of its own."""
    model = policy("qwen3_moe", moe_intermediate_size=SMALL_TENSOR_BYTES // 256)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data /= 4  # or such wide experts would tip the next router
    expert_bytes = sum(w.nbytes for name, w in model.named_parameters() if ".experts." in name)
    options = "-tp=2", "-ep", *EXPERT_MAPS
    with on_two_hosts(fleet, publisher, model, *options) as (server, node, other):
        assert_follows(server, publisher, node, model, (0.02, 0.02, 0.3))
        before = copy.deepcopy(model)
        other.popen.send_signal(signal.SIGSTOP)
        version = publisher.publish(train(model)).result()
        node.until(lambda: node.status.hash == version.hash)
        assert_answers_as(server, before)  # it is not paused, and the first host has waited
        other.popen.send_signal(signal.SIGCONT)
        for each in (node, other):
            each.until(lambda each=each: each.status.served_hash == version.hash)
            assert each.status.model_bytes - each.status.part_bytes == expert_bytes // 2
            assert each.status.patches_applied == 3
        assert_answers_as(server, model)
        assert server.log.read_text().count("POST /resume") == 4
        for own, rank in zip(("01", "23"), server.ask_workers("pulsecast_routes"), strict=True):
            routes = rank["routes"].items()
            experts = {
                (n.split(".")[5], how.split(",")[0]) for n, how in routes if ".experts." in n
            }
            assert experts == {(n, "in place" if n in own else "not used here") for n in "0123"}


def test_weights_that_stay_plain_as_on_a_gpu_are_all_verified(fleet, publisher):
    model = policy("qwen2", is_tied=True)
    with server_on(model, fleet.root, "-tp", 2, *PLAIN) as server:
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        assert_follows(server, publisher, node, model, (0.02, 0.02, 0.3, 0.02, 0.02))
        assert node.status.verified_step == 4
        assert "cannot be changed in place" not in server.log.read_text()
        stages = records.read_all(fleet.root / "origin")[3].slowest[0].stages
        assert stages["pause"] > 0.02  # vLLM's own route sleeps for that long
        assert stages["verification"] > 0


def test_by_reloading_when_its_workers_cannot_attach(fleet, publisher):
    model, state = policy("qwen3_moe", is_tied=True), fleet.root / "node"
    state.mkdir()
    with server_on(model, fleet.root, "-tp", 2) as server, socket.socket(socket.AF_UNIX) as taken:
        taken.bind(address_of(state))  # so that the node cannot listen, as in another namespace
        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        assert_follows(server, publisher, node, model, (0.02, 0.02))
        assert "cannot attach" in node.log and node.status.verified_step is None


def test_every_replica_of_a_data_parallel_server(fleet, publisher):
    model = policy("llama", is_tied=True)
    options = "-dp", 2, "--api-server-count", 1, "--load-format", "dummy"
    with server_on(model, fleet.root, *options) as server:
        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        assert_follows(server, publisher, node, model, (0.02, 0.02))
        for _ in range(6):  # they take turns
            assert_answers_as(server, model)
        assert node.status.verified_step is None and node.status.engines[0].unverified
        assert (
            server.ask_workers("pulsecast_routes")[0]["routes"]["model.norm.weight"] == "in place"
        )


def test_by_its_own_reload_unless_that_would_be_wrong(fleet, publisher):
    model = policy("llama")
    with server_on(model, fleet.root, **WITHOUT_PLUG_IN) as server:
        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        assert_follows(server, publisher, node, model, (0.02, 0.02))
        for other in (policy("llama", is_tied=True), policy("qwen3_moe")):
            version = publisher.publish(other, new_layout=True)
            node.until(lambda version=version: f"step {version.step} is not" in refusal(node))
            assert "gets a tied head and experts wrong" in refusal(node)
            assert_answers_as(server, model)


def test_a_trainer_can_drive_the_weight_transfer_engine(fleet, publisher):
    model, backend = policy("llama", is_tied=True), '{"backend": "pulsecast"}'
    with server_on(model, fleet.root, "--weight-transfer-config", backend) as server:
        node = fleet.worker("node", publisher.invite, "--store", "memory")
        with pytest.raises(urllib.error.HTTPError):
            server.call("/init_weight_transfer_engine", {"init_info": {"state_dir": "nowhere"}})
        node.until(node.takes_readers)
        for step in range(4):
            version = publisher.publish(train(model))
            wanted = {"hash": version.hash} if step % 2 else {"step": step}
            ahead = {"state_dir": str(node.state)} | (wanted if step > 1 else {})
            server.call("/init_weight_transfer_engine", {"init_info": ahead})
            server.call("/pause", {})
            server.call("/start_weight_update", {})
            server.call("/update_weights", {"update_info": wanted})
            server.call("/finish_weight_update", {})
            server.call("/resume", {})
            assert_answers_as(server, model)
            node.until(lambda step=step: node.status.served_step == step)
        assert server.log.read_text().count("cannot be changed in place") == 1


def ask_until(done, server, name):
    count = 0
    while not done.is_set():
        count += bool(server.log_probabilities([5, 6], name))
    return count


def test_a_policy_and_adapters_from_trainers_of_their_own(fleet):
    base, config = policy("llama"), peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"])
    model = peft.get_peft_model(policy("llama"), config, "lora-a")
    model.add_adapter("lora-b", config)
    options = "--enable-lora", "--max-num-seqs", 1, "--max-cpu-loras", 3  # which evicts some
    with Swarm(fleet.root) as swarm, server_on(base, fleet.root, *options) as server:
        following = "--model", "default", "--model", "lora-*", "--vllm", server.url
        node, labels = fleet.worker("node", swarm.hub.invite, *following), {}
        labels[""] = serve(swarm.hub, node, base)
        trainers = {name: swarm.trainer(name) for name in model.peft_config}

        def step(name):
            model.set_adapter(name)
            version = trainers[name].publish(train(model, 0.3)).result()
            labels[f"{name}="] = f"{version.step}-{version.hash[:16]}"
            check()

        def check():
            label = ";".join(key + text for key, text in sorted(labels.items()))
            node.until(lambda: server.call("/weight_info")["weight_version"] == label, 120)
            for name in (key[:-1] for key in labels if key):
                model.set_adapter(name)
                assert_answers_as(server, model, name)
                assert_answers_as(server, model, f"{name}-{labels[f'{name}=']}")
            assert_answers_as(server, base)

        for name in trainers:
            step(name)
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask_until, done := threading.Event(), server, "lora-a")
            try:
                for name in ("lora-a", "lora-b", "lora-a"):
                    step(name)
                weights = train(base).state_dict()
                for name, weight in model.base_model.model.named_parameters():
                    weight.data.copy_(weights.get(name.replace(".base_layer", ""), weight))
                labels[""] = serve(swarm.hub, node, base)
                check()
            finally:
                done.set()
            assert asking.result() > 4  # and none was turned away


def test_adapters_and_then_the_model_that_they_are_merged_into(fleet, publisher):
    base, targets = policy("llama"), ["q_proj", "v_proj", "up_proj"]
    # The CPU build dies if an adapter's log-probabilities are asked for in a batch of two.
    with server_on(base, fleet.root, "--enable-lora", "--max-num-seqs", 1) as server:
        model = peft.get_peft_model(policy("llama"), peft.LoraConfig(r=8, target_modules=targets))
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        assert_follows(server, publisher, node, model, [0.3], "pulsecast")
        node.stop()
        with ThreadPoolExecutor(1) as pool:
            done = threading.Event()
            asking = pool.submit(ask_until, done, server, "pulsecast")
            try:
                node.start()
                assert_follows(server, publisher, node, model, [0.3] * 4, "pulsecast")
            finally:
                done.set()
            assert asking.result() > 4  # and none was turned away
        assert_answers_as(server, model, f"pulsecast-{serve(publisher, node, model)}")
        assert_answers_as(server, base)
        assert len([*node.state.glob("adapters/*/*/")]) == 4
        merged = model.merge_and_unload().requires_grad_()
        publisher.publish(merged, new_layout=True)
        assert_follows(server, publisher, node, merged, (0.02, 0.02))
        assert "cannot test" not in server.log.read_text()
