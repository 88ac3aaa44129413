"""Processes that attach to the node on their machine."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, ClosedError, NodeError, StragglersError, attach
from pulsecast.node.tensors.write.parts import Slot
from tests.fleet import LOOPBACK, until
from tests.integrations.tiny import model_of, nudge, same
from tests.models import Trainee, bits, copy_of

READER = """
import sys
from pulsecast.node import attach
for update in attach(sys.argv[1], name="other"):
    update.weights()
    update.mark_served()
"""
# Another user, who makes no check of the node's.
BOLD_STRANGER = """
import os, pathlib, socket, sys
from pulsecast.node.subscribe.attaching import wire
from pulsecast.node.runtime import sockets
address = sockets.address_of(pathlib.Path(sys.argv[1]))
channel = sockets.Channel(socket.socket(socket.AF_UNIX))
os.seteuid(12345)
channel.socket.connect(address)
channel.send(wire.Wait(after=0))
channel.receive(wire.Answer)
"""


@pytest.fixture
def publisher(tmp_path):
    with BlockingPublisher(tmp_path / "origin", listen=LOOPBACK) as publisher:
        yield publisher


@pytest.fixture
def other_reader(tmp_path):
    process = subprocess.Popen([sys.executable, "-c", READER, tmp_path / "node"])
    yield process
    process.kill()
    process.wait()


def shared_files(node):
    links = (path.resolve().name for path in Path(f"/proc/{node.popen.pid}/fd").iterdir())
    return sorted(name.split()[0] for name in links if "memfd" in name)


@pytest.mark.parametrize("store", ["memory", "disk"])
def test_a_reader_starts_first_gets_only_changes_and_finds_a_restarted_node(
    fleet, publisher, store, monkeypatch
):
    trainer, worker, written, real = model_of("moe"), model_of("moe", 1), [], Slot.fill
    monkeypatch.setattr(Slot, "fill", lambda *a: written.append(a[1]) or real(*a))
    with attach(fleet.root / "node") as host:
        assert host.poll() is host.latest is None
        with pytest.raises(TimeoutError, match="no `pulsecast node` is running"):
            host.wait(timeout=0.1)
        node = fleet.worker("node", publisher.invite, "--store", store)
        for step in range(7):
            nudge(trainer)
            version = publisher.publish(trainer, step)
            if step == 3:  # which it skips
                version.result()
                continue
            update = host.wait(**[{}, {"hash": version.hash}, {"step": step}][step % 3], timeout=60)
            update.apply_to(worker)
            assert (update.step, same(trainer, worker)) == (step, True)
            assert bool(written) == (step == 0)
            written.clear()
            publisher.wait_for(version, ["node"], timeout=30)
        assert update.folder is None if store == "memory" else hash_checkpoint(update.folder)
        node.stop(signal.SIGKILL)
        with pytest.raises(NodeError, match="the node has stopped"):
            update.weights()
        node.start()
        assert version_hash(host.wait(timeout=60).weights()) == version.hash
        node.until(lambda: [(e.state, e.step) for e in node.status.engines] == [("serving", 6)])
        with pytest.raises(TimeoutError, match="no step 7"):
            host.wait(7, timeout=0.2)
        threading.Timer(0.2, host.close).start()
        with pytest.raises(ClosedError):
            host.wait(7)


def test_a_version_is_never_torn_while_later_ones_change_the_host_copy(fleet, publisher):
    fleet.worker("node", publisher.invite, "--store", "memory")
    trainee, kept = Trainee(rows=8000), []

    def train():
        for step in range(20):
            publisher.publish(trainee.step(1e-2 if step == 9 else 1e-6), step).result()

    with attach(fleet.root / "node") as host:
        publisher.publish(trainee.weights(), -1)
        kept.append(host.wait(timeout=60))
        training = threading.Thread(target=train)
        training.start()
        while kept[-1].step < 19:
            kept += filter(None, [host.poll()])
            for update in (kept[0], kept[-1]):
                assert version_hash(update.weights()) == update.hash
        training.join()
        assert len(kept) > 2
        assert all(version_hash(update.weights()) == update.hash for update in kept)


def test_changes_are_listed_since_the_update_before(fleet, publisher):
    fleet.worker("node", publisher.invite)
    trainee = Trainee()
    with attach(fleet.root / "node") as host:
        update = host.wait(publisher.publish(trainee.weights()).step, 60)
        mine, count = copy_of(update.weights()), 0
        update.mark_served()
        for name, places, values in host.wait(publisher.publish(trainee.step()).step, 60).changes():
            mine[name].reshape(-1)[places], count = values, count + len(places)
    assert bits(mine) == bits(trainee.weights())
    assert 0 < count < 0.05 * sum(array.size for array in mine.values())


def test_a_host_serves_what_all_readers_do_and_one_that_is_stopped_holds_nothing_up(
    fleet, publisher, other_reader
):
    node, trainee = fleet.worker("node", publisher.invite, "--store", "memory"), Trainee()
    mine = trainee.weights()
    with attach(node.state, name="this") as host:
        node.until(lambda: len(node.status.engines) == 2)
        version = publisher.publish(trainee.step(), 0)
        node.until(lambda: [e.step for e in node.status.engines if e.name == "other"] == [0])
        with pytest.raises(StragglersError):
            publisher.wait_for(version, 1, timeout=0.5)
        host.wait(0).apply_to(mine)
        publisher.wait_for(version, 1, timeout=30)

        other_reader.send_signal(signal.SIGSTOP)
        for step in range(1, 60):
            update = host.wait(publisher.publish(trainee.step(), step).step, 30)
            update.apply_to(mine)
            update.verify(mine)
        node.until(lambda: (node.status.step, node.status.served_step) == (59, 0))
        assert node.status.verified_step is None
        assert len(shared_files(node)) < 40

        other_reader.kill()
        node.until(lambda: node.status.verified_step == 59)
        until(lambda: [(w.step, w.verified) for w in publisher.status().fleet] == [(59, True)])
    del update
    gc.collect()
    for step in (60, 61):
        publisher.publish(trainee.step(), step).result()
    node.until(lambda: shared_files(node) == [] and node.status.engines == [])


def test_only_this_user_can_attach_and_no_room_in_dev_shm_is_needed(fleet, publisher):
    if os.geteuid():
        pytest.skip("needs root")
    script = 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, "-"]
    node = fleet.worker("n" * 100, publisher.invite, "--store", "memory", prefix=prefix)
    weights = {"w": np.arange(3_000_000, dtype=np.int32)}
    with attach(node.state) as host:
        assert bits(host.wait(publisher.publish(weights).step, 60).weights()) == bits(weights)
    asked = subprocess.run([sys.executable, "-c", BOLD_STRANGER, node.state], capture_output=True)
    assert re.search(b"(ConnectionReset|BrokenPipe)Error", asked.stderr)
    stranger = (
        "import os, sys; from pulsecast.node import attach; os.seteuid(12345); attach(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", stranger, node.state], capture_output=True)
    assert b"is another user's" in result.stderr
    with pytest.raises(NodeError, match="is a file"):
        attach(node.state / "state.json")


def test_a_damaged_block_raises_and_the_repaired_version_comes_again(fleet, publisher):
    node, weights = fleet.worker("node", publisher.invite), Trainee().weights()
    with attach(node.state) as host:
        update = host.wait(publisher.publish(weights).step, 60)
        with (update.folder / "model.safetensors").open("r+b") as file:
            file.seek(-10, os.SEEK_END)
            file.write(b"rot")
        with pytest.raises(ValueError, match="is damaged"):
            update.weights()
        assert bits(host.wait(timeout=60).weights()) == bits(weights)
