"""A node drives inference servers. The server here is a stand-in that speaks their routes."""

import contextlib
import json
import os
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pulsecast.codec import hash_checkpoint
from pulsecast.integrations import PLUG_IN
from tests.fleet import LOOPBACK, error_line, free_port, run, until
from tests.models import save


class Engine:
    is_asked_for_adapters = False

    def __init__(self):
        self.restart()
        self.answers, self.bodies, self.is_asleep = {}, {}, False
        self.refusals, self.routes, self.answered_with = 0, [], set()
        self.awake = threading.Event()
        self.awake.set()

    def restart(self):
        self.weights = self.cached = self.label = "base"
        self.paused, self.adapters, self.paths, self.numbered = False, {}, {}, []

    def reload_weights(self, weights_path):
        self.weights = hash_checkpoint(weights_path)

    def answer(self, route, body):
        self.awake.wait(60)
        self.routes.append(route)
        self.bodies[route] = body
        if route in self.answers:
            return self.answers[route]()
        if route in ("/collective_rpc", "/update_weights_from_disk") and self.refusals:
            self.refusals -= 1
            self.weights = "half loaded"
            return {"success": False}
        if route == "/v1/models":
            return {"data": [{"id": name, "root": self.paths[name]} for name in self.adapters]}
        if body.get("method") == "list_loras":
            return {"results": [[*range(1, len(self.numbered) + 1)]]}
        if body.get("method") == "remove_lora":
            name = self.numbered[body["args"][0] - 1]
            self.adapters[name] = hash_checkpoint(self.paths[name])
        elif route == "/collective_rpc":
            assert self.paused
            getattr(self, body["method"])(**body["kwargs"])
        elif route == "/update_weights_from_disk":
            self.reload_weights(body["model_path"])
            self.label, self.cached = (
                body["weight_version"],
                not body["flush_cache"] and self.cached,
            )
        elif route.endswith("_lora_adapter"):
            name, is_load = body.get("lora_name"), "unload" not in route
            if not name or (name in self.adapters) == is_load:
                return {"success": False}
            if not self.adapters.pop(name, None):
                self.numbered.append(name)
                self.paths[name] = body["lora_path"]
            if is_load or self.is_asked_for_adapters:  # SGLang then loads it from its last path
                self.adapters[name] = hash_checkpoint(self.paths[name])
        elif route == "/update_weight_version":
            self.label = body["new_version"]
        elif route.startswith("/reset_prefix_cache"):
            self.cached = False
        elif route.startswith(("/pause", "/resume", "/continue_generation")):
            self.paused = route.startswith("/pause")
        if not self.paused:
            self.answered_with.add(self.weights)
        return {"weight_version": self.label, "is_sleeping": self.paused or self.is_asleep}


@contextlib.contextmanager
def running(engine):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            answer = json.dumps(engine.answer(self.path, body)).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(answer)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        engine.url = f"http://127.0.0.1:{server.server_port}"
        yield engine
        engine.awake.set()
        server.shutdown()


@pytest.fixture
def engine():
    with running(Engine()) as engine:
        yield engine


def get(port, route):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return 200, opener.open(f"http://127.0.0.1:{port}{route}").read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_an_engine_that_fails_or_restarts_ends_on_the_newest_version(fleet, engine, flag):
    port, publisher = free_port(), fleet.publisher()
    options = [flag, engine.url, "--pause-mode", "abort", "--http", port]
    node = fleet.worker("node", publisher.invite, *options)

    def serves(folder):
        expected = hash_checkpoint(folder)
        node.until(
            lambda: engine.weights == expected == node.status.served_hash and not engine.paused
        )
        assert not engine.cached
        assert expected[:16] in engine.label

    serves(fleet.train(1))
    engine.refusals = 10**6
    second = fleet.train(2)
    node.until(lambda: (node.status.step, node.status.served_step) == (2, None))
    assert (get(port, "/healthz")[0], get(port, "/readyz")[0]) == (200, 503)
    node.until(lambda: "failed" in (node.status.last_error or ""))
    node.stop()
    assert engine.paused
    engine.refusals = 0
    node.start()
    serves(second)
    assert "half loaded" not in engine.answered_with
    engine.restart()
    serves(second)
    assert "pulsecast_served_step 2.0" in get(port, "/metrics")[1]


