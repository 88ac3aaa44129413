"""When one rank goes wrong, every rank is told, and nothing partial is signed."""

import errno
import os
import signal
import time

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

from pulsecast.codec import CheckpointError, version_hash
from pulsecast.node import Budget, NodeError, ShardedPublisher, Slice, StragglersError
from pulsecast.node.publish.encoder import Encoder
from pulsecast.node.publish.sharded import owner
from tests.fleet import LOOPBACK
from tests.node.publish.sharded.ranks import on_ranks
from tests.node.publish.sharded.test_versions import spread, weights_at


def mistakes(rank, mesh, good):
    """(weights, step, what all are told). Most are wrong on rank 1 alone."""
    odd, rows = rank == 1, torch.zeros(2, 4)
    others = spread({"w": torch.zeros(6 + odd, 4)}, mesh, [0])
    freed = torch.zeros(9)
    freed.untyped_storage().resize_(0 if odd else 36)
    yield good, 7 + odd, "the step: 7 on ranks 0, 2; 8 on rank 1"
    yield good, "seven" if odd else 7, "step must be an integer"
    yield good | others, 7, r"tensor 'w': F32 \(6, 4\) on ranks 0, 2; F32 \(7, 4\) on rank 1"
    yield {n: t for n, t in good.items() if n != "cube" or not odd}, 7, "'cube'.*not by rank 1"
    yield good | {"w": rows + odd}, 7, "tensor 'w'.*on rank 1.*`Slice`"
    yield good | {"w": Slice(rows, (2 * rank - odd, 0), (6, 4))}, 7, "'w'.*overlap, or leave"
    yield good | {"w": Slice(rows, (2 * rank + 9 * odd, 0), (6, 4))}, 7, "'w'.*does not lie within"
    yield good | {"w": DTensor.from_local(rows, mesh, [Partial()])}, 7, "'w'.*redistribute"
    yield good | {"w": freed}, 7, "storage of tensor 'w' has been freed"
    yield iter(good.items()) if odd else good, 7, "in shards; give a module or a mapping"
    yield good | {"w": Slice(rows + 1e9 * odd, (2 * rank, 0), (6, 4))}, 7, "too large for float16"
    yield good | {"w": Slice(rows + odd, (0, 0), (2, 4))}, 7, "tensor 'w'.*on rank 1.*name"
    yield {}, 7, "no tensors"


def make_mistakes(rank, state):
    mesh, hashes = init_device_mesh("cpu", (3,)), []
    with ShardedPublisher(state, listen=LOOPBACK, dtype="float16") as publisher:
        for step, (weights, label, told) in enumerate(
            mistakes(rank, mesh, spread(weights_at(0), mesh, [1]))
        ):
            with pytest.raises((CheckpointError, NodeError), match=told):
                publisher.publish(weights, label)
            version = publisher.publish(spread(weights_at(step % 3), mesh, [1])).result()
            hashes.append((version.sequence, version.hash))
        with pytest.raises(
            CheckpointError, match="what to call: status on ranks 0, 2; wait_for on"
        ):
            publisher.wait_for(version, timeout=0) if rank == 1 else publisher.status()
        with pytest.raises(StragglersError, match="gpu-9") as caught:
            publisher.wait_for(version, ["gpu-9"], timeout=0.1)
        assert caught.value.stragglers == ["gpu-9"]
    return hashes


def as_half(weights):
    return {n: t.half() if t.is_floating_point() else t for n, t in weights.items()}


def test_every_rank_is_told_of_a_mistake_and_the_next_version_is_right(tmp_path):
    right = [version_hash(as_half(weights_at(step))) for step in range(3)]
    expected = [(step + 1, right[step % 3]) for step in range(13)]
    assert on_ranks(3, tmp_path, make_mistakes, tmp_path / "state") == [expected] * 3


