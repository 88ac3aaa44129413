"""Samples of each stored format. Never regenerate them: later releases must read these."""

import contextlib
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from blake3 import blake3

from pulsecast.codec import PatchError, apply, apply_to_checkpoint, hash_checkpoint, version_hash
from pulsecast.codec.files.listing import FileEntry
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.publish.timeline import records
from pulsecast.node.runtime.grant_book import GrantBook
from pulsecast.node.runtime.state import StateFolder
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.invite import Invite
from pulsecast.protocol.wire.records import File
from pulsecast.protocol.wire.segments import Segment
from tests.fleet import LOOPBACK, until

GOLDEN = Path(__file__).parent / "golden"
FACTS = json.loads((GOLDEN / "facts.json").read_text())
KEY = Key(bytes(32))


def pattern(count, dtype):
    return np.frombuffer(blake3(b"golden").digest(count * np.dtype(dtype).itemsize), dtype).copy()


def test_the_cut_into_blocks():
    specs = [TensorSpec(f"t.{n}", ("BF16", "F32")[n % 2], (n**3,)) for n in range(140)]
    assert blake3(json.dumps(Layout(specs).blocks).encode()).hexdigest() == FACTS["cut"]


def test_a_patch_with_every_method():
    weights = {name: pattern(150_000, "f2") for name in ("steps", "xor", "xor_planes")}
    assert version_hash(weights) == FACTS["base"]
    apply(weights, (GOLDEN / "methods.patch").read_bytes())
    assert version_hash(weights) == FACTS["result"]


def test_a_patch_with_the_checked_methods():
    weights = {name: pattern(150_000, "f2") for name in ("fast", "small")}
    apply(weights, (GOLDEN / "checked.patch").read_bytes())
    expected = pattern(150_000, "u2")
    expected[::997] += np.arange(151, dtype="u2") ** 2 + 1
    assert all(np.array_equal(array.view("u2"), expected) for array in weights.values())


def test_a_state_folder_and_a_file_patch(tmp_path):
    state = shutil.copytree(GOLDEN / "state", tmp_path / "state", symlinks=True)
    (first, _) = sorted((state / "versions").iterdir())
    assert apply_to_checkpoint(first, GOLDEN / "files.patch", tmp_path / "out") == FACTS["state"]
    (tmp_path / "key").write_text(KEY.seed.hex())
    with BlockingPublisher(state, key_file=tmp_path / "key", listen=LOOPBACK) as publisher:
        assert until(lambda: publisher.status().hash) == FACTS["state"]
        version = publisher.publish({"w": pattern(64, "f2")}).result()
        assert (version.step, version.sequence, bool(version.patch_bytes)) == (3, 3, True)


@pytest.mark.parametrize("step", [1, 2])
def test_a_mirror_and_a_timeline(step):
    facts, folder = json.loads((GOLDEN / "mirror/facts.json").read_text()), GOLDEN / "mirror"
    options = {"mirror": folder / "files", "publisher": facts["publisher"], "pin": step}
    with BlockingSubscriber(listen=LOOPBACK, **options) as worker:
        assert version_hash(worker.wait(timeout=30).weights()) == facts["hashes"][str(step)]
    timeline = records.read_all(folder)[step - 1]
    assert (timeline.hash, timeline.slowest[0].name) == (facts["hashes"][str(step)], "gpu-1")


def test_an_invite():
    contact = messages.Contact(KEY.peer_id, ("/dns/trainer.example/tcp/4100",))
    assert Invite.decode(FACTS["invite"]) == Invite((contact,), KEY.peer_id, KEY.secret(0))


