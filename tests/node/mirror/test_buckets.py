"""A real S3 server. Every client here has dummy keys and its endpoint."""

import signal
from concurrent.futures import ThreadPoolExecutor

from pulsecast.node.mirror.opening import open_place
from tests.fleet import LOOPBACK, until
from tests.fleet import run as command
from tests.models import files_of
from tests.node.mirror.servers import KEY, SECRET


def test_the_commands_work_through_a_bucket_that_freezes_for_a_while(fleet, s3):
    url = "s3://weights/runs/first/"
    publisher = fleet.publisher("--mirror", url, "--mirror-keep", 2, "--mirror-snapshot-every", 2)
    peer = fleet.worker("peer", invite := publisher.invite)
    fleet.train(1)
    publisher.until(lambda: (mirror := publisher.status.mirror) and mirror.step == 1)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        for step in (2, 3):
            fleet.train(step)
            fleet.holds(peer, step)
        assert f"{url[:-1]}: step 1, 2 behind" in command("status", "--dir", publisher.state).stdout
    finally:
        s3.process.send_signal(signal.SIGCONT)
    publisher.until(lambda: publisher.status.mirror.step == 3)
    fleet.train(4)
    keys = s3.client.list_objects_v2
    until(
        lambda: (
            sum(
                o["Key"].endswith("manifest")
                for o in keys(Bucket="weights", Prefix="runs/first")["Contents"]
            )
            == 2
            and publisher.status.mirror.step == 4
        )
    )
    publisher.stop(signal.SIGKILL)
    peer.stop()
    fleet.holds(fleet.worker("late", invite, "--mirror", url), 4)
    output = fleet.root / "fetched"
    command(
        "fetch",
        "--bootstrap",
        invite,
        "--mirror",
        url,
        "--step",
        3,
        "-o",
        output,
        "--listen",
        LOOPBACK,
    )
    assert files_of(output) == files_of(fleet.run_dir / "step_0003")
    for path in fleet.root.rglob("*"):
        assert path.is_dir() or not any(
            word.encode() in path.read_bytes() for word in (KEY, SECRET)
        )


def test_listing_and_deleting_go_past_a_page_of_1000(s3):
    bucket, names = open_place("s3://weights/many"), {f"block.{n}" for n in range(1100)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bucket.write(f"versions/a/{name}", b"x"), names))
    assert (set(bucket.names("versions/a")), bucket.names("versions")) == (names, ["a"])
    bucket.delete_folder("versions/a")
    assert bucket.names("versions/a") == []
    assert bucket.read("versions/a/block.0", 10) is None


def test_a_wrong_key_is_explained_and_never_repeated(run, s3, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-wrong")
    run.start(mirror="s3://weights/refused").train(1, is_mirrored=False)
    assert "403" in until(lambda: run.publisher.status().mirror.error)
    said = caplog.text + repr(run.publisher.status())
    assert "hush" not in said
    assert KEY not in said


def test_keys_may_come_from_a_profile(run, s3, monkeypatch):
    text = f"[mine]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (run.root / "credentials").write_text(text)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(run.root / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    run.mirror = "s3://weights/profile"
    run.start().train(1).stop()
    with run.worker() as worker:
        run.gives(worker, 1)
