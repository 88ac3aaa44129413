"""What a person at a terminal sees."""

import contextlib
import os
import pty
import re
import signal
import subprocess

from pulsecast.node import BlockingPublisher
from tests.fleet import COMMAND, LOOPBACK, until
from tests.models import Trainee, save


@contextlib.contextmanager
def on_terminal(*args):
    """The process, and a function that waits until its screen has shown a pattern."""
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, bytearray()
    process = subprocess.Popen(
        [*COMMAND, *map(str, args)], stdout=theirs, stderr=theirs, env=environment
    )

    def screen():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 1 << 16))
        return re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode(errors="replace"))

    try:
        yield process, lambda pattern: until(lambda: re.search(pattern, screen()), explain=screen)
        assert "Traceback" not in screen()
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_a_download_has_a_bar_and_status_can_be_watched(tmp_path):
    trainee, here = Trainee(layers=12), ["--dir", tmp_path / "worker"]
    with BlockingPublisher(tmp_path / "p", listen=LOOPBACK, upload_limit=1e6) as publisher:
        publisher.publish(trainee.weights(), 7).result()
        joining = ["--bootstrap", tmp_path / "p/invite", "--listen", LOOPBACK]
        with on_terminal("node", *joining, *here) as (node, node_shows):
            node_shows(r"snapshot of step 7 .* [\d.]+/4\.3 MB +[\d.]+ [kM]B/s \d:\d\d:\d\d")
            with on_terminal("status", "--watch", *here) as (status, status_shows):
                status_shows(r"version +step 7,")
                publisher.publish(trainee.step(), 8)
                status_shows(r"version +step 8,")
                status.send_signal(signal.SIGINT)
                assert status.wait(20) == 130
            node_shows("step 8 is current")
            node.send_signal(signal.SIGINT)
            node_shows("stopped")
            assert node.wait(20) == 0


def test_the_file_commands_have_bars(tmp_path):
    trainee, patch = Trainee(), tmp_path / "patch"
    old, new = save(trainee.weights(), tmp_path / "old"), save(trainee.step(), tmp_path / "new")
    commands = (
        ["hash", old],
        ["diff", old, new, "-o", patch],
        ["apply", old, patch, "-o", tmp_path / "out"],
    )
    for command in commands:
        with on_terminal(*command) as (process, shows):
            shows(rf"{command[0]} .* 1\.4/1\.4 MB")
            assert process.wait(20) == 0
