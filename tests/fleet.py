"""Real `pulsecast` processes on loopback, and waiting on what they do."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import time

import pytest

from benchmarks import hosts
from pulsecast.node import BlockingPublisher, read_status
from pulsecast.node.runtime.sockets import address_of
from pulsecast.node.store.folders import current_folder
from tests.models import Trainee, files_of, save

LOOPBACK = hosts.LOOPBACK
COMMAND = [sys.executable, "-m", "pulsecast.cli"]


def until(condition, timeout_s=60, explain=lambda: ""):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s\n{explain()}"
        time.sleep(0.01)
    return result


def pass_time(seconds, *nodes):
    """Virtual time: put these nodes' clocks forward by steps, and let each do what falls due."""

    async def step(service):
        loop = asyncio.get_running_loop()
        loop.time = lambda before=loop.time: before() + 0.25
        await asyncio.sleep(0.001)  # which comes after every timer that is now late
        await asyncio.to_thread(lambda: None)
        await service.storage.in_turn(lambda: None)

    for _ in range(round(seconds / 0.25)):
        for node in nodes:
            node._running().call(step).result()


def with_options(*pairs):
    """For the `pair` fixture: the publisher's keywords and the worker's."""
    return pytest.mark.parametrize("pair", pairs, indirect=True, ids=_shown)


def _shown(pair):
    return "-".join(str(value) for each in pair for key, value in each.items() if key != "tuning")


def exported(state_dir, step):
    """The `current` folder, once it is that step. A publisher writes it after sending it."""
    until(lambda: (current := current_folder(state_dir)) and current.step == step)
    return state_dir / "current"


def sent(pair, source, step=None, **how):
    """The update that a publisher's worker gets of `source`."""
    return pair[1].wait(pair[0].publish(source, step, **how).step, timeout=30)


def published(folder, source, **options):
    """The `current` folder that a worker would get."""
    with BlockingPublisher(folder, listen=LOOPBACK, **options) as publisher:
        publisher.publish(source).result()
    return folder / "current"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run(*args, command=COMMAND, timeout=120, **keywords):
    command = [*command, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **keywords)


def error_line(result):
    """The one line that a failed command ends with."""
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    line, *more = result.stderr.splitlines()
    assert not more, result.stderr
    assert line.startswith("error: ")
    return line


class Process:
    def __init__(self, state, args, prefix=(), command=COMMAND):
        self.state, self._command = state, [*prefix, *command, *map(str, args)]
        self._log = state.with_suffix(".log")
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.popen = subprocess.Popen(self._command, stdout=log, stderr=log)
        return self

    def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return self.popen.wait(20)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def invite(self):
        until((self.state / "invite").exists, explain=lambda: self.log)
        return (self.state / "invite").read_text().strip()

    @property
    def status(self):
        until((self.state / "state.json").exists, explain=lambda: self.log)
        return read_status(self.state)

    def takes_readers(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return self.state.exists() and probe.connect_ex(address_of(self.state)) == 0

    @property
    def step(self):
        current = current_folder(self.state)
        return current and current.step

    def until(self, condition, timeout_s=60):
        return until(condition, timeout_s, lambda: f"{self.log}\n{self.status}")

    def reaches(self, step, timeout_s=60):
        self.until(lambda: self.step == step and self.status.step == step, timeout_s)

    def status_json(self):
        return json.loads(run("status", "--dir", self.state, "--json").stdout)


class Fleet:
    """A trainer's output folder, with a publisher and workers started as they are asked for."""

    def __init__(self, root):
        self.root, self.run_dir = root, root / "run"
        self.run_dir.mkdir()
        self.trainee = Trainee()
        self.processes = []

    def publisher(self, *args, name="publisher", listen=LOOPBACK, **how):
        return self._start(name, ["publish", self.run_dir, *args], listen, how)

    def worker(self, name, invite, *args, listen=LOOPBACK, **how):
        return self._start(name, ["node", "--bootstrap", invite, *args], listen, how)

    def train(self, step, rate=1e-6, **keywords):
        """Write a checkpoint elsewhere, and move it into the watched folder."""
        staged = save(self.trainee.step(rate), self.root / "staging", **keywords)
        return staged.rename(self.run_dir / f"step_{step:04d}")

    def holds(self, process, step):
        process.reaches(step)
        assert files_of(process.state / "current") == files_of(self.run_dir / f"step_{step:04d}")

    def close(self):
        for process in self.processes:
            process.popen.kill()
            process.popen.wait()
        for process in self.processes:
            assert "Traceback" not in process.log, process.log

    def _start(self, name, args, listen, how):
        state, args = self.root / name, [*args, *["--listen", listen] * bool(listen)]
        self.processes.append(Process(state, [*args, "--dir", state, "--name", name], **how))
        return self.processes[-1]
