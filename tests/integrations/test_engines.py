"""A node drives inference servers. The server here is a stand-in that speaks their routes."""

import json
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.integrations.vllm import WorkerExtension
from tests.fleet import free_port


class Engine(WorkerExtension):
    def __init__(self):
        self.restart()
        self.refusals, self.routes = 0, []

    def restart(self):
        self.weights = self.cached = self.label = "base"
        self.paused = False

    def reload_weights(self, weights_path=None, weights_iterator=None):
        self.weights = (
            hash_checkpoint(weights_path) if weights_path else version_hash(dict(weights_iterator))
        )

    def answer(self, route, body):
        self.routes.append(route)
        if route in ("/collective_rpc", "/update_weights_from_disk") and self.refusals:
            self.refusals -= 1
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
        elif route == "/update_weight_version":
            self.label = body["new_version"]
        elif route.startswith("/reset_prefix_cache"):
            self.cached = False
        elif route in ("/pause?mode=abort", "/resume"):
            self.paused = route != "/resume"
        return {"weight_version": self.label}


@pytest.fixture
def engine():
    engine = Engine()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            answer = json.dumps(engine.answer(self.path, body)).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        engine.url = f"http://127.0.0.1:{server.server_port}"
        yield engine
        server.shutdown()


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
    node.until(lambda: not engine.paused and "failed" in (node.status.last_error or ""))
    engine.refusals = 0
    serves(second)
    engine.restart()
    serves(second)
    assert "pulsecast_served_step 2.0" in get(port, "/metrics")[1]
    assert bool(list(node.state.rglob("*.safetensors"))) == (store == "disk")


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
