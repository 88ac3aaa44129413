"""Nodes on disks and hosts that are less than perfect work, or stop at once with the cause."""

import contextlib
import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.codec.caching import CACHE_BYTES
from pulsecast.codec.files import header
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError, read_status
from pulsecast.node.net.transport import Transport
from pulsecast.node.runtime.reporter import StatusReporter
from pulsecast.node.store.store import Store
from tests.fleet import LOOPBACK, error_line, run, sent, until
from tests.models import Trainee, bits, save


@pytest.fixture
def on_disk(tmp_path):
    with (
        BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher,
        BlockingSubscriber(
            publisher.invite, tmp_path / "w", store="disk", listen=LOOPBACK
        ) as worker,
    ):
        yield publisher, worker


@pytest.mark.parametrize("source", ["tensors", "folder"])
def test_a_block_that_has_rotted_in_the_only_copy_is_healed_from_the_trainer(tmp_path, source):
    weights = Trainee().weights()
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher:
        for step in range(3):
            weights["norm.weight"] = -weights["norm.weight"]
            given = weights if source == "tensors" else save(weights, tmp_path / str(step))
            publisher.publish(given, step).result()
            until(lambda step=step: publisher.status().step == step)
            with (tmp_path / "p/current/model.safetensors").open("r+b") as file:
                file.seek(100_000)  # in a tensor that never changes
                file.write(os.urandom(8))
        with BlockingSubscriber(publisher.invite, listen=LOOPBACK) as worker:
            assert bits(worker.wait(2, timeout=60).weights()) == bits(weights)


@pytest.mark.parametrize("name", ["patches", "blobs", "manifests", "drafts", "versions"])
def test_a_subfolder_is_deleted_under_both_nodes(on_disk, tmp_path, name):
    trainee = Trainee()
    sent(on_disk, trainee.step())
    first = sent(on_disk, trainee.step())
    until(lambda: on_disk[0].status().step == 1)
    for node in "pw":
        shutil.rmtree(tmp_path / node / name)
    until((tmp_path / "w/current/model.safetensors").exists)
    assert hash_checkpoint(tmp_path / "w/current") == first.hash
    assert hash_checkpoint(sent(on_disk, weights := trainee.step()).folder) == version_hash(weights)


def test_a_node_whose_whole_folder_is_deleted_stops_and_says_so(on_disk, tmp_path):
    (tmp_path / "w").rename(tmp_path / "gone")
    with pytest.raises(NodeError, match="deleted or moved"):
        on_disk[1].wait(timeout=30)


@pytest.mark.parametrize(
    ("owner", "name"), [(Store, "tidy"), (Transport, "_supervise"), (StatusReporter, "run")]
)
def test_background_work_that_dies_stops_the_node(tmp_path, monkeypatch, owner, name):
    def fail(_):
        raise OSError(errno.EIO, "planted")

    async def fail_later(self):
        fail(self)

    with BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher:
        publisher.publish(Trainee(rows=4).weights()).result()
        with monkeypatch.context() as patch, pytest.raises(OSError, match="planted"):
            patch.setattr(owner, name, fail if owner is Store else fail_later)
            with BlockingSubscriber(publisher.invite, listen=LOOPBACK) as worker:
                worker.wait(step=5, timeout=30)


def test_no_file_is_touched_on_a_nodes_loop(on_disk, tmp_path):
    touched, is_on = [], [True]

    def note(event, arguments):
        is_files = is_on and (event == "open" or event.startswith(("os.", "shutil.", "tempfile.")))
        if (
            is_files
            and threading.current_thread().name == "pulsecast"
            and str(tmp_path) in str(arguments)
        ):
            touched.append((event, arguments))

    trainee = Trainee()
    with BlockingSubscriber(
        on_disk[1].invite, tmp_path / "late", store="disk", listen=LOOPBACK, keep_patches=1
    ) as late:
        sys.addaudithook(note)
        for _ in range(4):
            update = sent(on_disk, trainee.step())
            update.mark_served()
        late.wait(hash=update.hash, timeout=30)
        is_on.clear()
    assert touched == []


