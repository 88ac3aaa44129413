"""One test for each thing that the holder of a trainer's key, or of an invite, could try."""

import shutil
import time

import msgspec
import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.publish import granting
from pulsecast.node.runtime.state import _read_key
from pulsecast.protocol.wire.grants import EPOCHS, Grant
from pulsecast.protocol.wire.messages import Announce, Listing, Listings
from pulsecast.protocol.wire.records import Version
from tests.fleet import LOOPBACK, until
from tests.models import Trainee, bits
from tests.node.models.swarms import gets, has_grant, inside


def signed_by(folder, update, **changes):
    """The announcement of a version like this one, under that folder's key."""
    manifest = msgspec.structs.replace(update._local.version.manifest, **changes)
    version = Version.sign(manifest, _read_key(folder / "key"), 1 << 62)
    return Announce(version.signed_head, version.encoded, 0)


def send(member, message):
    """To all its neighbours, as that member's model."""
    until(lambda: member.status().peers)
    inside(member, lambda it: [link.send(message) for link in it.transport.links.values()])


@pytest.mark.parametrize("store", ["memory", "disk"])
@pytest.mark.parametrize("model", ["math", "default"])
def test_a_new_key_goes_on_by_patches_and_the_old_trainer_is_stopped(swarm, model, store):
    trainee, old = Trainee(), swarm.hub if model == "default" else swarm.trainer(model)
    worker = swarm.worker(model, "worker", store=store)
    for _ in range(2):
        gets(worker, old, trainee.step())
    if model == "default":
        until((swarm.state / "peers.json").exists)
    new = swarm.trainer(model)
    updates = [gets(worker, new, trainee.step()) for _ in range(2)]
    assert [(update.model, update.step) for update in updates] == [(model, 2), (model, 3)]
    assert (worker.status().snapshots_applied, worker.status().patches_applied) == (1, 3)
    with pytest.raises(NodeError, match="has been granted to another key"):
        until(lambda: not old.status())
    old._stop()


def test_a_worker_that_was_stopped_meanwhile_goes_on_by_patches(swarm):
    trainee, old = Trainee(), swarm.trainer("math")
    stays, away = swarm.worker("math"), swarm.worker("math", "away", store="disk")
    gets(stays, old, trainee.step())
    away.wait(0, timeout=30)
    away.close()
    gets(stays, swarm.trainer("math"), weights := trainee.step())
    assert bits(away.open().wait(1, timeout=30).weights()) == bits(weights)
    assert (away.status().snapshots_applied, away.status().patches_applied) == (0, 1)


def test_fast_forward_the_old_key_has_signed_the_highest_numbers(swarm):
    trainee, old, worker = Trainee(), swarm.trainer("math"), swarm.worker("math", "worker")
    gets(worker, old, trainee.step())
    last = (2 * EPOCHS - 1, 1 << 62)
    inside(old, lambda it: setattr(it.core.signer, "next_order", lambda: last))
    assert gets(worker, old, trainee.step(), 1 << 60).order == last
    assert gets(worker, swarm.trainer("math"), trainee.step(), 2).order > last
    assert worker.status().patches_applied == 2


def test_fast_forward_into_the_epochs_of_a_later_grant(swarm):
    folder = swarm.grant("math")
    trainer, worker, rogue = swarm.trainer("math", folder), *map(swarm.worker, ["math"] * 2)
    update = gets(worker, trainer, Trainee().step())
    until(lambda: rogue.status().peers == 2)
    send(rogue, signed_by(folder, update, epoch=1 << 62, step=99))
    until(lambda: "from beyond its grant" in (worker.status().last_error or ""))
    assert worker.status().newest_step == 0


def test_the_old_key_signs_on_through_a_member(swarm):
    trainee, leaked = Trainee(), swarm.grant("math")
    old, worker, rogue = swarm.trainer("math", leaked), *map(swarm.worker, ["math"] * 2)
    update = gets(worker, old, trainee.step())
    folder = swarm.grant("math")
    for node in (worker, rogue):
        has_grant(node, 2)
    until(lambda: rogue.status().peers)
    send(rogue, signed_by(leaked, update, sequence=9, step=99))
    time.sleep(0.5)
    assert worker.status().newest_step == 0
    send(rogue, signed_by(leaked, update, epoch=3 * EPOCHS - 1, step=99))
    until(lambda: "did not sign" in (worker.status().last_error or ""))
    rogue.close()
    assert gets(worker, swarm.trainer("math", folder), trainee.step(), 1).step == 1


@pytest.mark.parametrize("store", ["memory", "disk"])
def test_rollback_after_a_restart_by_a_stale_peer_and_a_stale_mirror(swarm, store):
    trainee, leaked, mirror = Trainee(), swarm.grant("math"), swarm.root / "mirror"
    old, worker = swarm.trainer("math", leaked), swarm.worker("math", "worker", store=store)
    gets(worker, old, trainee.step())
    old.close()
    stolen = shutil.copytree(leaked, swarm.root / "stolen", symlinks=True)
    swarm.grant("math")
    has_grant(worker, 2)
    worker.close()
    swarm.hub.close()
    thief = swarm.trainer("math", stolen, mirror=mirror)
    thief.publish(trainee.step(), 99).result()
    until(lambda: thief.status().mirror.step == 99)
    worker = swarm.worker("math", "worker", thief.invite, store=store, mirror=mirror)
    with pytest.raises(TimeoutError):
        worker.wait(99, timeout=4)
    with pytest.raises(NodeError, match="granted to another key"):  # the worker has told it
        thief.status()
    assert worker.status().newest_step == (0 if store == "disk" else None)


