"""`attach`: another process's way to the versions of the node on its machine."""

import contextlib
import dataclasses
import logging
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from pulsecast.codec.errors import DamagedBlockError, OutsidePartError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Block, Layout
from pulsecast.codec.model.selection import Only, as_patterns
from pulsecast.codec.model.table import BlockTable, Bytes, digest
from pulsecast.codec.parallel import usable_cores
from pulsecast.codec.patch.change_log import ChangeLog, Mark
from pulsecast.codec.patch.frames import warm_up
from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.options import PathLike, Strings, checked_model
from pulsecast.node.runtime.sockets import Channel, connect
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.subscribe.attaching import differences, wire
from pulsecast.node.subscribe.inbox import Inbox
from pulsecast.node.subscribe.update import Update, send_ahead
from pulsecast.node.subscribe.wanted import Wanted
from pulsecast.protocol.events import Spent
from pulsecast.protocol.wire.grants import DEFAULT, folder_of
from pulsecast.protocol.wire.records import Manifest, Order, Version

RETRY_S = 0.1  # how soon a node that starts is found; a try costs microseconds
ANSWER_S = 60.0  # for a block, from a node that is frozen or whose disk hangs
GRACE_S = 1.0  # for an answer that the node has ready

log = logging.getLogger("pulsecast")


def attach(
    state_dir: PathLike,
    *,
    model: str = DEFAULT,
    name: str | None = None,
    only: Strings | None = None,
) -> "Attachment":
    """Take versions from the `pulsecast node` that keeps `state_dir` on this machine.

    The node need not be running yet, and is found again if it restarts. `name` is this process's
    in the node's status, and `model` and `only` are as for `Subscriber`.
    Raises `NodeError` if the folder is another user's.
    """
    path, model = Path(state_dir).expanduser().absolute(), checked_model(model)
    path = path if model == DEFAULT else path / folder_of(model)
    return Attachment(path, model, name or f"process {os.getpid()}", as_patterns(only))


def ask_for_folder(state_dir: Path, timeout_s: float | None) -> None:
    """Have the worker on that folder write `current`, if it runs and has yet to."""
    with contextlib.suppress(NodeError, OSError, _NodeRefusedError):
        _call(connect(state_dir), wire.Export(), timeout_s)


