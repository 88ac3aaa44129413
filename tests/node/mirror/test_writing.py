"""What a publisher leaves in a mirror: always a whole version, and no more than was asked for."""

import shutil
import threading
import time

import pytest

from pulsecast.node import BlockingPublisher, NodeError
from pulsecast.node.mirror.places import Folder, MirrorError
from pulsecast.node.tuning import Tuning
from tests.fleet import until


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def steps_in(run):
    with run.worker() as worker:
        return [entry.step for entry in until(lambda: worker._running().service.mirror.entries)]


@pytest.mark.parametrize("store", ["memory", "disk"])
def test_four_versions_take_less_than_a_model(run, store):
    run.start(store=store).train(1, 2, 3, 4, is_mirrored=False).stop()
    assert steps_in(run) == [1, 2, 3, 4]
    assert len(run.files("block.0")) == 1
    assert size_of(run.mirror) < 0.8 * sum(a.nbytes for a in run.steps[1].values())


@pytest.mark.parametrize(("keep", "first"), [(0, 1), (2, 7), (4, 4)])
def test_snapshots_come_again_and_what_is_kept_is_chosen(run, keep, first):
    run.start(mirror_keep=keep, mirror_snapshot_every=3)
    for step in range(1, 10):
        run.train(step)
        until(run.publisher._role.mirror._is_at_rest)
    run.stop()
    assert steps_in(run) == [*range(first, 10)]
    assert len(run.files("manifest")) == 10 - first
    assert len(run.files("block.0")) == len(range(first, 10, 3))
    assert len([*run.mirror.glob("blobs/*")]) == len(range(first, 10, 3)) + 1
    assert len([*run.mirror.glob("indexes/*")]) <= 2
    with run.worker(pin=first + 1) as worker:
        run.gives(worker, first + 1)


def test_a_restart_goes_on_with_patches_and_mirrors_what_it_missed(run):
    run.start().train(1).stop()
    run.start(mirror=None).train(2, 3, is_mirrored=False).stop()
    run.start().train(4).stop()
    assert (steps_in(run), len(run.files("block.0"))) == ([1, 2, 3, 4], 1)


@pytest.mark.parametrize("kept_patches", [64, 2])
def test_a_hanging_mirror_holds_nobody_and_catches_up(run, monkeypatch, kept_patches):
    is_open, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *given: is_open.wait(100) and write(*given))
    is_open.set()
    run.start(keep_patches=kept_patches).train(1)
    is_open.clear()
    with run.worker(mirror=None) as worker:
        for step in range(2, 9):
            run.train(step, is_mirrored=False).gives(worker, step)
    assert (run.publisher.status().mirror.step, run.publisher.status().mirror.lag) == (1, 7)
    is_open.set()
    run.reaches(8)
    run.stop()
    assert len(run.files("block.0")) == (1 if kept_patches == 64 else 2)
    with run.worker() as worker:
        run.gives(worker, 8)


def test_closing_gives_up_on_a_mirror_that_hangs(run, monkeypatch, caplog):
    monkeypatch.setattr(Folder, "write", lambda *_: time.sleep(20))
    run.start(tuning=Tuning(mirror_stall_s=0.3)).train(1, is_mirrored=False).stop()
    assert "does not answer; it catches up at the next start" in caplog.text


def test_a_failing_mirror_shows_in_status_until_it_works(run):
    (blocked := run.root / "blocked").write_text("")
    run.mirror = blocked / "mirror"
    run.start().train(1, 2, is_mirrored=False)
    status = until(lambda: (mirror := run.publisher.status().mirror).error and mirror)
    assert (status.step, status.lag) == (None, 2)
    blocked.unlink()
    run.reaches(2)
    until(lambda: run.publisher.status().mirror.error is None)


def test_it_is_whole_after_every_single_write_and_deletion(run, monkeypatch):
    """So a crash at any moment leaves a whole version."""
    copies, lock = {}, threading.Lock()
    for method in (Folder.write, Folder.delete, Folder.delete_folder):

        def then_copy(*given, work=method):
            with lock:
                work(*given)
                if (run.mirror / "head").exists():
                    files = {p: p.read_bytes() for p in run.mirror.rglob("*") if p.is_file()}
                    copies[frozenset(files), files[run.mirror / "head"]] = files

        monkeypatch.setattr(Folder, method.__name__, then_copy)
    run.trainee.__init__(rows=8, layers=1)
    run.start(mirror_keep=1, mirror_snapshot_every=2).train(1, 2, 3).stop()
    assert len(copies) > 12
    for files in copies.values():
        shutil.rmtree(run.mirror)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        with run.worker() as worker:
            run.gives(worker, until(lambda: worker.status().mirror.step))


def test_a_snapshot_that_was_cut_short_is_resumed(run, monkeypatch):
    written, write = [], Folder.write

    def all_but_one(self, path, data):
        if path.endswith("block.2"):
            time.sleep(0.5)
            raise MirrorError("is full")
        write(self, path, data)

    monkeypatch.setattr(Folder, "write", all_but_one)
    run.start().train(1, is_mirrored=False).stop()
    assert not (run.mirror / "head").exists()
    monkeypatch.setattr(Folder, "write", lambda *given: written.append(given[1]) or write(*given))
    run.start().reaches(1)
    assert [path[-7:] for path in written if "block" in path] == ["block.2"]


def test_a_mirror_that_is_emptied_is_written_again(run):
    run.start(tuning=Tuning(mirror_check_s=0.1)).train(1, 2)
    until(run.publisher._role.mirror._is_at_rest)
    run.mirror.rename(run.root / "gone")
    until(lambda: run.files("block.0"))
    run.train(3).stop()
    with run.worker() as worker:
        run.gives(worker, 3)


def test_each_snapshot_replaces_side_files_that_were_lost(run):
    run.start(mirror_snapshot_every=2).train(1)
    shutil.rmtree(run.mirror / "blobs")
    run.train(2, 3).stop()
    with run.worker() as worker:
        run.gives(worker, 3)


def test_a_new_layout_and_a_resumed_run_are_mirrored(run):
    run.start().train(1, 2, 3)
    run.trainee.master["extra"] = run.trainee.master["norm.weight"].copy()
    run.train(2).stop()
    with run.worker(pin=2) as pinned, run.worker() as worker:
        run.gives(pinned, 2)
        run.gives(worker, 2)


def test_a_web_server_cannot_be_published_to(tmp_path):
    with pytest.raises(NodeError, match="can only be read"):
        BlockingPublisher(tmp_path, mirror="http://127.0.0.1:1/run")
