"""Running a fleet: waiting, listing, exporting, rolling back, rotating, stopping."""

import json
import os
import signal
import stat
import subprocess
import sys

from pulsecast.node import BlockingPublisher
from pulsecast.node.store.folders import locked
from pulsecast.protocol.wire.invite import Invite
from tests.fleet import LOOPBACK, error_line, run
from tests.models import files_of


def test_versions_export_and_rollback(fleet):
    publisher = fleet.publisher()
    worker = fleet.worker("worker", publisher.invite, "--keep", 3, "--log", "json")
    here = ["--dir", worker.state]
    fleet.train(1)
    first = run("wait", *here, "--timeout", 60).stdout.strip()
    with locked(first):  # as an engine does while it loads
        for step in range(2, 6):
            fleet.train(step)
            fleet.holds(worker, step)
        worker.until(lambda: len(list((worker.state / "versions").iterdir())) == 4)
        listed = json.loads(run("versions", *here, "--json").stdout)
        assert [version["step"] for version in listed] == [1, 3, 4, 5]
    assert "timed out" in error_line(run("wait", *here, "--step", 9, "--timeout", 0))
    assert "not kept" in error_line(run("export", *here, "--step", 2, "-o", fleet.root / "out"))
    assert run("export", *here, "--step", 4, "-o", fleet.root / "out").returncode == 0
    assert files_of(fleet.root / "out") == files_of(fleet.run_dir / "step_0004")

    assert "published step 4" in run("rollback", "--dir", publisher.state).stdout
    fleet.holds(worker, 4)
    assert "the step before, 3, is not kept" in error_line(
        run("rollback", "--dir", publisher.state)
    )
    assert "name one" in error_line(
        run("rollback", "--dir", publisher.state, fleet.run_dir, "--step", 1)
    )
    run("rollback", "--dir", publisher.state, fleet.run_dir / "step_0002")
    fleet.holds(worker, 2)
    assert worker.status.snapshots_applied == 1
    publisher.until(lambda: [(w.name, w.step) for w in publisher.status.fleet] == [("worker", 2)])
    assert "1: worker" in run("status", "--dir", publisher.state).stdout
    lines = [json.loads(line) for line in worker.log.splitlines()]
    assert [line["step"] for line in lines if line.get("event") == "applied"] == [
        1,
        2,
        3,
        4,
        5,
        4,
        2,
    ]

    publisher.stop()
    publisher.start().until(lambda: "step_0005 was rolled back" in publisher.log)
    assert publisher.step == 2
    fleet.train(6)
    fleet.holds(worker, 6)
    assert worker.stop(signal.SIGINT) == publisher.stop() == 0
    assert "no publisher is running" in error_line(run("rollback", "--dir", publisher.state))


def test_rotation_shuts_out_the_old_invite_and_costs_the_rest_no_snapshot(fleet):
    publisher = fleet.publisher()
    old = publisher.invite
    kept, dropped = fleet.worker("kept", old), fleet.worker("dropped", old)
    fleet.train(1)
    fleet.holds(kept, 1)
    fleet.holds(dropped, 1)
    new = run("rotate", "--dir", publisher.state).stdout.strip()
    kept.stop()
    fleet.train(2)
    pasted = f' "{new[:40]}\r\n  {new[40:]}" '
    fleet.holds(kept := fleet.worker("kept", pasted), 2)
    assert (kept.status.patches_applied, kept.status.snapshots_applied) == (1, 0)
    dropped.until(lambda: "rotated" in dropped.log)
    assert dropped.step == 1

    for name in ("key", "invite", "bootstrap"):
        assert stat.S_IMODE((kept.state / name).stat().st_mode) == 0o600
    seen = "".join(
        p.log + (p.state / "status.json").read_text() for p in (publisher, kept, dropped)
    )
    for secret in (
        old[11:],
        new[11:],
        Invite.decode(new).secret.hex(),
        (publisher.state / "key").read_text().strip(),
    ):
        assert secret not in seen


def test_commands_on_folders_say_that_a_memory_store_has_none(tmp_path):
    with BlockingPublisher(tmp_path, listen=LOOPBACK, store="memory"):
        for command in ("wait", "versions"):
            assert "--store memory" in error_line(run(command, "--dir", tmp_path))


def test_options_and_the_key_can_come_from_the_environment(tmp_path):
    def invite(name):
        given = {"PULSECAST_DIR": str(tmp_path / name), "PULSECAST_LISTEN": LOOPBACK}
        return Invite.decode(
            run("init", env=os.environ | given | {"PULSECAST_KEY": "ab" * 32}).stdout
        )

    assert invite("one").secret == invite("other").secret
    assert not (tmp_path / "one" / "key").exists()


def test_help_imports_nothing_heavy_and_every_command_has_an_example():
    script = (
        "import sys; from pulsecast.cli.main import pulsecast as group;"
        "assert not {'numpy', 'libp2p', 'rich', 'asyncio'} & set(sys.modules);"
        "assert all('  pulsecast ' + n in c.help for n, c in group.commands.items())"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