def weights_at(step):
    weights = pattern(512, "f2")
    weights.view("u2")[: 8 * step : 8] += 1
    return {"w": weights}


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_fleet_that_is_restarted_on_this_release_goes_on_by_patches(tmp_path, release):
    """That release left both folders at step 2."""
    root = shutil.copytree(GOLDEN / release, tmp_path / "fleet", symlinks=True)
    (tmp_path / "key").write_text(KEY.seed.hex())
    options = {"listen": LOOPBACK, "store": "disk"}
    with (
        BlockingPublisher(root / "publisher", key_file=tmp_path / "key", **options) as publisher,
        BlockingSubscriber(publisher.invite, root / "worker", **options) as worker,
    ):
        assert hash_checkpoint(worker.wait(timeout=30).folder) == version_hash(weights_at(2))
        assert publisher.publish(weights_at(3)).step == 3
        assert hash_checkpoint(worker.wait(3, timeout=30).folder) == version_hash(weights_at(3))
        assert (worker.status().patches_applied, worker.status().snapshots_applied) == (1, 0)
        old, new = Invite.decode((root / "invite").read_text()), Invite.decode(publisher.invite)
        assert (old.publisher, old.secret) == (new.publisher, new.secret)
    steps = [timeline.step for timeline in records.read_all(root / "publisher")]
    assert steps == ([1, 2, 3] if release == "0.2" else [3])  # 0.1 kept none
    apply(weights := weights_at(1), (root / "step.patch").read_bytes())
    assert version_hash(weights) == version_hash(weights_at(2))


def test_the_first_words_of_another_wire_version_are_understood():
    """So that each side can say which to upgrade."""
    hello, refusal = (
        messages.decode(bytes.fromhex(FACTS["wire"][n])) for n in ("Hello", "Refusal")
    )
    assert (type(hello), hello.wire_version) == (messages.Hello, 1)
    assert isinstance(refusal, messages.Refusal)


def test_stored_records_may_gain_fields():
    for kind in (File, FileEntry):
        known = msgspec.convert(["name", bytes(32), 1], kind)
        assert msgspec.convert([*msgspec.structs.astuple(known), "new"], kind) == known


def test_an_unknown_format_version_says_to_upgrade(tmp_path):
    with pytest.raises(PatchError, match="upgrade"):
        apply({}, (GOLDEN / "methods.patch").read_bytes().replace(b"PCPATCH\1", b"PCPATCH\2"))
    (tmp_path / "state.json").write_text('{"format_version": 2}')
    with pytest.raises(NodeError, match="upgrade"):
        BlockingPublisher(tmp_path, listen=LOOPBACK).open()


def test_a_state_folder_with_a_streamed_patch_of_gaps(tmp_path):
    """It holds the first version's folder, and the patch and manifest of the second."""
    state = shutil.copytree(GOLDEN / "gaps/state", tmp_path / "state", symlinks=True)
    facts = json.loads((GOLDEN / "gaps/facts.json").read_text())
    (tmp_path / "key").write_text(KEY.seed.hex())
    with BlockingPublisher(state, key_file=tmp_path / "key", listen=LOOPBACK) as publisher:
        until(lambda: publisher.status().hash == facts["result"])
        manifest = publisher._thread.service.store.applied.version.manifest
    message = messages.decode(bytes.fromhex(facts["NextSegment"]))
    segment = Segment.verify(message.signed, KEY.peer_id)
    assert manifest.stream == segment.header.name
    assert segment.piece_hashes and manifest.piece_hashes.startswith(segment.piece_hashes)


def test_a_file_of_grants(tmp_path):
    shutil.copy(GOLDEN / "grants", tmp_path)
    with contextlib.closing(StateFolder(tmp_path, "worker")) as state:
        book, trainer = GrantBook(state, KEY.peer_id), Key(bytes([1]) * 32).peer_id
    assert book.grants == [Grant("math", 2, trainer, KEY.peer_id)]
    assert book.trainer_of("math") == messages.Contact(trainer, ("/ip4/192.0.2.7/tcp/4100",))
    assert (book.of("math").epochs[0], book.of("math").folder) == (1 << 41, "models/math/2")
