"""Mends to py-libp2p's yamux, without which streams cannot safely share a connection."""

import contextlib
from typing import Any

import trio

FIRST_WINDOW_BYTES = 256 << 10  # what yamux gives every stream


def keep_frames_whole(muxer: Any) -> None:
    """A frame that is cancelled half way would ruin every stream, so none can be."""
    write_frame = muxer._write_frame

    async def write_whole_frame(frame: bytes) -> None:
        with trio.CancelScope(shield=True):
            await write_frame(frame)

    muxer._write_frame = write_whole_frame


def hold_window(stream: Any, size: int = FIRST_WINDOW_BYTES) -> None:
    """Let the peer be at most `size` ahead of our reading.

    Left alone, a window is 16 MiB by the end of negotiation, and then opens faster than it is read.
    """

    async def reopen(**_: int) -> None:
        unread = len(stream.conn.stream_buffers.get(stream.stream_id, b""))
        if (room := size - stream.recv_window - unread) >= size // 4:
            stream.recv_window += room
            await stream.send_window_update(room)

    stream._auto_tune_and_send_window_update = reopen


async def discard(stream: Any) -> None:
    """Reset a stream and forget it, even from a task that is being cancelled."""
    with trio.CancelScope(shield=True), contextlib.suppress(Exception):
        await stream.reset()
        async with stream.conn.streams_lock:
            stream.conn.stream_buffers.pop(stream.stream_id, None)
            stream.conn._finalize_stream_locked(stream, fully_closed=True)
