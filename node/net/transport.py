"""All of a node's links: listening, dialling, and keeping one link to each neighbour."""

import asyncio
import contextlib
import errno
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from pulsecast.node import tasks
from pulsecast.node.errors import DuplicateError, JoinError
from pulsecast.node.net import dialling
from pulsecast.node.net.addresses import Address, tune
from pulsecast.node.net.handshaking import Established, Handshaker
from pulsecast.node.net.instances import Instance, Instances
from pulsecast.node.net.lane import PREAMBLE
from pulsecast.node.net.link import Emit, Link, LinkContext
from pulsecast.node.net.punching import punch
from pulsecast.node.net.traffic import RateLimiter
from pulsecast.node.net.unused import import_libp2p
from pulsecast.node.options import Options
from pulsecast.protocol import events
from pulsecast.protocol.actions import DialThrough
from pulsecast.protocol.errors import PeerError, RefusedError
from pulsecast.protocol.wire.handshake import LASTING_REASONS, Credentials
from pulsecast.protocol.wire.identity import Key, PeerId
from pulsecast.protocol.wire.messages import Contact

if TYPE_CHECKING:
    from pulsecast.node.net.p2p.host import Circuit, Host, Stream

HANDSHAKE_S = 15.0  # it takes ten round trips, and the other side may be busy
MAX_ARRIVALS = 128  # sockets that have not said what they are; the oldest makes way
CROSSING_S = 5.0  # two links made this close together were dialled from both ends at once

log = logging.getLogger("pulsecast")


