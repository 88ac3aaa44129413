"""`Publisher` and `Subscriber`, on real libp2p in one process."""

import asyncio
import threading

import numpy as np
import pytest
import torch

from pulsecast.codec import CheckpointError, version_hash
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.table import digest
from pulsecast.codec.patch import frames
from pulsecast.node import (
    BlockingPublisher,
    BlockingSubscriber,
    ClosedError,
    NodeError,
    Publisher,
    Subscriber,
)
from pulsecast.node.options import Options
from pulsecast.node.publish.encoder import Encoder
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.store import Store
from pulsecast.protocol.history import History
from pulsecast.protocol.wire.messages import WantBlock
from tests.fleet import LOOPBACK, until
from tests.models import Trainee, bits, copy_of, files_of, save


def test_the_asyncio_forms_keep_a_module_in_step(tmp_path):
    trainer, worker = (torch.nn.Linear(400, 400).bfloat16() for _ in range(2))

    async def main():
        async with (
            Publisher(tmp_path, listen=LOOPBACK) as publisher,
            Subscriber(publisher.invite, listen=LOOPBACK) as subscriber,
        ):
            version = await publisher.publish(trainer, step=10)
            async for update in subscriber:
                update.apply_to(worker)
                assert (update.step, update.hash) == (version.step, version.hash)
                assert version_hash(worker.state_dict()) == version_hash(trainer.state_dict())
                if update.step == 13:
                    return
                trainer.weight.data[update.step] += 1
                version = await publisher.publish(trainer, step=update.step + 1)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_what_was_handed_over_is_published_whatever_the_trainer_does_next(pair):
    publisher, subscriber = pair
    trainee = Trainee()
    for step in range(3):
        weights = trainee.step()
        expected = copy_of(weights)
        publisher.publish(iter(weights.items()), step=step)
        for array in weights.values():
            array[...] = 0
        assert bits(subscriber.wait(step, timeout=30).weights()) == bits(expected)


def test_an_iterator_that_refills_one_buffer_is_not_taken_for_tied_weights(pair):
    def refilled():
        buffer = np.empty(100, np.float32)
        for number in range(3):
            buffer[:] = number
            yield f"t{number}", buffer

    pair[0].publish(refilled())
    weights = pair[1].wait(timeout=30).weights()
    assert {name: array[0] for name, array in weights.items()} == {"t0": 0, "t1": 1, "t2": 2}


def test_repeated_hashes_and_changed_layouts_are_followed_by_patches(pair):
    publisher, subscriber = pair
    trainee = Trainee()
    first, second = trainee.weights(), trainee.step()
    reshaped = {
        **second,
        "extra": np.arange(5),
        "norm.weight": second["norm.weight"].reshape(2, -1),
    }
    for step, weights in enumerate([first, first, second, first, reshaped, second]):
        publisher.publish(weights, step=step, new_layout=step == 5)
        assert bits(subscriber.wait(step, timeout=30).weights()) == bits(weights)
    assert subscriber.status().snapshots_applied == 1


def test_a_trainer_that_outruns_the_publisher_has_its_versions_merged(pair):
    publisher, subscriber = pair
    weights = Trainee(rows=2048).weights()
    publications = []
    for step in range(30):
        weights["embed.weight"][step] = step
        publications.append(publisher.publish(weights, step=step))
    assert subscriber.wait(29, timeout=30).hash == version_hash(weights)
    assert publications[-1].result().sequence < 30
    assert all(publication.result().step >= publication.step for publication in publications)


def test_closing_a_publisher_sees_its_last_version_delivered(tmp_path):
    trainee = Trainee()
    publisher = BlockingPublisher(tmp_path, listen=LOOPBACK).open()
    with BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber:
        publisher.publish(trainee.weights())
        subscriber.wait(timeout=30)
        publisher.publish(trainee.step(1.0))
        publisher.close()
        assert subscriber.poll().hash == version_hash(trainee.weights())


def test_bad_input_is_refused_and_the_publisher_goes_on(pair):
    publisher, subscriber = pair
    for bad in (
        7,
        np.ones(3),
        {"w": "text"},
        {},
        [("w", np.ones(1))] * 2,
        {"__metadata__": np.ones(1)},
    ):
        with pytest.raises((CheckpointError, NodeError)):
            publisher.publish(bad)
    with pytest.raises(NodeError, match="integer"):
        publisher.publish({"w": np.ones(1)}, step=1.5)
    with pytest.raises(TimeoutError, match="no new version"):
        subscriber.wait(timeout=0.05)
    publisher.publish({"w": np.ones(1)})
    assert subscriber.wait(timeout=30).step == 0


def test_unpublished_steps_are_not_lost_and_a_late_joiner_gets_frozen_tensors(pair):
    publisher, early = pair
    trainee, frozen = Trainee(), {"frozen": np.arange(100_000)}
    for step in (0, 2, 4):
        trainee.step()  # this one is never published
        weights = trainee.step() | frozen
        publisher.publish(weights, step)
        assert bits(early.wait(step, timeout=30).weights()) == bits(weights)
    with BlockingSubscriber(early.invite, listen=LOOPBACK) as late:
        assert bits(late.wait(4, timeout=30).weights()) == bits(weights)


