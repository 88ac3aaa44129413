"""A node and a real vLLM server."""

import importlib.util
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest

from benchmarks.vllm_server import VllmServer
from pulsecast.node import BlockingPublisher
from pulsecast.node.publish.timeline import records
from tests.fleet import LOOPBACK, until
from tests.integrations.tiny import model_of, nudge, tokenizer_of

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="no vLLM"),
    pytest.mark.timeout(1200),
]


def saved_steps(root, kind, count):
    model, folders = model_of(kind), [root / f"saved-{step}" for step in range(count)]
    for step, folder in enumerate(folders):
        nudge(model, 1.0 if step == 5 else 0.01)
        for part in (model, tokenizer_of()):
            part.save_pretrained(folder)
    return folders


def state_of(server):
    return server.ask_workers("probe_hashes"), server.log_probabilities()


def states_by_its_own_loads(server, folders):
    """It has been started on the last."""
    fresh, states = state_of(server), []
    for folder in folders[:-1]:
        server.reload(folder, "probe_reload")
        states.append(state_of(server))
    assert len({str(probabilities) for _, probabilities in [*states, fresh]}) == len(folders)
    return [*states, fresh]


@pytest.fixture
def publisher(tmp_path):
    with BlockingPublisher(tmp_path / "origin", listen=LOOPBACK) as publisher:
        yield publisher


def serve(publisher, node, source):
    version = publisher.publish(source).result()
    node.until(lambda: node.status.served_step == version.step, 120)
    return f"{version.step}-{version.hash[:16]}"


@pytest.mark.parametrize(
    ("kind", "ranks", "store", "repack"),
    [
        ("tied", 1, "memory", False),
        ("tied", 2, "disk", False),
        ("moe", 1, "disk", False),
        ("moe", 2, "memory", False),
        ("tied", 1, "memory", True),
    ],
)
def test_ten_versions_equal_its_own_loads(fleet, publisher, kind, ranks, store, repack):
    folders, log = saved_steps(fleet.root, kind, 10), fleet.root / "vllm.log"
    with VllmServer(folders[-1], log, "-tp", ranks, repack=repack) as server:
        expected = states_by_its_own_loads(server, folders)
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", store)
        for step, folder in enumerate(folders):
            if step == 8:
                assert "something else has written" not in log.read_text()
                server.ask_workers("probe_damage", name="model.norm.weight")
            serve(publisher, node, folder)
            assert state_of(server) == expected[step], step
        converts = "the engine converts" in log.read_text()
        assert converts == (repack or kind == "moe")  # this build always repacks experts
        assert node.status.verified_step == (None if converts else 9)
        assert log.read_text().count("something else has written") == ranks
        assert "wants every tensor" not in log.read_text()
        stages = records.read_all(fleet.root / "origin")[7].slowest[0].stages
        assert stages["pause"] > 0.02  # vLLM's own route sleeps for that long
        assert stages["verification"] > 0


def test_no_answer_comes_from_mixed_weights_whoever_is_killed(fleet, publisher):
    folders, answers, done = saved_steps(fleet.root, "tied", 4), [], threading.Event()
    server = VllmServer(folders[-1], fleet.root / "vllm.log", "-tp", 2)

    def ask():
        while not done.wait(0.05):
            try:
                answers.append(server.log_probabilities(timeout_s=5))
            except OSError:
                answers.append(None)

    with server, ThreadPoolExecutor(1) as pool:
        expected = [found for _, found in states_by_its_own_loads(server, folders)]
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        serve(publisher, node, folders[0])
        try:
            pool.submit(ask)
            server.ask_workers("probe_kill_in_update", pid=node.popen.pid)
            publisher.publish(folders[1])
            node.popen.wait(60)
            until(lambda: answers and answers[-1] is None)
            assert server.call("/is_paused") == {"is_paused": True}
            node.start()
            until(lambda: answers[-1] == expected[1], 120, lambda: node.log)

            server.ask_workers("probe_kill_in_update", pid=0)
            publisher.publish(folders[2])
            node.until(lambda: node.status.engines[0].state == "failed", 120)
            server.__exit__()
            server.__enter__()
            until(lambda: answers[-1] == expected[2], 120, lambda: node.log)
        finally:
            done.set()
    assert all(answer in expected for answer in answers if answer)


