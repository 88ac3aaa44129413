"""`fetch`, and a rollback that holds."""

import signal

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.publish.timeline import records
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, Process, error_line, exported, pass_time, run
from tests.models import Trainee, bits, files_of


def fetch(invite, output, *args):
    return run("fetch", "--bootstrap", invite, "-o", output, "--listen", LOOPBACK, *args)


def trained(fleet, publisher, *steps):
    for step in steps:
        fleet.train(step)
        publisher.reaches(step)


def test_fetch_from_peers_and_then_from_a_mirror(fleet):
    mirror, out = fleet.root / "mirror", fleet.root / "out"
    publisher = fleet.publisher("--mirror", mirror)
    trained(fleet, publisher, 10, 20, 30, 40)
    invite = publisher.invite
    assert f"step 40, {publisher.status.hash}" in fetch(invite, out / "40").stdout
    assert fetch(invite, out / "30", "--step", 30).returncode == 0
    assert error_line(fetch(invite, out / "10", "--step", 10)).endswith("are there: 30, 40")
    assert "already exists" in error_line(fetch(invite, out / "30"))
    publisher.stop()
    assert fetch(invite, out / "20", "--step", 20, "--mirror", mirror).returncode == 0
    line = error_line(fetch(invite, out / "50", "--step", 50, "--mirror", mirror))
    assert line.endswith("has not been published yet; these steps are there: 10, 20, 30, 40")
    assert "connect failed" in error_line(fetch(invite, out / "none", "--timeout", 2))
    assert sorted(path.name for path in out.iterdir()) == ["20", "30", "40"]
    for path in out.iterdir():
        assert files_of(path) == files_of(fleet.run_dir / f"step_00{path.name}")


def test_a_fetch_that_is_killed_leaves_no_output_and_goes_on_later(fleet):
    fleet.trainee = Trainee(rows=4000, layers=8)
    publisher, out = fleet.publisher(), fleet.root / "out"
    trained(fleet, publisher, 1)
    given = ["--bootstrap", publisher.invite, "-o", out, "--listen", LOOPBACK]
    slow = Process(
        fleet.root / ".out.newest.fetching", ["fetch", *given, "--download-limit", "3MB"]
    )
    fleet.processes.append(slow)
    slow.until(lambda: (d := slow.status.download) and d.done_bytes > d.total_bytes / 2)
    slow.stop(signal.SIGKILL)
    assert not out.exists()
    before = publisher.until(lambda: not publisher.status.peers and publisher.status.bytes_sent)
    assert run("fetch", *given).returncode == 0
    assert files_of(out) == files_of(fleet.run_dir / "step_0001")
    publisher.stop()
    assert publisher.status.bytes_sent - before < 0.55 * publisher.status.model_bytes


def test_a_held_rollback_outlasts_checkpoints_and_a_restart(fleet):
    publisher = fleet.publisher()
    worker = fleet.worker("worker", publisher.invite)
    trained(fleet, publisher, 1, 2, 3)
    rollback = ("rollback", "--dir", publisher.state)
    assert "no rollback" in error_line(run(*rollback, "--release"))
    assert error_line(run(*rollback, "--hold", fleet.root / "step_9"))
    assert not publisher.status.rollback_held
    bare = fleet.run_dir / "step_0001/model.safetensors"
    assert "is held" in run(*rollback, "--hold", bare).stdout
    fleet.holds(worker, 1)  # with its config
    fleet.train(4)
    publisher.stop()
    fleet.train(5)
    publisher.start().until(lambda: publisher.log.count("watching") == 2)
    assert "ROLLBACK" in run("status", "--dir", publisher.state).stdout
    assert "is held" in run(*rollback, fleet.run_dir / "step_0002").stdout
    fleet.holds(worker, 2)
    assert run(*rollback, "--release").returncode == 0
    fleet.holds(worker, 5)


def test_a_watched_folder_is_passed_over_while_a_rollback_is_held(fleet):
    state, tuning = fleet.root / "publisher", Tuning(settle_s=0)
    with BlockingPublisher(state, listen=LOOPBACK, store="disk", tuning=tuning) as publisher:
        publisher._watch(fleet.run_dir)
        for step in (1, 2):
            fleet.train(step)
            exported(state, step)
        assert run("rollback", "--dir", state, "--hold").returncode == 0
        for step in (3, 4):
            fleet.train(step)
            pass_time(20, publisher)
            assert publisher.status().newest_step == 1
        assert run("rollback", "--dir", state, "--release").returncode == 0
        assert files_of(exported(state, 4)) == files_of(fleet.run_dir / "step_0004")
    assert [timeline.step for timeline in records.read_all(state)] == [1, 2, 1, 4]


def test_a_trainers_own_versions_wait_while_a_rollback_is_held(tmp_path):
    trainee, files = Trainee(), {"tokenizer.json": b"{}"}
    steps = [trainee.step(1e-5) for _ in range(4)]
    with (
        BlockingPublisher(tmp_path, listen=LOOPBACK, files=files) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as worker,
    ):
        for weights in steps[:2]:
            worker.wait(publisher.publish(weights).step, timeout=30)
        assert run("rollback", "--dir", tmp_path, "--hold").returncode == 0
        waiting = [publisher.publish(steps[step], step) for step in (2, 3)]
        update = worker.wait(timeout=30)
        assert bits(update.weights()) == bits(steps[0])
        assert update.files["tokenizer.json"] == b"{}"
        assert run("rollback", "--dir", tmp_path, "--release").returncode == 0
        assert [publication.step for publication in waiting] == [3, 3]
        assert bits(worker.wait(timeout=30).weights()) == bits(steps[3])