class Transport:
    """A node's network: it carries out dials and drops, and turns what arrives into events.

    Use it on the node's loop.
    """

    def __init__(
        self,
        key: Key,
        credentials: Credentials,
        listeners: list[socket.socket],
        addresses: tuple[str, ...],
        options: Options,
        emit: Emit,
        tags: Callable[[], tuple[bytes, ...]],
        on_dial_failed: Callable[[PeerId, JoinError], None],
        on_error: Callable[[str], None],
        on_alarm: Callable[[str], None],
    ) -> None:
        self.links: dict[PeerId, Link] = {}
        self.upload = RateLimiter(options.upload_limit)
        self.download = RateLimiter(options.download_limit)
        self._key, self._listeners, self._tuning = key, listeners, options.tuning
        self._emit, self._on_dial_failed, self._on_error = emit, on_dial_failed, on_error
        self._credentials, self._on_alarm, self._instances = credentials, on_alarm, Instances()
        context = LinkContext(emit, self._closed, self.upload, self.download)
        self._handshaker = Handshaker(credentials, addresses, options, context, self._is_copy, tags)
        self._tasks: set[asyncio.Task[None]] = set()
        self._arrivals: dict[asyncio.Task[None], None] = {}
        self._host: Host | None = None

    async def start(self) -> None:
        # libp2p takes a second to import, so only a node that starts pays for it.
        await asyncio.to_thread(import_libp2p)
        await self._start_host()
        self._spawn(self._supervise())
        for listener in self._listeners:
            self._spawn(self._listen(listener))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for peer in list(self.links):
            self.drop(peer)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._host:
            await self._host.stop()

    def dial(self, contact: Contact) -> None:
        async def open_at(address: Address) -> "Stream":
            return await self._open(await dialling.connect(address), address, contact.peer)

        async def opening() -> "Stream":
            return await dialling.first_to_answer(await dialling.addresses_of(contact), open_at)

        self._spawn(self._dial(contact.peer, opening, is_direct=True))

    def dial_through(self, action: DialThrough) -> None:
        self._spawn(self._dial(action.peer, partial(self._call, action), is_direct=False))

    def drop(self, peer: PeerId) -> None:
        if link := self.links.pop(peer, None):
            link.close("dropped")

    async def _start_host(self) -> None:
        from pulsecast.node.net.p2p.host import Host

        self._host = Host(
            self._key,
            on_stream=lambda stream: self._arrive(self._answer(stream)),
            on_circuit=lambda circuit: self._arrive(self._answer_call(circuit)),
            pace=lambda size: max(self.download.book(size), self.upload.book(size)),
        )
        await self._host.start()

    async def _supervise(self) -> None:
        while self._host:
            await asyncio.wait([self._host.stopped])
            log.warning("libp2p stopped unexpectedly; starting it again")
            await asyncio.sleep(1.0)
            await self._start_host()

    async def _listen(self, listener: socket.socket) -> None:
        quiet_until = 0.0
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # or else the peer has already left
                if error.errno in (errno.EMFILE, errno.ENFILE) and time.monotonic() > quiet_until:
                    quiet_until = time.monotonic() + 60
                    log.warning("cannot accept peers: %s; raise `ulimit -n`", error.strerror)
                await asyncio.sleep(0.1)
                continue
            self._arrive(self._sort(connection))
            await asyncio.sleep(0)

    async def _sort(self, connection: socket.socket) -> None:
        """Hand a new socket to libp2p or to the bulk lane, as its first byte says."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with connection, contextlib.suppress(OSError):
            async with asyncio.timeout(self._tuning.opening_s):
                tune(connection)
                loop.add_reader(connection, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(connection)
                first = connection.recv(1, socket.MSG_PEEK)
                if first == PREAMBLE[:1]:
                    await self._handshaker.admit_to_lane(connection)
                elif first and self._host:
                    self._host.accept(socket.socket(fileno=connection.detach()))

    async def _answer(self, stream: "Stream") -> None:
        with contextlib.ExitStack() as failure:
            failure.callback(stream.close)
            try:
                async with asyncio.timeout(HANDSHAKE_S):
                    established = await self._handshaker.as_listener(stream)
            except (OSError, PeerError, RefusedError) as error:
                log.debug("did not admit %s: %r", stream.remote, error)
                if isinstance(error, RefusedError) and error.reason == "version":
                    self._on_error(f"refused the node at {stream.remote.host}: {error}")
                return
            failure.pop_all()
        self._keep(established)

    async def _answer_call(self, circuit: "Circuit") -> None:
        connection = await punch(circuit)
        if connection and self._host:
            self._host.accept(connection, is_punched=True)

    async def _call(self, action: DialThrough) -> "Stream":
        assert self._host
        try:
            with contextlib.ExitStack() as unneeded:
                circuit = await self._host.open_circuit(action.via, action.peer)
                unneeded.callback(circuit.close)
                if not action.may_relay:  # so that the relay has room for another
                    unneeded.close()
                connection = await punch(circuit)
                async with asyncio.timeout(HANDSHAKE_S):
                    if connection:
                        return await self._host.open(connection, action.peer)
                    if not action.may_relay:
                        raise ConnectionError("no hole could be punched")
                    stream = await circuit.open()
                unneeded.pop_all()
                return stream
        except OSError as error:
            raise JoinError("connect", f"through {action.via}: {error}") from None

    async def _dial(
        self, peer: PeerId, opening: Callable[[], Awaitable["Stream"]], is_direct: bool
    ) -> None:
        try:
            self._keep(await self._greet(await opening(), is_direct))
        except JoinError as error:
            self._on_dial_failed(peer, error)
            if peer not in self.links:
                self._emit(events.Disconnected(peer))

    async def _open(self, connection: socket.socket, address: Address, peer: PeerId) -> "Stream":
        assert self._host
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                return await self._host.open(connection, peer)
        except OSError as error:
            if "mismatch" in str(error).lower():
                text = f"the node at {address} has another key than the invite or address names"
                raise JoinError("identity", text, lasting=True) from None
            text = f"whatever listens at {address} is not a pulsecast node, or is not responding"
            raise JoinError("identity", text) from None

    async def _greet(self, stream: "Stream", is_direct: bool) -> Established:
        with contextlib.ExitStack() as failure:
            failure.callback(stream.close)
            try:
                async with asyncio.timeout(HANDSHAKE_S):
                    established = await self._handshaker.as_dialler(stream, is_direct)
            except RefusedError as error:
                if error.reason == "duplicate":
                    raise DuplicateError(f"{stream.remote} refused: {error}") from None
                stage = "version" if error.reason == "version" else "secret"
                lasting = error.reason in LASTING_REASONS
                raise JoinError(stage, f"{stream.remote} refused: {error}", lasting) from None
            except (OSError, PeerError):
                raise JoinError("version", f"{stream.remote} broke off the handshake") from None
            failure.pop_all()
        return established

    def _keep(self, established: Established) -> None:
        link, existing = established.link, self.links.get(established.link.peer)
        if link.peer != self._credentials.publisher and (  # whose rivals the core looks after
            copy := self._instances.linked(link.peer, link.instance)
        ):
            self._on_alarm(
                f"{link.name} and {copy.name} have the same identity, {link.peer}, so one state "
                "folder is a copy of the other; delete the `key` file in one, and restart that node"
            )
        if existing:
            crossed = (
                existing.dialled != link.dialled and time.monotonic() - existing.since < CROSSING_S
            )
            is_better = crossed and existing.dialled == (self._key.peer_id < link.peer)
            if bool(existing.via) != bool(link.via):
                is_better = not existing.via
            if is_better:  # both ends agree
                link.close("a second link")
                return
            self.drop(link.peer)
        self.links[link.peer] = link
        link.attach(established.channel)
        log.debug("linked to %s by %s", link.name, established.channel.carrier.lane)
        self._emit(events.Connected(link.peer, established.addresses, link.dialled, link.via))

    def _is_copy(self, peer: PeerId, instance: Instance) -> bool:
        link = self.links.get(peer)
        return bool(link and link.instance != instance and self._instances.is_copy(peer, instance))

    def _closed(self, link: Link, reason: str) -> None:
        if self.links.get(link.peer) is link:
            del self.links[link.peer]
            log.debug("lost %s: %s", link.name, reason)
            self._emit(events.Disconnected(link.peer))

    def _arrive(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._spawn(work)
        self._arrivals[task] = None
        task.add_done_callback(lambda done: self._arrivals.pop(done, None))
        if len(self._arrivals) > MAX_ARRIVALS:
            oldest = next(iter(self._arrivals))
            del self._arrivals[oldest]
            oldest.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = tasks.spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
