"""The timeline names the worker and the stage that were slow, whatever clocks say."""

import json
import signal
import time
from html.parser import HTMLParser

import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber, attach
from pulsecast.node.publish.timeline import records
from tests.fleet import LOOPBACK, error_line, run, until
from tests.models import Trainee

NAME = "<script>alert('[red]&')</script>"


def timelines(state, *args):
    return json.loads(run("timeline", "--dir", state, "--json", *args).stdout)


def tags_and_text(page):
    parser, tags, text = HTMLParser(), set(), []
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = text.append
    parser.feed(page)
    return tags, "".join(text)


def test_each_stage_is_timed_and_the_slow_worker_named(tmp_path):
    trainee, state = Trainee(), tmp_path / "publisher"
    with (
        BlockingPublisher(state, listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK, name="quick") as quick,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK, name=NAME) as slow,
    ):
        models = {quick: trainee.weights(), slow: trainee.weights()}
        for step in (1, 2, 3):
            with publisher.begin(step) as handover:
                handover.add(trainee.step())
                time.sleep(0.3)
            for worker in (quick, slow)[: 1 if step == 3 else 2]:
                update = worker.wait(step, timeout=30)
                time.sleep(1.5 * (worker is slow and step == 2))
                update.apply_to(models[worker])
                update.verify(models[worker])
            publisher.wait_for(handover.publication, 2 if step < 3 else 1, timeout=30)
        until(lambda: [w.stage for w in records.read_all(state)[-1].slowest][:1] == ["waiting"])
    first, second, third = timelines(state)
    assert (first["step"], second["workers"], second["unfinished"]) == (1, 2, 0)
    assert second["trainer"]["hand-over"] >= 0.3
    assert set(second["fleet"]) == {*records.WORKER_STAGES, "total"}
    worst = second["slowest"][0]
    assert (worst["name"], worst["stage"], worst["finished"]) == (NAME, "waiting", True)
    assert worst["total"] == second["fleet"]["total"]["max"] >= 1.8
    assert second["fleet"]["waiting"]["p50"] < 1.5 <= second["fleet"]["waiting"]["max"]
    assert (third["unfinished"], third["slowest"][0]["name"]) == (1, NAME)

    table = run("timeline", "--dir", state, "--report", tmp_path / "t.html").stdout
    assert f"{NAME} (waiting)" in table
    assert f"{NAME} (unfinished: waiting)" in table
    assert "p90" in run("timeline", "--dir", state, "--step", 2).stdout
    tags, text = tags_and_text((tmp_path / "t.html").read_text())
    assert NAME in text
    assert not tags & {"script", "src", "href", "link"}
    assert error_line(run("timeline", "--dir", state, "--step", 9)).endswith("do: 1, 2, 3")


def test_a_nodes_engine_and_a_frozen_worker(fleet):
    publisher = fleet.publisher()
    assert "Nothing" in run("timeline", "--dir", publisher.invite and publisher.state).stdout
    fleet.worker("loading", publisher.invite, "--on-update", "sleep 1")
    frozen = fleet.worker("frozen", publisher.invite)
    for step in (0, 1):  # by the second, their kernels are loaded
        fleet.train(step)
        publisher.until(lambda step=step: [w.step for w in publisher.status.fleet] == [step] * 2)
    frozen.popen.send_signal(signal.SIGSTOP)
    fleet.train(2)
    publisher.until(lambda: 2 in [worker.step for worker in publisher.status.fleet])
    time.sleep(2)
    frozen.popen.send_signal(signal.SIGCONT)
    found = until(lambda: (t := records.read_all(publisher.state)[-1]).unfinished == 0 and t)
    assert [(w.name, w.stage) for w in found.slowest] == [
        ("frozen", "delivery"),
        ("loading", "waiting"),
    ]
    assert found.slowest[0].stages["delivery"] > 2
    assert "publisher" in error_line(run("timeline", "--dir", frozen.state))


def test_an_attached_process_is_timed_through_its_node(fleet):
    trainee, state = Trainee(), fleet.root / "origin"
    with BlockingPublisher(state, listen=LOOPBACK) as publisher:
        node, model = fleet.worker("node", publisher.invite), trainee.weights()
        node.until(node.takes_readers)
        with attach(node.state) as host:
            for step in (1, 2):
                version = publisher.publish(trainee.step(), step)
                (update := host.wait(step, timeout=30)).apply_to(model)
                update.verify(model)
                publisher.wait_for(version, 1, timeout=30)
            until(lambda: any("verification" in t.fleet for t in records.read_all(state)[1:]))
    assert records.read_all(state)[1].fleet["pause"].max > 0


def test_percentiles_are_by_nearest_rank():
    spread = records.Spread.of([n / 100 for n in range(200, 0, -1)])
    assert (spread.p50, spread.p90, spread.p99, spread.max) == pytest.approx((1, 1.8, 1.98, 2))
