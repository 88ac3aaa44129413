"""Joining by differences from a checkpoint that both ends have."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from pulsecast.codec import CheckpointError, diff
from pulsecast.codec.patch import frames
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.store.seeds import Seed
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.exchange.differences import SAMPLE
from pulsecast.protocol.settings import Settings
from tests.fleet import LOOPBACK, error_line, exported, pass_time, run, until
from tests.integrations.test_engines import Engine, running
from tests.models import Trainee, bits, files_of, save

OVERHEAD_BYTES = 20_000  # of handshakes, tables and headers


class Run:
    """A base model of 13 MB that was never published, and what training has made of it."""

    def __init__(self, root, stack, rows=5000, layers=3, rate=1e-5):
        self.root, self._stack, self.trainee = root, stack, Trainee(rows=rows, layers=layers)
        self.first = self.trainee.weights()
        self.base, self.weights = save(self.first, root / "base", shards=2), self.trainee.step(rate)
        self.direct_bytes = len(diff(self.first, self.weights))

    def publish(self, **options):
        self.publisher = BlockingPublisher(self.root / "origin", listen=LOOPBACK, **options)
        self._stack.enter_context(self.publisher).publish(self.weights).result()

    def start(self, invite=None, **options):
        worker = BlockingSubscriber(invite or self.publisher.invite, listen=LOOPBACK, **options)
        return self._stack.enter_context(worker)

    def join(self, invite=None, **options):
        worker = self.start(invite, **options)
        assert bits(worker.wait(timeout=60).weights()) == bits(self.weights)
        return worker

    def was_spared(self, worker):
        return worker.status().bytes_received < 1.8 * self.direct_bytes + OVERHEAD_BYTES


@pytest.fixture
def case(tmp_path):
    with ExitStack() as stack:
        yield Run(tmp_path, stack)


def test_one_source_with_the_seed_is_enough_and_its_work_is_shared(case, monkeypatch):
    coded, real = [], frames.encode_for_nodes
    case.publish(seed=case.base)
    others = [case.join() for _ in range(2)]
    assert not any(map(case.was_spared, others))
    monkeypatch.setattr(
        frames, "encode_for_nodes", lambda *a, **k: coded.append(a[0]) or real(*a, **k)
    )
    for _ in range(2):
        worker = case.join(seed=case.base)
        assert case.was_spared(worker)
    blocks = worker.latest._local.layout.blocks
    assert sorted(block for block in coded if block in blocks) == sorted(blocks)
    case.weights = case.trainee.step()
    version = case.publisher.publish(case.weights)
    assert bits(worker.wait(version.step, 30).weights()) == bits(case.weights)


def test_a_worker_gives_differences_with_the_publisher_gone(case, caplog):
    caplog.set_level("INFO", "pulsecast")
    case.publish()
    source = case.join(seed=case.base)
    assert not case.was_spared(source)
    case.publisher.close()
    assert case.was_spared(case.join(source.invite, seed=case.base))
    assert caplog.text.count("blocks came as differences") == 1


@pytest.mark.parametrize("whose", ["the worker's", "the publisher's", "both"])
def test_a_wrong_seed_costs_only_time(case, whose):
    wrong = save(Trainee(seed=1, rows=5000).weights(), case.root / "wrong")
    case.publish(seed=case.base if whose == "the worker's" else wrong)
    worker = case.join(seed=case.base if whose == "the publisher's" else wrong)
    snapshot_bytes = case.join().status().bytes_received
    assert worker.status().bytes_received < 1.6 * snapshot_bytes  # which may go uncompressed
    assert worker.status().last_error is None


def test_a_seed_with_other_tensors_serves_for_those_that_it_has(case):
    fewer = {name: tensor for name, tensor in case.first.items() if name != "layers.1.bias"}
    fewer["norm.weight"] = fewer["norm.weight"].astype(np.float32)
    fewer["head.weight"] = fewer["embed.weight"]
    case.publish(seed=save(fewer, case.root / "theirs"))
    assert case.was_spared(case.join(seed=save(fewer, case.root / "ours", shards=3)))


@pytest.mark.parametrize("fate", ["overwritten", "deleted"])
def test_a_seed_that_changes_during_the_join_gets_nobody_blamed(case, monkeypatch, caplog, fate):
    ours, real, spoilt = shutil.copytree(case.base, case.root / "ours"), Seed.difference, []

    def difference(*given, **more):
        for file in [] if spoilt else ours.glob("*.safetensors"):
            with file.open("r+b") as opened:
                size = opened.seek(0, 2)
                opened.seek(size // 2)
                opened.write(bytes(size // 4)) if fate == "overwritten" else opened.truncate(9)
            spoilt.append(file)
        return real(*given, **more)

    case.publish(seed=case.base)
    monkeypatch.setattr(Seed, "difference", difference)
    worker = case.join(seed=ours)
    assert spoilt and worker.status().peers == 1
    assert "not the signed version's" not in caplog.text


def test_a_false_difference_is_refused(case, monkeypatch):
    case.publish()
    liar = case.join(seed=case.base)
    seed, lies = liar._thread.service.store.seed, []

    def difference(block, base, result, read, is_fast):
        (other := read()).view("u2")[7] ^= 1
        lies.append(block)
        return frames.encode_for_nodes(block, seed.read(block), other, result, is_fast)

    monkeypatch.setattr(seed, "difference", difference)
    case.join([liar.invite, case.publisher.invite], seed=case.base)
    assert lies


def cached(folder, cache):
    """As huggingface_hub lays it out, with an older revision beside it."""
    model = cache / "models--org--base"
    for name in ("blobs", "refs", "snapshots/abc"):
        (model / name).mkdir(parents=True)
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, model / f"blobs/{number}")
        (model / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
    (model / "refs/main").write_text("abc")
    save(Trainee(seed=1).weights(), model / "snapshots/def")
    return model


def test_the_hugging_face_cache_is_taken_as_it_is(case, monkeypatch):
    model = cached(case.base, case.root / "hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(model.parent))
    case.publish(seed="org/base")
    for seed in (model, model / "snapshots/abc", "org/base"):
        assert case.was_spared(case.join(seed=seed))
    with pytest.raises(CheckpointError, match="org/other does not exist, nor is it in the Hugging"):
        case.start(seed="org/other")


def test_a_memory_node_comes_back_from_its_seed_and_a_fetch_starts_from_it(fleet):
    fleet.trainee = Trainee(rows=5000)
    base = save(first := fleet.trainee.weights(), fleet.root / "base")
    fleet.train(1, 1e-5)
    publisher = fleet.publisher("--seed", base)
    node = fleet.worker("node", publisher.invite, "--store", "memory", "--seed", base)
    node.until(lambda: node.status.step == 1)
    node.stop()
    last = fleet.train(2)
    most_bytes = 1.8 * len(diff(first, fleet.trainee.weights())) + OVERHEAD_BYTES
    publisher.reaches(2)
    node.start().until(lambda: node.status.step == 2)
    assert node.status.bytes_received < most_bytes

    node.stop()
    fetch = "fetch", "--bootstrap", publisher.invite
    assert run(*fetch, "--seed", base, "-o", fleet.root / "out").returncode == 0
    assert files_of(fleet.root / "out") == files_of(last)
    publisher.until(lambda: publisher.status.bytes_sent > 1.3 * most_bytes)  # all three joins
    assert publisher.status.bytes_sent < 3 * most_bytes
    failed = run(*fetch, "--seed", fleet.root / "typo", "-o", fleet.root / "other")
    assert "typo does not exist" in error_line(failed)


def test_a_seed_that_is_offered_late_serves_the_rest_of_the_join(case):
    case.publish(seed=case.base)
    worker = case.start(download_limit=1_000_000)
    worker.offer_seed(case.root / "nothing")
    until(lambda: worker.status().download)
    worker.offer_seed(case.base)
    assert bits(worker.wait(timeout=60).weights()) == bits(case.weights)
    assert worker.status().bytes_received < 6_000_000  # of 9, since some were on their way


def test_an_idle_seed_lets_go_of_its_files(case):
    case.publish(seed=case.base)
    block = case.join(seed=case.base).latest._local.layout.blocks[0]
    seed = case.publisher._thread.service.store.seed
    shutil.rmtree(case.base)
    assert seed.read(block) is not None
    seed._opened.expire(seed._opened.timer() + 60)
    assert seed.read(block) is None


def test_the_model_that_an_engine_was_started_on_is_its_nodes_seed(fleet):
    fleet.trainee = Trainee(rows=5000)
    base = save(first := fleet.trainee.weights(), fleet.root / "base")
    fleet.train(1, 1e-5)
    publisher = fleet.publisher("--seed", base)
    with running(Engine()) as engine:
        engine.answers["/v1/models"] = lambda: {"data": [{"id": "policy", "root": str(base)}]}
        node = fleet.worker("node", publisher.invite, "--vllm", engine.url)
        fleet.holds(node, 1)
    direct_bytes = len(diff(first, fleet.trainee.weights()))
    assert node.status.bytes_received < 1.8 * direct_bytes + OVERHEAD_BYTES


def test_a_slow_source_of_differences_does_not_keep_it_from_quick_ones(case):
    case.publish()
    slow = case.join(seed=case.base, upload_limit=case.direct_bytes / 200)
    worker = case.join([slow.invite, case.publisher.invite], seed=case.base)  # within 60 s
    assert not case.was_spared(worker)


@pytest.mark.parametrize("has_seed", [True, False])
def test_a_mirror_holds_its_snapshot_against_the_seed_too(case, has_seed):
    mirror = case.root / "mirror"
    case.publish(mirror=mirror, seed=case.base if has_seed else None)
    invite = case.publisher.invite
    case.publisher.close()
    assert case.was_spared(case.join(invite, mirror=mirror, seed=case.base)) == has_seed
    assert not case.was_spared(case.join(invite, mirror=mirror))


def fall_behind(case, steps, rate, source={}, own={}):  # noqa: B006
    """Returns a worker that has been away for so many steps, and the size of their patches."""
    eager = Tuning(protocol=Settings(long_chain_bytes=0))
    options = {"state_dir": case.root / "worker", "store": "disk", "tuning": eager, **own}
    case.publish(codec="small", **source)
    case.join(**options).close()
    size_bytes = 0
    for _ in range(steps):
        case.weights = case.trainee.step(rate)
        size_bytes += (last := case.publisher.publish(case.weights).result()).patch_bytes
    if source.get("store") == "disk":
        exported(case.root / "origin", last.step)
        pass_time(3, case.publisher)  # in which it notes the folders that it has
    worker = case.start(**options)
    assert bits(worker.wait(last.step, 60).weights()) == bits(case.weights)
    return worker.status(), size_bytes


def test_a_worker_that_is_far_behind_takes_one_difference_from_its_own_version(case):
    status, chain_bytes = fall_behind(case, 24, 2e-6)
    assert (status.snapshots_applied, status.patches_applied) == (1, 0)
    assert status.bytes_received < 0.5 * chain_bytes


def test_a_folder_is_offered_as_a_base_as_soon_as_it_is_written(case):
    """And not only at the next regular look, which a node with many models takes rarely."""
    case.publisher = BlockingPublisher(case.root / "origin", listen=LOOPBACK)
    service = case._stack.enter_context(case.publisher)._thread.service
    looker = next(t for t in service._tasks if t.get_coro().__name__ == "look_after")
    looker.get_loop().call_soon_threadsafe(looker.cancel)
    until(looker.done)
    case.publisher.publish(case.weights).result()
    until(lambda: service.core.history.kept == (service.core.history.newest.id,), 10)


def test_a_few_patches_are_taken_as_they_are(case):
    status, _ = fall_behind(case, 4, 2e-6)
    assert (status.snapshots_applied, status.patches_applied) == (0, 4)


@pytest.mark.parametrize("is_near", [True, False])
def test_a_difference_from_the_seed_is_given_up_if_the_chain_is_smaller(tmp_path, is_near):
    with ExitStack() as stack:
        case = Run(tmp_path, stack, layers=40, rows=512, rate=1e-6 if is_near else 1e-3)
        seeded = {"seed": case.base}
        status, chain_bytes = fall_behind(case, 12, 1e-6, seeded | {"store": "disk"}, seeded)
    assert (status.snapshots_applied, status.patches_applied) == ((1, 0) if is_near else (0, 12))
    # It asks for a sample and at most one more. There are 41 large blocks, not all of one size.
    trial_bytes = (SAMPLE + 2) * case.direct_bytes / 40 + OVERHEAD_BYTES
    assert status.bytes_received < (0.7 * chain_bytes if is_near else chain_bytes + trial_bytes)
