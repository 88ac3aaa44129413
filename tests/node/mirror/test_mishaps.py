"""A mirror that is stale, pruned under a reader, shared by two runs, or emptied."""

import contextlib
import shutil
import socket
import threading
import time

import pytest

from pulsecast.codec import hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, BlockingSubscriber, NodeError
from pulsecast.node.mirror.opening import open_place
from pulsecast.node.runtime.service import PEERS_FIRST_S
from tests.fleet import LOOPBACK, error_line, free_port, until
from tests.fleet import run as command
from tests.models import Trainee
from tests.node.mirror.servers import KEY, SECRET, web_server


def fetch(run, *options, name="fetched"):
    options = "--bootstrap", run.invite, "--listen", LOOPBACK, "-o", run.root / name, *options
    return command("fetch", *options)


def test_a_worker_that_restarts_several_steps_behind(run):
    run.start().train(1)
    for first in range(2, 14, 3):
        with run.worker(state_dir=run.root / "w", store="disk") as worker:
            run.gives(worker, first - 1)
        run.train(first, first + 1, first + 2)


@pytest.mark.parametrize("slow", ["block.2", ".0"], ids=["a block", "a blob"])
def test_a_joiner_moves_on_from_a_pruned_snapshot_while_the_trainer_goes_on(run, slow):
    run.start(mirror_keep=2, mirror_snapshot_every=2).train(step := 1)
    slow = version_hash(run.steps[1]) + slow if slow == ".0" else slow
    asked, go_on, (first,) = threading.Event(), threading.Event(), run.files("manifest")

    def hold_up(request):
        if request.path.endswith(slow):
            asked.set()
            go_on.wait(60)

    with web_server(run.mirror) as server:
        server.trouble = hold_up
        alone = {"invite": (), "publisher": run.publisher.status().peer_id, "mirror": server.url}
        with run.worker(**alone) as worker:
            assert asked.wait(30)
            while first.exists():
                run.train(step := step + 1)
            go_on.set()
            while worker.latest is None:
                assert step < 80, worker.status()
                run.train(step := step + 1)
                with contextlib.suppress(TimeoutError):
                    worker.wait(timeout=0.5)
            run.gives(worker, step)


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_of_two_publishers_that_found_it_empty_one_writes(run, where, request):
    if where == "bucket":
        request.getfixturevalue("s3")
    mirror = run.mirror if where == "folder" else "s3://weights/contested"
    with (
        BlockingPublisher(run.root / "a", listen=LOOPBACK, mirror=mirror) as one,
        BlockingPublisher(run.root / "b", listen=LOOPBACK, mirror=mirror) as other,
    ):
        until(lambda: one._role.mirror._has_looked and other._role.mirror._has_looked)
        trainees = {one: Trainee(), other: Trainee(seed=1)}
        for step in range(3):
            last = {each: each.publish(trainees[each].step(), step) for each in trainees}
        until(lambda: all(p.status().mirror.error or p.status().mirror.step == 2 for p in last))
        (winner,) = [each for each in last if not each.status().mirror.error]
        assert "another publisher's" in (one if winner is other else other).status().last_error
        peer_id = winner.status().peer_id
    with BlockingSubscriber(publisher=peer_id, mirror=mirror, listen=LOOPBACK) as worker:
        assert worker.wait(2, timeout=30).hash == last[winner].hash


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize(
    "lost", ["*", "blobs", "indexes", "versions/*/block.1", "versions/*/patch.0"]
)
def test_what_was_deleted_is_back_by_the_end_of_the_run(run, lost, goes_on):
    run.start().train(1, 2, 3)
    until(run.publisher._role.mirror._is_at_rest)
    for path in run.mirror.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    run.train(*[4, 5] * goes_on, is_mirrored=False).stop()
    with run.worker() as worker:
        run.gives(worker, max(run.steps))


