"""Each kind of model, by each route."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from tests.fleet import run
from tests.frameworks.sglang.server import WITHOUT_PLUG_IN, SglangServer
from tests.frameworks.vllm.policies import (
    PROMPT,
    assert_answers_as,
    assert_follows,
    policy,
    refusal,
    serve,
    train,
)

SHARES = 0.02, 0.02, 0.3, 0.02  # of the weights; the third version's tensors go whole


def node_for(server, fleet, publisher, store, *options):
    options = "--sglang", server.url, "--store", store, *options
    return fleet.worker(f"{store}-node", publisher.invite, *options)


@pytest.mark.parametrize(
    ("kind", "is_tied", "ranks", "store", "pause_mode"),
    [
        ("qwen2", False, 1, "memory", "keep"),
        ("llama", True, 1, "disk", "wait"),
        ("qwen3_moe", False, 2, "memory", "abort"),
    ],
)
def test_in_place(fleet, publisher, kind, is_tied, ranks, store, pause_mode):
    model = policy(kind, is_tied)
    with SglangServer(model, fleet.root, "--tp-size", ranks) as server:
        node = node_for(server, fleet, publisher, store, "--pause-mode", pause_mode)
        assert_follows(server, publisher, node, model, SHARES)
        assert (node.status.verified_step, node.status.engines[0].unverified) == (3, None)
        assert "/update_weights_from_disk" not in server.log.read_text()

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(server.generate, PROMPT, 600, 200)
            node.until(lambda: "Decode batch" in server.log.read_text())
            label = serve(publisher, node, train(model))
        ending = running.result()["finish_reason"]["type"]
        assert ending == ("abort" if pause_mode == "abort" else "length")
        assert (running.result()["weight_version"] == label) == (pause_mode == "keep")
        assert_answers_as(server, model)

        server.call("/update_weights_from_disk", {"model_path": str(server.folder)})
        node.until(lambda: node.log.count("serves step 4") == 2)
        assert_answers_as(server, model)


def test_by_its_own_reload_without_the_plug_in(fleet, publisher):
    model = policy("qwen3_moe")
    with SglangServer(model, fleet.root, **WITHOUT_PLUG_IN) as server:
        node = node_for(server, fleet, publisher, "disk")
        assert_follows(server, publisher, node, model, (0.02, 0.02))
        assert node.status.verified_step is None
        assert "does not have pulsecast's plug-in" in node.status.engines[0].unverified


def test_every_replica_of_a_data_parallel_server_reloads(fleet, publisher):
    model = policy("llama", is_tied=True)
    with SglangServer(model, fleet.root, "--dp-size", 2) as server:
        node = node_for(server, fleet, publisher, "disk")
        assert_follows(server, publisher, node, model, (0.02, 0.02))
        for _ in range(4):  # they take turns
            assert_answers_as(server, model)
        assert "it is data or pipeline parallel" in node.status.engines[0].unverified


def test_adapters_and_then_the_model_that_they_are_merged_into(fleet, publisher):
    base, targets = policy("llama"), ["q_proj", "k_proj", "v_proj", "down_proj"]
    options = "--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", 8
    options += "--lora-target-modules", *targets
    with SglangServer(base, fleet.root, *options, faults=["no_pinned_memory"]) as server:
        model = peft.get_peft_model(policy("llama"), peft.LoraConfig(r=8, target_modules=targets))
        node = node_for(server, fleet, publisher, "disk")
        assert_follows(server, publisher, node, model, (0.3, 0.3), "pulsecast")
        assert_answers_as(server, base)
        merged = model.merge_and_unload().requires_grad_()
        publisher.publish(merged, new_layout=True)
        assert_follows(server, publisher, node, merged, (0.02, 0.02))
        assert (node.status.verified_step, node.status.engines[0].unverified) == (4, None)


def test_one_that_cannot_be_tested_reloads_folders_or_says_that_it_needs_them(fleet, publisher):
    model = policy("llama")
    with SglangServer(model, fleet.root, faults=["no_dummy_pass"]) as server:
        node = node_for(server, fleet, publisher, "memory")
        publisher.publish(train(model))
        node.until(lambda: "leave out --store memory" in refusal(node))
        assert "cannot be tested by its outputs" in refusal(node)
        node.stop()
        node = node_for(server, fleet, publisher, "disk")
        assert_follows(server, publisher, node, model, (0.02, 0.02))
        assert "cannot be tested by its outputs" in node.status.engines[0].unverified


def test_check_passes_experts_that_every_load_repacks_and_finds_them_in_place(fleet):
    model = policy("qwen3_moe")
    with SglangServer(model, fleet.root, faults=["interleaved_experts"]) as server:
        done = run("check", server.folder, "--sglang", server.url, timeout=400)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Each version is verified" in done.stdout and done.stdout.count("paused") == 6
        lines = done.stdout.splitlines()
        assert any("gate_proj" in line and "in place, repacked" in line for line in lines)
        assert_answers_as(server, model)


def test_a_load_of_some_layers_never_leaves_the_others_repacked_twice(fleet, publisher):
    model, faults = policy("qwen3_moe"), ["interleaved_experts", "private_copies"]
    with SglangServer(model, fleet.root, faults=faults) as server:
        node = node_for(server, fleet, publisher, "memory")
        assert_follows(server, publisher, node, model, SHARES)
        assert "it has written to other layers" in server.log.read_text()
        assert node.status.verified_step is None
        assert "go through the loader" in node.status.engines[0].unverified


def test_a_head_that_sglang_does_not_tie_and_so_never_fills_is_refused(fleet, publisher):
    model = policy("qwen3_moe", is_tied=True)
    with SglangServer(model, fleet.root) as server:
        node = node_for(server, fleet, publisher, "memory")
        publisher.publish(train(model))
        node.until(lambda: "does not fill the engine's 'lm_head.weight'" in refusal(node))
        assert node.status.served_step is None


def test_one_whose_graphs_would_read_old_memory_answers_nothing(fleet, publisher):
    model = policy("llama")
    with SglangServer(model, fleet.root, faults=["moving_under_graphs"]) as server:
        node = node_for(server, fleet, publisher, "disk")
        publisher.publish(train(model))
        node.until(lambda: "is not loaded" in refusal(node))
        assert "its graphs would read the old memory" in refusal(node)
        node.stop()
        with pytest.raises(TimeoutError):
            server.generate(PROMPT, 1, timeout_s=3)
        assert server.process.poll() is None
