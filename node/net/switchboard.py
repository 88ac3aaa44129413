"""Several models on one set of links.

Each model's core has a *port*, and sees as its neighbours only those peers that follow the same
model under the same grant. Its messages carry that grant's tag.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

from cachetools import TTLCache

from pulsecast.node.net.link import Emit, Link, Tagged
from pulsecast.node.net.transport import Transport
from pulsecast.protocol import events
from pulsecast.protocol.actions import DialThrough
from pulsecast.protocol.wire import messages
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import Contact, Following, Introductions, Message, Priority

LOOK_S, SILENT_LOOKS = 4.0, 4  # at links that no core watches
SHUT_S = 30.0  # that a model stays off a link which it has given up, and others still need
STRANGER_S = 120.0  # that a peer is known not to follow a model, and is not dialled for it
MAX_IDLE_LINKS = 64  # that carry no model, besides those to trainers and bootstrap peers
INTRODUCED = 4


class _TaggedLink:
    """A link, as one model sees it."""

    def __init__(self, link: Link, tag: bytes) -> None:
        self._link, self._tag = link, tag

    def send(self, message: Message, answering: Priority | None = None) -> None:
        self._link.send(message, answering, self._tag)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)


@dataclass(eq=False)
class _Line:
    """One link, and what is on it."""

    link: Link
    joined: events.Connected
    shut: set[bytes] = field(default_factory=set)
    counted: tuple[int, int] = (0, 0)  # bytes sent and received, at the last look
    silent_looks: int = 0


class Port:
    """One model's share of the network. It has links only while it is open."""

    def __init__(
        self,
        board: "Switchboard",
        emit: Callable[[events.Event], None],
        needs: Callable[[PeerId], bool],
        is_riding: bool,
    ) -> None:
        """`needs` says whether the model would lose by that link's closing."""
        self.links: dict[PeerId, Link] = {}
        self.upload, self.download = board.transport.upload, board.transport.download
        self.tag: bytes | None = None
        self.emit, self.needs, self.is_riding = emit, needs, is_riding
        self.dialling: set[PeerId] = set()
        self._board = board

    @property
    def members(self) -> int:
        """That the node is linked to, for whichever model."""
        return len(self._board.transport.links)

    def open(self, tag: bytes) -> None:
        self.tag, self._board.ports[tag] = tag, self
        self._board.refresh()

    def close(self) -> None:
        if self.tag is not None:
            del self._board.ports[self.tag]
            self.tag = None
            self.links.clear()
            self.dialling.clear()
            self._board.refresh()

    def dial(self, contact: Contact) -> None:
        if self._board.must_dial(self, contact.peer):
            self._board.transport.dial(contact)

    def dial_through(self, action: DialThrough) -> None:
        if self._board.must_dial(self, action.peer):
            self._board.transport.dial_through(action)

    def drop(self, peer: PeerId, is_blamed: bool) -> None:
        self._board.drop(self, peer, is_blamed)