def fail_once(rank, state):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    mesh = init_device_mesh("cpu", (2,))
    with ShardedPublisher(state, listen=LOOPBACK) as publisher:

        def publish(step):
            return publisher.publish(spread(weights_at(step, 99), mesh, [1]))

        publish(0).result()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(NodeError, match="No space"):
            patch.setattr(Encoder, "sign", full)
            publish(1).result()
        with pytest.raises(NodeError, match="No space"):  # for a trainer that does not wait
            publish(2)
        hashes = [publish(step).hash for step in (2, 2, 3)]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(NodeError, match="No space"):
            patch.setattr(Encoder, "sign", full)
            publish(4)
            publisher.close()
        return hashes


def test_after_a_version_has_failed_in_the_background_the_next_ones_are_right(tmp_path):
    expected = [version_hash(weights_at(step, 99)) for step in (2, 2, 3)]
    assert on_ranks(2, tmp_path, fail_once, tmp_path / "state") == [expected] * 2


def fail_to_code(rank, state):
    mesh = init_device_mesh("cpu", (2,))
    publisher = ShardedPublisher(state, listen=LOOPBACK).open()
    publisher.publish(spread(weights_at(0), mesh, [1])).result()
    if rank:
        owner.encode_in_place = lambda *_: bytes(1 << 62)
    for step in (1, 2, 3):
        with pytest.raises(NodeError, match="MemoryError"):
            publisher.publish(spread(weights_at(step), mesh, [1])).result()
    return True


def test_once_an_owner_has_failed_every_later_version_fails_and_none_hangs(tmp_path):
    assert on_ranks(2, tmp_path, fail_to_code, tmp_path / "state") == [True, True]


def lose_one(rank, state, victim, how):
    mesh, started = init_device_mesh("cpu", (3,)), 0.0
    try:
        with ShardedPublisher(
            state, listen=LOOPBACK, timeout=20 if "still" not in how else 6
        ) as publisher:
            publisher.publish(spread(weights_at(0), mesh, [1]), 0).result()
            weights, started = spread(weights_at(1), mesh, [1]), time.monotonic()
            torch.distributed.barrier()
            if rank == victim:
                if how == "raises":
                    raise ZeroDivisionError("the loss is NaN")
                if how == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                if how == "stands still":
                    time.sleep(10)
                    return None
                owner.encode_in_place = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            publisher.publish(weights, 1).result()
    except ZeroDivisionError:
        return None
    except NodeError as error:
        return None if rank == victim else (str(error), time.monotonic() - started)
    raise AssertionError("it was published")


@pytest.mark.parametrize(
    ("victim", "how", "told"),
    [
        (1, "raises", "rank 1 left: ZeroDivisionError('the loss is NaN')"),
        (0, "raises", "rank 0 left: ZeroDivisionError"),
        (2, "dies", "rank 2 died"),
        (0, "dies", "rank 0 died"),
        (1, "dies while encoding", "rank 1 died"),
        (0, "dies while encoding", "rank 0 died"),
        (1, "stands still", "rank 1 died, or did not call within 6 s"),
    ],
)
def test_a_lost_rank_is_named_on_the_others_and_nothing_is_signed(tmp_path, victim, how, told):
    answers = on_ranks(3, tmp_path, lose_one, tmp_path / "state", victim, how)
    assert answers.pop(victim) is None
    for text, waited_s in answers:
        assert told in text
        assert waited_s < 20  # which is the timeout
    assert len(list((tmp_path / "state/manifests").iterdir())) == 1


def open_twice(rank, state):
    with ShardedPublisher(state, listen=LOOPBACK) as first:
        with pytest.raises(NodeError, match=r"another|already|in use"):
            ShardedPublisher(state, listen=LOOPBACK).open()
        return first.invite


def test_all_ranks_have_the_invite_or_the_reason_why_there_is_none(tmp_path):
    one, other = on_ranks(2, tmp_path, open_twice, tmp_path / "state")
    assert one == other and one.startswith("pulsecast1_")


def test_what_cannot_work_in_shards_is_refused_with_the_way_round(tmp_path):
    for options in ({"budget": Budget(share=0.01)}, {"transform": lambda *pair: [pair]}):
        with pytest.raises(NodeError, match=r"whole tensors.*`contribute`"):
            ShardedPublisher(tmp_path, **options)
    with pytest.raises(NodeError, match="init_process_group"):
        ShardedPublisher(tmp_path).open()
