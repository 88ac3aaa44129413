"""Workers get the signed weights from a mirror, or nothing, whatever state it is in."""

import contextlib
import shutil
from collections import Counter

import pytest

from pulsecast.node import NodeError, read_status
from pulsecast.node.tuning import Tuning
from pulsecast.protocol.settings import Settings
from tests.fleet import pass_time, until
from tests.node.mirror.servers import web_server


def flip(path, at=-9):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("store", ["memory", "disk"])
def test_a_worker_needs_no_peer_and_reads_each_file_once(run, store):
    run.start().train(1, 2, 3).stop()
    trusted = {"invite": (), "publisher": read_status(run.root / "publisher").peer_id}
    with web_server(run.root) as server:
        url, state = f"{server.url}/mirror/?token=hush", run.root / "worker"
        with run.worker(mirror=url, store=store, state_dir=state, **trusted) as worker:
            run.gives(worker, 3)
            assert "hush" not in repr(worker.status())
            assert worker.invite != run.invite
    assert all(path.endswith("?token=hush") for path in server.asked)
    assert (
        max(Counter(p for p in server.asked if "/head" not in p and "/manifest" not in p).values())
        == 1
    )


def test_a_worker_that_cannot_reach_the_publisher_keeps_up_and_knows_it_lives(run):
    run.start(announce="/ip4/127.0.0.1/tcp/1", tuning=Tuning(mirror_heartbeat_s=0.1)).train(1)
    with run.worker() as worker:
        for step in (1, 2, 3):
            run.gives(worker, step)
            run.train(step + 1)
        run.gives(worker, 4)
        status = worker.status()
        assert (status.snapshots_applied, status.patches_applied, status.peers) == (1, 3, 0)
        assert (status.mirror.step, status.mirror.error, status.last_error) == (4, None, None)
        heard_at = worker._running().service.core.history.signed_at
        until(lambda: worker._running().service.core.history.signed_at > heard_at)
        assert worker.status().heartbeat_age_s < 4


def test_peers_are_preferred_and_the_mirror_takes_over_when_they_die(run):
    run.trainee.__init__(rows=8000, layers=6)
    run.start(upload_limit=1e9).train(1, 2, 3)
    with web_server(run.mirror) as server:
        with run.worker(mirror=server.url) as worker:
            run.gives(worker, 3)
        assert not [path for path in server.asked if "block" in path]
        run.stop().start(upload_limit=2e6)
        with run.worker(mirror=server.url) as worker:
            until(lambda: (download := worker.status().download) and download.done_bytes)
            run.publisher._stop()
            run.gives(worker, 3)


def test_one_member_of_a_site_reads_for_all(run):
    run.trainee.__init__(rows=3000)
    run.start(announce="/ip4/127.0.0.1/tcp/1")
    with web_server(run.mirror) as server, contextlib.ExitStack() as stack:
        workers = [stack.enter_context(run.worker(mirror=server.url, site="a"))]
        for _ in range(2):
            given = {"mirror": server.url, "site": "a", "invite": workers[0].invite}
            workers.append(stack.enter_context(run.worker(**given)))
        until(lambda: all(sum(n.same_site for n in w.status().neighbours) == 2 for w in workers))
        for step in (1, 2, 3):
            run.train(step)
            for worker in workers:
                run.gives(worker, step)
    counts = Counter(path for path in server.asked if "/patch." in path or "/block." in path)
    assert len(counts) == len(run.files("patch.*") + run.files("block.*"))
    assert set(counts.values()) == {1}


def test_a_stale_mirror_moves_nobody_back(run):
    run.start().train(1, 2)
    stale = shutil.copytree(run.mirror, run.root / "stale")
    run.train(3).stop()
    options = {"store": "disk", "state_dir": run.root / "worker"}
    with run.worker(**options) as worker:
        run.gives(worker, 3)
    with run.worker(mirror=stale, **options) as worker:
        until(lambda: worker.status().mirror.step == 2)
        pass_time(30, worker)
        assert (worker.status().step, worker.status().mirror.lag) == (3, 1)


@pytest.mark.parametrize("name", ["head", "indexes/*", "blobs/*", "manifest", "block.1", "patch.0"])
@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "deleted"])
def test_damage_is_named_and_gives_no_wrong_weight(run, name, harm):
    run.start().train(1, 2).stop()
    sound = shutil.copytree(run.mirror, run.root / "sound")
    for path in run.files(name) or list(run.mirror.glob(name)):
        harm(path)
    with run.worker(tuning=Tuning(protocol=Settings(doubt_s=0.5))) as worker:
        until(lambda: "mirror" in (worker.status().last_error or ""), explain=worker.status)
        if name == "patch.0":
            run.gives(worker, 1)
        assert worker.status().step == (1 if name == "patch.0" else None)
        shutil.copytree(sound, run.mirror, dirs_exist_ok=True)
        run.gives(worker, 2)