def test_a_worker_that_reads_only_the_mirror_follows_the_new_key(swarm):
    trainee, mirror = Trainee(), swarm.root / "mirror"
    old, swarms = swarm.trainer("math", mirror=mirror), swarm.hub.status().peer_id
    worker = swarm.worker("math", None, (), mirror=mirror, publisher=swarms)
    gets(worker, old, trainee.step(), 0)
    gets(worker, swarm.trainer("math", mirror=mirror), trainee.step(), 1)


def test_a_trainer_signs_for_another_model(swarm):
    other = swarm.grant("code")
    trainer, worker, rogue = swarm.trainer("math"), *map(swarm.worker, ["math"] * 2)
    update = gets(worker, trainer, Trainee().step())
    until(lambda: rogue.status().peers == 2)
    send(rogue, signed_by(other, update, sequence=9, step=99))
    until(lambda: "did not sign" in (worker.status().last_error or ""))
    assert worker.status().newest_step == 0


def test_a_trainer_grants_itself_a_model(swarm):
    folder = swarm.grant("code")
    key, trainee = _read_key(folder / "key"), Trainee()
    trainer, worker, rogue = swarm.trainer("math"), *map(swarm.worker, ["math"] * 2)
    gets(worker, trainer, trainee.step())
    until(lambda: rogue.status().peers == 2)
    send(rogue, Listings([Listing(Grant("math", 7, key.peer_id).sign(key))]))
    until(lambda: "forged grant" in (worker.status().last_error or ""))
    gets(worker, trainer, trainee.step())
    with pytest.raises(NodeError, match="does not have the swarm's key"):
        granting.grant(folder, "math", swarm.root / "more", (), None)
    assert not [*swarm.root.glob("*more*")]


def test_an_earlier_grant_is_played_again(swarm):
    swarm.grant("math")
    first = inside(swarm.hub, lambda it: it.member.book.listing("math"))
    trainer, worker, rogue = swarm.trainer("math"), *map(swarm.worker, ["math"] * 2)
    gets(worker, trainer, (trainee := Trainee()).step())
    send(rogue, Listings([first]))
    gets(worker, trainer, trainee.step())
    has_grant(worker, 2)


def test_an_old_copy_of_the_swarms_folder_grants_a_number_that_is_in_use(swarm):
    sockets = {path.name for path in swarm.state.iterdir() if path.is_socket()}
    copy = shutil.copytree(swarm.state, swarm.root / "copy", ignore=lambda *_: sockets)
    trainee, worker = Trainee(), swarm.worker("math")
    gets(worker, swarm.trainer("math"), trainee.step())
    assert not granting.grant(copy, "math", swarm.root / "rival", (), None).neighbours
    rival = swarm.trainer("math", swarm.root / "rival", bootstrap=worker.invite)
    for node in (rival, worker):
        until(lambda node=node: "have the same number" in (node.status().last_error or ""))
    gets(worker, swarm.trainer("math"), trainee.step())
    assert worker.status().last_error is None


def test_the_old_key_has_left_wrong_weights_under_a_right_hash(swarm):
    trainee, old, worker = Trainee(), swarm.trainer("math"), swarm.worker("math")
    model = gets(worker, old, trainee.step()).weights()
    worker.latest._local.weights.host.blocks[0][1000] ^= 1
    gets(worker, swarm.trainer("math"), weights := trainee.step()).apply_to(model)
    assert bits(model) == bits(weights)


def test_a_withdrawn_grant(swarm):
    trainee, folder = Trainee(), swarm.grant("math")
    trainer, worker = swarm.trainer("math", folder), swarm.worker("math")
    gets(worker, trainer, trainee.step())
    assert granting.withdraw(swarm.state, "math", (), None).neighbours
    until(lambda: "withdrawn" in (worker.status().last_error or ""))
    with pytest.raises(NodeError, match="has had its grant withdrawn"):
        until(lambda: not trainer.status())
    trainer._stop()
    with pytest.raises(NodeError, match="withdrawn"):
        BlockingPublisher(folder, listen=LOOPBACK).open()
    with pytest.raises(NodeError, match="nothing to withdraw"):
        granting.withdraw(swarm.state, "math", (), None)
    gets(worker, swarm.trainer("math"), trainee.step())
    assert worker.status().patches_applied == 1


def test_a_damaged_file_of_grants_brings_no_key_back(swarm):
    swarm.grant("math")
    worker = swarm.worker("math", "worker")
    has_grant(worker, 1)
    worker.close()
    path = swarm.root / "worker/grants"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(NodeError, match="grants is damaged"):
        worker.open()


def test_a_leaked_invite_is_shut_out_and_those_kept_go_on_running(swarm):
    trainee, old, trainer = Trainee(), swarm.hub.invite, swarm.trainer("math")
    kept, away, thief = (swarm.worker("math", name) for name in ("kept", "away", "thief"))
    gets(kept, trainer, trainee.step())
    ids = [node.status().peer_id for node in (kept, away)]
    thief.wait(0, timeout=30)
    away.close()
    granting.rotate(swarm.state, ids, (), None)
    until(lambda: thief.status().peers == 0)
    gets(kept, trainer, trainee.step())
    assert away.open().wait(1, timeout=30)  # by the old secret, for as long as that takes
    until(lambda: "rotated" in (thief.status().last_error or ""))
    assert thief.status().newest_step == 0
    kept.close()
    granting.rotate(swarm.state, ids[1:], (), None)
    away.close()
    with BlockingSubscriber(old, swarm.root / "away", model="math", listen=LOOPBACK) as again:
        gets(again, trainer, trainee.step())  # its command need not change
