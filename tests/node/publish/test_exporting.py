"""A Python publisher writes patches, and a folder only when one is needed."""

from types import SimpleNamespace

import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.options import Options
from pulsecast.node.publish.choice import choose
from pulsecast.node.store.folders import current_folder, version_folders
from pulsecast.protocol.wire.messages import Report
from pulsecast.protocol.wire.records import Manifest
from tests.fleet import LOOPBACK, error_line, exported, pass_time, run, sent, until, with_options
from tests.models import Trainee, bits


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())


def test_it_writes_only_patches_until_a_command_needs_a_folder(pair, tmp_path):
    trainee, state = Trainee(), tmp_path / "publisher"
    sent(pair, trainee.weights())
    before, updates = size_of(exported(state, 0).parent), {}
    for step in range(1, 7):
        updates[step] = sent(pair, trainee.step())
    pass_time(5, *pair)
    assert size_of(state) - before < 0.1 * pair[0].status().model_bytes

    assert run("export", "--dir", state, "--step", 2, "-o", tmp_path / "out").returncode == 0
    assert hash_checkpoint(tmp_path / "out") == updates[2].hash
    assert (
        hash_checkpoint(run("wait", "--dir", state, "--step", 6).stdout.strip()) == updates[6].hash
    )
    assert "published step 5" in run("rollback", "--dir", state).stdout
    assert pair[1].wait(hash=updates[5].hash, timeout=30).step == 5
    assert current_folder(state).step == 6


def test_after_a_crash_it_goes_on_by_patches_from_its_last_folder(tmp_path):
    trainee, options = Trainee(), {"listen": LOOPBACK, "keep_patches": 8}
    publisher = BlockingPublisher(tmp_path, **options).open()
    for step in range(10):
        publisher.publish(trainee.step(), step).result()
        exported(tmp_path, step // 6 * 6)
    publisher._finish(linger=False)
    assert [folder.step for folder in version_folders(tmp_path)] == [0, 6]
    with BlockingPublisher(tmp_path, **options) as publisher:
        version = publisher.publish(weights := trainee.step()).result()
        assert (version.step, 0 < version.patch_bytes < 0.02 * version.model_bytes) == (10, True)
        with BlockingSubscriber(publisher.invite, listen=LOOPBACK) as worker:
            assert bits(worker.wait(10, timeout=30).weights()) == bits(weights)
    assert hash_checkpoint(tmp_path / "current") == version_hash(weights)


@pytest.mark.parametrize(
    ("rates", "cores", "patch_share", "is_fast"),
    [
        ([1e9] * 9 + [1e6], 8, 0.005, True),  # one slow worker does not decide
        ([1e9] * 7 + [1e6] * 3, 8, 0.005, False),
        ([1e9, 1e6], 8, 0.005, False),
        ([1e8] * 4, 64, 0.005, False),
        ([1e8] * 4, 2, 0.005, True),  # workers that would be slow to decode
        ([1e8] * 4, 64, 0.00005, True),  # few changes, for which the whole model would be scanned
    ],
)
def test_the_method_counts_what_it_costs_the_workers(rates, cores, patch_share, is_fast):
    reports = [Report("", 0, "", None, None, int(rate), cores=cores) for rate in rates]
    fleet = SimpleNamespace(live=lambda _: reports, context=SimpleNamespace(now=0, neighbours={}))
    last = Manifest(1, 1, 1, b"", 0, b"", 0, 10**11, (), patch_bytes=int(patch_share * 10**11))
    assert choose("auto", fleet, Options(threads=64), 1, last).is_fast == is_fast


@with_options(({"store": "disk", "keep": 1}, {}))
def test_a_bare_rollback_is_refused_if_the_step_before_is_gone(pair, tmp_path):
    trainee, state = Trainee(), tmp_path / "publisher"
    for step in (1, 2):
        sent(pair, trainee.step(), step)
    until(lambda: [folder.step for folder in version_folders(state)] == [2])
    assert "the step before, 1, is not kept" in error_line(run("rollback", "--dir", state))
    assert pair[0].status().step == 2