class Switchboard:
    """Turns a transport's events into those of each port. Use it on the node's loop."""

    def __init__(
        self,
        make_transport: Callable[[Emit, Callable[[], tuple[bytes, ...]]], Transport],
        on_linked: Callable[[Link], None],
        on_message: Callable[[Link, Message], None],
    ) -> None:
        """`on_message` gets those about the swarm as a whole, which are for no core."""
        self.ports: dict[bytes, Port] = {}
        self.transport = make_transport(self._route, lambda: tuple(self.ports))
        self._on_linked, self._on_message = on_linked, on_message
        self._lines: dict[PeerId, _Line] = {}
        self._dialling: set[PeerId] = set()
        self._strangers = TTLCache[PeerId, frozenset[bytes]](4096, STRANGER_S)
        self._loop = asyncio.get_running_loop()

    def refresh(self) -> None:
        for line in [*self._lines.values()]:
            self._match(line)

    def dial(self, contact: Contact) -> None:
        """For no model, but to stay in the swarm."""
        if contact.peer not in self._lines and contact.peer not in self._dialling:
            self._dialling.add(contact.peer)
            self.transport.dial(contact)

    def must_dial(self, port: Port, peer: PeerId) -> bool:
        """If not, the port gets its answer all the same."""
        port.dialling.add(peer)
        followed = self._strangers.get(peer) if self._lines else None
        if peer in self._lines or (followed is not None and port.tag not in followed):
            self._loop.call_soon(self._answer_dial, port, peer)
            return False
        is_first = peer not in self._dialling
        self._dialling.add(peer)
        return is_first or len(self.ports) == 1  # a lone core knows best when to try another way

    def drop(self, port: Port, peer: PeerId, is_blamed: bool) -> None:
        line, tag = self._lines.get(peer), port.tag
        if line is None or tag is None or port.links.pop(peer, None) is None:
            return
        others = [each for each in self.ports.values() if peer in each.links]
        is_needed = any(each.needs(peer) or (port.is_riding > each.is_riding) for each in others)
        if is_needed and not is_blamed:
            line.shut.add(tag)
            self._loop.call_later(SHUT_S, self._reopen, line, tag)
            self._match(line)
        else:
            self.transport.drop(peer)
            self._unlink(peer)

    async def run(self, is_kept: Callable[[PeerId], bool]) -> None:
        """A leading core notices when its neighbours fall silent. This does so for the others."""
        while True:
            await asyncio.sleep(LOOK_S)
            ports, idle = self.ports.values(), list[Link]()
            for peer, line in [*self._lines.items()]:
                link, on_it = line.link, [port for port in ports if peer in port.links]
                (sent, received), line.counted = (
                    line.counted,
                    (link.sent.total, link.received.total),
                )
                line.silent_looks = (line.silent_looks + 1) * (received == link.received.total)
                if not all(port.is_riding for port in on_it):
                    continue
                if line.silent_looks >= SILENT_LOOKS and self.transport.download.is_open.is_set():
                    link.close("silent")
                elif sent == link.sent.total:
                    link.send(Following(link.told_tags))
                idle += [link] * (not (on_it or is_kept(peer)))
            for link in idle[:-MAX_IDLE_LINKS]:
                link.close("it follows none of this node's models")

    def _route(self, event: events.Event | Tagged) -> None:
        tag, event = event if isinstance(event, Tagged) else (b"", event)
        if isinstance(event, events.Received) and isinstance(event.message, messages.OF_THE_SWARM):
            if line := self._lines.get(event.peer):
                self._heard(line, event.message)
        elif isinstance(event, events.Received | events.Drained):
            if (port := self.ports.get(tag)) and event.peer in port.links:
                port.emit(event)
        elif isinstance(event, events.Connected):
            self._link(event)
        elif isinstance(event, events.Disconnected):
            self._dialling.discard(event.peer)
            self._unlink(event.peer)
        elif isinstance(event, events.Receiving | events.Misbehaved):
            for port in [each for each in self.ports.values() if event.peer in each.links]:
                port.emit(event)

    def _link(self, event: events.Connected) -> None:
        """It may replace another link to the same peer."""
        peer, link = event.peer, self.transport.links[event.peer]
        self._dialling.discard(peer)
        self._strangers.pop(peer, None)
        self._lines[peer] = line = _Line(link, event)
        for port in self.ports.values():
            if port.links.pop(peer, None):
                port.dialling.add(peer)  # so that it hears of the loss, if it is one
        self._on_linked(link)
        self._match(line, is_new=True)
        self._introduce(line, link.tags)
        for port in [*self.ports.values()]:
            self._answer_dial(port, peer)

    def _unlink(self, peer: PeerId) -> None:
        if line := self._lines.pop(peer, None):
            was_idle = not set(line.link.tags) & self.ports.keys()
            self._strangers.update({peer: frozenset(line.link.tags)} if was_idle else {})
        for port in [*self.ports.values()]:
            if port.links.pop(peer, None) or peer in port.dialling:
                port.dialling.discard(peer)
                port.emit(events.Disconnected(peer))

    def _heard(self, line: _Line, message: Message) -> None:
        link = line.link
        if isinstance(message, Following):
            new, is_same = set(message.tags) - set(link.tags), message.tags == link.tags
            link.tags = message.tags
            if not is_same:
                self._match(line)
                self._introduce(line, new)
        elif isinstance(message, Introductions):
            if port := self.ports.get(message.tag):
                port.emit(events.Introduced(message.contacts))
        else:
            self._on_message(link, message)

    def _introduce(self, newcomer: _Line, tags: Iterable[bytes]) -> None:
        """A core lists its own neighbours. For other models, this is how followers meet.

        Both ends are told, since only one may be able to dial. The oldest is often the trainer.
        """
        for tag in set(tags) - self.ports.keys():
            found = [e for e in self._lines.values() if tag in e.link.tags and e is not newcomer]
            found = found[:1] + found[1:][-INTRODUCED:]
            for to, others in ((newcomer, found), *((each, [newcomer]) for each in found)):
                if contacts := [Contact(e.link.peer, e.joined.addresses) for e in others]:
                    to.link.send(Introductions(tag, contacts))

    def _match(self, line: _Line, is_new: bool = False) -> None:
        """Put on the link those models that both ends follow, and no others."""
        link, peer = line.link, line.link.peer
        if (tags := tuple(tag for tag in self.ports if tag not in line.shut)) != link.told_tags:
            link.told_tags = tags
            link.send(Following(tags))
        for tag, port in [*self.ports.items()]:
            is_shared = tag in link.tags and tag not in line.shut and not link.closed
            if is_shared and peer not in port.links:
                port.links[peer] = cast(Link, _TaggedLink(link, tag)) if tag else link
                is_own = peer in port.dialling and (link.dialled or not is_new)
                port.dialling.discard(peer)
                port.emit(events.Connected(peer, line.joined.addresses, is_own, link.via))
            elif not is_shared and peer in port.links:
                del port.links[peer]
                port.emit(events.Disconnected(peer))

    def _reopen(self, line: _Line, tag: bytes) -> None:
        line.shut.discard(tag)
        if not line.link.closed:
            self._match(line)

    def _answer_dial(self, port: Port, peer: PeerId) -> None:
        if peer in port.dialling and port.tag is not None:
            with contextlib.suppress(KeyError):
                self._reopen(self._lines[peer], port.tag)
        if peer in port.dialling:
            port.dialling.discard(peer)
            if peer not in port.links:
                port.emit(events.Disconnected(peer))
