"""Several models on one node, each from a trainer of its own."""

import json
import time

import numpy as np
import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.node import BlockingSubscriber, NodeError, attach, read_status
from pulsecast.node.publish.timeline import records
from pulsecast.node.subscribe.models import Models
from tests.fleet import LOOPBACK, error_line, free_port, run, until
from tests.integrations.test_engines import Engine, get, running
from tests.models import Trainee, bits, save
from tests.node.models.swarms import gets


def step_of(node, model):
    path = node.state / "models" / model / "state.json"
    return read_status(node.state, model).served_step if path.exists() else None


def test_the_commands_from_a_grant_to_a_rollback(fleet):
    hub, mirror, port = fleet.publisher(), fleet.root / "mirror", free_port()
    node = fleet.worker(
        "node", hub.invite, "--model", "default", "--model", "lora-*", "--http", port
    )
    fleet.train(1)
    fleet.holds(node, 1)
    runs, trainee, hashes = fleet.root / "runs", Trainee(1), {}
    runs.mkdir()
    for model in ("lora-a", "other"):
        made = run("grant", "--dir", hub.state, "--model", model, "-o", fleet.root / model)
        assert f"may publish '{model}'" in made.stdout, made.stderr
    trainer = fleet._start(
        "lora-a", ["publish", runs, "--mirror", mirror, "--keep", 1], LOOPBACK, {}
    )
    for step in (1, 2, 3):
        folder = save(trainee.step(), fleet.root / "new").rename(runs / f"step_{step}")
        hashes[step] = hash_checkpoint(folder)
        node.until(lambda step=step: step_of(node, "lora-a") == step)
        trainer.until(lambda step=step: trainer.status.mirror.step == step)
    here, there = ("--dir", node.state, "--model", "lora-a"), ("--dir", trainer.state)
    assert hash_checkpoint(run("wait", *here, "--step", 3).stdout.strip()) == hashes[3]
    assert json.loads(run("status", *here, "--json").stdout)["patches_applied"] == 2
    assert "lora-a" in run("status", "--dir", node.state).stdout
    assert "those with names: lora-a" in error_line(
        run("status", "--dir", node.state, "--model", "other")
    )
    assert 'pulsecast_step{model="lora-a"} 3.0' in (text := get(port, "/metrics")[1])
    assert "pulsecast_step 1.0" in text
    assert [get(port, f"/readyz{q}")[1] for q in ("", "?model=lora-a")] == ["step 1\n", "step 3\n"]
    with attach(node.state, model="lora-a") as host:
        assert (host.wait(timeout=30).model, host.latest.hash) == ("lora-a", hashes[3])
    trainer.until(lambda: records.read_all(trainer.state)[-1].workers == 1)
    assert "node" in run("timeline", *there, "--model", "lora-a").stdout
    assert "publishes 'lora-a'" in error_line(run("timeline", *there, "--model", "other"))
    listed = json.loads(run("versions", "--mirror", mirror, "--model", "lora-a", "--json").stdout)
    assert {each["step"]: each["hash"] for each in listed} == hashes
    fetching = "fetch", "--bootstrap", hub.invite, "--listen", LOOPBACK, "--model", "lora-a"
    assert hashes[2] in run(*fetching, "--mirror", mirror, "--step", 2, "-o", runs / "x").stdout
    assert hashes[1] in run("rollback", *there, "--model", "lora-a", "--step", 1).stdout
    node.until(lambda: read_status(node.state, "lora-a").hash == hashes[1])
    assert "these steps are there" in error_line(run("rollback", *there, "--step", 77))
    assert not [*trainer.state.glob(".rollback*")]
    assert node.stop() == 0
    trainer.until(lambda: not (trainer.status.fleet or trainer.status.lost))


def test_the_swarms_key_stays_off_every_running_node(fleet):
    swarm, runs = fleet.root / "swarm", fleet.run_dir
    run("init", "--dir", swarm, "--listen", LOOPBACK)
    run("grant", "--dir", swarm, "--model", "math", "-o", fleet.root / "first")
    first = fleet._start("first", ["publish", runs], LOOPBACK, {})
    node = fleet.worker("node", first.invite, "--model", "math")
    fleet.train(1)
    node.until(lambda: step_of(node, "math") == 1)
    assert "try --model with: math" in error_line(run("wait", "--dir", node.state))
    given = "--dir", swarm, "--bootstrap", node.invite
    made = run("grant", *given, "--model", "math", "-o", fleet.root / "second")
    assert "in place of the last key" in made.stdout and not made.stderr
    assert first.popen.wait(20) == 1 and "granted to another key" in first.log
    fleet.train(2)
    second = fleet._start("second", ["publish", runs], LOOPBACK, {})
    node.until(lambda: step_of(node, "math") == 2)
    assert read_status(node.state, "math").patches_applied == 1
    (worker,) = second.until(lambda: second.status.fleet)
    new = run("rotate", *given, "--keep", worker.id).stdout.strip()
    node.until(lambda: "this node stays" in node.log)
    fleet.train(3)
    node.until(lambda: step_of(node, "math") == 3)
    joiner = fleet.worker("joiner", node.invite, "--model", "math", "--bootstrap", new)
    joiner.until(lambda: step_of(joiner, "math") == 3)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "a/b", ".x", "a b", "é", "x" * 65, "a\0", 3]
)
def test_a_name_that_could_be_no_folder_of_its_own(tmp_path, name):
    for call in (BlockingSubscriber, attach, read_status):
        with pytest.raises(NodeError, match="is not a model's name"):
            call(tmp_path, model=name)
    assert not [*tmp_path.iterdir()]


