"""The optional HTTP port: Prometheus metrics, `/healthz` and `/readyz`."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pulsecast.node import NodeError, Status
from pulsecast.node.runtime.status import EngineStatus

LOADING_S = 5.0  # requests can queue at a paused engine for this long; it may have hung

_GAUGES = {
    "step": ("step", "The trainer's step of the applied version."),
    "served_step": ("served_step", "The step that the engine serves."),
    "verified_step": ("verified_step", "The same, once its live weights have been checked."),
    "lag_versions": ("lag", "Versions between the applied one and the newest known."),
    "stale": ("stale", "1 if the publisher's heartbeat has stopped arriving."),
    "abandoned": ("abandoned", "1 if the run has gone back from the applied version."),
    "heartbeat_age_seconds": ("heartbeat_age_s", "Since the newest head was signed."),
    "peers": ("peers", "Connected neighbours."),
    "model_bytes": ("model_bytes", "Size of the applied version."),
    "part_bytes": ("part_bytes", "How much of it this node holds, if it holds only a part."),
    "patch_bytes": ("patch_bytes", "Size of the applied version's patch."),
    "owed_weights": ("owed_weights", "Weights that the publisher's budget has held back."),
}
_SITE_GAUGES = {  # not counters, since they fall when a member leaves
    "site_workers": ("workers", "Live workers at each site."),
    "site_workers_behind": ("behind", "Those that do not serve the newest version."),
    "site_in_bytes": ("bytes_in", "What they have received from other sites."),
    "site_out_bytes": ("bytes_out", "What they have sent to other sites."),
}
_COUNTERS = {
    "sent_bytes": ("bytes_sent", "Sent to peers."),
    "received_bytes": ("bytes_received", "Received from peers."),
    "site_received_bytes": ("site_bytes_in", "Received from other sites."),
    "site_sent_bytes": ("site_bytes_out", "Sent to other sites."),
    "patches_applied": ("patches_applied", "Patches applied."),
    "snapshots_applied": ("snapshots_applied", "Snapshots applied."),
}


class _Metrics(Collector):
    """A Prometheus collector that reads the node's status each time that it is asked."""

    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                if (value := getattr(status, field)) is not None:
                    yield family(f"pulsecast_{name}", meaning, float(value))
        yield GaugeMetricFamily(
            "pulsecast_star", "1 if only the publisher is reached.", bool(status.star)
        )
        if mirror := status.mirror:
            lag = "Versions between the mirror's and the newest known."
            yield GaugeMetricFamily("pulsecast_mirror_lag_versions", lag, mirror.lag)
            yield GaugeMetricFamily("pulsecast_mirror_failing", "1 or 0.", bool(mirror.error))
        if status.site:
            site = GaugeMetricFamily("pulsecast_site", "This node's site.", labels=["site"])
            site.add_metric([status.site], 1)
            yield site
        for name, (field, meaning) in _SITE_GAUGES.items() if status.sites else ():
            gauge, totals = (
                GaugeMetricFamily(f"pulsecast_{name}", meaning, labels=["site"]),
                Counter[str](),
            )
            for each in status.sites:  # two may be named after workers of one name
                totals[each.name] += getattr(each, field)
            for label, total in totals.items():
                gauge.add_metric([label], total)
            yield gauge
        if status.engines:
            engines = GaugeMetricFamily(
                "pulsecast_engine_step", "What each engine serves.", labels=["engine"]
            )
            for engine in status.engines:
                if engine.step is not None:
                    engines.add_metric([engine.name], engine.step)
            yield engines
            failed = sum(engine.state == "failed" for engine in status.engines)
            yield GaugeMetricFamily("pulsecast_engines_failed", "Engines that have failed.", failed)
        if status.role == "publisher":
            behind = sum(worker.lag != 0 for worker in status.fleet)
            yield GaugeMetricFamily("pulsecast_workers", "Live workers.", len(status.fleet))
            yield GaugeMetricFamily("pulsecast_workers_behind", "Not serving the newest.", behind)
            verified = sum(w.verified and w.lag == 0 and not w.held for w in status.fleet)
            held = sum(worker.held for worker in status.fleet)
            yield GaugeMetricFamily("pulsecast_workers_held", "With --pin or --every.", held)
            yield GaugeMetricFamily("pulsecast_rollback_held", "1 or 0.", status.rollback_held)
            yield GaugeMetricFamily("pulsecast_workers_verified", "On the newest.", verified)


def _readiness(step: int | None, engines: list[EngineStatus]) -> tuple[int, bytes]:
    for engine in engines:
        if engine.state == "loading" and time.time() - engine.since > LOADING_S:
            return 503, f"{engine.name} is loading\n".encode()
    return (503, b"serving no version\n") if step is None else (200, b"step %d\n" % step)


def _answer(path: str, status: Status) -> tuple[int, bytes]:
    if path == "/metrics":
        return 200, generate_latest(_Metrics(status))
    if path == "/healthz":
        return 200, b"ok\n"
    if path == "/readyz":
        step = status.step if status.role == "publisher" else status.served_step
        return _readiness(step, status.engines)
    for number, engine in enumerate(status.engines):
        if path == f"/readyz/{number}":
            return _readiness(engine.step, [engine])
    return 404, b"try /metrics, /healthz or /readyz\n"


@contextmanager
def serving(address: str | None, get_status: Callable[[], Status]) -> Iterator[None]:
    """`address` is PORT, which means loopback, or HOST:PORT."""
    if address is None:
        yield
        return
    host, _, port = address.strip().rpartition(":")

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            try:
                code, body = _answer(self.path.partition("?")[0], get_status())
            except NodeError:
                code, body = 503, b"stopping\n"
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
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
