"""Commands for a running publisher, passed as files in its state folder."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

import msgspec

from pulsecast.codec.errors import MALFORMED, CodecError
from pulsecast.codec.files import durable
from pulsecast.codec.files.reading import read_whole
from pulsecast.node.errors import NodeError
from pulsecast.node.runtime.state import PRIVATE, is_running

POLL_S = 0.25  # a person is waiting, and listing one folder costs next to nothing
MAX_REQUEST_BYTES = 1_000_000


class Request(msgspec.Struct):
    """What `pulsecast rollback` or `pulsecast rotate` asks of the publisher."""

    kind: Literal["publish", "rotate", "hold", "release"]  # an earlier release refuses to hold
    path: str = ""  # none for the step before the last
    step: int | None = None
    hash: str = ""  # how the checkpoint's version hash must begin
    new_layout: bool = False


class _Answer(msgspec.Struct):
    succeeded: bool
    text: str


def ask(state_dir: Path, request: Request) -> str:
    """Blocks until the publisher has answered."""
    asked = state_dir / "requests" / f"{secrets.token_hex(8)}.request"
    answered = asked.with_suffix(".answer")
    asked.parent.mkdir(exist_ok=True)
    durable.replace_file(asked, msgspec.json.encode(request), PRIVATE, sync=False)
    try:
        while not answered.exists():
            if not is_running(state_dir):
                raise NodeError(f"no publisher is running on {state_dir}; start it first")
            time.sleep(0.05)
        answer = msgspec.json.decode(read_whole(answered, MAX_REQUEST_BYTES), type=_Answer)
    finally:
        asked.unlink(missing_ok=True)
        answered.unlink(missing_ok=True)
    if not answer.succeeded:
        raise NodeError(answer.text)
    return answer.text


async def _write_answer(path: Path, answer: _Answer) -> None:
    """The request has been carried out, so its answer must get through even a full disk."""
    while True:
        with contextlib.suppress(OSError):
            data = msgspec.json.encode(answer)
            await asyncio.to_thread(path.parent.mkdir, exist_ok=True)
            return await asyncio.to_thread(durable.replace_file, path, data, PRIVATE, sync=False)
        await asyncio.sleep(POLL_S)


def _take(path: Path) -> Request:
    try:
        return msgspec.json.decode(read_whole(path, MAX_REQUEST_BYTES), type=Request)
    finally:
        path.unlink(missing_ok=True)


async def serve(state_dir: Path, carry_out: Callable[[Request], Awaitable[str]]) -> None:
    """Answer each request that appears, until cancelled."""
    while True:
        await asyncio.sleep(POLL_S)
        for path in await asyncio.to_thread(lambda: [*(state_dir / "requests").glob("*.request")]):
            try:
                answer = _Answer(True, await carry_out(await asyncio.to_thread(_take, path)))
            except (NodeError, CodecError, OSError, *MALFORMED) as error:
                answer = _Answer(False, str(error))
            await _write_answer(path.with_suffix(".answer"), answer)
