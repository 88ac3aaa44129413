"""A crash leaves the old version or the new; a full or rotting disk is reported and healed."""

import errno
import itertools
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.codec.files import durable
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.store.folders import Folders, current_folder
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, error_line, exported, run, until
from tests.models import Trainee, files_of

OPERATIONS = ("write_parts", "sync_file", "sync_folder", "rename")


class PowerCut:
    """Fails the Nth storage operation under `root` and all later ones, and drops unsynced data."""

    def __init__(self, monkeypatch, root, fail_at):
        self.root, self.left, self.unsynced = root, fail_at, set()
        for name in OPERATIONS:
            monkeypatch.setattr(durable, name, self._wrapped(name, getattr(durable, name)))

    def drop_unsynced(self):
        for path in self.root.rglob("*"):
            if path.is_file() and path.stat().st_ino in self.unsynced:
                os.truncate(path, 0)

    def _wrapped(self, name, operation):
        def wrapped(subject, *rest):
            is_open = isinstance(subject, int)
            path = Path(f"/proc/self/fd/{subject}").readlink() if is_open else subject
            if not path.is_relative_to(self.root) or "status.json" in path.name:
                return operation(subject, *rest)
            self.left -= 1
            if self.left < 0:
                raise OSError(errno.EIO, "the power is off")
            operation(subject, *rest)
            if is_open:
                note = self.unsynced.add if name == "write_parts" else self.unsynced.discard
                note(os.fstat(subject).st_ino)
            return None

        return wrapped


def on_disk(invite, state):
    return BlockingSubscriber(invite, state, store="disk", listen=LOOPBACK)


@pytest.fixture
def versions():
    trainee = Trainee(rows=8, layers=1)
    return trainee.weights(), trainee.step(0.01)


@pytest.mark.parametrize("route", ["patch", "snapshot"])
def test_a_worker_survives_a_power_cut_at_every_storage_operation(tmp_path, versions, route):
    old, new = map(version_hash, versions)
    saved, state = tmp_path / "saved", tmp_path / "worker"
    with BlockingPublisher(tmp_path / "publisher", listen=LOOPBACK) as publisher:
        publisher.publish(versions[0], 0)
        with on_disk(publisher.invite, saved) as worker:
            worker.wait(0, timeout=30)
        if route == "snapshot":
            shutil.rmtree(saved / "manifests")
        publisher.publish(versions[1], 1).result()
        for fail_at in itertools.count():
            shutil.rmtree(state, ignore_errors=True)
            shutil.copytree(saved, state, symlinks=True)
            with pytest.MonkeyPatch.context() as patch:
                cut = PowerCut(patch, state, fail_at)
                try:
                    with on_disk(publisher.invite, state) as worker:
                        until(
                            lambda cut=cut, worker=worker: cut.left < 0 or worker.status().step == 1
                        )
                except NodeError:
                    assert cut.left < 0
            cut.drop_unsynced()
            assert hash_checkpoint(state / "current") in ((old, new) if cut.left < 0 else (new,))
            with on_disk(publisher.invite, state) as worker:
                assert hash_checkpoint(worker.wait(1, timeout=30).folder) == new
            if cut.left >= 0:
                break
    assert fail_at > 10


def test_a_publisher_survives_a_power_cut_at_every_storage_operation(tmp_path, versions):
    state = tmp_path / "publisher"
    with BlockingPublisher(state, listen=LOOPBACK) as publisher:
        publisher.publish(versions[0], 0)
    for fail_at in itertools.count():
        with BlockingPublisher(state, listen=LOOPBACK) as publisher:
            assert publisher.publish(versions[0], 0).hash == version_hash(versions[0])
        assert hash_checkpoint(state / "current") == version_hash(versions[0])
        announced = None
        with pytest.MonkeyPatch.context() as patch:
            publisher = BlockingPublisher(state, listen=LOOPBACK, store="disk").open()
            cut = PowerCut(patch, state, fail_at)
            try:
                announced = publisher.publish(versions[1], 1).result()
                until(lambda cut=cut: cut.left < 0 or current_folder(state).step == 1)
            except NodeError:
                assert cut.left < 0
            publisher._finish(linger=False)
        cut.drop_unsynced()
        assert hash_checkpoint(state / "current") in map(version_hash, versions)
        if announced:  # then it must not be lost
            with BlockingPublisher(state, listen=LOOPBACK) as publisher:
                until(lambda node=publisher: node.status().step == 1)
        if cut.left >= 0:
            break
    assert fail_at > 10