def test_a_rollout_says_which_versions_made_it_in_each_pause_mode(fleet, publisher):
    folders, length = saved_steps(fleet.root, "tied", 2), 900
    sampling = {"max_tokens": length, "ignore_eos": True}
    request = {"model": "policy", "token_ids": [5, 6], "sampling_params": sampling}
    with (
        VllmServer(folders[0], fleet.root / "vllm.log", "--enable-scale-out") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        for mode in ("wait", "keep", "abort"):
            node = fleet.worker(mode, publisher.invite, "--vllm", server.url, "--pause-mode", mode)
            serve(publisher, node, folders[1])
            old = serve(publisher, node, folders[0])
            rollout = pool.submit(server.call, "/inference/v1/generate", request)
            new = serve(publisher, node, folders[1])
            (choice,) = rollout.result()["choices"]
            spans = [(s["version"], s["start"], s["end"]) for s in choice["weight_versions"]]
            end = spans[0][2]
            assert (choice["finish_reason"], spans) == {
                "wait": ("length", [(old, 0, length)]),
                "keep": ("length", [(old, 0, end), (new, end, length)]),
                "abort": ("abort", [(old, 0, len(choice["token_ids"]))]),
            }[mode]
            node.stop()


def test_a_trainer_can_drive_the_weight_transfer_engine(fleet, publisher):
    folders = saved_steps(fleet.root, "tied", 4)
    backend = "--weight-transfer-config", '{"backend": "pulsecast"}'
    with VllmServer(folders[-1], fleet.root / "vllm.log", *backend) as server:
        expected = states_by_its_own_loads(server, folders)
        node = fleet.worker("node", publisher.invite, "--store", "memory")
        with pytest.raises(urllib.error.HTTPError):
            server.call("/init_weight_transfer_engine", {"init_info": {"state_dir": "nowhere"}})
        node.until(node.takes_readers)
        for step, folder in enumerate(folders):
            wanted = {"hash": publisher.publish(folder).hash} if step % 2 else {"step": step}
            if step % 2 == 0:
                publisher.publish(folder)
            ahead = {"state_dir": str(node.state)} | (wanted if step > 1 else {})
            server.call("/init_weight_transfer_engine", {"init_info": ahead})
            server.call("/pause", {})
            server.call("/start_weight_update", {})
            server.call("/update_weights", {"update_info": wanted})
            server.call("/finish_weight_update", {})
            server.call("/resume", {})
            assert state_of(server) == expected[step]
            node.until(lambda step=step: node.status.verified_step == step)


def test_adapters_go_by_their_own_route(fleet, publisher):
    (base,) = saved_steps(fleet.root, "tied", 1)
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model, found = peft.get_peft_model(model_of("tied"), lora), []
    with VllmServer(base, fleet.root / "vllm.log", "--enable-lora") as server:
        plain = server.log_probabilities()
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        for step in range(6):
            nudge(model, 0.5)
            model.save_pretrained(fleet.root / f"adapter-{step}")
            by_hand = {"lora_name": f"own-{step}", "lora_path": str(fleet.root / f"adapter-{step}")}
            server.call("/v1/load_lora_adapter", by_hand)
            found.append(server.log_probabilities(f"own-{step}"))
            label = serve(publisher, node, model)
            for name in ("pulsecast", f"pulsecast-{label}"):
                assert server.log_probabilities(name) == found[-1]
        assert server.log_probabilities() == plain
        assert len({*map(str, found), str(plain)}) == 7
        assert len([*node.state.glob("adapters/*/*")]) == 4