def test_a_server_that_can_only_reload_is_left_alone_by_a_node_with_no_folder(fleet, engine):
    node = fleet.worker("node", fleet.publisher().invite, "--vllm", engine.url, "--store", "memory")
    fleet.train(1)
    node.until(lambda: "or leave out --store memory" in (node.status.last_error or ""))
    assert (engine.weights, node.status.served_step) == ("base", None)


def save_adapter(fleet, step):
    folder = save({"q.lora_A.weight": fleet.trainee.step()["embed.weight"]}, fleet.root / "new")
    for name in ("model.safetensors", "config.json"):
        (folder / name).rename(folder / f"adapter_{name}")
    return folder.rename(fleet.run_dir / f"step_{step}")


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_an_adapter_goes_by_the_adapter_route(fleet, engine, flag):
    node = fleet.worker("node", fleet.publisher().invite, flag, engine.url, "--adapter-name", "rl")
    for step in (1, 2, 3):
        engine.is_asked_for_adapters = flag == "--sglang" and step == 3
        expected = hash_checkpoint(save_adapter(fleet, step))
        node.until(lambda step=step: node.status.served_step == step)
        assert (engine.adapters["rl"], engine.weights, engine.paused) == (expected, "base", False)


def test_a_half_loaded_engine_is_not_drained_or_resumed_for_an_adapter(fleet, engine):
    engine.refusals = 10**6
    options = "--vllm", engine.url, "--pause-mode", "wait"
    node = fleet.worker("node", fleet.publisher("--new-layout").invite, *options)
    fleet.train(1)
    node.until(lambda: engine.routes.count("/collective_rpc") > 1)
    assert engine.routes.count("/pause?mode=wait") == 1
    save_adapter(fleet, 2)
    node.until(lambda: "base model is half loaded" in node.log)
    assert engine.paused


def test_a_command_gets_each_version_in_its_environment_and_is_retried(fleet):
    out, publisher = fleet.root / "out", fleet.publisher()
    command = f'test -e {out} && echo "$PULSECAST_STEP $PULSECAST_HASH $PULSECAST_FOLDER" > {out}'
    node = fleet.worker("node", publisher.invite, "--on-update", command)
    folder = fleet.train(7)
    node.until(lambda: "exited with status 1" in node.log)
    out.touch()
    node.until(lambda: node.status.served_step == 7)
    current = (node.state / "current").resolve()
    assert out.read_text().split() == ["7", hash_checkpoint(folder), str(current)]


def test_a_hung_engine_fails_readyz_and_holds_back_no_other(fleet, engine):
    port = free_port()
    with running(Engine()) as hung:
        engines = ["--vllm", hung.url, "--vllm", engine.url, "--http", port]
        node = fleet.worker("node", fleet.publisher().invite, *engines)
        fleet.train(1)
        node.until(lambda: node.status.served_step == 1)
        hung.awake.clear()
        node.until(lambda: get(port, "/readyz")[0] == 503, timeout_s=15)
        fleet.train(2)
        wanted = [("failed", None), ("serving", 2)]
        node.until(lambda: [(e.state, e.step) for e in node.status.engines] == wanted)
        assert [get(port, f"/readyz/{number}")[0] for number in (0, 1)] == [503, 200]
        assert "failed" in run("status", "--dir", node.state).stdout
        hung.awake.set()
        node.until(lambda: node.status.served_step == 2)


def test_a_version_that_would_kill_an_engine_is_kept_from_it(fleet, engine):
    node = fleet.worker("node", fleet.publisher("--new-layout").invite, "--vllm", engine.url)
    first, weights = hash_checkpoint(fleet.train(1)), fleet.trainee.weights()
    node.until(lambda: node.status.served_step == 1)
    bad = {
        "has an adapter": {"layers.0.lora_A.weight": weights["norm.weight"]},
        "'norm.weight' was [384] and is now absent": {
            n: w for n, w in weights.items() if n != "norm.weight"
        },
        "is now [9, 384]": weights | {"embed.weight": weights["embed.weight"][:9]},
    }
    for step, (cause, tensors) in enumerate(bad.items(), 2):
        last = save(tensors, fleet.root / "staged").rename(fleet.run_dir / f"step_{step}")
        node.until(lambda cause=cause: cause in (node.status.engines[0].error or ""), 90)
        assert (engine.weights, engine.paused, node.status.served_step) == (first, False, 1)
    engine.restart()  # as the message advises
    node.until(lambda: engine.weights == hash_checkpoint(last))


