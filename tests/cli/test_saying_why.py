"""An outage shows on the publisher, with its cause, and makes no figure look better."""

import json
import pickle
import shutil
import signal
import subprocess
import time
import urllib.parse
from pathlib import Path

import pytest

from pulsecast.cli.render.status_view import describe
from pulsecast.codec import hash_checkpoint
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError, Status, StragglersError
from pulsecast.node.publish.timeline import records
from tests.fleet import LOOPBACK, free_port, run, until
from tests.integrations.test_engines import Engine, get, running
from tests.models import Trainee

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy/monitoring"
PROMETHEUS = shutil.which("prometheus", path=ROOT / ".s3/bin") or shutil.which("prometheus")


def metric(port, name):
    lines = get(port, "/metrics")[1].splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"pulsecast_{name} "))


@pytest.fixture
def outage(fleet):
    """A dead engine, a failing hook, a frozen worker, and three that are as they should be."""
    port, trainee, broken = free_port(), Trainee(), fleet.root / "broken"
    state = fleet.root / "publisher"
    with BlockingPublisher(state, listen=LOOPBACK, http=port) as publisher:
        invite, ports = publisher.invite, [port, free_port()]
        with running(Engine()) as engine:
            fleet.worker("dead", invite, "--vllm", engine.url, "--http", ports[1])
            fleet.worker("hook", invite, "--on-update", f"test ! -e {broken}")
            fleet.worker("idle", invite, "--store", "memory")
            frozen, left, _ = (fleet.worker(name, invite) for name in ("frozen", "left", "fine"))
            publisher.wait_for(publisher.publish(trainee.step(), 1), workers=5, timeout=90)
            run("fetch", "--bootstrap", invite, "--listen", LOOPBACK, "-o", fleet.root / "fetched")
        broken.touch()
        frozen.popen.send_signal(signal.SIGSTOP)
        left.stop()
        until(lambda: any("no answer" in (w.reason or "") for w in publisher.status().fleet))
        version = publisher.publish(trainee.step(), 2)
        until(lambda: publisher.status().lost)
        yield publisher, version, ports, frozen
        frozen.popen.kill()


def test_the_fleet_view_the_timeline_and_the_metrics_say_why(fleet, outage):
    publisher, version, (port, _), frozen = outage
    state, status = fleet.root / "publisher", publisher.status()
    reasons = {worker.name: worker.reason for worker in status.fleet}
    assert reasons.keys() == {"dead", "hook", "idle", "fine"} and reasons["fine"] is None
    assert "vLLM at" in reasons["dead"] and "exited with status 1" in reasons["hook"]
    assert [(worker.name, worker.step) for worker in status.lost] == [("frozen", 1)]
    counts = [metric(port, f"workers{kind}") for kind in ("", "_behind", "_lost", "_idle")]
    assert counts == [4, 3, 1, 1]
    assert metric(port, 'stage_seconds_count{stage="encoding"}') == 2
    assert metric(port, 'stage_seconds_count{stage="total"}') == 6
    until(lambda: "LOST at step 1" in run("status", "--dir", state).stdout)
    assert all(
        text in run("status", "--dir", state).stdout for text in filter(None, reasons.values())
    )
    with pytest.raises(StragglersError, match=r"dead \(not serving: vLLM.*frozen \(lost") as raised:
        publisher.wait_for(version, workers=9, timeout=0)
    assert raised.value.stragglers == ["dead", "frozen", "hook"]

    def unfinished():
        return {w.name: w.reason for w in records.read_all(state)[-1].slowest if not w.finished}

    until(
        lambda: unfinished() == {"dead": reasons["dead"], "hook": reasons["hook"], "frozen": "lost"}
    )
    assert "; lost" in run("timeline", "--dir", state, "--step", 2).stdout
    frozen.popen.send_signal(signal.SIGCONT)
    until(lambda: not publisher.status().lost and "frozen" not in unfinished())


@pytest.mark.skipif(not PROMETHEUS, reason="needs Prometheus")
def test_the_alerts_and_the_dashboard_on_a_real_prometheus(fleet, outage):
    targets, port = [f"127.0.0.1:{each}" for each in outage[2]], free_port()
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "pulsecast", "static_configs": [{"targets": targets}]}],
    }
    (fleet.root / "prometheus.yml").write_text(json.dumps(config))
    command = [PROMETHEUS, f"--web.listen-address=127.0.0.1:{port}"]

    def ask(route, **query):
        try:
            return json.loads(get(port, f"/api/v1/{route}?{urllib.parse.urlencode(query)}")[1])[
                "data"
            ]
        except (OSError, ValueError):
            return {}

    def raised():
        return {alert["labels"]["alertname"] for alert in ask("alerts").get("alerts", ())}

    with subprocess.Popen(command, cwd=fleet.root, stderr=subprocess.DEVNULL) as server:
        try:
            expected = {"PulsecastWorkersLost", "PulsecastWorkersBehind", "PulsecastEngineFailed"}
            until(lambda: raised() == expected, explain=raised)
            rules = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
            assert {rule["health"] for rule in rules} == {"ok"}
            known = ask("label/__name__/values")
            for rule in rules:  # or a misspelt name would be an alert that never fires
                name = rule["query"].split()[0].partition("{")[0]
                assert name in [*known, "pulsecast_mirror_failing"]
            panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
            for query in (target["expr"] for panel in panels for target in panel["targets"]):
                query = query.replace("$__rate_interval", "1m").replace("$model", ".*")
                until(lambda query=query: ask("query", query=query).get("result"), 30, query.strip)
        finally:
            server.kill()