def test_a_model_that_nobody_may_publish_is_named(swarm, caplog):
    swarm.grant("math")
    worker = swarm.worker("maths")
    with pytest.raises(
        TimeoutError, match=r"no trainer has been granted 'maths'; those known: math"
    ):
        worker.wait(timeout=3)
    until(lambda: "no trainer has been granted 'maths'" in caplog.text)
    gets(worker, swarm.trainer("maths"), Trainee().weights())


def test_a_trainer_that_reaches_no_member_says_so(swarm, caplog):
    folder = swarm.grant("math")
    swarm.hub.close()
    swarm.trainer("math", folder).publish(Trainee().weights()).result()
    until(lambda: "no member of the swarm is linked to this trainer" in caplog.text)


def test_a_reader_of_a_model_that_its_node_lacks_is_told_which(tmp_path):
    with attach(tmp_path, model="typo") as host, pytest.raises(TimeoutError, match="--model typo"):
        host.wait(timeout=0)


def test_a_joiner_finds_a_model_whose_trainer_has_gone(swarm):
    trainer, first = swarm.trainer("math"), swarm.worker("math")
    update = gets(first, trainer, Trainee().weights())
    trainer.close()
    assert swarm.worker("math").wait(timeout=30).hash == update.hash


def test_a_snapshot_holds_up_no_other_models_patch_on_the_same_link(swarm):
    """The trainers cannot be dialled, so all comes through one neighbour's slow uplink."""
    hidden = {"announce": "/ip4/127.0.0.1/tcp/1"}
    trainee, small = Trainee(), swarm.trainer("small", **hidden)
    options = {"listen": LOOPBACK, "store": "memory"}
    names, large = ["small", "large"], {"w": np.random.default_rng(0).bytes(40 << 20)}
    large = {"w": np.frombuffer(large["w"], np.uint8)}
    relay = Models(swarm.hub.invite, swarm.root / "relay", names, upload_limit=4e6, **options)
    swarm.enter_context(relay).start(lambda _: None)
    gets(relay.nodes["small"], small, trainee.step())
    gets(relay.nodes["large"], swarm.trainer("large", **hidden), large)
    far = Models(relay.root.invite, swarm.root / "far", names, **options, **hidden)
    swarm.enter_context(far).start(lambda _: None)
    far.nodes["small"].wait(0, timeout=30)
    until(lambda: far.nodes["large"].status().download)
    for _ in range(3):
        gets(far.nodes["small"], small, trainee.step())
    assert far.nodes["large"].latest is None
    assert bits(far.nodes["large"].wait(timeout=60).weights()) == bits(large)
    assert [n.name for n in far.nodes["small"].status().neighbours if n.step is not None]


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_an_engine_gets_its_base_first_and_every_adapter_after_a_restart(swarm, fleet, flag):
    trainee, labels = Trainee(), {}

    def publish(model, trainer):
        folder = save({"q.lora_A.weight": trainee.step()["embed.weight"]}, swarm.root / "new")
        for name in ("model.safetensors", "config.json"):
            (folder / name).rename(folder / f"adapter_{name}")
        labels[model] = (version := trainer.publish(folder).result()).step, hash_checkpoint(folder)
        assert version.hash == labels[model][1]

    def is_current():
        shown = [f"{m}={step}-{name[:16]}" for m, (step, name) in sorted(labels.items())]
        has_all = all(engine.adapters.get(model) == name for model, (_, name) in labels.items())
        return (
            has_all and engine.label == ";".join([f"0-{base[:16]}", *shown]) and not engine.paused
        )

    trainers = {model: swarm.trainer(model) for model in ("a.1", "a.2")}
    with running(Engine()) as engine:
        node = fleet.worker(
            "node", swarm.hub.invite, "--model=default", "--model=*", flag, engine.url
        )
        swarm.trainer("reference").publish(trainee.weights())
        for model, trainer in trainers.items():
            publish(model, trainer)
        node.until(lambda: (node.state / "models/a.2/status.json").exists())
        node.until(lambda: read_status(node.state, "a.2").step == 0)
        time.sleep(1.5)
        assert not engine.adapters
        swarm.hub.publish(weights := trainee.step())
        base = version_hash(weights)
        node.until(is_current)
        publish("a.1", trainers["a.1"])
        node.until(is_current)
        engine.restart()
        engine.answered_with.clear()
        node.until(is_current)
        assert engine.weights == base and "reference" not in engine.adapters
        node.until(lambda: [step_of(node, model) for model in trainers] == [1, 0])