@pytest.mark.timeout(0 if "PULSECAST_TEST_KILLS" in os.environ else 240)
def test_random_kills(fleet):
    """PULSECAST_TEST_KILLS=200 makes it a long run."""
    rng, publisher = random.Random(0), fleet.publisher()
    nodes, hashes = [publisher, fleet.worker("worker", publisher.invite)], set()
    for step in range(int(os.environ.get("PULSECAST_TEST_KILLS", 3)) + 1):
        victim = rng.choice(nodes)
        patches = set((victim.state / "patches").glob("*"))
        hashes.add(hash_checkpoint(fleet.train(step)))
        if step:  # as the patch lands, give or take, which is when it is writing
            victim.until(lambda v=victim, p=patches: set((v.state / "patches").glob("*")) - p)
            time.sleep(rng.random() * 0.03)
            victim.stop(signal.SIGKILL)
            assert hash_checkpoint(victim.state / "current") in hashes
            victim.start()
        for node in nodes:
            fleet.holds(node, step)


def fill_disk(monkeypatch, state):
    write_parts = durable.write_parts

    def full(descriptor, parts, offsets):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if sum(map(len, parts)) > 100_000 and path.is_relative_to(state):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_parts(descriptor, parts, offsets)

    monkeypatch.setattr(durable, "write_parts", full)


def test_a_full_disk_is_reported_and_heals(tmp_path, monkeypatch):
    trainee, state = Trainee(), tmp_path / "worker"
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        on_disk(publisher.invite, state) as worker,
    ):
        old = publisher.publish(trainee.weights(), 0).hash
        worker.wait(0, timeout=30)
        with monkeypatch.context() as patch:
            fill_disk(patch, state)
            new = publisher.publish(trainee.step(), 1).hash
            until(lambda: "disk is full" in (worker.status().last_error or ""))
            assert hash_checkpoint(state / "current") == old
        assert hash_checkpoint(worker.wait(1, timeout=30).folder) == new


def test_a_publisher_can_close_while_a_neighbour_cannot_store_what_it_fetches(
    tmp_path, monkeypatch
):
    state, tuning = tmp_path / "worker", Tuning(linger_s=3.0)  # longer than the worker's retry
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK, tuning=tuning) as publisher:
        worker = on_disk(publisher.invite, state).open()
        fill_disk(monkeypatch, state)
        publisher.publish(Trainee().weights())
        until(lambda: "disk is full" in (worker.status().last_error or ""))
    assert worker.latest is None
    worker.close()


def flip(path, at):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)


@pytest.mark.parametrize("where", ["weights", "header", "config", "blobs", "manifests"])
def test_a_flipped_bit_is_found_at_start_and_repaired_by_one_block_at_most(tmp_path, where):
    state, source = tmp_path / "worker", tmp_path / "p"
    with BlockingPublisher(source, listen=LOOPBACK, files={"config.json": b"{}" * 20}) as publisher:
        publisher.publish(Trainee().weights())
        with on_disk(publisher.invite, state) as worker:
            worker.wait(timeout=30)
        weights, config = state / "current/model.safetensors", state / "current/config.json"
        targets = {"weights": [weights], "header": [weights], "config": [config]}
        for path in targets.get(where) or (state / where).iterdir():
            flip(path, 700_000 if where == "weights" else 30)
        with on_disk(publisher.invite, state) as worker:
            assert files_of(worker.wait(timeout=30).folder) == files_of(exported(source, 0))
            assert worker.status().bytes_received < (300_000 if where == "weights" else 10_000)