def test_a_worker_with_no_state_that_comes_back_is_not_lost(tmp_path, fleet):
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK) as publisher:
        version = publisher.publish(Trainee().weights())
        first = fleet.worker("spot", publisher.invite)
        publisher.wait_for(version, timeout=60)
        first.stop(signal.SIGKILL)
        until(lambda: publisher.status().lost)
        with BlockingSubscriber(publisher.invite, listen=LOOPBACK, name="spot"):
            until(lambda: not publisher.status().lost)


def test_a_port_for_metrics_that_is_taken_or_mistyped(tmp_path):
    with BlockingPublisher(tmp_path / "a", listen=LOOPBACK, http=(port := free_port())):
        for http, cause in ((port, "cannot listen"), ("nine", "bad address")):
            with pytest.raises(NodeError, match=cause):
                BlockingPublisher(tmp_path / "b", listen=LOOPBACK, http=http).open()


def test_a_publication_can_go_to_another_process(pair):
    publisher, worker = pair
    copy = pickle.loads(pickle.dumps(publisher.publish(Trainee().weights(), 3)))
    worker.wait(hash=copy.hash, timeout=30).mark_served()
    assert copy.step == 3 and publisher.wait_for(copy, timeout=30)


def evaluator(fleet, invite, *options):
    """Its command is as slow as the test makes it."""
    seen, gate = fleet.root / "seen", fleet.root / "gate"
    wait = f"until test -e {gate}; do sleep 0.05; done"
    command = f'{wait}; echo "$PULSECAST_STEP $PULSECAST_HASH" >> {seen}'
    node = fleet.worker("evaluator", invite, "--every", 2, "--on-update", command, *options)
    return node, gate, lambda: seen.read_text().splitlines() if seen.exists() else []


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_a_slow_evaluator_gets_each_kth_step_once_and_in_order_across_a_restart(fleet, store):
    mirror, expected = fleet.root / "mirror", []
    publisher = fleet.publisher("--mirror", mirror, "--keep-patches", 4)

    def train(steps):
        for step in steps:
            line = f"{step} {hash_checkpoint(fleet.train(step))}"
            expected.extend([line] * (step % 2 == 0))
            publisher.until(lambda step=step: (it := publisher.status.mirror) and it.step == step)

    train([2])
    node, gate, seen = evaluator(fleet, publisher.invite, "--mirror", mirror, "--store", store)
    node.until(lambda: node.status.step == 2)
    train(range(3, 8))
    gate.touch()
    node.until(lambda: node.status.pin == 8)
    node.stop()
    train(range(8, 17))  # which is more than the publisher keeps
    node.start().until(lambda: node.status.pin == 18)
    assert seen() == expected


def test_a_step_that_cannot_be_had_stops_the_evaluator_with_an_error(fleet):
    publisher = fleet.publisher()
    fleet.train(2)
    node, gate, seen = evaluator(fleet, publisher.invite)
    gate.touch()
    node.until(seen)
    fleet.train(6)
    publisher.until(
        lambda: "step 4 is gone, or never was" in str([w.reason for w in publisher.status.fleet])
    )
    time.sleep(0.5)
    assert [line.split()[0] for line in seen()] == ["2"]


@pytest.mark.parametrize(("due", "text"), [(8, "now step 8"), (10, "next step 10")])
def test_an_evaluator_tells_the_step_that_it_has_from_the_one_that_it_awaits(due, text):
    assert f"to multiples of 2, {text}" in describe(Status(role="worker", step=8, every=2, pin=due))


def test_a_worker_that_gives_up_leaves_its_reason_in_the_fleet_view(fleet):
    fleet.train(1)
    publisher = fleet.publisher()
    publisher.reaches(1)
    given = "--dir", fleet.root / "part", "--bootstrap", publisher.invite, "--listen", LOOPBACK
    assert run("node", *given, "--only", "layer.3.*").returncode == 1
    until(lambda: "layer.3.*" in run("status", "--dir", publisher.state).stdout)
