"""Engines that keep copies, restart, sleep or are killed never answer with a wrong weight."""

import contextlib
import select
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet import LOOPBACK, error_line, run, until
from tests.frameworks.vllm.policies import (
    FAULTY,
    NOISE,
    PROMPT,
    assert_answers_as,
    assert_follows,
    expected_of,
    gap,
    policy,
    refusal,
    serve,
    server_on,
    train,
)


def is_paused(server):
    return server.call("/is_paused")["is_paused"]


@contextlib.contextmanager
def forwarded(port):
    """Another address for a server, as a node on another machine has."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                other = {server: self.request, self.request: server}
                while data := (ready := select.select([*other], [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as forwarder:
        forwarder.daemon_threads = True
        threading.Thread(target=forwarder.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{forwarder.server_address[1]}"
        forwarder.shutdown()


def test_a_private_copy_is_reloaded_if_a_load_renews_it_and_refused_if_not(fleet, publisher):
    model = policy()
    with server_on(model, fleet.root, *FAULTY) as server:
        server.ask_workers("fault_private_copy", layer="model.norm", is_renewed=True)
        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        assert_follows(server, publisher, node, model)
        model.model.norm.weight.data *= 1.5
        serve(publisher, node, model)
        assert_answers_as(server, model)

        node.stop()
        layer = "model.layers.1.input_layernorm"
        server.ask_workers("fault_private_copy", layer=layer, is_renewed=False)
        server.call("/update_weight_version", {"new_version": "by hand"})
        node.start()
        node.until(lambda: f"{layer!r} computes the same whatever is loaded" in refusal(node))
        assert is_paused(server) and node.status.served_step is None

        server.ask_workers("fault_no_dummy_pass")
        publisher.publish(train(model))
        node.until(lambda: "cannot be tested by its outputs" in refusal(node))
        assert is_paused(server) and node.status.served_step is None


def test_a_loader_that_scrambles_weights_is_found_out(fleet, publisher):
    model = policy("qwen3_moe")
    with server_on(model, fleet.root, *FAULTY) as server:
        server.ask_workers("fault_experts_stay_unpacked")
        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        publisher.publish(train(model))
        node.until(lambda: "computes something else" in refusal(node), 120)
        assert "experts" in refusal(node)
        node.stop()
        node.start()  # the next node is no more trusting
        node.until(lambda: "computes something else" in refusal(node), 120)
        assert is_paused(server)


def test_no_answer_comes_from_mixed_weights_whoever_is_killed(fleet, publisher):
    model, answers, done = policy("llama", is_tied=True), [], threading.Event()
    server, versions = server_on(model, fleet.root, "-tp", 2, *FAULTY), [expected_of(model)]

    def ask():
        while not done.wait(0.05):
            try:
                answers.append(server.log_probabilities(PROMPT, timeout_s=5))
            except OSError:
                answers.append(None)

    def publish():
        versions.append(expected_of(train(model)))
        return publisher.publish(model)

    def catches_up():
        until(lambda: answers[-1] and gap(answers[-1], versions[-1]) < NOISE, 180, lambda: node.log)

    with server, ThreadPoolExecutor(1) as pool:
        node = fleet.worker("node", publisher.invite, "--vllm", server.url, "--store", "memory")
        publisher.wait_for(publish(), 1, timeout=120)
        server.ask_workers("fault_write", name="model.norm.weight")  # on one rank only
        publisher.wait_for(publish(), 1, timeout=120)
        assert_answers_as(server, model)
        assert server.log.read_text().count("something else has written") == 1
        try:
            pool.submit(ask)
            server.ask_workers("fault_kill_in_update", pid=node.popen.pid)
            publish()
            node.popen.wait(60)
            until(lambda: answers and answers[-1] is None)
            assert is_paused(server)
            node.start()
            catches_up()

            server.ask_workers("fault_kill_in_update", pid=0)
            publish()
            node.until(lambda: node.status.engines[0].state == "failed", 120)
            server.__exit__()
            server.__enter__()
            node.until(lambda: node.status.engines[0].state != "failed")
            noticed_at = len(answers) + 1  # one answer may be on its way
            catches_up()
        finally:
            done.set()
    for number, answer in enumerate(answers):
        allowed = versions[-1:] if number >= noticed_at else versions
        assert answer is None or min(gap(answer, each) for each in allowed) < NOISE, number


def test_a_server_that_sleeps_or_is_loaded_by_others(fleet, publisher):
    model = policy()
    with server_on(model, fleet.root) as server:
        node = fleet.worker("node", publisher.invite, "--vllm", server.url)
        label = serve(publisher, node, train(model))

        port = server.url.rpartition(":")[2]
        options = ["--dir", fleet.root / "second", "--listen", LOOPBACK]
        second = run(
            "node", "--bootstrap", publisher.invite, "--vllm", f"localhost:{port}", *options
        )
        assert "is driven by another node" in error_line(second)
        with forwarded(int(port)) as address:
            far = fleet.worker("far", publisher.invite, "--vllm", address)
            far.until(lambda: "is driven by another node" in refusal(far))
            far.stop()
        assert_answers_as(server, model)

        server.call("/sleep?level=2", {})
        node.until(lambda: node.status.engines[0].state == "asleep")
        version = publisher.publish(train(model))
        node.until(lambda: node.status.step == version.step)
        with pytest.raises(TimeoutError):
            publisher.wait_for(version, 1, timeout=2)
        assert server.call("/weight_info")["weight_version"] == label
        assert node.status.served_step is None
        server.call("/wake_up", {})
        publisher.wait_for(version, 1, timeout=60)
        assert_answers_as(server, model)
        node.until(lambda: node.status.last_error is None)

        server.reload(fleet.root / "start")  # which leaves the label as it is
        until(lambda: gap(server.log_probabilities(PROMPT), expected_of(model)) < NOISE)

        rope = {"rope_type": "default", "rope_theta": 500.0}
        for other, cause in (
            (policy(rope_parameters=rope), "'rope_theta' is 500.0"),
            (policy(is_tied=True), "the engine has one of its own"),
        ):
            publisher.publish(other, new_layout=True)
            node.until(lambda cause=cause: cause in refusal(node))
            assert_answers_as(server, model)


def test_a_rollout_says_which_versions_made_it_in_each_pause_mode(fleet, publisher):
    models, length = [policy("llama"), train(policy("llama"))], 900
    sampling = {"max_tokens": length, "ignore_eos": True}
    request = {"model": "policy", "token_ids": [5, 6], "sampling_params": sampling}
    with (
        server_on(models[0], fleet.root, "--enable-scale-out") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        for mode in ("wait", "keep", "abort"):
            chosen = () if mode == "keep" else ("--pause-mode", mode)
            node = fleet.worker(mode, publisher.invite, "--vllm", server.url, *chosen)
            serve(publisher, node, models[1])
            old = serve(publisher, node, models[0])
            rollout = pool.submit(server.call, "/inference/v1/generate", request)
            new = serve(publisher, node, models[1])
            (choice,) = rollout.result()["choices"]
            spans = [(s["version"], s["start"], s["end"]) for s in choice["weight_versions"]]
            end = spans[0][2]
            assert (choice["finish_reason"], spans) == {
                "wait": ("length", [(old, 0, length)]),
                "keep": ("length", [(old, 0, end), (new, end, length)]),
                "abort": ("abort", [(old, 0, len(choice["token_ids"]))]),
            }[mode]
            node.stop()