class Attachment:
    """What `attach` returns. Use it with `with`, or call `close`. Any thread may use it.

    Its updates read whole tensors from the node, and raise `NodeError` if that has stopped.
    """

    def __init__(self, state_dir: Path, model: str, name: str, only: Only) -> None:
        self._inbox = Inbox(model, usable_cores(), only, self._served)
        self._last: LocalVersion | None = None  # the latest, which the log has been brought to
        self._state_dir, self._state, self._process = state_dir, wire.State(name), os.getpid()
        self._changed, self._is_closed = threading.Condition(), False
        self._presence: Channel | None = None
        self._waiting: set[Channel] = set()
        self._listing = b"", Listing({})
        self._failure: NodeError | None = None
        with contextlib.suppress(OSError):  # so that from now on the node waits for this process
            self._introduce()
        threading.Thread(target=self._follow, name="pulsecast-attached", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Update]:
        with contextlib.suppress(ClosedError):
            while True:
                yield self.wait()

    @property
    def latest(self) -> Update | None:
        """The newest version that is here, whether or not it has been handed out."""
        return self._inbox.latest

    @property
    def is_connected(self) -> bool:
        """Whether the node is running, as far as this process has noticed."""
        return self._presence is not None

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._last = True, None
            self._inbox.withdraw()
            for channel in filter(None, (self._presence, *self._waiting)):
                channel.hang_up()
            self._changed.notify_all()

    def poll(self) -> Update | None:
        """The newest version, if it has not been handed out yet. It never blocks."""
        self._check_running()
        return self._inbox.poll()

    def wait(
        self,
        step: int | None = None,
        timeout: float | None = None,
        max_lag: int | None = None,
        *,
        hash: str | None = None,
    ) -> Update:
        """As `Subscriber.wait`."""
        wanted = Wanted(step, max_lag, hash)
        deadline = None if timeout is None else time.monotonic() + timeout

        def left_s() -> float | None:
            return None if deadline is None else max(deadline - time.monotonic(), 0.0)

        while True:
            if wanted.is_any_news:
                found = self._until(lambda: self._inbox.news, left_s())
            else:
                found = self._until(lambda: self._presence, left_s()) and self._ask(
                    wanted, left_s()
                )
            if found and (update := self._inbox.take(found, not wanted.is_any_news)):
                return update
            if found and wanted.hash:
                raise NodeError(f"there is {wanted}, because a later one has been handed out")
            if left_s() == 0:
                state = "has nothing newer" if self.latest else "has no version yet"
                given = f" with --model {self._inbox.model}" * (self._inbox.model != DEFAULT)
                absent = f"no `pulsecast node` is running{given}"
                cause = f"the node {state}" if self._presence else absent
                raise TimeoutError(f"{wanted} within {timeout} s: {cause} in {self._state_dir}")
            time.sleep(RETRY_S)

    def _served(self, serving: Order | None, is_verified: bool, spent: Spent) -> None:
        self._tell(serving=serving, is_verified=is_verified, **spent._asdict())

    def _tell(self, **news: Any) -> None:
        """Never waits. If the node is so far behind, it is told afresh on a new connection."""
        with self._changed:
            self._state = msgspec.structs.replace(self._state, **news)
            if presence := self._presence:
                try:
                    presence.send(self._state, flags=socket.MSG_DONTWAIT)
                except OSError:
                    for channel in (presence, *self._waiting):
                        channel.hang_up()

    def _check_running(self) -> None:
        if os.getpid() != self._process:
            raise NodeError("this attachment belongs to the parent process; attach in the child")
        if self._is_closed or self._failure:
            raise self._failure or ClosedError()

    def _until(self, found: Callable[[], Any], timeout_s: float | None) -> Any:
        self._check_running()
        with self._changed:
            self._changed.wait_for(lambda: found() or self._is_closed or self._failure, timeout_s)
        self._check_running()
        return found()

    def _introduce(self) -> None:
        presence = connect(self._state_dir)
        with self._changed:
            self._check_running()
            self._presence = presence
            self._tell()
            self._changed.notify_all()
        self._check_presence(GRACE_S)

    def _check_presence(self, timeout_s: float = 0) -> None:
        """Take the node's greeting, if it has come, and notice if it has hung up."""
        try:
            if self._presence and self._presence.is_readable(timeout_s):
                self._presence.receive(wire.Answer)
        except OSError:
            self._presence = None
            raise

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[Channel]:
        channel = connect(self._state_dir)
        with self._changed:
            self._check_running()
            self._waiting.add(channel)
        try:
            yield channel
        finally:
            with self._changed:
                self._waiting.discard(channel)

    def _follow(self) -> None:
        while not (self._is_closed or self._failure):
            try:
                if self._presence is None:
                    self._introduce()
                serial = 0
                while True:
                    with self._interruptible() as channel:
                        serial = _call(channel, wire.Wait(after=serial), None)[0].serial
                        self._arrived(*self._open(channel, is_aside=False))
                    del channel
            except (OSError, ClosedError, _NodeRefusedError) as error:
                log.debug("no word from the node: %r", error)
                time.sleep(RETRY_S)
                with contextlib.suppress(OSError):
                    self._check_presence()
            except Exception as error:
                with self._changed:
                    self._failure = NodeError(f"cannot follow the node: {error}")
                    self._changed.notify_all()

    def _arrived(self, local: LocalVersion, folder: Path | None) -> None:
        send_ahead(local)
        with self._changed:
            is_first = self._last is None
            if not self._is_closed:
                self._last = local
                self._inbox.arrived(local, folder)
                self._changed.notify_all()
        if is_first:
            warm_up(local.layout.dtypes, decodes=False)

    def _ask(self, wanted: Wanted, timeout_s: float | None) -> Update | None:
        """None if the node has stopped or frozen meanwhile."""
        request = wire.Wait(wanted.step, wanted.max_lag, wanted.hash, timeout_s)
        patience_s = None if timeout_s is None else timeout_s + GRACE_S

        def has_come(order: Order) -> bool:
            return (latest := self.latest) is not None and latest.order >= order

        try:
            with self._interruptible() as channel:
                order = _call(channel, request, patience_s)[0].order
                self._until(partial(has_come, order), GRACE_S)
                if (latest := self.latest) and latest.order == order:
                    return latest
                return self._inbox.wrap(*self._open(channel, is_aside=True))
        except _NodeRefusedError as error:
            raise error.rebuilt() from None
        except OSError:
            return None

    def _open(self, channel: Channel, is_aside: bool) -> tuple[LocalVersion, Path | None]:
        """The chosen version. Unless it is taken out of turn, its changes go into the log."""
        (name, listing), base = self._listing, None if is_aside else self._last
        request = wire.Open(base.table.version.hex() if base else None, name)
        offer, descriptors = _call(channel, request, ANSWER_S)
        try:
            if len(descriptors) != 1 + offer.has_changes:
                raise OSError("this process has too many open files")
            table = BlockTable.decode(offer.table, self._last.layout if self._last else None)
            buffer = mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_READ)
            delta = differences.mapped(descriptors[1], table.layout) if offer.has_changes else None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        manifest = msgspec.msgpack.decode(offer.manifest, type=Manifest)
        table = _as_part(table, manifest) if offer.is_part else table
        if base and delta is not None:
            for changes in delta.steps:
                base.mark.log.add(changes.blocks, changes)
            base.mark.log.add(delta.whole.nonzero()[0], None)
            mark = Mark(base.mark.log, table.version)
        else:
            known = self._inbox.marks.get(table.version) if is_aside else None
            mark = known or Mark(ChangeLog(table.layout), table.version)
        if offer.contents is not None:
            self._listing = offer.listing, (listing := Listing(offer.contents))
        order = manifest.epoch, manifest.sequence
        version = Version(
            digest(offer.manifest), order, manifest, offer.manifest, offer.signed_head
        )
        weights = _NodesWeights(table.layout, channel, buffer, partial(self._lost, order))
        local = LocalVersion(version, table, listing, weights, None, mark, grow=weights.grow)
        return local, self._state_dir / offer.folder if offer.folder else None

    def _lost(self, order: Order, is_damaged: bool) -> None:
        """So that the version is handed out again, once the node is back or has repaired it."""
        with self._changed:
            if self._inbox.taken == order:
                self._inbox.taken = None
            if self.latest and self.latest.order == order:
                self._inbox.latest = None
                for channel in () if is_damaged else self._waiting:  # to start afresh
                    channel.hang_up()


