"""A version that has been replaced, was read in part, or is damaged is never silently given."""

import contextlib
import os
import signal

import numpy as np
import pytest

from pulsecast.codec import CodecError, hash_checkpoint
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError, attach
from tests.fleet import LOOPBACK, error_line, run, sent, until
from tests.models import Trainee, bits, copy_of


def weights(value):
    return {"w": np.full(100_000, value, np.float16)}


def flip_a_bit(folder):
    """As a failing disk does, which leaves the file's times alone."""
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1000, 2)
        byte = file.read(1)[0]
        file.seek(-1000, 2)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class Engine:
    """Takes updates by the manual's loop."""

    def __init__(self):
        self.weights = copy_of(Trainee(seed=1).weights())

    def load(self, update, pieces=None):
        count = 0
        for number, (name, indices, values) in enumerate(update.changes()):
            if number == pieces:
                return None
            self.weights[name].reshape(-1)[indices] = values
            count += len(indices)
        update.mark_served()
        return count


def test_changes_start_from_what_the_engine_has_taken_whole(pair):
    trainee, engine = Trainee(), Engine()
    everything = sum(array.size for array in trainee.weights().values())

    def arrives(source=None, is_sparse=True):
        update = sent(pair, source := source or trainee.step())
        assert (engine.load(update) < everything / 4) == is_sparse
        assert bits(engine.weights) == bits(source)
        return update

    sent(pair, trainee.step())  # handed out, and never looked at
    list(sent(pair, trainee.step()).changes())  # read to its end, and never loaded
    sent(pair, trainee.step()).weights()
    arrives(is_sparse=False)
    sent(pair, trainee.step())
    assert 0 < engine.load(arrives()) < everything / 4  # the same again, as for a second engine
    whole = trainee.weights()
    engine.load(sent(pair, trainee.step()), pieces=2)
    arrives(whole, is_sparse=False)
    arrives()


def test_changes_of_a_version_that_is_handed_out_again_after_damage(tmp_path):
    trainee, engine, disk = Trainee(), Engine(), {"store": "disk", "listen": LOOPBACK}
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, tmp_path / "w", **disk) as worker,
    ):
        engine.load(sent((publisher, worker), trainee.step()))
        sent((publisher, worker), trainee.step()).weights()  # so that the next lists every weight
        update = sent((publisher, worker), trainee.step())
        flip_a_bit(update.folder)
        with pytest.raises(CodecError):
            engine.load(update)
        engine.load(worker.wait(timeout=30))
    assert bits(engine.weights) == bits(trainee.weights())


@pytest.mark.parametrize("damage", ["a bit", "the config"])
def test_a_damaged_folder_is_not_printed_or_served_until_it_is_repaired(fleet, damage):
    publisher = fleet.publisher()
    node, expected = fleet.worker("node", publisher.invite), hash_checkpoint(fleet.train(1))
    node.until(lambda: node.status.served_step == 1)
    publisher.stop()
    if damage == "a bit":
        flip_a_bit(node.state / "current")
        assert "damaged" in error_line(run("wait", "--dir", node.state, "--timeout", 0))
        node.stop()
        node.start()
        node.until(lambda: node.status.running and node.status.damaged)
        assert "damaged" in error_line(run("wait", "--dir", node.state, "--timeout", 0))
        assert node.status.served_step is None
    else:
        node.stop()  # or it could repair this before the command looks
        (node.state / "current/config.json").write_text("{}")
        assert "is damaged" in error_line(run("wait", "--dir", node.state, "--timeout", 0))
        node.start()
        node.until(lambda: "damaged" in node.log)
    publisher.start()
    folder = run("wait", "--dir", node.state, "--timeout", 60).stdout.strip()
    assert hash_checkpoint(folder) == expected
    assert "model_type" in (node.state / folder / "config.json").read_text()
    node.until(lambda: (node.status.served_step, node.status.last_error) == (1, None))


def test_the_step_that_was_just_published_is_the_one_that_a_wait_gives(fleet):
    state = fleet.root / "origin"
    with contextlib.ExitStack() as stack:
        publisher = stack.enter_context(BlockingPublisher(state, listen=LOOPBACK))
        node = fleet.worker("node", publisher.invite, "--store", "memory")
        worker = stack.enter_context(BlockingSubscriber(publisher.invite, listen=LOOPBACK))
        readers = worker, stack.enter_context(attach(node.state))
        for value, step in enumerate([1, 5, 2, 2, 3, "restart", 1]):
            if step == "restart":
                publisher.close()
                publisher = stack.enter_context(BlockingPublisher(state))
                until(lambda publisher=publisher: publisher.status().peers == 2)
                continue
            publication = publisher.publish(weights(value), step)
            for reader in readers:
                assert reader.wait(step, timeout=30).hash == publication.hash, value


def test_a_stored_step_is_not_given_before_the_swarm_has_been_heard(tmp_path):
    disk = {"store": "disk", "listen": LOOPBACK}
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher:
        with BlockingSubscriber(publisher.invite, tmp_path / "w", **disk) as worker:
            sent((publisher, worker), weights(5), 5)
        expected = publisher.publish(weights(2), 2).hash
        with BlockingSubscriber((), tmp_path / "w", **disk) as worker:
            assert worker.wait(2, timeout=30).hash == expected
    with BlockingSubscriber((), tmp_path / "w", **disk) as worker:  # nobody answers
        assert worker.wait(2, timeout=30).hash == expected


@pytest.mark.parametrize("stores", [("memory", "memory"), ("disk", "memory"), ("memory", "disk")])
def test_a_worker_does_not_go_back_after_a_restart(tmp_path, stores):
    def worker(name, invite, store, **options):
        return BlockingSubscriber(invite, tmp_path / name, store=store, listen=LOOPBACK, **options)

    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher:
        with worker("old", publisher.invite, "disk") as old:
            sent((publisher, old), weights(1), 1)
        with worker("w", publisher.invite, stores[0]) as first:
            sent((publisher, first), weights(5), 5)
    with pytest.raises(NodeError, match="never goes back"):
        worker("w", (), stores[1], pin=1).open()
    with worker("old", (), "disk") as old, worker("w", old.invite, stores[1]) as again:
        until(lambda: again.status().bytes_received > 1000 and again.status().last_error)
        with pytest.raises(TimeoutError, match="step 1, is older than a version that it has had"):
            again.wait(timeout=2)
        with BlockingPublisher(tmp_path / "p"):
            assert again.wait(timeout=60).step == 5


def test_status_never_shows_what_a_dead_process_left(fleet):
    publisher = fleet.publisher()
    node = fleet.worker("node", publisher.invite)
    fleet.train(1)
    node.until(lambda: node.status.peers and node.status.served_step == 1)
    for process in (node, publisher):
        process.stop(signal.SIGKILL)
    node.start()
    while not (status := node.status).last_error:
        assert not (status.peers or status.neighbours) and node.popen.poll() is None
