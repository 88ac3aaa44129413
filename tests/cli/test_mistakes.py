"""A user's mistake gets one line that names the cause, a non-zero exit, and no damage."""

import socket
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pulsecast.cli.commands import history
from pulsecast.node import BlockingPublisher
from pulsecast.protocol.wire.identity import Key
from pulsecast.protocol.wire.invite import Invite
from tests.fleet import LOOPBACK, error_line, run
from tests.models import Trainee, files_of, save

STRANGER = Key(bytes(32)).peer_id


@pytest.fixture
def patched(tmp_path):
    trainee = Trainee()
    save(trainee.weights(), tmp_path / "old")
    save(trainee.step(), tmp_path / "new")
    assert run("diff", "old", "new", "-o", "patch", cwd=tmp_path).returncode == 0
    return tmp_path


def test_the_file_commands_round_trip(patched):
    assert run("apply", "old", "patch", "-o", "out", cwd=patched).returncode == 0
    assert files_of(patched / "out") == files_of(patched / "new")
    assert run("hash", patched / "out").stdout.strip() in run("inspect", patched / "patch").stdout


def test_bad_files(patched):
    patch = (patched / "patch").read_bytes()
    (patched / "damaged").write_bytes(patch[:500] + bytes([patch[500] ^ 1]) + patch[501:])
    (patched / "cut").mkdir()
    weights = (patched / "new/model.safetensors").read_bytes()
    (patched / "cut/model.safetensors").write_bytes(weights[:-9])
    before = files_of(patched)
    for command, cause in {
        "apply old damaged -o out": "damaged",
        "inspect damaged": "damaged",
        "apply new patch -o out": "wrong base",
        "diff old cut -o patch": "truncated",
        "apply cut patch -o out": "truncated",
        "hash nowhere": "does not exist",
        "apply old nothing -o out": "No such file",
        "apply old patch -o old": "already exists",
        "status --dir old": "not a pulsecast state folder",
        "diff old": "Missing argument",
    }.items():
        assert cause in error_line(run(*command.split(), cwd=patched)), command
    assert files_of(patched) == before
    assert not (patched / "out").exists()


@pytest.mark.parametrize(
    ("bootstrap", "cause"),
    [
        ("127.0.0.1:4100", "bad address"),
        ("/ip4/127.0.0.1/tcp/4100", "must end in /p2p/"),
        (f"/ip4/127.0.0.999/tcp/4100/p2p/{STRANGER}", "bad address"),
        ("/ip4/127.0.0.1/tcp/4100/p2p/nobody", "not a peer id"),
        ("pulsecast1_abc", "cut short"),
        ("pulsecast9_abc", "upgrade"),
        ("no/such/invite", "neither a multiaddr nor a file"),
    ],
)
def test_a_malformed_address_makes_no_state(tmp_path, bootstrap, cause):
    assert cause in error_line(run("node", "--bootstrap", bootstrap, "--dir", tmp_path / "state"))
    assert not (tmp_path / "state").exists()


def test_a_port_in_use(tmp_path):
    with BlockingPublisher(tmp_path / "first", listen=LOOPBACK) as first:
        taken = first.addresses[0].partition("/p2p/")[0]
        for command in (["publish", tmp_path], ["node", "--bootstrap", first.invite]):
            result = run(*command, "--dir", tmp_path / command[0], "--listen", taken)
            assert "already in use" in error_line(result)
        second = run("publish", tmp_path, "--dir", tmp_path / "first", "--listen", LOOPBACK)
        assert "in use by another pulsecast process" in error_line(second)


def test_each_step_of_joining_names_itself(tmp_path):
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK) as publisher, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address, invite = publisher.addresses[0], Invite.decode(publisher.invite)
        cases = {
            f"/ip4/127.0.0.1/tcp/{closed.getsockname()[1]}/p2p/{STRANGER}": "connect failed",
            f"{address.partition('/p2p/')[0]}/p2p/{STRANGER}": "identity failed: the node at",
            address: "the swarm is private",
            Invite(invite.bootstrap, invite.publisher, bytes(16)).encode(): "secret is wrong",
        }
        for number, (bootstrap, cause) in enumerate(cases.items()):
            patience = ["--join-timeout", 1] if number == 0 else []
            state = ["--dir", tmp_path / str(number), "--listen", LOOPBACK]
            assert cause in error_line(run("node", "--bootstrap", bootstrap, *state, *patience))


def test_rotate_says_that_names_need_a_running_publisher(tmp_path):
    state = tmp_path / "state"
    invite = run("init", "--dir", state, "--listen", LOOPBACK).stdout.strip()
    rotate = "rotate", "--dir", state, "--keep", "gpu-*"
    assert "no publisher runs on" in error_line(run(*rotate))
    assert (state / "invite").read_text().strip() == invite
    with BlockingPublisher(state, listen=LOOPBACK):
        assert "no live worker has such a name" in error_line(run(*rotate))


def test_wait_says_that_a_folder_is_no_nodes_before_it_waits_for_ever(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(history, "time", SimpleNamespace(monotonic=lambda: 0.0, sleep=interrupt))
    result = CliRunner().invoke(history.wait, ["--dir", str(tmp_path / "typo")])
    assert "typo is not a state folder yet" in result.stderr
    assert not result.stdout