class _NodeRefusedError(Exception):
    """The node has answered with an error."""

    def rebuilt(self) -> Exception:
        text, kind = self.args
        kinds = {
            known.__name__: known for known in (TimeoutError, DamagedBlockError, OutsidePartError)
        }
        return kinds.get(kind, NodeError)(text)


def _as_part(table: BlockTable, manifest: Manifest) -> BlockTable:
    return table.cut_to(table.hashes.known, manifest.result)


def _call(channel: Channel, request: Any, timeout_s: float | None) -> tuple[Any, list[int]]:
    try:
        channel.send(request)
        if not channel.is_readable(timeout_s):
            raise ConnectionAbortedError
        answer, descriptors = channel.receive(wire.Answer)
    except BaseException:  # or the answer would be taken for that of the next request
        channel.hang_up()
        raise
    if isinstance(answer, wire.Failure):
        raise _NodeRefusedError(answer.text, answer.kind)
    return answer, descriptors


class _NodesWeights:
    """One version's blocks, which the node keeps for as long as this is kept."""

    is_checked = True  # by the node, which can also repair them

    def __init__(
        self,
        layout: Layout,
        channel: Channel,
        buffer: mmap.mmap,
        on_lost: Callable[[bool], None],
    ) -> None:
        self.layout, self._channel, self._on_lost = layout, channel, on_lost
        self._buffer, self._lock = np.frombuffer(buffer, np.uint8), threading.Lock()

    def read(self, block: Block) -> Bytes:
        with self.borrow(block) as data:
            return data.copy()

    @contextlib.contextmanager
    def borrow(self, block: Block) -> Iterator[Bytes]:
        with self._lock:
            self._ask(wire.ReadBlock(self.layout.block_index[block]), ANSWER_S)
            yield self._buffer[: block.size_bytes]

    def grow(self, local: LocalVersion, name: str, blocks: Any) -> LocalVersion:
        with self._lock:
            grown = self._ask(wire.Grow(name, np.packbits(blocks).tobytes()), None)
        table = _as_part(BlockTable.decode(grown.table, self.layout), local.version.manifest)
        return dataclasses.replace(local, table=table)

    def _ask(self, request: Any, timeout_s: float | None) -> Any:
        try:
            return _call(self._channel, request, timeout_s)[0]
        except _NodeRefusedError as refusal:
            if not isinstance(error := refusal.rebuilt(), OutsidePartError):
                self._on_lost(True)
            raise error from None
        except OSError:
            self._on_lost(False)
            raise NodeError("the node has stopped; wait for the next update") from None
