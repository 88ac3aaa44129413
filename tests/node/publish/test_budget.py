"""A budget holds, sends the largest differences first, and pays off what it owes."""

import numpy as np
import pytest

from pulsecast.codec import CodecError, version_hash
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.patch.budget import BudgetedWeights
from pulsecast.node import BlockingPublisher, BlockingSubscriber, Budget
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, pass_time, run, until
from tests.models import Trainee


def trimmed(old, new, count, **budget):
    weights = BudgetedWeights(ArrayWeights(old), ArrayWeights(new), Budget(share=1, **budget))
    weights.allow(count)
    return np.concatenate([weights.read(b) for b in weights.layout.blocks]).view("f4").tolist()


def test_the_largest_go_first_and_patterns_exempt_or_favour_tensors():
    old = {"a": np.zeros(3, "f4"), "b": np.zeros(3, "f4")}
    new = {"a": np.array([1, -8, 4], "f4"), "b": np.array([2, 2, 2], "f4")}
    assert trimmed(old, new, 2) == [0, -8, 4, 0, 0, 0]
    assert trimmed(old, new, 4) == [0, -8, 4, 2, 2, 0]
    assert trimmed(old, new, 1, exempt="b*") == [0, -8, 0, 2, 2, 2]
    assert trimmed(old, new, 4, weights={"b": 3}) == [0, -8, 0, 2, 2, 2]


@pytest.mark.parametrize("budget", [Budget(size_bytes=3000), Budget(share=0.003)], ids=str)
def test_it_holds_and_the_trainers_weights_arrive_once_training_stops(tmp_path, budget):
    trainee, tuning = Trainee(), Tuning(step_range_s=(8, 8))  # no paying off between these steps
    with (
        BlockingPublisher(tmp_path, listen=LOOPBACK, budget=budget, tuning=tuning) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber,
    ):
        publisher.publish(trainee.weights())
        before = subscriber.wait(timeout=30).weights()
        for step in range(1, 5):
            version = publisher.publish(trainee.step(), step).result()
            update = subscriber.wait(step, timeout=30)
            after = update.weights()
            sent = sum(int((before[n].view("u2") != after[n].view("u2")).sum()) for n in after)
            weights = sum(array.size for array in after.values())
            assert version_hash(after) == version.hash != version_hash(trainee.weights())
            if budget.share:
                assert sent == int(budget.share * weights)
            else:
                assert 2400 < version.patch_bytes <= 3000
            assert subscriber.status().owed_weights == version.owed_weights > 0
            before = after
        publisher.publish(trainee.step(), 5).result()
        wanted = version_hash(trainee.weights())
        until(lambda: pass_time(2, publisher, subscriber) or subscriber.latest.hash == wanted)
        assert (subscriber.latest.step, subscriber.status().owed_weights) == (5, 0)


def test_status_says_that_the_fleet_lags_the_trainer(fleet):
    publisher = fleet.publisher("--budget", "1kB", "--budget-exempt", "norm.*")
    for step in (1, 2):
        fleet.train(step, rate=1e-4)
        publisher.reaches(step)
    assert "lags the trainer by" in run("status", "--dir", publisher.state).stdout
    run("rollback", "--dir", publisher.state, fleet.run_dir / "step_0002", "--step", 9)
    publisher.reaches(9)
    assert publisher.status.hash == version_hash(fleet.trainee.weights())  # in full, at once


@pytest.mark.parametrize("bad", [{}, {"share": 0}, {"share": 2}, {"size_bytes": 10}])
def test_a_senseless_budget_is_refused(bad):
    with pytest.raises(CodecError, match="budget"):
        Budget(**bad)


def test_a_pattern_that_matches_nothing_is_pointed_out(tmp_path, caplog):
    budget = Budget(share=0.1, exempt=["*nrom*", "*norm*"])
    with BlockingPublisher(tmp_path, listen=LOOPBACK, budget=budget) as publisher:
        publisher.publish(Trainee().weights())
    assert caplog.messages == ["the budget's pattern '*nrom*' matches no tensor"]