def test_a_damaged_snapshot_is_got_round_by_an_earlier_one(run):
    run.start(mirror_snapshot_every=2).train(1, 2, 3).stop()
    _, later = run.files("block.0")
    flip(later)
    with run.worker() as worker:
        run.gives(worker, 3)


def test_with_both_ways_damaged_a_worker_settles_and_goes_on_once_one_heals(run):
    run.start(mirror_snapshot_every=2).train(1, 2, 3).stop()
    flip(block := run.files("block.0")[-1])
    flip(run.files("patch.0")[-1])
    with run.worker() as worker:
        run.gives(worker, 2)
        pass_time(40, worker)
        assert worker.status().snapshots_applied == 1
        flip(block)
        run.gives(worker, 3)


def test_a_worker_that_heard_of_later_versions_still_takes_all_that_the_mirror_has(run):
    run.start().train(1, 2, 3).stop()
    run.start(mirror=None, upload_limit=20_000, keep_patches=1)
    run.train(4, 5, 6, is_mirrored=False)
    hidden = run.mirror.rename(run.root / "hidden")
    with run.worker() as worker:
        until(lambda: worker.status().newest_step == 6)
        run.publisher._stop()
        hidden.rename(run.mirror)
        run.gives(worker, 3)


def test_a_worker_far_behind_takes_a_later_snapshot(run):
    options = {"store": "disk", "state_dir": run.root / "worker"}
    run.start().train(1).stop()
    with run.worker(**options) as worker:
        run.gives(worker, 1)
    run.start().train(*range(2, 10), rate=0.1).stop()
    with run.worker(**options) as worker:
        run.gives(worker, 9)
        assert worker.status().bytes_received < 2 * worker.status().model_bytes


def test_every_kth_comes_from_the_mirror_though_peers_have_moved_on(run):
    run.start(keep=1).train(*range(1, 8))
    with run.worker(every=4) as worker:
        assert worker.wait(timeout=30).step == 4
        run.gives(worker, 4)


def test_a_failing_source_does_not_make_a_step_gone(run):
    run.start(keep=1).train(1, 2, 3, 4)
    with web_server(run.mirror) as server:
        server.trouble = lambda handler: handler.send_error(503) or True
        with run.worker(mirror=server.url, pin=2) as worker:
            until(lambda: worker.status().last_error)
            pass_time(10, run.publisher, worker)
            assert worker.status().last_error.endswith("answered 503")
            server.trouble = lambda _: False
            run.gives(worker, 2)


def test_a_rotted_worker_is_repaired_from_the_mirror(run):
    run.start().train(1, 2, 3).stop()
    options = {"store": "disk", "state_dir": run.root / "worker"}
    with run.worker(**options) as worker:
        run.gives(worker, 3)
    flip(run.root / "worker/current/model.safetensors", -200_000)
    with run.worker(**options) as worker:
        run.gives(worker, 3)


def test_a_web_server_may_fail_or_break_off(run):
    run.start().train(1, 2).stop()
    with web_server(run.mirror) as server:

        def trouble(handler):
            if (count := server.asked.count(handler.path)) == 1:
                handler.send_error(503)
            elif count == 2 and "patch" in handler.path:
                handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 9999\r\n\r\nsome")
            else:
                return False
            return True

        server.trouble = trouble
        with run.worker(mirror=server.url) as worker:
            run.gives(worker, 2)


def test_another_publishers_mirror_is_neither_read_nor_written(run):
    run.start().train(1).stop()
    before = (run.mirror / "head").read_bytes()
    shutil.rmtree(run.root / "publisher")
    run.start().train(7, is_mirrored=False)
    until(lambda: "another publisher's" in (run.publisher.status().mirror.error or ""))
    run.stop()
    with run.worker() as worker, pytest.raises(TimeoutError, match="another publisher's"):
        worker.wait(timeout=3)
    assert (run.mirror / "head").read_bytes() == before


@pytest.mark.parametrize(
    "url",
    [
        "",
        "ftp://host/x",
        "s3:/bucket",
        "127.0.0.1:8000",
        "s3://",
        "https://u:hush@host/",
        "s3://b/x?sig=hush",
    ],
)
def test_a_bad_url_is_refused_at_once_and_not_repeated(run, url):
    run.invite = ()
    with pytest.raises(NodeError, match=r"mirror|bucket") as caught:
        run.worker(mirror=url)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("form", [" {}/\n", "'{}'", "file://{}", "FILE://localhost{}/"])
def test_a_folder_may_be_typed_in_any_way(run, form):
    run.mirror = run.root / "a mirror"
    run.start(mirror=form.format(run.mirror)).train(1)
    assert (run.mirror / "head").exists()
