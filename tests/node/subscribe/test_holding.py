"""Workers that take one step, or every Kth."""

import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, exported, pass_time, until
from tests.models import Trainee, bits


class Swarm:
    def __init__(self, publisher, folder=None):
        self.publisher, self.trainee, self.steps, self._folder = publisher, Trainee(), {}, folder

    def train(self, *steps, rate=2e-6):
        for step in steps:
            self.steps[step] = self.trainee.step(rate)
            version = self.publisher.publish(self.steps[step], step).result()
            if self._folder:
                exported(self._folder, step)
        return version

    def worker(self, invite=None, **options):
        return BlockingSubscriber(invite or self.publisher.invite, listen=LOOPBACK, **options)

    def gives(self, worker, step):
        update = worker.wait(timeout=40)
        assert (update.step, bits(update.weights())) == (step, bits(self.steps[step]))
        update.mark_served()


@pytest.fixture
def swarm(tmp_path):
    options = {"listen": LOOPBACK, "store": "disk", "keep": 3, "tuning": Tuning(lent_s=1.0)}
    with BlockingPublisher(tmp_path / "publisher", **options) as publisher:
        yield Swarm(publisher, tmp_path / "publisher")


@pytest.mark.parametrize("store", ["memory", "disk"])
def test_a_pinned_worker_takes_only_its_step_and_is_no_straggler(swarm, tmp_path, store):
    swarm.train(1)
    options = {"pin": 3, "name": "reference", "store": store, "state_dir": tmp_path / "pinned"}
    with swarm.worker(**options) as pinned, swarm.worker(name="rollout") as rollout:
        for step in range(1, 6):
            version = swarm.train(step) if step > 1 else None
            swarm.gives(rollout, step)
            if step == 3:
                swarm.gives(pinned, 3)
        assert swarm.publisher.wait_for(version, timeout=10) == ["rollout"]
        assert (pinned.poll(), pinned.status().lag, pinned.wait(max_lag=0).step) == (None, 0, 3)
        fleet = {w.name: (w.step, w.lag, w.held) for w in swarm.publisher.status().fleet}
        assert fleet == {"reference": (3, 0, True), "rollout": (5, 0, False)}
        with pytest.raises(TimeoutError, match="reference"):
            swarm.publisher.wait_for(version, ["reference"], timeout=0.1)


def test_a_pinned_worker_passes_later_versions_on_and_keeps_only_so_many(swarm):
    swarm.train(1)
    with swarm.worker(pin=1, keep_patches=4) as pinned:
        swarm.gives(pinned, 1)
        core = pinned._running().service.core
        for step in (2, 3, 4):
            swarm.train(step)
        swarm.publisher.close()
        with swarm.worker(pinned.invite) as late:
            assert bits(late.wait(4, timeout=40).weights()) == bits(swarm.steps[4])
        swarm.publisher.open()
        swarm.train(*range(5, 14))
        until(lambda: pinned.status().newest_step == 13 and len(core.history.versions) <= 5)
        assert bits(pinned.latest.weights()) == bits(swarm.steps[1])


def test_an_earlier_step_comes_from_a_kept_folder_or_from_patches_after_a_pin(swarm):
    swarm.train(1)
    with swarm.worker(pin=1) as first:
        swarm.gives(first, 1)
        swarm.train(2, 3, 4, 5, 6)
        kept = swarm.publisher._running().service.store.kept.orders
        until(lambda: [sequence for _, sequence in kept()] == [4, 5, 6])
        with swarm.worker(pin=2) as second:
            swarm.gives(second, 2)
    with swarm.worker(pin=5) as fifth:
        swarm.gives(fifth, 5)
    with swarm.worker(pin=3) as third:
        problem = until(lambda: third.status().last_error)
        assert problem == "step 3 is gone, or never was; these steps are there: 4, 5, 6"


def test_a_slow_pinned_joiner_outlasts_a_publisher_in_memory_that_moves_on(tmp_path):
    options = {"listen": LOOPBACK, "store": "memory", "upload_limit": 4e6}
    with BlockingPublisher(tmp_path, **options) as publisher:
        swarm = Swarm(publisher)
        swarm.trainee = Trainee(rows=3000, layers=10)
        swarm.train(1)
        with swarm.worker(pin=1) as pinned:
            until(lambda: (download := pinned.status().download) and download.done_bytes)
            swarm.train(2, 3)
            swarm.gives(pinned, 1)


def test_every_kth_step_and_no_other(swarm):
    swarm.train(1, 2, 3, 4, 5)
    until(lambda: len(swarm.publisher._running().service.core.history.kept) == 3)
    with swarm.worker(every=4) as worker:
        swarm.gives(worker, 4)  # from a kept folder
        for steps in ((6, 7, 8), (9, 10, 11, 12), (13, 16)):
            swarm.train(*steps)
            swarm.gives(worker, steps[-1])
        swarm.train(17)
        until(lambda: worker.status().newest_step == 17)
        pass_time(10, swarm.publisher, worker)
        assert (worker.poll(), worker.status().snapshots_applied) == (None, 1)


def test_patches_do_not_pile_up_before_a_distant_step(swarm):
    swarm.train(1)
    with swarm.worker(pin=100, keep_patches=2) as worker:
        until(lambda: worker.status().bytes_received > 500_000)
        follower = worker._running().service.core.follower
        swarm.train(2, 3, 4, rate=0.1)
        until(lambda: worker.status().newest_step == 4 and not follower.path)
        swarm.train(100)
        swarm.gives(worker, 100)


def test_joining_through_a_pinned_worker_does_not_give_its_old_weights(swarm):
    swarm.train(1)
    with swarm.worker(pin=1, keep_patches=2) as pinned:
        swarm.gives(pinned, 1)
        swarm.train(*range(2, 9))
        known = pinned._running().service.core.history.versions
        # Its own step, and those that the publisher has folders of.
        until(lambda: {version.manifest.step for version in [*known.values()]} == {1, 6, 7, 8})
        with swarm.worker(pinned.invite) as late:
            swarm.gives(late, 8)


def test_a_pinned_step_that_was_made_again_meanwhile_is_found(swarm, tmp_path):
    options = {"store": "disk", "state_dir": tmp_path / "worker", "pin": 2}
    swarm.train(1, 2)
    with swarm.worker(**options) as worker:
        swarm.gives(worker, 2)
    swarm.train(1, 2, 3, 4)
    with swarm.worker(**options) as worker:
        until(lambda: worker.latest and bits(worker.latest.weights()) == bits(swarm.steps[2]))


def test_a_pin_can_move_forward_but_not_back(swarm, tmp_path):
    options = {"store": "disk", "state_dir": tmp_path / "worker"}
    swarm.train(1, 2)
    with swarm.worker(pin=2, **options) as worker:
        swarm.gives(worker, 2)
    swarm.train(3, 4, 5)
    with swarm.worker(pin=4, **options) as worker:
        assert (worker.wait(4, timeout=30).step, worker.status().snapshots_applied) == (4, 0)
    with pytest.raises(NodeError, match="has step 4, and a worker never goes back"):
        swarm.worker(pin=2, **options).open()


@pytest.mark.parametrize("options", [{"pin": 1, "every": 2}, {"every": 0}, {"pin": "3"}])
def test_bad_options(options):
    with pytest.raises(NodeError, match=r"pin|every"):
        BlockingSubscriber("invite", **options)