def test_a_publisher_can_be_opened_again(tmp_path):
    publisher, weights = BlockingPublisher(tmp_path, listen=LOOPBACK), Trainee().weights()
    for first in (0, 5):
        with publisher:
            publications = [publisher.publish(weights, first + step) for step in range(5)]
            assert publications[-1].result(30).step == first + 4


def test_cancelling_watch_in_the_middle_of_a_version_loses_nothing(tmp_path, monkeypatch):
    trainee, sign = Trainee(), Encoder.sign
    signing, cancelled = threading.Event(), threading.Event()

    def held_up(*args):
        signing.set()
        cancelled.wait(30)
        return sign(*args)

    async def main():
        async with (
            Publisher(tmp_path / "state", listen=LOOPBACK) as publisher,
            Subscriber(publisher.invite, listen=LOOPBACK) as subscriber,
        ):
            watching = asyncio.create_task(publisher.watch(tmp_path / "run"))
            await asyncio.to_thread(signing.wait, 30)
            watching.cancel()
            await asyncio.wait([watching])
            publisher.status()  # by its answer, the node's loop has seen the cancellation
            cancelled.set()
            assert (await subscriber.wait(timeout=30)).step == 4
            assert (await (await publisher.publish(trainee.step())).announced()).sequence == 2

    save(trainee.weights(), tmp_path / "run/step_4")
    monkeypatch.setattr(Encoder, "sign", held_up)
    asyncio.run(main())


@pytest.mark.parametrize("relaid", [False, True], ids=["one layout", "a source that has moved on"])
def test_equal_bytes_of_two_dtypes_are_each_served_as_their_own(relaid):
    data = np.random.default_rng(0).normal(size=1 << 17).astype("f4")
    weights = ArrayWeights({"a": data, "b": data.view("f2").copy()})
    held = ArrayWeights({"b": data.view("f2")}) if relaid else weights
    store = Store(None, Options())
    encoder = Encoder(store, StateFolder(None, "worker"), Options(), None)
    listing = Listing.for_layout(held.layout, {})
    version = encoder.sign(encoder.encode(None, held, listing), listing, 0, (1, 1), 0)
    for index, block in enumerate(weights.layout.blocks):
        request = WantBlock(version.id, index, digest(data.view("u1")), weights.layout.hash)
        frame = store.serve_block(request, compress=True).frame
        assert frames.decode(frame, block).data.tobytes() == data.tobytes()


def test_a_wait_that_was_overtaken_by_a_poll_does_not_go_back(pair):
    trainee = Trainee()

    async def main():
        async with Subscriber(pair[0].invite, listen=LOOPBACK) as subscriber:
            waiting = asyncio.create_task(subscriber.wait(timeout=30))
            await asyncio.sleep(0)
            for step in (1, 2):  # and meanwhile this loop is busy
                pair[0].publish(trainee.step(), step)
                until(lambda step=step: subscriber.latest and subscriber.latest.step == step)
            assert [subscriber.poll().step, (await waiting).step, subscriber.poll()] == [2, 2, None]

    asyncio.run(main())


def test_closing_between_updates_ends_the_loop(pair):
    pair[0].publish(Trainee().weights(), 3)
    steps = []
    for update in pair[1]:
        steps.append(update.step)
        pair[1].close()
    assert steps == [3]
    with pytest.raises(ClosedError):
        pair[1].poll()


def test_a_side_file_of_several_parts_arrives(tmp_path):
    files = {"tokenizer.json": np.random.default_rng(0).bytes(9 << 20), "empty": b""}
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK, files=files) as publisher,
        BlockingSubscriber(publisher.invite, tmp_path / "w", store="disk", listen=LOOPBACK) as node,
    ):
        publisher.publish(Trainee().weights())
        assert files.items() <= files_of(node.wait(timeout=30).folder).items()


def test_a_worker_far_behind_asks_for_each_manifest_once(tmp_path, monkeypatch):
    answers, real = [], History.on_want_manifests
    monkeypatch.setattr(
        History, "on_want_manifests", lambda *a: answers.append(real(*a)) or answers[-1]
    )
    weights, disk = {"w": np.zeros(1_000_000, np.uint16)}, {"store": "disk", "listen": LOOPBACK}
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK, keep_patches=256) as publisher:
        with BlockingSubscriber(publisher.invite, tmp_path / "w", **disk) as worker:
            publisher.publish(weights, 0)
            worker.wait(timeout=30)
        for step in range(1, 151):
            weights["w"][step] += 1
            publisher.publish(weights, step).result()
        with BlockingSubscriber((), tmp_path / "w", **disk) as worker:
            assert bits(worker.wait(150, timeout=60).weights()) == bits(weights)
            assert worker.status().snapshots_applied == 0
    assert 149 <= sum(answers) < 300
