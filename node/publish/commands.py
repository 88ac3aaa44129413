"""Commands for a running publisher, which it takes on its state folder's socket."""

import contextlib
import time
from pathlib import Path
from typing import Literal

import msgspec

from pulsecast.node.errors import NodeError
from pulsecast.node.runtime import sockets
from pulsecast.node.runtime.state import is_running

MAX_BYTES = 8 << 20
STARTING_S = 10.0  # that a publisher may have its folder's lock before it listens


class Command(msgspec.Struct):
    """What a `pulsecast` command asks of the publisher."""

    kind: Literal["publish", "grant", "rotate", "hold", "release", "export"]
    path: str = ""  # none for the step before the last
    step: int | None = None
    hash: str = ""  # how the checkpoint's version hash must begin
    new_layout: bool = False
    model: str = ""  # to grant
    key: str = ""  # to grant it to; none withdraws it
    kept: list[str] = []  # the ids of those that stay through a rotation


class Outcome(msgspec.Struct):
    succeeded: bool
    text: str


def ask(state_dir: Path, command: Command) -> str:
    """Blocks until the publisher has answered."""
    channel = _connect(state_dir)
    try:
        channel.send(command)
        outcome: Outcome = channel.receive(Outcome)[0]
    except OSError:
        raise NodeError(f"the publisher on {state_dir} stopped before it answered") from None
    if not outcome.succeeded:
        raise NodeError(outcome.text)
    return outcome.text


def ask_for_folder(
    state_dir: Path, step: int | None = None, timeout_s: float | None = None
) -> None:
    """Have a publisher write the folder of that step, or of its last, if it runs and has none."""
    with contextlib.suppress(NodeError, OSError):  # the folders that are there will have to do
        channel = sockets.connect(state_dir)
        channel.send(Command("export", step=step))
        if channel.is_readable(timeout_s):
            channel.receive(Outcome)


def _connect(state_dir: Path) -> sockets.Channel:
    deadline = time.monotonic() + STARTING_S
    while is_running(state_dir):
        try:
            return sockets.connect(state_dir)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise NodeError(
                    f"cannot reach the publisher on {state_dir}; run this on its machine, and in "
                    "its container if it has one"
                ) from None
            time.sleep(0.05)
    raise NodeError(f"no publisher is running on {state_dir}; start it first")
