"""Workers never go backwards, and follow a publisher that has lost things."""

import os
import shutil
import signal
import time

import pytest

from pulsecast.codec import hash_checkpoint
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


def test_a_worker_that_has_lost_its_manifests_is_not_taken_back_either(tmp_path):
    trainee, state = Trainee(), tmp_path / "worker"
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher:
        publisher.publish(trainee.step(), 1).result()
        ignored = shutil.ignore_patterns(".*")
        shutil.copytree(tmp_path / "p", tmp_path / "old", symlinks=True, ignore=ignored)
        newest = publisher.publish(trainee.step(), 2).hash
        with BlockingSubscriber(publisher.invite, state, store="disk", listen=LOOPBACK) as worker:
            worker.wait(2, timeout=30)
    shutil.rmtree(state / "manifests")
    with (
        BlockingPublisher(tmp_path / "old") as old,
        BlockingSubscriber(old.invite, state, store="disk", listen=LOOPBACK) as worker,
    ):
        until(lambda: worker.latest or "older" in (worker.status().last_error or ""))
        assert hash_checkpoint(state / "current") == newest
        old._finish(linger=False)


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


def with_clock(folder, hours):
    """A command prefix under which Python's wall clock is that far off."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import time; now = time.time; time.time = lambda: now() + {hours} * 3600"
    )
    return ["env", f"PYTHONPATH={folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"]


@pytest.mark.timeout(0 if "PULSECAST_TEST_AWAY_S" in os.environ else 240)
def test_workers_wait_out_an_absent_publisher_with_clocks_hours_apart(fleet):
    """PULSECAST_TEST_AWAY_S=300 makes it minutes. The publisher's clock also goes back."""
    publisher = fleet.publisher(prefix=with_clock(fleet.root / "fast", 7))
    workers = [
        fleet.worker(
            f"w{hours}", publisher.invite, prefix=with_clock(fleet.root / f"c{hours}", hours)
        )
        for hours in (-9, 20)
    ]
    fleet.train(1)
    for worker in workers:
        fleet.holds(worker, 1)
        assert not worker.status.stale
    publisher.stop(signal.SIGKILL)
    away_s = float(os.environ.get("PULSECAST_TEST_AWAY_S", 0))
    for worker in workers:
        worker.until(
            lambda w=worker: w.status.stale and w.status.heartbeat_age_s > away_s, away_s + 60
        )
    fleet.train(2)
    fleet.publisher()
    for worker in workers:
        fleet.holds(worker, 2)
        worker.until(lambda w=worker: not w.status.stale)
        assert worker.status.snapshots_applied == 1
