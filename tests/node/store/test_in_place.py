"""One host copy is changed in place, and every version of it stays whole for whoever has it."""

import gc
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from pulsecast.codec import PatchError, hash_checkpoint, version_hash
from pulsecast.codec.kernels import runs
from pulsecast.codec.patch import frames, host_copy
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.publish import segmenter
from pulsecast.node.store.store import Store
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.settings import Settings
from pulsecast.protocol.wire import messages
from tests.fleet import LOOPBACK, sent, until, with_options
from tests.models import Trainee, bits, files_of

# Pieces so small that the tests' patches go out in many segments.
STREAMED = {"tuning": Tuning(piece_bytes=1024)}
FAST = STREAMED | {"codec": "fast"}


def warmed_up():
    for thread in threading.enumerate():
        if thread.name == "pulsecast-warm-up":  # it decodes frames of its own
            thread.join()


def manifest_of(update):
    return update._local.version.manifest


@with_options((STREAMED | {"codec": "small"}, {}), (FAST, {}))
def test_an_update_that_is_kept_gives_its_own_version_whatever_follows(pair):
    trainee, kept = Trainee(), []
    for rate in (0, 1e-5, 1e-5, 1e-1, 1e-5, *[2e-4] * 12):  # sparse, dense, and more than a model
        weights = trainee.step(rate)
        kept.append((sent(pair, weights), bits(weights)))
    del trainee.master["layers.0.bias"]
    sent(pair, trainee.step(), new_layout=True)
    assert len({update._local.weights.host for update, _ in kept}) == 1
    assert any(manifest_of(update).stream for update, _ in kept)
    for update, expected in kept:
        target = Trainee(seed=1).weights()
        update.apply_to(target)
        assert bits(update.weights()) == bits(target) == expected


@with_options((FAST, {}), (FAST, {"store": "disk"}))
def test_a_patch_that_fails_half_way_leaves_the_old_version_whole(pair, monkeypatch):
    trainee, calls, real = Trainee(layers=8), [], runs.apply
    before = bits(old := trainee.weights())
    update = sent(pair, old)

    def goes_wrong(data, places, addresses, kinds, *rest):
        """After the first few blocks, it takes floats for integers."""
        calls.extend(places)
        return real(data, places, addresses, kinds * [1, 1, 1, len(calls) < 5], *rest)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "apply", goes_wrong)
        patch.setattr(Store, "open_snapshot", lambda *_: (_ for _ in ()).throw(OSError("not yet")))
        pair[0].publish(trainee.step(1e-5))
        until(lambda: "cannot be applied" in (pair[1].status().last_error or ""))
        assert pair[1].latest is update
        assert bits(update.weights()) == before
    assert bits(sent(pair, newest := trainee.step(1e-5)).weights()) == bits(newest)
    assert bits(update.weights()) == before


@with_options((FAST, {}), (FAST | {"store": "memory"}, {}))
def test_a_version_that_is_given_up_after_its_first_segments_leaves_no_trace(pair, monkeypatch):
    trainee, decoded = Trainee(layers=8), threading.Event()
    update = sent(pair, old := trainee.weights())
    real_decode, real_framed = Store.decode_ahead, segmenter.Segmenter.framed
    monkeypatch.setattr(Store, "decode_ahead", lambda *given: (real_decode(*given), decoded.set()))

    def gives_up(self, sizes):
        real_framed(self, sizes)
        if self._segments > 3:
            assert decoded.wait(30)
            raise PatchError("the encoder has failed")

    with monkeypatch.context() as patch, pytest.raises(PatchError):
        patch.setattr(segmenter.Segmenter, "framed", gives_up)
        pair[0].publish(Trainee(layers=8).step(1e-4)).result()
    with pytest.raises(PatchError):  # it is raised once more, for a trainer that does not wait
        pair[0].publish(old)
    assert pair[1].latest is update
    assert bits(update.weights()) == bits(old)
    assert bits(sent(pair, new := trainee.step(1e-5)).weights()) == bits(new)
    assert (pair[1].status().snapshots_applied, pair[1].status().last_error) == (1, None)