@pytest.mark.parametrize("node", ["worker", "publisher"])
def test_a_flipped_bit_is_found_on_use(tmp_path, node):
    trainee = Trainee()
    with (
        BlockingPublisher(tmp_path / "publisher", listen=LOOPBACK) as publisher,
        on_disk(publisher.invite, tmp_path / "worker") as worker,
    ):
        publisher.publish(trainee.weights(), 0)
        worker.wait(0, timeout=30)
        flip(exported(tmp_path / node, 0) / "model.safetensors", 700_000)
        publisher.publish(trainee.step(), 1)
        assert hash_checkpoint(worker.wait(1, timeout=30).folder) == version_hash(trainee.weights())


def test_an_interrupted_snapshot_resumes(tmp_path):
    state = tmp_path / "worker"
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher:
        version = publisher.publish(Trainee(layers=12).weights()).result()
        with BlockingSubscriber(
            publisher.invite, state, store="disk", listen=LOOPBACK, download_limit=1e6
        ) as worker:
            until(lambda: (d := worker.status().download) and d.done_bytes > 0.6 * d.total_bytes)
        with on_disk(publisher.invite, state) as worker:
            assert worker.wait(timeout=30).hash == version.hash
            assert worker.status().bytes_received < 0.35 * version.model_bytes


def test_a_flipped_bit_that_a_reader_finds_is_repaired_and_never_rolled_back_to(tmp_path):
    trainee, state = Trainee(), tmp_path / "p"
    with (
        BlockingPublisher(state, listen=LOOPBACK) as publisher,
        on_disk(publisher.invite, tmp_path / "w") as worker,
    ):
        version = publisher.publish(trainee.weights(), 0)
        update, first = worker.wait(timeout=30), exported(state, 0).resolve()
        flip(update.folder / "model.safetensors", 700_000)
        with pytest.raises(CheckpointError, match="damaged"):
            update.weights()
        assert version_hash(worker.wait(timeout=30).weights()) == version.hash

        publisher.publish(trainee.step(), 1)
        until(lambda: publisher.status().step == 1)
        flip(first / "model.safetensors", 700_000)
        assert "damaged" in error_line(run("rollback", "--dir", state))


def test_damage_found_the_moment_that_a_version_is_handed_out_is_repaired(tmp_path):
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        on_disk(publisher.invite, tmp_path / "w") as worker,
    ):
        handed_out, role = [], worker._running().service.role

        def read_at_once(local, hand_out=role.applied):
            hand_out(local)
            handed_out.append(worker.latest)
            if len(handed_out) == 1:
                flip(local.folder / "model.safetensors", 700_000)
                with pytest.raises(CheckpointError, match="damaged"):
                    worker.latest.weights()

        role.applied = read_at_once
        version = publisher.publish(Trainee().weights(), 0)
        until(lambda: len(handed_out) == 2)
        assert version_hash(worker.wait(timeout=30).weights()) == version.hash


@pytest.mark.parametrize("is_freed", [True, False])
def test_a_publisher_whose_disk_was_full_closes_on_its_last_version_or_says_so(
    tmp_path, monkeypatch, is_freed
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainee = Trainee()
    publisher = BlockingPublisher(tmp_path, listen=LOOPBACK, store="disk").open()
    publisher.publish(trainee.step(), 0).result()
    monkeypatch.setattr(Folders, "commit", full)
    last = [publisher.publish(trainee.step(), step).hash for step in range(1, 11)][-1]
    until(lambda: "disk is full" in (publisher.status().last_error or ""))
    if is_freed:
        monkeypatch.undo()
        publisher.close()
    else:
        with pytest.raises(NodeError, match=r"`current` is not that step yet \(the disk is full"):
            publisher.close()
        monkeypatch.undo()
        with BlockingPublisher(tmp_path) as publisher:
            exported(tmp_path, 10)
    assert hash_checkpoint(tmp_path / "current") == last