def test_a_command_gets_no_key_and_the_folder_that_wait_printed_stays(fleet, monkeypatch):
    for name in ("PULSECAST_ENGINE_KEY", "VLLM_API_KEY"):
        monkeypatch.setenv(name, "made-up-key")
    node = fleet.worker("node", fleet.publisher().invite, "--on-update", "env | grep 'KEY\\|STEP'")
    first = hash_checkpoint(fleet.train(1))
    printed = run("wait", "--dir", node.state).stdout.strip()
    for step in (2, 3, 4):
        fleet.train(step)
        node.until(lambda step=step: f"PULSECAST_STEP={step}" in node.log)
    node.until(lambda: len(list(node.state.glob("versions/*"))) == 3)
    assert hash_checkpoint(printed) == first
    assert "made-up-key" not in node.log


def serving(fleet, engine, flag="--vllm"):
    node = fleet.worker("node", fleet.publisher().invite, flag, engine.url)
    fleet.train(1)
    node.until(lambda: node.status.served_step == 1)
    return node


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_a_restarted_server_is_paused_before_anything_else_is_asked_of_it(fleet, engine, flag):
    node, weights = serving(fleet, engine, flag), engine.weights
    engine.awake.clear()
    engine.restart()
    engine.routes = routes = []
    engine.awake.set()
    node.until(lambda: engine.weights == weights and not engine.paused)
    label_route = "/weight_info" if flag == "--vllm" else "/model_info"
    assert routes[routes.index(label_route) + 1].startswith("/pause")


def test_by_default_no_request_is_turned_away_or_aborted(fleet, engine):
    with running(Engine()) as sglang:
        engines = "--vllm", engine.url, "--sglang", sglang.url
        node = fleet.worker("node", fleet.publisher().invite, *engines)
        for step in (1, 2):
            fleet.train(step)
            node.until(lambda step=step: node.status.served_step == step)
    assert {route for route in engine.routes if route.startswith("/pause")} == {"/pause?mode=keep"}
    assert sglang.bodies["/pause_generation"] == {"mode": "retract"}
    assert not sglang.bodies["/update_weights_from_disk"]["abort_all_requests"]
    assert "/health" not in sglang.routes and not sglang.paused


def test_sglang_that_may_lose_its_weights_unseen_is_refused(fleet, engine):
    engine.answers["/server_info"] = lambda: {"enable_memory_saver": True}
    node = fleet.worker("node", fleet.publisher().invite, "--sglang", engine.url)
    fleet.train(1)
    node.until(lambda: "without --enable-memory-saver" in node.log)
    node.stop()
    assert (engine.weights, engine.paused) == ("base", False)


def test_sglang_goes_on_when_its_node_is_stopped_during_a_long_load(fleet, engine):
    node = serving(fleet, engine, "--sglang")

    def stop_meanwhile():
        node.popen.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            node.popen.wait(3)
        return {}

    engine.answers["/update_weights_from_disk"] = stop_meanwhile
    fleet.train(2)
    assert node.popen.wait(60) == 0
    assert not engine.paused


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_the_next_node_puts_no_adapter_on_a_half_loaded_model(fleet, engine, flag):
    engine.refusals = 10**6
    node = fleet.worker("node", fleet.publisher("--new-layout").invite, flag, engine.url)
    fleet.train(1)
    node.until(lambda: "failed" in node.log)
    node.stop()
    save_adapter(fleet, 2)
    node.start()
    node.until(lambda: "base model is half loaded" in node.log)
    assert engine.paused


def test_a_sleeping_server_is_left_alone_and_reloaded_when_it_wakes(fleet, engine):
    node, first = serving(fleet, engine), engine.weights
    for step in (None, 2):
        engine.is_asleep, engine.weights = True, "discarded"
        node.until(lambda: [e.state for e in node.status.engines] == ["asleep"])
        engine.routes = routes = []
        expected = hash_checkpoint(fleet.train(step)) if step else first
        node.until(
            lambda routes=routes, step=step: len(routes) > 9 and node.status.step == (step or 1)
        )
        assert set(routes) == {"/is_sleeping", "/weight_info", "/metrics"}
        assert node.status.served_step is None
        engine.is_asleep = False
        node.until(lambda expected=expected: engine.weights == expected == node.status.served_hash)
        node.until(lambda: node.status.last_error is None)


