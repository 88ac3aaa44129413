"""Workers never go backwards, and follow a publisher that has lost things."""

import shutil
import time

import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from tests.fleet import LOOPBACK, free_port, until
from tests.models import Trainee


@pytest.mark.parametrize("left", ["everything", "only its key", "a backup", "its memory store"])
def test_a_restarted_publisher_goes_on_with_patches(tmp_path, monkeypatch, left):
    trainee, state = Trainee(), tmp_path / "publisher"
    options = {"listen": f"/ip4/127.0.0.1/tcp/{free_port()}"}
    options["store"] = "memory" if left == "its memory store" else "disk"
    publisher = BlockingPublisher(state, **options).open()
    with BlockingSubscriber(publisher.invite, listen=LOOPBACK) as worker:
        for step in (7, 8):
            shutil.copytree(
                state, tmp_path / str(step), symlinks=True, ignore=shutil.ignore_patterns(".*")
            )
            publisher.publish(trainee.step(), step)
            worker.wait(step, timeout=30)
            until((state / "peers.json").exists)
        publisher.close()
        if left in ("only its key", "a backup"):
            shutil.rmtree(state)
            (tmp_path / "8").rename(state) if left == "a backup" else state.mkdir()
            shutil.copy(tmp_path / "7/key", state)
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() - 5 * 3600)  # and its clock is hours slow
        with BlockingPublisher(state, **options) as publisher:
            version = publisher.publish(trainee.step(), 5)
            update = worker.wait(timeout=40)
            assert (update.step, update.hash) == (5, version.hash)
            assert worker.status().snapshots_applied == 1


def test_a_worker_is_not_taken_back_by_an_older_peer_even_after_a_restart(tmp_path):
    trainee = Trainee()
    disk = {"state_dir": tmp_path / "worker", "store": "disk", "listen": LOOPBACK}
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher:
        publisher.publish(trainee.step(), 1).result()
        shutil.copytree(
            tmp_path / "p", tmp_path / "old", symlinks=True, ignore=shutil.ignore_patterns(".*")
        )
        publisher.publish(trainee.step(), 2).result()
        with BlockingSubscriber(publisher.invite, **disk) as worker:
            worker.wait(2, timeout=30)
    with (
        BlockingPublisher(tmp_path / "old") as old,
        BlockingSubscriber(old.invite, **disk) as worker,
    ):
        until(lambda: old.status().step == 2)
        assert [update.step for update in (worker.wait(timeout=30), worker.latest)] == [2, 2]


def test_two_publishers_on_one_key_raise_an_alarm(tmp_path):
    weights = Trainee().weights()
    with BlockingPublisher(tmp_path / "one", listen=LOOPBACK) as one:
        one.publish(weights, 1).result()
        twin = {"key_file": tmp_path / "one/key", "listen": LOOPBACK}
        with (
            BlockingSubscriber(one.invite, listen=LOOPBACK) as first,
            BlockingSubscriber(first.invite, listen=LOOPBACK) as second,
        ):
            second.wait(timeout=30)
            with BlockingPublisher(tmp_path / "two", bootstrap=second.invite, **twin) as two:
                two.publish(weights, 2).result()
                until(
                    lambda: any(
                        "another publisher" in (n.status().alarm or "")
                        for n in (one, two, first, second)
                    ),
                    30,
                )
