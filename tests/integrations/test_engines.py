"""A node drives inference servers. The server here is a stand-in that speaks their routes."""

import contextlib
import json
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.integrations.vllm import WorkerExtension
from tests.fleet import free_port, run
from tests.models import save


class Engine(WorkerExtension):
    def __init__(self):
        self.restart()
        self.refusals, self.routes, self.answered_with = 0, [], set()
        self.awake = threading.Event()
        self.awake.set()

    def restart(self):
        self.weights = self.cached = self.label = "base"
        self.paused, self.adapters = False, {}

    def reload_weights(self, weights_path=None, weights_iterator=None):
        self.weights = (
            hash_checkpoint(weights_path) if weights_path else version_hash(dict(weights_iterator))
        )

    def answer(self, route, body):
        self.awake.wait(60)
        self.routes.append(route)
        if route in ("/collective_rpc", "/update_weights_from_disk") and self.refusals:
            self.refusals -= 1
            self.weights = "half loaded"
            return {"success": False}
        if route == "/collective_rpc":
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
                self.adapters[name] = hash_checkpoint(body["lora_path"])
        elif route == "/update_weight_version":
            self.label = body["new_version"]
        elif route.startswith("/reset_prefix_cache"):
            self.cached = False
        elif route.startswith(("/pause", "/resume", "/continue_generation")):
            self.paused = route.startswith("/pause")
        if not self.paused:
            self.answered_with.add(self.weights)
        return {"weight_version": self.label}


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


@pytest.mark.parametrize(
    ("flag", "store"), [("--vllm", "disk"), ("--vllm", "memory"), ("--sglang", "disk")]
)
def test_an_engine_that_fails_or_restarts_ends_on_the_newest_version(fleet, engine, flag, store):
    port, publisher = free_port(), fleet.publisher()
    options = [flag, engine.url, "--store", store, "--pause-mode", "abort", "--http", port]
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
    assert bool(list(node.state.rglob("*.safetensors"))) == (store == "disk")


def save_adapter(fleet, step):
    folder = save({"q.lora_A.weight": fleet.trainee.step()["embed.weight"]}, fleet.root / "new")
    for name in ("model.safetensors", "config.json"):
        (folder / name).rename(folder / f"adapter_{name}")
    return folder.rename(fleet.run_dir / f"step_{step}")


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_an_adapter_goes_by_the_adapter_route(fleet, engine, flag):
    node = fleet.worker("node", fleet.publisher().invite, flag, engine.url, "--adapter-name", "rl")
    for step in (1, 2):
        expected = hash_checkpoint(save_adapter(fleet, step))
        node.until(lambda step=step: node.status.served_step == step)
        assert (engine.adapters["rl"], engine.weights, engine.paused) == (expected, "base", False)


def test_a_half_loaded_engine_is_not_drained_or_resumed_for_an_adapter(fleet, engine):
    engine.refusals = 10**6
    node = fleet.worker("node", fleet.publisher().invite, "--vllm", engine.url)
    fleet.train(1)
    node.until(lambda: "/pause?mode=keep" in engine.routes)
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
    node = fleet.worker("node", fleet.publisher().invite, "--vllm", engine.url)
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