@with_options((FAST | {"store": "memory"}, {}))
def test_blocks_that_are_served_while_they_change_are_never_torn(pair):
    trainee, stop, served, failures = Trainee(rows=4096), threading.Event(), set(), []
    first = sent(pair, trainee.weights())._local

    def serve(node):
        store = node._thread.service.store
        try:
            while not stop.is_set():
                for index, block in enumerate(first.layout.blocks):
                    names = first.version.id, index, first.table.hashes[index], first.layout.hash
                    answer = store.serve_block(messages.WantBlock(*names), compress=False)
                    frames.decode(answer.frame, block)  # which checks it against its hash
                    served.add(answer.at)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=serve, args=[node]) for node in pair]
    for thread in threads:
        thread.start()
    for _ in range(12):
        sent(pair, trainee.step(1e-4))
    stop.set()
    for thread in threads:
        thread.join()
    assert not failures
    assert len(served) > 6


@with_options(({}, {}), ({"store": "memory"}, {}))
def test_neither_end_makes_a_second_copy_and_the_publisher_decodes_nothing(pair, monkeypatch):
    trainee, made, decoded = Trainee(), [], []
    real_init, real_decode = host_copy.HostCopy.__init__, frames.decode
    sent(pair, trainee.weights())
    pair[1].close()
    warmed_up()
    monkeypatch.setattr(host_copy.HostCopy, "__init__", lambda *a: made.append(1) or real_init(*a))
    monkeypatch.setattr(frames, "decode", lambda *a, **k: decoded.append(1) or real_decode(*a, **k))
    for _ in range(3):
        version = pair[0].publish(trainee.step(1e-5)).result()
        until(lambda version=version: pair[0].status().hash == version.hash)
    assert (made, decoded) == ([], [])
    with BlockingSubscriber(pair[0].invite, listen=LOOPBACK) as joiner:
        joiner.wait(timeout=30)
        assert sent((pair[0], joiner), new := trainee.step(1e-5)).hash == version_hash(new)
    assert len(made) == 1


def test_a_worker_that_keeps_up_holds_only_the_last_changes(pair):
    trainee = Trainee()
    for _ in range(5):
        (update := sent(pair, trainee.step(1e-5))).mark_served()
    gc.collect()
    marks = [mark for ref in update._local.mark.log._marks if (mark := ref())]
    assert len(marks) == 3  # its own two, and that of the version before
    assert sorted(bool(mark.size_bytes) for mark in marks) == [False, False, True]


@pytest.mark.parametrize("limit", [None, 25e6], ids=["fast", "thin"])
def test_the_method_follows_the_slowest_link(tmp_path, limit):
    rates = {"fast_link_rate": 30e6 if limit else 1e6, "small_rate_per_thread": 1}
    options = {"listen": LOOPBACK, "tuning": Tuning(protocol=Settings(report_s=0.3), **rates)}
    trainee = Trainee(rows=8192)
    with (
        BlockingPublisher(tmp_path, **options) as publisher,
        BlockingSubscriber(publisher.invite, download_limit=limit, **options) as worker,
    ):
        sent((publisher, worker), trainee.weights())
        fleet = publisher._thread.service.core.reports
        until(lambda: any(report.link_rate for report in fleet.live(fleet.context.now)))
        version = sent((publisher, worker), trainee.step(1e-5))._local.version
        methods = worker._running().service.store.content.patch(version).headers()[:, 0]
        assert (frames.Method.CHECKED_SMALL in methods) == bool(limit)


def test_a_file_in_which_nothing_changed_is_shared_and_no_folder_ever_changes(tmp_path):
    trainee, folders = Trainee(), []
    frozen = {"vision.weight": np.arange(200_000, dtype=np.float32)}
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        BlockingSubscriber(
            publisher.invite, tmp_path / "w", store="disk", keep=4, listen=LOOPBACK
        ) as worker,
    ):
        for step in range(4):
            (folder := tmp_path / f"step_{step}").mkdir()
            frozen["vision.weight"][0] = step == 3
            save_file(frozen, folder / "model-00001-of-00002.safetensors")
            save_file(trainee.step(1e-5), folder / "model-00002-of-00002.safetensors")
            update = sent((publisher, worker), folder)
            assert version_hash(update.weights()) == hash_checkpoint(folder)
            folders.append((update.folder, files_of(update.folder)))
            until(lambda: any((tmp_path / "w/drafts").iterdir()))  # the next one is got ready
    first = [(folder / "model-00001-of-00002.safetensors").stat().st_ino for folder, _ in folders]
    assert first[0] == first[1] == first[2] != first[3]
    for step, (folder, then) in enumerate(folders):
        assert files_of(folder) == then
        assert hash_checkpoint(folder) == hash_checkpoint(tmp_path / f"step_{step}")
    assert not any((tmp_path / "w/drafts").iterdir())