def test_a_pause_that_a_killed_node_left_is_not_taken_for_sleep(fleet, engine):
    node = serving(fleet, engine)

    def die():
        engine.paused = True
        node.popen.kill()
        return {}

    engine.answers["/pause?mode=keep"] = die
    second = hash_checkpoint(fleet.train(2))
    node.popen.wait(60)
    engine.answers.clear()
    node.start()
    node.until(lambda: engine.weights == second and not engine.paused)


@pytest.mark.parametrize("results", [[], [None], [{}]], ids=str)
def test_an_empty_answer_of_the_workers_is_no_success(fleet, engine, results):
    def answer():
        method = engine.bodies["/collective_rpc"]["method"]
        ready = {"is_ready": True, "config": {}, "is_touched": False}
        return {"results": results if method == "pulsecast_apply" else [ready]}

    info = {"vllm_env": {"VLLM_PULSECAST": PLUG_IN}}
    engine.answers["/server_info?config_format=json"] = lambda: info
    engine.answers["/collective_rpc"] = answer
    node = fleet.worker("node", fleet.publisher().invite, "--vllm", engine.url)
    fleet.train(1)
    node.until(lambda: "pulsecast_apply" in (node.status.last_error or ""))
    assert (node.status.served_step, node.status.verified_step, engine.paused) == (None, None, True)


def test_a_server_takes_one_node(fleet, engine):
    node = serving(fleet, engine)
    options = ["--bootstrap", node.invite, "--dir", fleet.root / "second", "--listen", LOOPBACK]
    for flag, url in (("--vllm", f"{engine.url}/v1"), ("--sglang", f"localhost:{engine.url[17:]}")):
        assert "is driven by another node" in error_line(run("node", *options, flag, url))
    engine.label, loads = "7-0123456789abcdef", engine.routes.count("/collective_rpc")
    node.until(lambda: "is driven by another node" in (node.status.last_error or ""))
    fleet.train(2)
    node.until(lambda: node.status.step == 2)
    assert (engine.routes.count("/collective_rpc"), node.status.served_step) == (loads, None)


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
@pytest.mark.parametrize("start_together", [False, True])
def test_a_node_that_comes_by_another_address_is_refused(fleet, engine, flag, start_together):
    """As one in another container or on another machine does."""
    invite = fleet.publisher().invite
    nodes = [fleet.worker("first", invite, flag, engine.url)]
    if not start_together:
        fleet.train(1)
        nodes[0].until(lambda: nodes[0].status.served_step == 1)
    with running(engine):
        nodes.append(fleet.worker("second", invite, flag, engine.url))
        nodes[1].until(lambda: nodes[1].status.peers)
        fleet.train(1) if start_together else None
        until(lambda: any("is driven by another node" in node.log for node in nodes))
        owner, refused = nodes[::-1] if "another node" in nodes[0].log else nodes
        assert start_together or owner is nodes[0]
        until(lambda: owner.status.served_step == 1 and not engine.paused)
        expected = hash_checkpoint(fleet.train(2))
        until(lambda: (owner.status.served_step, refused.status.step) == (2, 2))
        refused.stop()
    assert (engine.weights, engine.label, engine.paused) == (expected, f"2-{expected[:16]}", False)
    assert sum(route.startswith("/update_weights") for route in engine.routes) in (0, 2)
    assert engine.routes.count("/collective_rpc") in (0, 2)


def test_a_restarted_server_is_not_given_a_folder_that_has_rotted(fleet, engine):
    node, weights = serving(fleet, engine), engine.weights
    file = node.state / "current/model.safetensors"
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(100_000)
        opened.write(bytes(8))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    engine.restart()
    node.until(lambda: engine.weights != "base" and not engine.paused)
    assert engine.answered_with - {"base"} == {weights}


def test_a_vllm_that_moves_its_experts_is_refused_and_left_running(fleet, engine):
    settings = {"vllm_config": {"parallel_config": {"enable_eplb": True}}}
    engine.answers["/server_info?config_format=json"] = lambda: settings
    fleet.train(1)
    node = fleet.worker("node", fleet.publisher().invite, "--vllm", engine.url)
    node.until(lambda: "without --enable-eplb" in node.log)
    node.stop()
    assert (engine.weights, engine.paused) == ("base", False)
