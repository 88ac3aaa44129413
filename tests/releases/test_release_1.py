"""The first release, which `make test` installs from git, beside this one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pulsecast.codec import apply_to_checkpoint, diff_checkpoints, hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.protocol import reports
from pulsecast.protocol.features import FIRST_RELEASE, GAPS, RELEASE
from tests import test_docs
from tests.fleet import LOOPBACK, run, until
from tests.models import Trainee, bits, files_of, save
from tests.releases.surface import surface

ROOT = Path(__file__).parents[2]
OLD = ROOT / ".release-1"
OLD_COMMAND = [str(OLD / "venv/bin/pulsecast")]

pytestmark = pytest.mark.skipif(not OLD.exists(), reason="needs `make test` in a full clone")


def test_an_old_publisher_feeds_new_workers(fleet):
    fleet.train(1)
    publisher = fleet.publisher(command=OLD_COMMAND)
    worker = fleet.worker("new", publisher.invite)
    with BlockingSubscriber(worker.invite, listen=LOOPBACK, name="live") as subscriber:
        for step in (1, 2, 3):
            if step > 1:
                fleet.train(step)
            fleet.holds(worker, step)
            assert bits(subscriber.wait(step, timeout=60).weights()) == bits(
                fleet.trainee.weights()
            )
        assert (worker.status.patches_applied, subscriber.status().patches_applied) == (2, 2)
        publisher.until(lambda: {"new", "live"} == {each.name for each in publisher.status.fleet})
    assert (publisher.status.release, publisher.status.last_error) == (FIRST_RELEASE, None)


@pytest.mark.parametrize("through", ["the publisher", "a new worker"])
def test_an_old_worker_joins_a_new_swarm_leaves_and_comes_back(fleet, monkeypatch, through):
    monkeypatch.setattr(reports, "EXPIRY_S", 6.0)
    with (
        BlockingPublisher(fleet.root / "publisher", listen=LOOPBACK, codec="fast") as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK, name="new") as new,
    ):

        def publish(step):
            """Returns what its patch needs."""
            publisher.publish(fleet.trainee.step(1e-5), step)
            return new.wait(step, timeout=60)._local.version.manifest.needs

        def releases():
            return {worker.name: worker.release for worker in publisher.status().fleet}

        def catches_up(step):
            old.reaches(step)
            assert hash_checkpoint(old.state / "current") == version_hash(fleet.trainee.weights())
            until(lambda: releases() == {"new": RELEASE, "old": FIRST_RELEASE})

        assert [publish(step) for step in (1, 2)] == [(), (GAPS,)]
        invite = publisher.invite if through == "the publisher" else new.invite
        old = fleet.worker("old", invite, command=OLD_COMMAND)
        catches_up(2)
        for step in (3, 4):
            assert publish(step) == ()
            catches_up(step)
        assert (old.status.snapshots_applied, old.status.patches_applied) == (1, 2)

        old.stop()
        until(lambda: releases() == {"new": RELEASE})
        assert [publish(step) for step in (5, 6)] == [(GAPS,), (GAPS,)]
        old.start()
        catches_up(6)
        assert publish(7) == ()
        catches_up(7)
        assert (old.status.snapshots_applied, old.status.patches_applied) == (1, 1)
        assert (publisher.status().last_error, new.status().last_error) == (None, None)
    assert not re.search("dropped|cannot be applied", old.log)


def test_old_state_folders_and_invites_go_on_under_the_new_release(fleet):
    fleet.train(1)
    publisher = fleet.publisher(command=OLD_COMMAND)
    invite = publisher.invite
    worker, behind = (fleet.worker(n, invite, command=OLD_COMMAND) for n in ("worker", "behind"))
    fleet.holds(behind, 1)
    behind.stop()
    fleet.holds(worker, 1)
    fleet.train(2)
    fleet.holds(worker, 2)
    hash_then = worker.status.hash
    worker.stop(), publisher.stop()

    worker = fleet.worker("worker", invite)
    worker.until(lambda: worker.status.release == RELEASE and worker.status.hash == hash_then)
    behind = fleet.worker("behind", worker.invite)  # takes the patch that release 1 stored
    fleet.holds(behind, 2)
    publisher = fleet.publisher("--bootstrap", worker.invite)
    publisher.until(lambda: publisher.status.release == RELEASE and publisher.status.peers)
    fleet.train(3)
    for each, patches in ((worker, 1), (behind, 2)):
        fleet.holds(each, 3)
        assert (each.status.snapshots_applied, each.status.patches_applied) == (0, patches)


@pytest.mark.parametrize("rate", [1e-6, 1e-1], ids=["sparse", "dense"])
def test_patch_files_and_hashes_are_the_same_in_both(tmp_path, rate):
    trainee = Trainee()
    old, new = (
        save(trainee.weights(), tmp_path / "a", 2),
        save(trainee.step(rate), tmp_path / "b", 3),
    )
    assert run("hash", new, command=OLD_COMMAND).stdout.split()[0] == hash_checkpoint(new)
    run("diff", old, new, "-o", tmp_path / "then", command=OLD_COMMAND, check=True)
    apply_to_checkpoint(old, tmp_path / "then", tmp_path / "by new")
    diff_checkpoints(old, new, tmp_path / "now")
    run("apply", old, tmp_path / "now", "-o", tmp_path / "by old", command=OLD_COMMAND, check=True)
    assert files_of(tmp_path / "by new") == files_of(tmp_path / "by old") == files_of(new)
    assert (tmp_path / "now").stat().st_size <= (tmp_path / "then").stat().st_size


def test_every_name_argument_and_flag_is_still_there():
    (packages,) = OLD.glob("venv/lib/*/site-packages")  # put before ours, which has torch
    command = [sys.executable, Path(__file__).with_name("surface.py")]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(packages)})
    then, now = json.loads(printed), surface()
    assert Path(then["from"]).is_relative_to(OLD)
    assert "integrations.vllm.WorkerExtension.pulsecast_load" in then["names"]
    assert "keep_patches" in then["names"]["node.Subscriber.__init__"]
    for returned in ("Publication", "Update"):  # the manual gives programs no way to make these
        del then["names"][f"node.{returned}.__init__"]
    assert not then["names"].keys() - now.keys()
    for name, before in then["names"].items():
        assert {key: now[name].get(key) for key in before} == before, name
        added = (default for key, (_, default) in now[name].items() if key not in before)
        assert "required" not in added, name


@pytest.mark.parametrize("page", ["reference", "integrations"])
def test_the_programs_in_the_old_manual_still_run(page, tmp_path, monkeypatch):
    programs = test_docs.snippets("python", [OLD / f"source/docs/{page}.md"])
    assert programs
    for code in programs:
        test_docs.test_python_snippets(code, tmp_path, monkeypatch)