def test_status_is_kept_up_on_a_full_disk(fleet):
    disk = fleet.root / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a tmpfs needs root")
    try:
        publisher = fleet.publisher()
        with BlockingSubscriber(publisher.invite, disk, store="disk", listen=LOOPBACK):
            fleet.train(1)
            until(lambda: read_status(disk).step == 1)
            with contextlib.suppress(OSError):
                (disk / "filler").write_bytes(bytes(16 << 20))
            fleet.train(2)
            until(lambda: "full" in (read_status(disk).last_error or ""))
            assert "1 behind step 2" in run("status", "--dir", disk).stdout
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_status_that_is_no_longer_written_says_so(fleet):
    publisher = fleet.publisher()
    publisher.until(lambda: publisher.status.name)
    publisher.popen.send_signal(signal.SIGSTOP)
    until(lambda: Path(f"/proc/{publisher.popen.pid}/stat").read_text().split()[2] == "T")
    os.utime(publisher.state / "status.json", (time.time() - 60,) * 2)
    assert "OUTDATED" in run("status", "--dir", publisher.state).stdout


def test_600_shards_under_a_limit_of_1024_open_files(fleet):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
    worker = fleet.worker("worker", fleet.publisher(prefix=limited).invite, prefix=limited)
    for step in (1, 2):
        weights = {f"w{n}": np.full(64, n % 7 or step, np.float16) for n in range(600)}
        save(weights, fleet.root / "staged", shards=600).rename(fleet.run_dir / f"step_{step:04d}")
        fleet.holds(worker, step)


def test_a_cloned_state_folder_is_named_and_one_of_the_two_goes_on(fleet):
    publisher = fleet.publisher()
    one = fleet.worker("one", publisher.invite)
    one.until(lambda: one.status.peers)
    shutil.copytree(one.state, fleet.root / "two", ignore=shutil.ignore_patterns(".*"))
    two = fleet.worker("two", publisher.invite)
    stopped = until(lambda: [node for node in (one, two) if node.popen.poll()])[0]
    assert "delete its `key` file" in stopped.log
    assert "same identity" in publisher.log
    (stopped.state / "key").unlink()
    stopped.start()
    fleet.train(1)
    publisher.until(lambda: [worker.step for worker in publisher.status.fleet] == [1, 1])


def test_a_forked_child_holds_neither_the_folder_nor_the_port(tmp_path):
    ours, theirs = multiprocessing.Pipe()

    def child():
        try:
            publisher.publish({"w": np.ones(1)})
        except NodeError as error:
            publisher.close()
            theirs.send(str(error))
        theirs.recv()

    with BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher:
        address = publisher.addresses[0].partition("/p2p/")[0]
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        assert ours.poll(30)
        assert "parent process" in ours.recv()
        assert publisher.publish({"w": np.zeros(1)}).step == 0
    with BlockingPublisher(tmp_path, listen=address) as publisher:
        assert publisher.publish({"w": np.ones(1)}).step == 1
    ours.send(None)
    process.join(30)


def test_a_file_system_without_links_is_refused_at_once(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    with pytest.raises(NodeError, match="symbolic link"):
        BlockingPublisher(tmp_path, listen=LOOPBACK).open()
    BlockingPublisher(tmp_path, listen=LOOPBACK, store="memory").open().close()


def huge(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(64 << 30)
    return path


@pytest.mark.parametrize(
    "command",
    [
        lambda root: ["status", "--dir", huge(root / "state.json").parent],
        lambda root: ["init", "--dir", huge(root / "key").parent],
        lambda root: ["init", "--dir", root, "--key-file", "/dev/zero"],
        lambda root: ["node", "--dir", root, "--bootstrap", huge(root / "invite")],
        lambda root: ["sim", huge(root / "scenario.toml")],
        lambda root: [
            "hash",
            huge(save(Trainee(rows=4).weights(), root) / "tokenizer.json").parent,
        ],
        lambda root: ["hash", huge(root / "model.safetensors.index.json").parent],
    ],
    ids=["state", "key", "device", "invite", "scenario", "side file", "index"],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, command):
    line = error_line(run(*command(tmp_path)))
    assert "allowed" in line or "too large" in line


def test_parsed_headers_are_kept_within_a_limit_in_bytes():
    for number in range(20):
        text = b'{"__metadata__":{"note":"%d%s"}}' % (number, b"x" * 10_000_000)
        header.parse(len(text).to_bytes(8, "little") + text)
    assert sum(len(key[0]) for key in header.parse.cache) < CACHE_BYTES / 2