@pytest.mark.parametrize("typed", ["policy-bucket/run-7", "policy-bucket", "cdn.example.com/run"])
def test_an_address_without_its_scheme_does_not_become_a_folder(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NodeError, match="needs its s3://"):
        BlockingPublisher("state", mirror=typed)
    assert open_place(f"./{typed}").shown == str(tmp_path / typed)
    (tmp_path / typed).mkdir(parents=True)
    assert open_place(typed).shown == str(tmp_path / typed)


def test_a_web_server_is_read_over_kept_connections_under_our_own_name(run, caplog):
    run.start().train(1).stop()
    seen = []
    with web_server(run.mirror, "HTTP/1.1") as server, caplog.at_level("DEBUG", "urllib3"):
        server.trouble = lambda r: seen.append((r.client_address, r.headers["User-Agent"]))
        with run.worker(mirror=f"{server.url}?token=made-up") as worker:
            run.gives(worker, 1)
            until(lambda: len(seen) > 20)
    assert len({address for address, _ in seen}) < len(seen) / 2
    assert all(agent.startswith("pulsecast/") for _, agent in seen)
    assert "made-up" not in caplog.text


def test_a_default_profile_that_is_only_in_the_config_gives_keys_and_endpoint(
    s3, tmp_path, monkeypatch
):
    for name in s3.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / ".aws").mkdir()
    lines = ["[default]", "region = us-east-1", f"endpoint_url = {s3.url}"]
    lines += [f"aws_access_key_id = {KEY}", f"aws_secret_access_key = {SECRET}"]
    (tmp_path / ".aws/config").write_text("\n".join(lines))
    place = open_place("s3://weights/by-profile")
    assert place._open().config["endpoint"] == s3.url  # before anything is sent anywhere
    place.write("head", b"here")
    assert s3.client.get_object(Bucket="weights", Key="by-profile/head")["Body"].read() == b"here"


@contextlib.contextmanager
def slow_relay(port):
    """A way to that port which connects only once a worker has begun to read its mirror."""

    def pump(source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                target.sendall(data)

    def relay(caller):
        time.sleep(PEERS_FIRST_S + 1.5)
        with contextlib.suppress(OSError):
            node = socket.create_connection(("127.0.0.1", port))
            threading.Thread(target=pump, args=(caller, node), daemon=True).start()
            pump(node, caller)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=front.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as front:
        threading.Thread(target=accept, daemon=True).start()
        yield f"/ip4/127.0.0.1/tcp/{front.getsockname()[1]}"


def test_a_stale_mirror_does_not_outrun_a_publisher_that_is_slow_to_answer(run):
    run.start().train(1, 2).stop()
    with slow_relay(port := free_port()) as address:
        run.start(mirror=None, listen=f"/ip4/127.0.0.1/tcp/{port}", announce=address)
        run.train(2, 3, is_mirrored=False)
        for step, options in ((3, ()), (2, ("--step", 2))):
            assert fetch(run, "--mirror", run.mirror, *options, name=str(step)).returncode == 0
            assert hash_checkpoint(run.root / str(step)) == version_hash(run.steps[step])
        with run.worker() as worker:
            assert worker.wait(max_lag=0, timeout=60).step == 3


@pytest.mark.parametrize("source", ["mirror", "peers"])
def test_an_abandoned_step_is_fetched_only_by_its_hash(run, source):
    run.start(keep=9).train(1, 2, 3, 4)
    replaced, abandoned = (version_hash(run.steps[step]) for step in (3, 4))
    run.train(2, 3, 5)
    options = ("--mirror", run.stop().mirror) if source == "mirror" else ()
    refusal = error_line(fetch(run, *options, "--step", 4))
    assert "step 4 was abandoned" in refusal and f"--hash {abandoned[:16]}" in refusal
    assert not [*run.root.glob("*fetched*")]
    for name, typed in ((abandoned, abandoned[:16]), (replaced, f" {replaced.upper()}\n")):
        assert fetch(run, *options, "--hash", typed, name=name).returncode == 0
        assert hash_checkpoint(run.root / name) == name
    assert "is gone, or never was" in error_line(fetch(run, *options, "--hash", "0" * 8))
    assert "not a version hash" in error_line(fetch(run, *options, "--hash", "step_4"))
