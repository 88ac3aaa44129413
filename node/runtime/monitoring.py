"""The optional HTTP port: Prometheus metrics, `/healthz` and `/readyz`."""

import asyncio
import contextlib
import socket
import threading
import time
import urllib.parse
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from pulsecast.node import forks
from pulsecast.node.errors import NodeError
from pulsecast.node.runtime.member import Member
from pulsecast.node.runtime.metrics import Metrics, Reading
from pulsecast.node.runtime.status import EngineStatus

LOADING_S = 5.0  # requests can queue at a paused engine for this long; it may have hung
ANSWER_S = 5.0


def _readiness(step: int | None, engines: list[EngineStatus]) -> tuple[int, bytes]:
    for engine in engines:
        if engine.state == "loading" and time.time() - engine.since > LOADING_S:
            return 503, f"{engine.name} is loading\n".encode()
    return (503, b"serving no version\n") if step is None else (200, b"step %d\n" % step)


def _answer(url: str, readings: list[Reading]) -> tuple[int, bytes]:
    """Readiness is that of the model in the query, or else of the first."""
    path, _, query = url.partition("?")
    if path == "/metrics":
        return 200, generate_latest(Metrics(readings))
    if path == "/healthz":
        return 200, b"ok\n"
    model = dict(urllib.parse.parse_qsl(query)).get("model")
    status = next((each.status for each in readings if model in (None, each.status.model)), None)
    if status is None and path.startswith("/readyz"):
        return 503, b"no such model is followed yet\n"
    if status and path == "/readyz":
        step = status.step if status.role == "publisher" else status.served_step
        return _readiness(step, status.engines)
    for number, engine in enumerate(status.engines if status else ()):
        if path == f"/readyz/{number}":
            return _readiness(engine.step, [engine])
    return 404, b"try /metrics, /healthz or /readyz\n"


@contextlib.asynccontextmanager
async def serving(address: str | int, member: Member) -> AsyncIterator[None]:
    """`address` is PORT, which means loopback, or HOST:PORT."""
    loop = asyncio.get_running_loop()

    async def read() -> list[Reading]:
        reporters = [tenant.reporter for model, tenant in member.tenants.items() if model]
        reporters.sort(key=lambda reporter: reporter.is_riding)
        if not all(reporter.is_running for reporter in reporters):
            raise CancelledError
        return [Reading(each.status(), each.stages.copy(), each.pauses) for each in reporters]

    def answer(url: str) -> tuple[int, bytes]:
        with contextlib.suppress(CancelledError, RuntimeError, TimeoutError):
            return _answer(url, asyncio.run_coroutine_threadsafe(read(), loop).result(ANSWER_S))
        return 503, b"stopping, or stuck\n"

    with _server(str(address), answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield
        finally:
            await asyncio.to_thread(server.shutdown)


def _server(address: str, answer: Callable[[str], tuple[int, bytes]]) -> ThreadingHTTPServer:
    host, _, port = address.strip().rpartition(":")

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            code, body = answer(self.path)
            self.send_response(code)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Scrapes are not events."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """A scraper that hangs up is not our error."""

    try:
        server = Server((host.strip("[]") or "127.0.0.1", int(port)), Handler)
    except (ValueError, OverflowError):
        raise NodeError(f"bad address {address!r} for --http: expected PORT or HOST:PORT") from None
    except OSError as error:
        raise NodeError(f"cannot listen on {address} for --http: {error.strerror}") from None
    forks.withhold(server.fileno())
    return server
